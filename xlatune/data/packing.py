"""Put examples into sequences of one length, as full as can be and with long and short ones mixed."""

import copy
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import xxhash

from xlatune.data.examples import Examples
from xlatune.data.images.budget import Budget

_NEAR_MISSES = 8  # tokens that a sequence may leave empty before a third example is tried
_OPEN, _PATCH_ROOM = 64, 1.1


class _Stock:
    """The examples not yet placed, by length. The lengths on hand are the set bits of an integer."""

    def __init__(self, lengths: list[int], order: Sequence[int], size: int) -> None:
        self._lengths, self._size = lengths, size
        self._by_length: dict[int, list[int]] = {}
        self.on_hand = self._mirrored = 0
        for index in reversed(order):
            self._by_length.setdefault(lengths[index], []).append(index)
        for length in self._by_length:
            self._flip(length)

    def _flip(self, length: int) -> None:
        self.on_hand ^= 1 << length
        self._mirrored ^= 1 << (self._size - length)

    def has(self, length: int) -> bool:
        return bool(self._by_length.get(length))

    def take(self, length: int) -> int:
        index = self._by_length[length].pop()
        if not self._by_length[length]:
            self._flip(length)
        return index

    def longest(self, most: int) -> int:
        """The greatest length on hand up to `most`, or 0."""
        return max(0, (self.on_hand & ((2 << most) - 1)).bit_length() - 1)

    def filling(self, space: int) -> tuple[int, ...]:
        """One or two lengths on hand that sum to `space`; the most even pair, which spares short fillers."""
        if self.has(space):
            return (space,)
        half = space // 2 - (space % 2 == 0 and len(self._by_length.get(space // 2, ())) < 2)
        shorter = (self.on_hand & (self._mirrored >> (self._size - space)) & ((2 << half) - 1)).bit_length() - 1
        return (space - shorter, shorter) if shorter > 0 else ()


def pack(lengths: np.ndarray, size: int, order: np.ndarray) -> list[list[int]]:
    """Sequences of example numbers. Each opens with the longest example left, takes others as they come
    in `order`, and closes with one or two chosen to fill it exactly."""
    sizes: list[int] = lengths.tolist()
    stock = _Stock(sizes, order.tolist(), size)
    upcoming = iter(lengths[order].tolist())
    reserve = int(1.5 * np.median(lengths))  # room in which an exact pair is likely to exist
    sequences = []
    while stock.on_hand:
        sequence = [stock.take(stock.longest(size))]
        space = size - sizes[sequence[0]]
        while space > 2 * reserve and (length := next(upcoming, 0)):
            if stock.has(length) and space - length >= reserve:
                sequence.append(stock.take(length))
                space -= length
        while longest := stock.longest(space):
            near = range(space, max(0, space - _NEAR_MISSES), -1)
            for length in next(filter(None, map(stock.filling, near)), (longest,)):
                sequence.append(stock.take(length))
                space -= length
        sequences.append(sequence)
    return sequences


def patch_budget(lengths: np.ndarray, patches: np.ndarray, size: int) -> int:
    """A little over a full sequence's share. Every sequence pays for the budget, whatever it holds."""
    step = int(np.gcd.reduce(patches))
    return max(int(patches.max()), math.ceil(_PATCH_ROOM * patches.sum() * size / lengths.sum() / step) * step)


def pack_with_images(lengths: np.ndarray, patches: np.ndarray, size: int, order: np.ndarray) -> list[list[int]]:
    """Within a budget of patches too. An example joins the open sequence whose room suits its mix of the two best."""
    limits = np.array([size, patch_budget(lengths, patches, size)])
    sequences: list[list[int]] = []
    room, numbers = np.zeros((_OPEN, 2), np.int64), np.zeros(_OPEN, np.int64)
    for index in order.tolist():
        left = (room - (lengths[index], patches[index])) / limits
        fits = (left >= 0).all(1)
        place = np.where(fits, left.max(1), np.inf).argmin() if fits.any() else room[:, 0].argmin()
        if not fits.any():  # the fullest is closed
            room[place], numbers[place] = limits, len(sequences)
            sequences.append([])
        room[place] -= lengths[index], patches[index]
        sequences[numbers[place]].append(index)
    return sequences


