"""The model's layers inside a traced step: the scan over them, and activation checkpointing."""
