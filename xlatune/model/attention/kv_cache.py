"""A static cache, so that a model can be run on a few more tokens at a time, in shapes that never change.

The model itself runs as in training, with no cache of transformers'. All that passes between tokens goes
through our attention, convolution and recurrence, and here each of those remembers what it needs.
Each row has its own length. A key lies at its position, modulo the size of its tensor: a windowed layer's is a ring.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from xlatune.model.attention.packed import Rule
from xlatune.model.linear_attention.recurrence import Recurrence

Kind = Literal["by_token", "state", "inputs"]  # keys or values; of a recurrence; of a convolution
BLOCK = 16  # tokens that are decoded in one call, whose keys then join the cache together. A TPU's tile in bf16


class Slot(NamedTuple):
    """One tensor of the cache."""

    kind: Kind
    sizes: tuple[int, ...]  # for one row, and without the tokens if it goes by token
    layer: int
    window: int | None = None

    def shape(self, rows: int, capacity: int) -> tuple[int, ...]:
        heads, *rest = self.sizes
        if self.kind == "by_token":
            return rows, heads, ring_size(self.window, capacity), *rest
        return rows, *self.sizes

    def dtype(self, computed_in: torch.dtype) -> torch.dtype:
        return torch.float32 if self.kind == "state" else computed_in

    def nbytes(self, capacity: int, computed_in: torch.dtype) -> int:
        """Of one row."""
        return math.prod(self.shape(1, capacity)) * self.dtype(computed_in).itemsize


class CacheShape(NamedTuple):
    """All that the compiled programs need to know."""

    slots: tuple[Slot, ...]  # in the order of their use
    rows: int  # on a device
    capacity: int  # tokens in a row; a multiple of BLOCK
    chunk: int  # a prompt is read this many tokens at a time
    readers: int = 1  # rows of a device that read their prompts together

    def bytes_per_device(self, dtype: torch.dtype) -> int:
        return self.rows * sum(slot.nbytes(self.capacity, dtype) for slot in self.slots)


class Held(NamedTuple):
    """A slot, as a forward pass meets it. Keys and values may be cut to the positions that some row has filled."""

    tensor: Tensor
    recent: Tensor | None = None  # while decoding, a block of the keys or values that this call has made


class Part(NamedTuple):
    """Some of the keys that queries attend to."""

    scores: Tensor  # fp32 [rows, key heads, queries of such a head, keys]
    mix: Callable[[Tensor], Tensor]  # from those keys' shares to their sum of values


def ring_size(window: int | None, capacity: int) -> int:
    return min(capacity, math.ceil(window / BLOCK) * BLOCK) if window else capacity


def counting(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device, dtype=torch.int32)


def ages(filled: Tensor, size: int) -> Tensor:
    """[rows, size]: how far before a row's end each place of a ring was written, from 1 up."""
    back = (filled % size)[:, None] - counting(size, filled)
    return torch.where(back > 0, back, back + size)