def pack_groups(lengths: np.ndarray, size: int, groups: np.ndarray) -> list[list[int]]:
    """The same in their own order, with neighbours that have one number in `groups` kept in one sequence."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    edges = [*starts.tolist(), len(groups)]
    sequences = pack(np.add.reduceat(lengths, starts), size, np.arange(len(starts)))
    return [[member for group in own for member in range(edges[group], edges[group + 1])] for own in sequences]


def pack_in_order(lengths: np.ndarray, size: int) -> np.ndarray:
    """The edges of sequences in which neighbours stay neighbours."""
    edges, used = [0], 0
    for number, length in enumerate(lengths.tolist()):
        if used + length > size:
            edges, used = [*edges, number], 0
        used += length
    return np.array([*edges, len(lengths)])


class Stage(NamedTuple):
    sequences: int
    fingerprint: str


class PackedSequences:
    def __init__(
        self,
        examples: Examples,
        length: int,
        packed: bool,
        order: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        """`order` is the one in which examples are offered for packing, unless they go by `groups`."""
        self.length, order = length, np.arange(len(examples)) if order is None else order
        self.sets: dict[str, range] = {}  # the sequences of each named set, if it was made of some
        if packed:
            lengths, patches = examples.table["length"], examples.over_images("patches")
            if patches.any():
                sequences = pack_with_images(lengths, patches, length, order)
            else:
                sequences = pack(lengths, length, order) if groups is None else pack_groups(lengths, length, groups)
            members = np.fromiter(chain.from_iterable(sequences), np.int64, len(examples))
            self.lay_out(examples, members, np.cumsum([0, *map(len, sequences)]))
        else:
            self.lay_out(examples, np.arange(len(examples)), np.arange(len(examples) + 1))
        digest = xxhash.xxh3_128(" ".join(corpus.digest for corpus in examples.corpora).encode())
        for array in (examples.table, self.member_list, self.edges):
            digest.update(array.tobytes())
        self.stages = [Stage(len(self), digest.hexdigest())]

    @staticmethod
    def of_sets(sets: Mapping[str, "PackedSequences"]) -> "PackedSequences":
        """One after another, so that no sequence holds examples of two."""
        first, *others = sets.values()
        whole = copy.copy(first)
        for other in others:
            whole.extend(other)
        ends = accumulate(map(len, sets.values()))
        whole.sets = {name: range(end - len(part), end) for (name, part), end in zip(sets.items(), ends, strict=True)}
        prints = json.dumps({name: part.fingerprint for name, part in sets.items()}, sort_keys=True)
        whole.stages = [Stage(len(whole), xxhash.xxh3_128_hexdigest(prints.encode()))]
        return whole

    def extend(self, stage: "PackedSequences") -> None:
        """A stream's stages are packed and shuffled apart, so that reading on changes no earlier step."""
        count = len(self.examples)
        self.lay_out(
            Examples.joined([self.examples, stage.examples]),
            np.concatenate([self.member_list, stage.member_list + count]),
            np.concatenate([self.edges, stage.edges[1:] + count]),
        )
        self.stages = [*self.stages, *stage.stages]

    def subset(self, numbers: np.ndarray) -> "PackedSequences":
        part, examples = copy.copy(self), self.examples_in(numbers)
        edges = np.cumsum([0, *(self.edges[numbers + 1] - self.edges[numbers])])
        part.lay_out(examples, np.arange(len(examples)), edges)
        return part

    def lay_out(self, examples: Examples, members: np.ndarray, edges: np.ndarray) -> None:
        self.examples, self.member_list, self.edges = examples, members, edges
        lengths = examples.member_lengths()
        self.tokens = self._per_sequence(lengths.sum(1))
        self.trained_tokens = self._per_sequence(examples.table["trained"])
        self.attended_pairs = self._per_sequence((lengths * (lengths + 1) // 2).sum(1))

    def _per_sequence(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self.member_list], self.edges[:-1])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def members(self, sequence: int) -> np.ndarray:
        return self.member_list[self.edges[sequence] : self.edges[sequence + 1]]

    def set_names(self) -> np.ndarray:
        """Of each example, or None."""
        names = np.full(len(self.examples), None, object)
        for name, numbers in self.sets.items():
            names[self.members_of(numbers)] = name
        return names

    def members_of(self, numbers: Iterable[int]) -> np.ndarray:
        """Those of these sequences. A negative number stands for an empty one."""
        return np.concatenate([np.empty(0, np.int64), *(self.members(number) for number in numbers if number >= 0)])

    def examples_in(self, numbers: Iterable[int]) -> Examples:
        return self.examples.where(self.members_of(numbers))

    @property
    def image_budget(self) -> Budget | None:
        if not (vision_config := self.examples.vision_config):
            return None
        most = int(self._per_sequence(self.examples.over_images("patches")).max())
        largest = max(int(corpus.images.table["patches"].max()) for corpus in self.examples.corpora if corpus.images)
        return Budget(most, min(most, largest), vision_config)

    @property
    def fullness(self) -> float:
        return float(self.tokens.sum() / (len(self) * self.length))

    @property
    def fingerprint(self) -> str:
        """Of the first stage, which is all that there is unless a stream was read on."""
        return self.stages[0].fingerprint
