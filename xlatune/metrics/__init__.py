"""Log lines, the loss plot, and hooks such as TensorBoard."""
