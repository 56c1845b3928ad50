"""Fine-tuning with the loss mask of a trainer's collator. A run records the rule, for `xlatune eval`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xlatune.config import SFTConfig
from xlatune.config.setting import AtLeast
from xlatune.data.build import Data, DataRequest
from xlatune.data.notes import CURRENT, Note, warning
from xlatune.data.types import Reading
from xlatune.objectives.sft import SFT


@dataclass(frozen=True)
class Labels:
    """Which of an example's tokens carry loss: all but padding, and only those of answers if there is a `response`."""

    pad: int | None
    end: int | None
    response: tuple[int, ...] = ()
    instruction: tuple[int, ...] = ()
    max_length: int | None = None  # a collator sees no more of an example
    learns_end: bool = True  # where it is the pad token too. A lenient run does not

    def __call__(self, tokens: np.ndarray, note: Note) -> np.ndarray:
        trained = np.full(len(tokens), not self.response)
        for start, stop in self._answers(tokens[: self.max_length], note) if self.response else ():
            trained[start:stop] = True
        is_padding = tokens == self.pad
        if self.pad == self.end and self.learns_end:  # the first of a row of them ends a text, and the rest pad it
            is_padding[1:] &= tokens[:-1] == self.pad
        elif self.pad == self.end and is_padding[trained].any():
            note(
                warning(
                    "this run began with a collator that gives the end token no loss, as it is the pad token too, so "
                    "the model will not learn to stop. A new run learns it"
                )
            )
        return trained & ~is_padding

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "Labels | None":
        """Of a run's record."""
        if stored := facts.get("collator"):
            return cls(**stored | {name: tuple(stored[name]) for name in ("response", "instruction")})
        return None

    def applied_to(self, request: DataRequest) -> DataRequest:
        if not self.response:
            return request._replace(relabel=self)
        config, rules = request.config, request.reading.rules if request.reading else CURRENT
        is_whole = isinstance(config.max_length, AtLeast) and not rules.is_lenient
        labels = replace(self, max_length=None if is_whole else config.max_length)
        # The rest of a split text would be an answer with no question.
        return request._replace(config=replace(cast(SFTConfig, config), split_long_text=False), relabel=labels)

    def _answers(self, tokens: np.ndarray, note: Note) -> list[tuple[int, int | None]]:
        starts = [place + len(self.response) for place in _places(self.response, tokens)]
        questions = _places(self.instruction, tokens) if self.instruction else []
        if not starts or (self.instruction and not questions):
            note(
                warning(
                    f"the collator's {'instruction' if starts else 'response'}_template is not among the tokens, so "
                    "nothing carries loss. A text's tokens depend on what precedes it: give the template as token ids"
                )
            )
            return []
        if not self.instruction:
            return [(starts[-1], None)]
        return [(start, next((place for place in questions if place >= start), None)) for start in starts]


def _places(part: tuple[int, ...], tokens: np.ndarray) -> list[int]:
    if len(part) > len(tokens):
        return []
    return np.flatnonzero((sliding_window_view(tokens, len(part)) == part).all(1)).tolist()


class Relabelled(SFT):
    name, metrics = SFT.name, SFT.metrics  # the loss is the same, and a run knows its labels with its data

    def __init__(self, labels: Labels) -> None:
        self._labels = labels

    def _in_force(self, reading: Reading | None) -> Labels:
        return replace(self._labels, learns_end=not (reading and reading.rules.is_lenient))

    def read(self, request: DataRequest) -> Data:
        return super().read(self._in_force(request.reading).applied_to(request))

    def facts(self, reading: Reading) -> dict[str, Any]:
        return {"collator": asdict(self._in_force(reading))}
