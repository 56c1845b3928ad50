"""Compile a run for a TPU that is not there."""
