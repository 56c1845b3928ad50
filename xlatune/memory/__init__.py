"""The estimate of a run's memory, fitting the run to it, and checks of the host's RAM and disk."""
