"""What a loaded model makes of each example by itself, for an interval or a metric of the user's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from xlatune.backends.contract import Backend
from xlatune.data import batches
from xlatune.data.sequences import PackedSequences
from xlatune.model.language_model import Batch, Forward
from xlatune.objectives.sft import SFT
from xlatune.training.prefetch import ahead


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

    return Scores(*np.array(_by_example(backend, data, summed, is_whole=False)).T)


def predictions_of(backend: Backend, data: PackedSequences) -> list[Prediction]:
    found = _by_example(backend, data, lambda targets, logs, likeliest: likeliest.tolist(), is_whole=True)
    return [Prediction(*example, np.array(own)) for example, own in zip(data.examples, found, strict=True)]


def _predict(model: Forward, batch: Batch) -> dict[str, Tensor]:
    logs, likeliest = model.predict(model.hidden(batch), batch)
    return {"targets": batch["targets"].clone(), "logs": logs, "likeliest": likeliest}


def _by_example(backend: Backend, data: PackedSequences, reduce: Callable[..., Any], is_whole: bool) -> list[Any]:
    """`is_whole` makes every token but an example's first a target. All processes get all that `reduce` gives."""
    config, mesh = backend.config, backend.mesh
    size = config.per_device_eval_batch_size or config.per_device_train_batch_size
    shape = batches.shape_of(data, size, mesh.context)
    shape = shape._replace(targets=shape.length // shape.parts) if is_whole else shape
    own = sorted({sequence for device in backend.devices for sequence in mesh.sequences(device, size)})
    steps = batches.epoch(data, size * mesh.batch_shards, None)[:, own]

    def put(numbers: np.ndarray) -> Any:
        sequences = [list(data.examples_in([number])) for number in numbers]
        if is_whole:
            sequences = [[(tokens, np.arange(len(tokens)) > 0) for tokens, _ in examples] for examples in sequences]
        return backend.put(SFT().micro_batch(*batches.unpadded(sequences, shape, backend.padding), [0] * len(own)))

    def split(numbers: np.ndarray, result: dict[str, Tensor]) -> Iterator[tuple[int, Any]]:
        """Targets keep the order of their tokens."""
        members = [int(member) for number in numbers if number != batches.EMPTY for member in data.members(number)]
        table = data.examples.table[members]
        edges = np.cumsum(table["length"] - 1 if is_whole else table["trained"])
        arrays = (result[name][result["targets"] >= 0].numpy() for name in ("targets", "logs", "likeliest"))
        parts = zip(*(np.split(array, edges)[:-1] for array in arrays), strict=True)
        return ((member, reduce(*part)) for member, part in zip(members, parts, strict=True))

    results = backend.infer(
        f"{'predict' if is_whole else 'score'} ({shape.targets} targets)", _predict, ahead(put, steps)
    )
    found: dict[int, Any] = {}
    for numbers, result in zip(steps, results, strict=True):
        for part in backend.process_group.gather(list(split(numbers, result))):
            found.update(part)
    return [found[member] for member in range(len(data.examples))]
