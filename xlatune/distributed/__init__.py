"""The device mesh, the group of processes, the launchers that start them, and signals."""
