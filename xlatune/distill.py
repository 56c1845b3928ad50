"""Distillation: `train(config)`, and `python -m xlatune.distill`."""

import sys

from xlatune.config import DistillationConfig
from xlatune.result import TrainResult
from xlatune.training.launch import train

__all__ = ["DistillationConfig", "TrainResult", "train"]

if __name__ == "__main__":
    from xlatune.cli import main

    sys.argv.insert(1, "distill")
    sys.exit(main())
