"""From a conversation to its text, its loss mask and its stop tokens."""
