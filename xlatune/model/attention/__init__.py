"""Attention over packed sequences, and the key-value cache."""
