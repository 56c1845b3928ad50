"""Storage, the console, paths and seeds: what every other package may use."""
