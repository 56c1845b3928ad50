"""Supervised fine-tuning: `train(config)`, and `python -m xlatune.sft`."""

import sys

from xlatune.config import SFTConfig
from xlatune.result import TrainResult
from xlatune.training.launch import train

__all__ = ["SFTConfig", "TrainResult", "train"]

if __name__ == "__main__":
    from xlatune.cli import main

    sys.argv.insert(1, "sft")
    sys.exit(main())
