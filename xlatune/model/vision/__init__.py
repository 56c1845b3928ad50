"""A model's own vision tower, run in shapes that never change, and its features put among packed tokens."""
