"""A model's files, its pretrained tensors, and its modules with no weights."""
