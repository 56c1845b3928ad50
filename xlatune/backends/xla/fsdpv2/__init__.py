"""The safe strategy: torch_xla's SpmdFullyShardedDataParallel, traced at every step, through public calls alone."""