class Cache:
    """During one forward pass. It only reads, and leaves in `updates` each slot's new keys, values or state."""

    def __init__(self, shape: CacheShape, held: Iterable[Held], filled: Tensor, made: Tensor | None = None) -> None:
        """`filled` [rows] counts the tokens in each slot's tensor, and `made` [1] those in its recent block."""
        self.held, self.filled, self._made, self._capacity = list(held), filled, made, shape.capacity
        self._windows = {slot.window for slot in shape.slots if slot.kind == "by_token"}
        self.updates: list[Tensor] = []

    def begin(self, segments: Tensor, recurrence: Recurrence) -> None:
        """Padding has the segment 0, and follows a row's tokens. A row of padding alone stays as it is."""
        self._segments, self._recurrence = segments, recurrence
        self._is_new = ((self.filled if self._made is None else self.filled + self._made) == 0) & (segments[:, 0] > 0)
        self._hidden = {window: self._hidden_from(window) for window in self._windows}

    def _hidden_from(self, window: int | None) -> tuple[Tensor, Tensor | None]:
        """[rows, query, key]: the old keys that a query does not see, and the recent ones."""
        filled, queries = self.filled, counting(self._segments.shape[1], self.filled)[:, None]
        back = ages(filled, ring_size(window, self._capacity))[:, None]
        queries = queries if self._made is None else queries + self._made
        old = back > filled[:, None, None]
        old = old | (back + queries >= window) if window else old
        if self._made is None:
            return old, None
        distance = (queries - counting(BLOCK, filled))[None]
        return old, (distance <= 0) | (distance >= window) if window else distance <= 0

    def _next(self, kind: Kind, sizes: tuple[int, ...], window: int | None = None) -> Held:
        return self.held[len(self.updates)]

    def _of_layer(self, tensor: Tensor) -> Tensor:
        """A scan's layers share a stack."""
        return tensor

    def _state(self, kind: Kind, sizes: tuple[int, ...]) -> Tensor:
        """A sequence that begins here must not find what the last one left."""
        tensor = self._of_layer(self._next(kind, sizes).tensor)
        return torch.where(self._is_new.view(-1, *[1] * len(sizes)), 0.0, tensor)

    def _unless_padding(self, tensor: Tensor) -> Tensor:
        return torch.where((self._segments > 0).view(*tensor.shape[:2], *[1] * (tensor.dim() - 2)), tensor, 0.0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        """An attention kernel. Old, recent and new keys are scored apart, since joining them would copy the cache."""
        (rows, heads, length, _), groups = query.shape, key.shape[1]
        keys = self._next("by_token", (groups, key.shape[3]), rule.window)
        self.updates.append(key)
        values = self._next("by_token", (groups, value.shape[3]), rule.window)
        self.updates.append(value)
        stacked = (query * rule.scale).reshape(rows, groups, heads // groups * length, -1).to(key.dtype)
        old, recent = self._hidden[rule.window]
        parts = [self._old(stacked, keys.tensor, values.tensor, old, rule)]
        if keys.recent is not None and values.recent is not None:
            parts.append(scored(stacked, self._of_layer(keys.recent), self._of_layer(values.recent), recent, rule))
        parts.append(scored(stacked, key, value, _hidden_among_new(segments, rule) if length > 1 else None, rule))
        scores = [part.scores for part in parts]
        if sinks is not None:
            scores.append(sinks.float()[..., None].expand(-1, -1, length).reshape(rows, groups, -1, 1))
        shares = torch.cat(scores, -1).softmax(-1).to(value.dtype).split([one.shape[-1] for one in scores], -1)
        first, *others = (part.mix(own) for part, own in zip(parts, shares, strict=False))
        return sum(others, first).view(rows, heads, length, -1).transpose(1, 2).contiguous()

    def _old(self, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, rule: Rule) -> Part:
        keys, values = self._of_layer(keys), self._of_layer(values)
        return scored(query, keys, values, hidden[..., : keys.shape[2]], rule)

    def with_earlier(self, tokens: Tensor, count: int) -> Tensor:
        """A convolution's input [rows, length, channels], behind the `count` before it."""
        joined = torch.cat([self._state("inputs", (count, tokens.shape[2])).to(tokens.dtype), tokens], 1)
        last = self._segments.sum(1, dtype=torch.int32)[:, None] + counting(count, tokens)
        is_kept = last[..., None] == counting(joined.shape[1], tokens)
        self.updates.append(is_kept.to(joined.dtype) @ joined)
        return joined

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor
    ) -> Tensor:
        """A recurrence. Padding has no key and no decay, so the state passes it unchanged."""
        state = self._state("state", (value.shape[2], key.shape[3], value.shape[3]))
        one_chunk = _FromState(state, self._recurrence, segments.shape[1])
        key, decay = self._unless_padding(key), self._unless_padding(decay)
        output = one_chunk(query, key, value, decay, beta, torch.ones_like(segments))
        self.updates.append(one_chunk.state)
        return output


def scored(query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None, rule: Rule) -> Part:
    """`query` is scaled, and the heads that share a key are stacked along its third axis."""
    scores = (query @ keys.to(query.dtype).mT).float()
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    if hidden is not None:
        by_head = scores.unflatten(2, (-1, hidden.shape[1]))
        scores = by_head.masked_fill(hidden[:, None, None], torch.finfo(torch.float32).min).flatten(2, 3)
    return Part(scores, lambda shares: shares @ values.to(shares.dtype))


def _hidden_among_new(segments: Tensor, rule: Rule) -> Tensor:
    places = counting(segments.shape[1], segments)
    distance = (places[:, None] - places)[None]
    hidden = distance < -(rule.ahead if isinstance(rule.ahead, int) else rule.ahead[..., None])
    return hidden | (distance >= rule.window) if rule.window else hidden


class _FromState(Recurrence):
    """One chunk, which goes on from a state and leaves the next in its place."""

    continues = True

    def __init__(self, state: Tensor, own: Recurrence, length: int) -> None:
        self.state, self._own, self.chunk = state, own, length

    def states(self, kept: Tensor, mixed: Tensor | None, added: Tensor, reverse: bool) -> Tensor:
        before, after = self.state, kept[0] * self.state + added[0]
        self.state = after if mixed is None else after + mixed[0] @ before
        return before[None]

    def inverse(self, lower: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.ones_like(lower) if self.chunk == 1 else self._own.inverse(lower, dtype)


def written(held: Tensor, new: Tensor, filled: Tensor, counts: Tensor) -> Tensor:
    """Keys or values [..., rows, heads, size, width], with the first `counts` of `new` after each row's `filled`.

    It compares, since a TPU is slow to scatter. So it passes over all of `held`.
    """
    sources = counts[:, None] - ages(filled + counts, held.shape[-2])
    is_source = sources[:, None, :, None] == counting(new.shape[-2], new)
    return torch.where(sources[:, None, :, None] >= 0, is_source.to(held.dtype) @ new.to(held.dtype), held)
