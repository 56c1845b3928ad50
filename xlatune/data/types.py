"""What a record becomes on its way to a batch: an item, then a conversation, a text or tokens, then examples."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xxhash
from upath import UPath

from xlatune.data.notes import CURRENT, Note, Remark, Rules
from xlatune.data.task import Task
from xlatune.errors import UserError

Message = dict[str, Any]
Record = dict[str, Any]
Span = tuple[int, int]  # from, and before
# From an example's tokens to which of them carry loss, whatever its record says. The cache knows one by its repr.
Relabel = Callable[[np.ndarray, Note], np.ndarray]


SLOT = "\ufdd0"  # where an image stands in a turn's text. Unicode keeps it out of real text
TEXT, DOCUMENT, CHAT = range(3)  # a document may be split where the others may not


class BadRecord(ValueError):
    """What is wrong with one record, and the remedy. Whoever knows its file and row adds them."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    unlearned: frozenset[int] = frozenset()  # turns that the data gives no weight
    prompt_turns: int = 0  # of a record split into a prompt and a completion
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    images: Sequence[Any] = ()  # as the record gives them, one for each slot in the turns' texts


@dataclass(frozen=True)
class Text:
    """Trained as it is written, with no chat template."""

    text: str
    spans: list[Span] | None = None  # the characters that carry loss; None for a document, where all do
    opens: bool = True  # a long file comes in pieces, and only its first gets a BOS
    closes: bool = True
    prompt: int | None = None  # its characters, where the record tells


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    loss_mask: list[bool]


Content = Chat | Text | Tokens


class Item(NamedTuple):
    place: str  # the file and row, for messages
    record: Any  # a mapping, or a text
    size: int = 0  # in characters, where the reader knows
    remarks: tuple[Remark | str, ...] = ()  # of the source or the reader
    folder: UPath | None = None  # of its file, where the paths of its images start


class ImageSpan(NamedTuple):
    start: int  # in its example
    length: int  # with the tokens that the processor writes around it
    patches: int  # of the budget: for a tower that takes whole tiles, those
    width: int
    height: int
    content: Callable[[], bytes]


class Prompt(list[int]):
    """Tokens to go on from, with their images."""

    def __init__(self, tokens: Iterable[int], images: Sequence[ImageSpan] = ()) -> None:
        super().__init__(map(int, tokens))
        self.images = images


def images_of(prompt: Sequence[int]) -> Sequence[ImageSpan]:
    return getattr(prompt, "images", ())


@dataclass(frozen=True)
class Example:
    """Tokens that attend only to each other, with what a loss needs of them. It unpacks to its first two fields."""

    tokens: np.ndarray  # int32
    loss_mask: np.ndarray  # bool. Nothing predicts the first token, so it never counts
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # each with an entry for every token
    values: Mapping[str, float] = field(default_factory=dict)
    images: Sequence[ImageSpan] = ()
    place: tuple[str, int] | None = None  # its source, and its record's number there

    def check(self, place: str) -> None:
        """For one that a user's code has made."""
        for name, array in {"loss_mask": self.loss_mask, **self.arrays}.items():
            if np.shape(array) != (len(self.tokens),):
                raise UserError(f"{place}: the array {name} needs an entry for each token.")
        for name, value in self.values.items():
            if not isinstance(value, Real | np.bool_):
                raise UserError(f"{place}: the value {name} must be a number, and is {value!r:.80}.")

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.tokens, self.loss_mask))

    @property
    def key(self) -> int:
        """By content, so that it holds however the data is ordered, packed or added to."""
        return xxhash.xxh3_64_intdigest(self.tokens.tobytes() + self.loss_mask.tobytes())


@dataclass(frozen=True)
class Reading:
    """What a run fixes about its data when it begins, so that a later attempt reads the same."""

    date: datetime.date | None  # that a chat template takes for today. None if it is not known, or not used
    stream_tokens: int | None  # in a stream's first stage. None reads it whole
    length: int | None = None  # of a sequence, where max_length left it to the data
    takes_images: bool = True
    rules: Rules = CURRENT
    system_prompt: str | None = None  # that it took over from the model or the adapter that it started from
    task: Task | None = None  # of a classifier or a reward model

    def for_new_data(self) -> "Reading":
        """For data that the run did not begin with, such as another file to evaluate on."""
        return replace(self, stream_tokens=None, rules=CURRENT)

    def facts(self) -> dict[str, Any]:
        stored = vars(self) | {"date": self.date and self.date.isoformat(), "rules": self.rules.name}
        return {"reading": stored | {"task": self.task and asdict(self.task)}}
