"""`xlatune sft`, and the command of every other objective."""

from collections.abc import Sequence

from xlatune.config.parsing import SettingsParser, build_config
from xlatune.config.registry import OBJECTIVES
from xlatune.training.launch import train


class Command:
    def __init__(self, name: str) -> None:
        self._name, self.SUMMARY = name, OBJECTIVES[name].summary

    def run(self, argv: Sequence[str]) -> int:
        kind = OBJECTIVES[self._name].config
        train(build_config(SettingsParser(f"xlatune {self._name}", self.SUMMARY, kind).read(argv), kind))
        return 0
