"""Make a text ready to be scored: cut the user's own tokens and not a template's, and mark the one that is read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xlatune.data.notes import Note, warning
from xlatune.data.tokenize import Tokenized
from xlatune.data.types import BadRecord, Message, Span

_WHERE = {"right": "at its end", "left": "at its start", "middle": "in its middle"}


def span_of_turns(text: str, messages: Sequence[Message]) -> list[Span]:
    """In the rendered conversation: from its first question to the end of its last turn's content."""
    spans, end = [], 0
    for message in messages:
        content = message["content"].strip()
        if content and (start := text.find(content, end)) >= 0:
            end = start + len(content)
            spans += [(start, end)] * (message["role"] != "system")
    if spans and (last := text.rfind(text[spans[-1][0] : end])) >= 0 and len(spans) > 1:  # "user" is in a header too
        end += last - spans[-1][0]
    return [(spans[0][0], end)] if spans else []


def cut(example: Tokenized, most: int, side: str, note: Note) -> Tokenized:
    """Each run of its loss mask is one text. They get equal room, and a short one leaves its rest to the others."""
    if (excess := len(example.tokens) - most) <= 0:
        return example
    edges = np.flatnonzero(np.diff(example.loss_mask, prepend=False, append=False)).reshape(-1, 2)
    sizes, keep = edges[:, 1] - edges[:, 0], np.ones(len(example.tokens), bool)
    if (room := int(sizes.sum()) - excess) < 1:
        raise BadRecord(f"max_length leaves no room for it beside the template. Raise that by {1 - room:,} or more.")
    for left, number in zip(range(len(sizes), 0, -1), np.argsort(sizes, kind="stable"), strict=True):
        kept, (low, high) = min(sizes[number], room // left), edges[number]
        first = {"right": kept, "left": 0, "middle": (kept + 1) // 2}[side]
        keep[low + first : high - (kept - first)] = False
        room -= kept
    note(warning(f"the text is longer than max_length, and is cut {_WHERE[side]}. truncation_side chooses where"))
    return replace(example, tokens=example.tokens[keep], loss_mask=example.loss_mask[keep])


def for_a_head(example: Tokenized, pad_token_id: int | None) -> Tokenized:
    """It ends in the token that transformers reads, the last that is no padding. The mask marks that one."""
    length = 1 + max(np.flatnonzero(example.tokens != pad_token_id), default=0)
    return replace(example, tokens=example.tokens[:length], loss_mask=np.arange(length) == length - 1)
