"""A file of records through a model: the output is written as it goes, and the same command resumes."""
