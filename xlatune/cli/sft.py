"""`xlatune sft`."""

from collections.abc import Sequence

from xlatune.config.parsing import SettingsParser, build_config
from xlatune.training.launch import train

SUMMARY = "Fine-tune a model."


def run(argv: Sequence[str]) -> int:
    train(build_config(SettingsParser("xlatune sft", SUMMARY).read(argv)))
    return 0
