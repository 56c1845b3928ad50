"""Which rows make each step, and the arrays of one pass.

The rows of step N depend only on the data, the seed, the row length and the global batch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xlatune.data.sequences import PackedSequences
from xlatune.errors import UserError
from xlatune.utils.seeds import derive_seed

EMPTY = -1  # a row with no example, which fills the last step of an epoch
NO_TARGET = -1


class BatchShape(NamedTuple):
    """All that a compiled step needs to know about the data."""

    length: int
    targets: int  # the most trained tokens that a part of a row may hold, rounded up
    longest_example: int
    sequences_per_device: int
    parts: int = 1  # of a row, each on its own device; `order` and `targets` go part by part


class Batch(NamedTuple):
    """Arrays with one entry a row. All but the last are the model's `Inputs`."""

    tokens: np.ndarray
    positions: np.ndarray  # from 0 in each example
    segments: np.ndarray  # examples count from 1, and padding is 0
    order: np.ndarray
    targets: np.ndarray
    shares: np.ndarray  # float32, where the rest are int32
    dropout_seeds: np.ndarray  # for dropout


def shape_of(rows: PackedSequences, sequences_per_device: int, parts: int = 1) -> BatchShape:
    tile = 128 if rows.length > 1024 else 32
    targets = min(rows.length // parts, math.ceil(rows.trained_tokens.max() / tile) * tile)
    return BatchShape(rows.length, targets, int(rows.examples.table["length"].max()), sequences_per_device, parts)


def steps_per_epoch(rows: PackedSequences, global_batch: int, drop_last: bool = False) -> int:
    if drop_last and len(rows) < global_batch:
        raise UserError(
            f"The data fills {len(rows)} rows and a step takes {global_batch}, so dataloader_drop_last leaves none."
        )
    return len(rows) // global_batch if drop_last else math.ceil(len(rows) / global_batch)


def epoch(rows: PackedSequences, global_batch: int, seed: int | None, number: int = 0) -> np.ndarray:
    """[steps, global batch] row numbers, in their own order when there is no seed."""
    order = np.full(steps_per_epoch(rows, global_batch) * global_batch, EMPTY)
    start = 0
    for count, _ in rows.stages:
        order[start : start + count] = start + shuffled(count, seed, "epoch", number, *([start] if start else []))
        start += count
    return order.reshape(-1, global_batch)


def shuffled(count: int, seed: int | None, *names: object) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    # Unlike Generator's, RandomState's streams are frozen, so a run resumes alike under another numpy.
    return np.random.RandomState(derive_seed(seed, *names) % 2**32).permutation(count)


def steps_from(
    rows: PackedSequences, global_batch: int, seed: int | None, done: int, drop_last: bool = False
) -> Iterator[np.ndarray]:
    """The rows of each step after the first `done`, without end."""
    count = steps_per_epoch(rows, global_batch, drop_last)
    number, skipped = divmod(done, count)
    while True:
        yield from epoch(rows, global_batch, seed, number)[skipped:count]
        number, skipped = number + 1, 0


def filler(shape: BatchShape) -> Batch:
    """One device's rows of made-up tokens, to try a kernel on."""
    places = np.tile(np.arange(shape.length, dtype=np.int32), (shape.sequences_per_device, 1))
    tokens = places % 97
    targets, ones = tokens[:, : shape.targets * shape.parts], np.ones_like(places)
    return Batch(tokens, places, ones, places, targets, ones.astype(np.float32), places[:, 0])


def build(rows: PackedSequences, numbers: Sequence[int], shape: BatchShape, dropout_seeds: Sequence[int]) -> Batch:
    tokens, positions, segments = np.zeros((3, len(numbers), shape.length), np.int32)
    following, shares = np.full_like(tokens, NO_TARGET), np.zeros(tokens.shape, np.float32)
    for row, number in enumerate(numbers):
        start = 0
        for segment, member in enumerate(rows.members(number) if number != EMPTY else (), 1):
            ids, trained = rows.examples[member]
            end = start + len(ids)
            tokens[row, start:end], positions[row, start:end], segments[row, start:end] = ids, range(len(ids)), segment
            following[row, start : end - 1] = np.where(trained[1:], ids[1:], NO_TARGET)
            shares[row, start:end] = np.count_nonzero(trained[1:]) / len(ids)
            start = end
    following = following.reshape(len(numbers) * shape.parts, -1)
    order = np.argsort(following == NO_TARGET, axis=1, kind="stable").astype(np.int32)
    targets = np.take_along_axis(following, order[:, : shape.targets], axis=1).reshape(len(numbers), -1)
    return Batch(
        tokens, positions, segments, order.reshape(tokens.shape), targets, shares, np.array(dropout_seeds, np.int32)
    )
