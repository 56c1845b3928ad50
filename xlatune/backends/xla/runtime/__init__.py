"""Starting XLA, and the private names of torch_xla and jax."""
