"""Find out what a model can do by running its own code, and hold each kernel to the plain one."""
