"""Files to records, to examples, to tokens with a loss mask, to packed sequences, to batches. Knows no device."""
