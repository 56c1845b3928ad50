"""Which packed sequences make each step, and the arrays of one micro-batch.

The sequences of step N depend only on the data, the seed, the sequence length and the global batch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from xlatune.data.images.shown import Budget
from xlatune.data.sequences import PackedSequences
from xlatune.errors import UserError
from xlatune.utils.seeds import derive_seed

EMPTY = -1  # a sequence with no example, which fills the last step of an epoch
NO_TARGET = -1

Example = tuple[np.ndarray, np.ndarray]  # its tokens, and which of them carry loss
Sequences = Sequence[Sequence[Example]]  # the examples of each packed sequence
Arrays = dict[str, np.ndarray]  # each with one entry a sequence
# A compiled step needs one shape. Eager torch is spared the padding of the targets, or all of it.
Padding = Literal["all", "tokens", "none"]


class BatchShape(NamedTuple):
    """All that a compiled step needs to know about the data."""

    length: int
    targets: int  # the most trained tokens that a part of a sequence may hold, rounded up
    longest_example: int
    sequences_per_device: int
    parts: int = 1  # of a sequence, each on its own device: the mesh's context axis
    examples: int = 1  # the most in a sequence
    images: Budget | None = None


class MicroBatch(NamedTuple):
    """One process's share of a micro-batch."""

    arrays: Arrays  # the objective's, which nothing else looks into
    packing: np.ndarray  # see `segments_of`. An attention kernel is planned by it
    dropout_seeds: np.ndarray  # one a sequence


class Work(NamedTuple):
    """Counts over all devices, known from the data alone."""

    tokens: int
    trained_tokens: int
    attended_pairs: int


def shape_of(packed: PackedSequences, sequences_per_device: int, parts: int = 1) -> BatchShape:
    tile = 128 if packed.length > 1024 else 32
    targets = min(packed.length // parts, math.ceil(packed.trained_tokens.max() / tile) * tile)
    longest, most = int(packed.examples.side_lengths().max()), int(np.diff(packed.edges).max())
    return BatchShape(packed.length, targets, longest, sequences_per_device, parts, most, packed.image_budget)


def steps_per_epoch(packed: PackedSequences, global_batch: int, drop_last: bool = False) -> int:
    if drop_last and len(packed) < global_batch:
        raise UserError(
            f"The data fills {len(packed)} sequences and a step takes {global_batch}, "
            "so dataloader_drop_last leaves none."
        )
    return len(packed) // global_batch if drop_last else math.ceil(len(packed) / global_batch)


def epoch(packed: PackedSequences, global_batch: int, seed: int | None, number: int = 0) -> np.ndarray:
    """[steps, global batch] sequence numbers, in their own order when there is no seed."""
    order = np.full(steps_per_epoch(packed, global_batch) * global_batch, EMPTY)
    start = 0
    for count, _ in packed.stages:
        order[start : start + count] = start + shuffled(count, seed, "epoch", number, *([start] if start else []))
        start += count
    return order.reshape(-1, global_batch)


def filled_up(numbers: range, size: int) -> np.ndarray:
    """[micro-batches, size] sequence numbers, in their order."""
    return np.pad(np.array(numbers), (0, -len(numbers) % size), constant_values=EMPTY).reshape(-1, size)


def shuffled(count: int, seed: int | None, *names: object) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    # Unlike Generator's, RandomState's streams are frozen, so a run resumes alike under another numpy.
    return np.random.RandomState(derive_seed(seed, *names) % 2**32).permutation(count)


def steps_from(
    packed: PackedSequences, global_batch: int, seed: int | None, done: int, drop_last: bool = False
) -> Iterator[np.ndarray]:
    """The sequences of each step after the first `done`, without end."""
    count = steps_per_epoch(packed, global_batch, drop_last)
    number, skipped = divmod(done, count)
    while True:
        yield from epoch(packed, global_batch, seed, number)[skipped:count]
        number, skipped = number + 1, 0


def filler(shape: BatchShape) -> Sequences:
    """One device's sequences of made-up tokens, to trace a step or to try a kernel on."""
    example = np.arange(shape.length, dtype=np.int32) % 97, np.arange(shape.length) > 0
    return [[example]] * shape.sequences_per_device


def unpadded(sequences: Sequences, shape: BatchShape, padding: Padding) -> tuple[Sequences, BatchShape]:
    """With only the padding that is asked for. No array is empty, since an idle device joins every collective too."""
    if padding == "all":
        return sequences, shape
    if padding == "none":
        sequences = [[example for examples in sequences for example in examples]]
        length = max(1, sum(len(tokens) for tokens, _ in sequences[0]))
        shape = shape._replace(length=length, sequences_per_device=1)
    shape = shape._replace(images=Budget.of(sequences, shape.images.sight)) if shape.images else shape
    counts = (sum(int(np.count_nonzero(trained)) for _, trained in examples) for examples in sequences)
    return sequences, shape._replace(targets=max(1, *counts))


def segments_of(sequences: Sequences, length: int) -> np.ndarray:
    """For each token, the number of its example in its sequence. Examples count from 1, and padding is 0."""
    segments = np.zeros((len(sequences), length), np.int32)
    for own, examples in zip(segments, sequences, strict=True):
        numbers = np.repeat(np.arange(1, len(examples) + 1), [len(tokens) for tokens, _ in examples])
        own[: len(numbers)] = numbers
    return segments


def collate(sequences: Sequences, shape: BatchShape) -> Arrays:
    """What the language model reads. All are int32 [sequences, length], but for `targets` and `shares`.

    tokens, positions, segments: positions count from 0 in each example.
    order: the places of each part of a sequence, those that predict a trained token first.
    targets [sequences, parts × shape.targets]: what those first places predict, or NO_TARGET.
    shares, float32: for each token, the share of its example's tokens that are trained.
    With images, their arrays are there too, under names that begin with "image/".
    """
    tokens, positions = np.zeros((2, len(sequences), shape.length), np.int32)
    following, shares = np.full_like(tokens, NO_TARGET), np.zeros(tokens.shape, np.float32)
    for index, examples in enumerate(sequences):
        start = 0
        for ids, trained in examples:
            end = start + len(ids)
            tokens[index, start:end], positions[index, start:end] = ids, range(len(ids))
            following[index, start : end - 1] = np.where(trained[1:], ids[1:], NO_TARGET)
            shares[index, start:end] = np.count_nonzero(trained[1:]) / len(ids)
            start = end
    following = following.reshape(len(sequences) * shape.parts, -1)
    order = np.argsort(following == NO_TARGET, axis=1, kind="stable").astype(np.int32)
    return {
        "tokens": tokens,
        "positions": positions,
        "segments": segments_of(sequences, shape.length),
        "order": order.reshape(tokens.shape),
        "targets": np.take_along_axis(following, order[:, : shape.targets], axis=1).reshape(len(sequences), -1),
        "shares": shares,
    } | (shape.images.sight.collate(sequences, shape.length, shape.images) if shape.images else {})
