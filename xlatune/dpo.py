"""Preference tuning: `train(config)`, and `python -m xlatune.dpo`."""

import sys

from xlatune.config import DPOConfig
from xlatune.result import TrainResult
from xlatune.training.launch import train

__all__ = ["DPOConfig", "TrainResult", "train"]

if __name__ == "__main__":
    from xlatune.cli import main

    sys.argv.insert(1, "dpo")
    sys.exit(main())
