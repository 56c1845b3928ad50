"""Adapters: which layers they target, their first values, and one that is given to start from."""
