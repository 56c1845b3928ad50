"""`xlatune dpo`."""

from collections.abc import Sequence

from xlatune.config import DPOConfig
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.training.launch import train

SUMMARY = "Tune a model on preferences: DPO, IPO, ORPO, SimPO, KTO and their kin."


def run(argv: Sequence[str]) -> int:
    train(build_config(SettingsParser("xlatune dpo", SUMMARY, DPOConfig).read(argv), DPOConfig))
    return 0
