"""Log lines, the loss plot, the report, and hooks such as TensorBoard."""
