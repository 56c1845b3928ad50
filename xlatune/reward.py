"""Reward models: `train(config)`, and `python -m xlatune.reward`."""

import sys

from xlatune.config import RewardConfig
from xlatune.result import TrainResult
from xlatune.training.launch import train

__all__ = ["RewardConfig", "TrainResult", "train"]

if __name__ == "__main__":
    from xlatune.cli import main

    sys.argv.insert(1, "reward")
    sys.exit(main())
