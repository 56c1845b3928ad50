"""Put examples into sequences, as full as can be and with long and short ones mixed."""

import math
from collections.abc import Sequence

import numpy as np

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
