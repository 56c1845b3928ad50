"""Dataset formats: from a record's columns to a conversation, a text or tokens."""
