"""A teacher for a student: loading it, checking that the two suit each other, and its states for each step."""
