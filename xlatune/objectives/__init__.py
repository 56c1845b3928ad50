"""What a record means, and what the loss is."""
