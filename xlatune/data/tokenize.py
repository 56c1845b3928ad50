"""From a text and its characters that carry loss, to tokens and their loss mask."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from xlatune.data.chat_template.control_tokens import ControlTokens
from xlatune.data.chat_template.setup import opening_tokens
from xlatune.data.chat_template.stop_tokens import STOP_TAIL
from xlatune.data.formats import prompt_keys
from xlatune.data.formats.prompt_keys import PromptKeys
from xlatune.data.images.budget import VisionConfig
from xlatune.data.images.store import Found
from xlatune.data.notes import Note, is_lenient
from xlatune.data.types import CHAT, DOCUMENT, TEXT, BadRecord, Chat, Content, Example, Relabel, Span, Text, Tokens


@dataclass(frozen=True)
class ModelLimits:
    """All that the data needs to know about the model."""

    why_unpacked: str | None  # set if examples in one sequence could see each other
    positions: int | None  # the longest example that it can take, if there is a limit
    vocabulary: int
    stop_tokens: tuple[int, ...] = ()  # that the model was published with
    context: int | None = None  # the positions that it was made for, which rotary ones can go past
    vision_config: VisionConfig | None = None  # None if it has no vision tower


class Rendered(NamedTuple):
    content: Content
    values: dict[str, float]
    text: str
    spans: list[Span]  # that carry loss
    images: Sequence[Found]  # by characters
    keys: PromptKeys
    is_restored: bool  # by ControlTokens, which must then tokenise it


@dataclass(frozen=True, kw_only=True)
class Tokenized(Example):
    """With what the cache keeps beside it."""

    kind: int
    keys: PromptKeys
    found: Sequence[Found]
    item: int = 0  # the number of its record among those that were encoded together
    record: bytes = b""  # pickled, if its objective needs it later


@dataclass
class ExampleTokenizer:
    tokenizer: Any
    vocabulary: int
    published_stops: tuple[int, ...]
    control_tokens: Callable[[], ControlTokens]  # asked for late: a text does not need the template to be sound
    relabel: Relabel | None

    def batch(self, texts: list[str]) -> Iterator[tuple[list[int], Any]]:
        """Each one's tokens, and their offsets as an Encoding if the tokenizer gives any."""
        if texts:
            batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            yield from zip(batch["input_ids"], batch.encodings or [None] * len(texts), strict=True)

    def example(self, one: Rendered, ids: list[int], encoding: Any, note: Note) -> Tokenized:
        content, text = one.content, one.text
        if one.is_restored:
            ids, encoding = self.control_tokens().tokenised(text)
        ids = content.ids if isinstance(content, Tokens) else ids
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise BadRecord(f"it has a token outside the model's {self.vocabulary:,}. Use the model's own tokenizer.")
        tokens, mask = self._masked(content, ids, [self._tokens_of(span, text, ids, encoding) for span in one.spans])
        if isinstance(content, Chat) and content.messages[-1]["role"] == "assistant" and self._lacks_stop(tokens, mask):
            note("the chat template ends the last answer in no stop token, so it gets the tokenizer's EOS")
            tokens, mask = np.append(tokens, np.int32(self.tokenizer.eos_token_id)), np.append(mask, True)
        if self.relabel:
            mask[1:] = self.relabel(tokens, note)[1:]
        found = []
        for image in one.images:
            low, high = self._tokens_of((image.start, image.start + image.length), text, ids, encoding)
            mask[low:high] = False
            found.append(image._replace(start=low, length=high - low))
        kind = CHAT if isinstance(content, Chat) else DOCUMENT if getattr(content, "spans", ()) is None else TEXT
        keys = one.keys if kind == CHAT or one.keys.prompt else prompt_keys.of_tokens(tokens, mask)
        return Tokenized(tokens, mask, values=one.values, kind=kind, keys=keys, found=found)

    @cached_property
    def all_stops(self) -> set[int]:
        """The template's and the model's."""
        return (self.control_tokens().stops | {*self.published_stops, self.tokenizer.eos_token_id}) - {None}

    def _lacks_stop(self, tokens: np.ndarray, mask: np.ndarray) -> bool:
        """As a last answer does under LLaVA's template."""
        if self.tokenizer.eos_token_id is None or not mask[-1:].any() or is_lenient():
            return False
        return self.all_stops.isdisjoint(tokens[-STOP_TAIL - 1 :][mask[-STOP_TAIL - 1 :]].tolist())

    def _tokens_of(self, span: Span, text: str, ids: list[int], encoding: Any) -> Span:
        """The tokens that overlap the characters."""
        if encoding is None:
            low, high = (self.tokenizer(text[:at], add_special_tokens=False, verbose=False)["input_ids"] for at in span)
            return len(commonprefix([low, ids])), len(high)
        positions = range(len(ids))
        first = bisect_right(positions, span[0], key=lambda at: encoding.token_to_chars(at)[1]) if span[0] else 0
        if span[1] == len(text):
            return first, len(ids)
        return first, bisect_left(positions, span[1], key=lambda at: encoding.token_to_chars(at)[0])

    def _masked(self, content: Content, ids: list[int], spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        opening: list[int] = []
        closing: list[int] = []
        if isinstance(content, Text):  # a chat template writes its own BOS and end of turn
            end = self.tokenizer.eos_token_id
            opening = self.opening if content.opens and ids[: len(self.opening)] != self.opening else []
            closing = [end] if content.closes and end is not None and not self._is_closed(content, ids) else []
        tokens = np.array(opening + ids + closing, dtype=np.int32)
        mask = np.array(content.loss_mask) if isinstance(content, Tokens) else np.zeros(len(tokens), dtype=bool)
        for low, high in spans:
            mask[len(opening) + low : len(opening) + high] = True
        mask[len(tokens) - len(closing) :] = True
        mask[:1] = False
        return tokens, mask

    @cached_property
    def opening(self) -> list[int]:
        return opening_tokens(self.tokenizer)

    def _is_closed(self, text: Text, ids: list[int]) -> bool:
        """Whether it ends in a stop token. A template may have written a line break after that."""
        is_spelt = not is_lenient() and text.text.rstrip().endswith(self._stop_texts)  # a second one does no harm
        return is_spelt or ids[-1:] == [self.tokenizer.eos_token_id]

    @cached_property
    def _stop_texts(self) -> tuple[str, ...]:
        added, stops = self.tokenizer.added_tokens_decoder, {self.tokenizer.eos_token_id, *self.published_stops}
        return tuple(added[token].content for token in stops & added.keys())
