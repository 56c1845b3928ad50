"""The step as one compiled graph on torch_xla's SPMD mesh."""
