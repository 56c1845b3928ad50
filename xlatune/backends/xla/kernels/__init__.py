"""Attention kernels for XLA."""
