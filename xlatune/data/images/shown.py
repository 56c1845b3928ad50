"""An image among an example's tokens, and all that the data needs to know of a model that sees."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from xlatune.data.images.processing import Processing

SLOT = "\ufdd0"  # where an image stands in a turn's text. Unicode keeps it out of real text


class Shown(NamedTuple):
    start: int  # in its example
    length: int  # with the tokens that the processor writes around it
    patches: int  # of the budget: for a tower that takes whole tiles, those
    width: int
    height: int
    content: Callable[[], bytes]


class WithImages(tuple[np.ndarray, np.ndarray]):
    images: Sequence[Shown]

    @classmethod
    def of(cls, tokens: np.ndarray, trained: np.ndarray, images: Sequence[Shown]) -> "WithImages":
        example = cls((tokens, trained))
        example.images = images
        return example


def images_of(example: Any) -> Sequence[Shown]:
    return getattr(example, "images", ())


class Sight(Protocol):
    """It loads nothing until it is asked, so that a run on text pays nothing for it."""

    @property
    def processing(self) -> "Processing": ...

    def collate(self, sequences: Sequence[Sequence[Any]], length: int, budget: "Budget") -> dict[str, np.ndarray]: ...


class Budget(NamedTuple):
    """Of patches."""

    sequence: int
    image: int  # the largest
    sight: Sight

    @classmethod
    def of(cls, sequences: Sequence[Sequence[Any]], sight: Sight) -> "Budget":
        """Just enough for these."""
        each = [[image.patches for example in examples for image in images_of(example)] for examples in sequences]
        return cls(max(map(sum, each)), max(max(own, default=0) for own in each), sight)


class Prompt(list[int]):
    """Tokens to go on from, with their images."""

    def __init__(self, tokens: Iterable[int], images: Sequence[Shown] = ()) -> None:
        super().__init__(map(int, tokens))
        self.images = images


def shortened(text: str) -> str:
    """For a reader: an image's run of one token, as that token and its count."""
    return re.sub(r"(<[^<>\s]+>)\1{3,}", lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)
