"""Before step 1 on an accelerator, hold the whole step of a small copy of the model to transformers on the host."""
