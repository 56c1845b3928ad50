"""From the examples of packed sequences to the arrays of one micro-batch."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from xlatune.data.images.budget import Budget
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Example
from xlatune.errors import UserError

NO_TARGET = -1
NAMES = ("tokens", "positions", "segments", "order", "targets", "shares", "counts", "examples")  # of `collate`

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
    lengths = packed.examples.member_lengths()
    longest, most = int(lengths.max()), int(np.diff(packed.edges).max()) * lengths.shape[1]
    return BatchShape(packed.length, targets, longest, sequences_per_device, parts, most, packed.image_budget)


def unpadded(sequences: Sequences, shape: BatchShape, padding: Padding) -> tuple[Sequences, BatchShape]:
    """With only the padding that is asked for. No array is empty, since an idle device joins every collective too."""
    if padding == "all":
        return sequences, shape
    if padding == "none":
        sequences = [[example for examples in sequences for example in examples]]
        length = max(1, sum(len(tokens) for tokens, _ in sequences[0]))
        shape = shape._replace(length=length, sequences_per_device=1)
    shape = shape._replace(images=Budget.of(sequences, shape.images.vision_config)) if shape.images else shape
    counts = (sum(int(np.count_nonzero(trained)) for _, trained in examples) for examples in sequences)
    return sequences, shape._replace(targets=max(1, *counts))


def segments_of(sequences: Sequences, length: int) -> np.ndarray:
    """For each token, the number of its example in its sequence. Examples count from 1, and padding is 0."""
    segments = np.zeros((len(sequences), length), np.int32)
    for own, examples in zip(segments, sequences, strict=True):
        numbers = np.repeat(np.arange(1, len(examples) + 1), [len(tokens) for tokens, _ in examples])
        own[: len(numbers)] = numbers
    return segments


def collate(sequences: Sequences, shape: BatchShape, arrays: Sequence[str] = (), values: Sequence[str] = ()) -> Arrays:
    """What the language model reads, and the examples' own `arrays` and `values`. Each has an entry a sequence.

    tokens, positions, segments [length]: positions count from 0 in each example.
    order [length]: the positions of each part of a sequence, those that predict a trained token first.
    targets [parts × shape.targets]: what those first positions predict, or NO_TARGET.
    shares [length], float32: for each token, the share of its example's tokens that are trained.
    Each of `arrays`, float32, like targets: its entry for that target, or 0.
    Each of `values` [shape.examples], float32: that of each example, or 0. With them come counts, each example's
    number of targets, and examples, each target's example or -1.
    With images, their arrays are there too, under names that begin with "image/".
    """
    size, most = (len(sequences), shape.length), max(shape.examples, *map(len, sequences))
    tokens, positions, shares = np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros(size, np.float32)
    by_token: Arrays = {name: np.full(size, NO_TARGET, np.int32) for name in ("targets", *["examples"] * bool(values))}
    by_token |= {name: np.zeros(size, np.float32) for name in arrays}
    by_example = {name: np.zeros((len(sequences), most), np.float32) for name in (*values, *["counts"] * bool(values))}
    for row, examples in enumerate(sequences):
        start = 0
        for number, example in enumerate(examples):
            end, is_target = start + len(example.tokens), np.asarray(example.loss_mask[1:], bool)
            own = {"targets": example.tokens, "examples": np.full(end - start, number), "counts": is_target.sum()}
            own = {**example.arrays, **example.values, **own}
            if missing := [name for name in (*arrays, *values) if name not in own]:
                raise UserError(f"The objective needs {missing[0]}, and an example lacks it.")
            tokens[row, start:end], positions[row, start:end] = example.tokens, range(end - start)
            shares[row, start:end] = own["counts"] / (end - start)
            for name, array in by_token.items():
                array[row, start : end - 1][is_target] = np.asarray(own[name])[1:][is_target]
            for name, array in by_example.items():
                array[row, number] = own[name]
            start = end
    parts = len(sequences) * shape.parts, -1
    order = np.argsort(by_token["targets"].reshape(parts) == NO_TARGET, axis=1, kind="stable").astype(np.int32)
    batch = {"tokens": tokens, "positions": positions, "segments": segments_of(sequences, shape.length)}
    batch |= {"order": order.reshape(size), "shares": shares} | by_example
    for name, array in by_token.items():
        batch[name] = np.take_along_axis(array.reshape(parts), order[:, : shape.targets], 1).reshape(len(sequences), -1)
    return batch | (shape.images.vision_config.collate(sequences, shape.length, shape.images) if shape.images else {})
