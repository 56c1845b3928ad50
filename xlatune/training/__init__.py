"""Setting a run up, and the loop."""
