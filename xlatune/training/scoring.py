"""What a loaded model makes of each example by itself: for an interval, a reference or a metric of the user's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from xlatune.backends.contract import Backend
from xlatune.config import SFTConfig
from xlatune.data import batches
from xlatune.data.batches import BatchShape, MicroBatch
from xlatune.data.examples import Examples
from xlatune.data.images.shown import WithImages, images_of
from xlatune.data.sequences import PackedSequences
from xlatune.model.language_model import Batch, Forward
from xlatune.utils.ahead import ahead

Reduce = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # of an example's targets, their logs and the likeliest


class Scores(NamedTuple):
    """An entry for each example, in the order of `data.examples`."""

    loss: np.ndarray  # summed over its trained tokens
    hits: np.ndarray  # those that are the likeliest token
    tokens: np.ndarray


class Prediction(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray
    likeliest: np.ndarray  # after each token but the last


def scores_of(backend: Backend, data: PackedSequences) -> Scores:
    def summed(targets: np.ndarray, logs: np.ndarray, likeliest: np.ndarray) -> list[float]:
        return [-float(logs.sum(dtype=np.float64)), int((targets == likeliest).sum()), len(targets)]

    found = _by_example(backend, data, micro_batches(backend, data), shape_for(backend, [data]), summed)
    return Scores(*np.array([found[member] for member in range(len(data.examples))]).T)


def predictions_of(backend: Backend, data: PackedSequences) -> list[Prediction]:
    shape, steps = _for_any_targets(shape_for(backend, [data])), micro_batches(backend, data)
    found = _by_example(backend, data, steps, shape, lambda targets, logs, likeliest: likeliest.tolist(), is_whole=True)
    return [Prediction(*example, np.array(found[member])) for member, example in enumerate(data.examples)]


def log_probs_in(
    backend: Backend, data: PackedSequences, steps: Sequence[np.ndarray], shape: BatchShape
) -> dict[int, float]:
    """Of the examples in these micro-batches, by their numbers."""

    def summed(targets: np.ndarray, logs: np.ndarray, likeliest: np.ndarray) -> float:
        return float(logs.sum(dtype=np.float64))

    return _by_example(backend, data, steps, shape, summed, shares_prefixes=True)


def log_probs_of(backend: Backend, why_unpacked: str | None, examples: Examples) -> np.ndarray:
    """In one shape, whatever the examples."""
    data = packed(examples, *layout_for(backend.config, why_unpacked))
    found = log_probs_in(backend, data, micro_batches(backend, data), _for_any_targets(shape_for(backend, [data])))
    return np.array([found[member] for member in range(len(examples))])


def layout_for(config: SFTConfig, why_unpacked: str | None) -> tuple[int, bool]:
    """The length of sequences that are only scored, and whether they are packed. No step depends on them."""
    return (config.max_length, False) if why_unpacked else (config.sequence_length, True)


def packed(examples: Examples, length: int, is_packed: bool, groups: np.ndarray | None = None) -> PackedSequences:
    return PackedSequences(examples, length, is_packed, np.arange(len(examples)), groups)


def shape_for(backend: Backend, sets: Sequence[PackedSequences]) -> BatchShape:
    size = backend.config.per_device_eval_batch_size or backend.config.per_device_train_batch_size
    return max(batches.shape_of(data, size, backend.mesh.context) for data in dict.fromkeys(sets))


def _for_any_targets(shape: BatchShape) -> BatchShape:
    return shape._replace(targets=shape.length // shape.parts)


def micro_batches(backend: Backend, data: PackedSequences) -> list[np.ndarray]:
    size = backend.config.per_device_eval_batch_size or backend.config.per_device_train_batch_size
    return list(batches.epoch(data, size * backend.mesh.batch_shards, None))


def _predict(shares_prefixes: bool, model: Forward, batch: Batch) -> dict[str, Tensor]:
    hidden = model.hidden_sharing_prefixes(batch) if shares_prefixes else model.hidden(batch)
    logs, likeliest = model.predict(hidden, batch)
    return {"targets": batch["targets"].clone(), "logs": logs, "likeliest": likeliest}


def _by_example(
    backend: Backend,
    data: PackedSequences,
    steps: Sequence[np.ndarray],
    shape: BatchShape,
    reduce: Reduce,
    is_whole: bool = False,
    shares_prefixes: bool = False,
) -> dict[int, Any]:
    """`is_whole` makes every token but an example's first a target. All processes get all that `reduce` gives."""
    size = shape.sequences_per_device
    own = sorted({sequence for device in backend.devices for sequence in backend.mesh.sequences(device, size)})

    def put(numbers: np.ndarray) -> Any:
        whole: batches.Sequences = [list(data.examples_in([number])) for number in numbers[own]]
        if is_whole:
            whole = [
                [WithImages.of(one[0], np.arange(len(one[0])) > 0, images_of(one)) for one in row] for row in whole
            ]
        sequences, fitted = batches.unpadded(whole, shape, backend.padding)
        packing, seeds = batches.segments_of(sequences, fitted.length), np.zeros(len(own), np.int32)
        return backend.put(MicroBatch(batches.collate(sequences, fitted), packing, seeds))

    def split(numbers: np.ndarray, result: dict[str, Tensor]) -> Iterator[tuple[int, Any]]:
        """Targets keep the order of their tokens."""
        members = data.members_of(numbers[own])
        table = data.examples.table[members]
        edges = np.cumsum(table["length"] - 1 if is_whole else table["trained"])
        arrays = (result[name][result["targets"] >= 0].numpy() for name in ("targets", "logs", "likeliest"))
        parts = zip(*(np.split(array, edges)[:-1] for array in arrays), strict=True)
        return ((member, reduce(*part)) for member, part in zip(members.tolist(), parts, strict=True))

    name = f"score ({size * backend.mesh.batch_shards} × {shape.length}, {shape.targets} targets)"
    found: dict[int, Any] = {}
    results = backend.infer(name, partial(_predict, shares_prefixes), ahead(put, steps))
    for numbers, result in zip(steps, results, strict=True):
        for part in backend.process_group.gather(list(split(numbers, result))):
            found.update(part)
    return found
