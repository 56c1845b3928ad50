"""One chip through TorchTPU, which Colab ships in place of torch_xla."""
