"""Keep a script's own model and tokenizer in step with what a run has trained."""
