"""`xlatune compare`: several models on the same unseen examples."""
