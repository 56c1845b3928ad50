"""The patches that a sequence may hold, and all that the data needs to know of a model with a vision tower."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from xlatune.data.types import Example

if TYPE_CHECKING:
    from xlatune.data.images.processing import Processing


class VisionConfig(Protocol):
    """It loads nothing until it is asked, so that a run on text pays nothing for it."""

    @property
    def processing(self) -> "Processing": ...

    def collate(self, sequences: Sequence[Sequence[Any]], length: int, budget: "Budget") -> dict[str, np.ndarray]: ...


class Budget(NamedTuple):
    """Of patches."""

    sequence: int
    image: int  # the largest
    vision_config: VisionConfig

    @classmethod
    def of(cls, sequences: Sequence[Sequence[Example]], vision_config: VisionConfig) -> "Budget":
        """Just enough for these."""
        each = [[image.patches for example in examples for image in example.images] for examples in sequences]
        return cls(max(map(sum, each)), max(max(own, default=0) for own in each), vision_config)


def shortened(text: str) -> str:
    """For a reader: an image's run of one token, as that token and its count."""
    return re.sub(r"(<[^<>\s]+>)\1{3,}", lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)
