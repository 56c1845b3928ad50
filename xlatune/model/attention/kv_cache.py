"""A static cache, so that a model can be run on a few more tokens at a time, in shapes that never change.

The model itself runs as in training, with no cache of transformers'. All that passes between tokens goes
through our attention, convolution and recurrence, and here each of those remembers what it needs.
Prompts are padded on the left, so all sequences write their keys to the same places.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.model.attention.packed import Rule, beside_sinks
from xlatune.model.linear_attention.recurrence import Recurrence

Kind = Literal["by_token", "state", "inputs"]  # keys or values; of a recurrence; of a convolution


class Slot(NamedTuple):
    """One tensor of the cache."""

    kind: Kind
    sizes: tuple[int, ...]  # for one sequence, and without the tokens if it goes by token
    layer: int

    def shape(self, sequences: int, capacity: int) -> tuple[int, ...]:
        heads, *rest = self.sizes
        return (sequences, heads, capacity, *rest) if self.kind == "by_token" else (sequences, *self.sizes)

    def dtype(self, computed_in: torch.dtype) -> torch.dtype:
        return torch.float32 if self.kind == "state" else computed_in


class CacheShape(NamedTuple):
    """All that the compiled programs need to know."""

    slots: tuple[Slot, ...]  # in the order of their use
    sequences_per_device: int
    capacity: int  # tokens, the padding included
    chunk: int  # a prompt is read this many tokens at a time

    def bytes_per_device(self, dtype: torch.dtype) -> int:
        sizes = self.sequences_per_device, self.capacity
        return sum(math.prod(slot.shape(*sizes)) * slot.dtype(dtype).itemsize for slot in self.slots)


class Cache:
    """During one forward pass. It only reads, and leaves in `updates` what a backend then writes, slot by slot.

    An update that goes by token belongs at `start`. Any other replaces its slot.
    """

    def __init__(self, held: Iterable[Tensor], start: Tensor) -> None:
        """`start` is a scalar: the places that are filled."""
        self._held, self.start = iter(held), start
        self.updates: list[Tensor] = []
        self.select: Callable[[Tensor], Tensor] = lambda tensor: tensor  # a scan's layers share a stack

    def begin(self, positions: Tensor, segments: Tensor, recurrence: Recurrence) -> None:
        """Padding has the position 0 and the segment 0."""
        self._positions, self._segments, self._recurrence = positions, segments, recurrence

    def _next(self, kind: Kind, sizes: tuple[int, ...]) -> Tensor:
        return self.select(next(self._held))

    def _unless_new(self, tensor: Tensor) -> Tensor:
        """A sequence that begins here must not find what the last one left."""
        return torch.where((self._positions[:, 0] > 0).view(-1, *[1] * (tensor.dim() - 1)), tensor, 0.0)

    def _unless_padding(self, tensor: Tensor) -> Tensor:
        return torch.where((self._segments > 0).view(*tensor.shape[:2], *[1] * (tensor.dim() - 2)), tensor, 0.0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        """An attention kernel. Old and new keys are scored apart, since joining them would copy the cache."""
        (count, heads, length, _), groups = query.shape, key.shape[1]
        keys, values = (self._next("by_token", (groups, new.shape[3])).to(new.dtype) for new in (key, value))
        self.updates += [key, value]
        stacked = (query * rule.scale).reshape(count, groups, heads // groups * length, -1).to(key.dtype)
        scores = torch.cat([stacked @ keys.mT, stacked @ key.mT], -1).float().view(count, heads, length, -1)
        if rule.softcap:
            scores = torch.tanh(scores / rule.softcap) * rule.softcap
        capacity = keys.shape[2]
        scores = scores.masked_fill(~self._visible(capacity, rule)[:, None], torch.finfo(torch.float32).min)
        shares = scores.softmax(-1)
        if sinks is not None:
            shares = shares * beside_sinks(scores.logsumexp(-1), sinks)[..., None]
        shares = shares.to(value.dtype).view(count, groups, -1, capacity + length)
        output = shares[..., :capacity] @ values + shares[..., capacity:] @ value
        return output.view(count, heads, length, -1).transpose(1, 2).contiguous()

    def _visible(self, capacity: int, rule: Rule) -> Tensor:
        """[sequences, query, old keys and new ones]. A token sees as far back as its position."""
        sizes = capacity, self._positions.shape[1]
        old, new = (torch.arange(size, device=self.start.device, dtype=torch.int32) for size in sizes)
        to_old = torch.where(old < self.start, self.start + new[:, None] - old, -capacity)
        distance = torch.cat([to_old, new[:, None] - new], 1)
        reach = self._positions.clamp(max=rule.window - 1) if rule.window else self._positions
        ahead = rule.ahead if isinstance(rule.ahead, int) else rule.ahead[..., None]
        return (distance >= -ahead) & (distance <= reach[..., None])

    def with_earlier(self, tokens: Tensor, count: int) -> Tensor:
        """A convolution's input [sequences, length, channels], behind the `count` before it."""
        earlier = self._unless_new(self._next("inputs", (count, tokens.shape[2])))
        joined = torch.cat([earlier.to(tokens.dtype), self._unless_padding(tokens)], 1)
        self.updates.append(joined[:, tokens.shape[1] :])
        return joined

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor
    ) -> Tensor:
        """A recurrence. Padding has no key, so it writes nothing."""
        state = self._unless_new(self._next("state", (value.shape[2], key.shape[3], value.shape[3])))
        one_chunk = _FromState(state, self._recurrence, segments.shape[1])
        output = one_chunk(query, self._unless_padding(key), value, decay, beta, torch.ones_like(segments))
        self.updates.append(one_chunk.state)
        return output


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


def left_padded(prompts: list[list[int]], length: int) -> dict[str, Tensor]:
    """What the model reads, as int32 [sequences, length]."""

    def rows(values: Callable[[list[int]], list[int]]) -> Tensor:
        return torch.stack([F.pad(torch.tensor(values(p), dtype=torch.int32), (length - len(p), 0)) for p in prompts])

    return {
        "tokens": rows(lambda prompt: prompt),
        "positions": rows(lambda prompt: list(range(len(prompt)))),
        "segments": rows(lambda prompt: [1] * len(prompt)),
    }


def write_in_place(held: list[Tensor], slots: Iterable[Slot], cache: Cache) -> None:
    """For eager torch."""
    for slot, tensor, update in zip(slots, held, cache.updates, strict=True):
        if slot.kind == "by_token":
            places = cache.start + torch.arange(update.shape[2], device=update.device, dtype=torch.int32)
            tensor.index_copy_(2, places.long(), update.to(tensor.dtype))
        else:
            tensor.copy_(update)
