"""Classifiers and regressors: `train(config)`, and `python -m xlatune.classify`."""

import sys

from xlatune.config import ClassificationConfig
from xlatune.result import TrainResult
from xlatune.training.launch import train

__all__ = ["ClassificationConfig", "TrainResult", "train"]

if __name__ == "__main__":
    from xlatune.cli import main

    sys.argv.insert(1, "classify")
    sys.exit(main())
