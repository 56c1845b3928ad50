"""What a loaded model makes of each example by itself: for an interval, a reference or a metric of the user's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from xlatune.backends.contract import Backend
from xlatune.config import RunConfig
from xlatune.data.collate import Arrays, BatchShape, MicroBatch, Sequences, collate, segments_of, shape_of, unpadded
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import filled_up
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.contract import BatchFunction
from xlatune.utils.workers import ahead

Reduce = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # of an example's targets, their logs and the argmax


class Scores(NamedTuple):
    """An entry for each example, in the order of `data.examples`."""

    loss: np.ndarray  # summed over its trained tokens
    hits: np.ndarray  # those that are the most likely token
    tokens: np.ndarray


class Prediction(NamedTuple):
    tokens: np.ndarray
    loss_mask: np.ndarray
    argmax: np.ndarray  # after each token but the last


def _predict(shares_prefixes: bool, temperature: float, model: Forward, batch: Batch) -> dict[str, Tensor]:
    hidden = model.hidden_sharing_prefixes(batch) if shares_prefixes else model.hidden(batch)
    logs, argmax = model.predict(hidden, batch, temperature)
    return {"targets": batch["targets"].clone(), "logs": logs, "argmax": argmax}


@dataclass(frozen=True)
class Scorer:
    backend: Backend
    config: RunConfig
    why_unpacked: str | None
    temperature: float = 1.0
    meanwhile: Callable[[], None] = lambda: None  # once a device has all its work, and before that is waited for

    @property
    def micro_batch_size(self) -> int:
        return self.config.eval_batch_size * self.backend.mesh.batch_shards

    def own_sequences(self, shape: BatchShape) -> list[int]:
        """Of a micro-batch, those that this process feeds."""
        mesh, size = self.backend.mesh, shape.sequences_per_device
        return sorted({sequence for device in self.backend.devices for sequence in mesh.sequences(device, size)})

    def packed(self, examples: Examples, groups: np.ndarray | None = None) -> PackedSequences:
        """No step depends on sequences that are only scored, so they are packed wherever the model allows it."""
        length = self.config.max_length if self.why_unpacked else self.config.sequence_length
        return PackedSequences(examples, length, not self.why_unpacked, groups=groups)

    def shape_for(self, sets: Sequence[PackedSequences]) -> BatchShape:
        return max(shape_of(data, self.config.eval_batch_size, self.backend.mesh.context) for data in set(sets))

    def micro_batches(self, data: PackedSequences) -> list[np.ndarray]:
        return list(filled_up(range(len(data)), self.micro_batch_size))

    def scores(self, data: PackedSequences) -> Scores:
        def summed(targets: np.ndarray, logs: np.ndarray, argmax: np.ndarray) -> list[float]:
            return [-float(logs.sum(dtype=np.float64)), int((targets == argmax).sum()), len(targets)]

        found = self._by_example(data, self.micro_batches(data), self.shape_for([data]), summed)
        return Scores(*np.array([found[member] for member in range(len(data.examples))]).T)

    def predictions(self, data: PackedSequences) -> list[Prediction]:
        shape, steps = self._for_any_targets(data), self.micro_batches(data)
        found = self._by_example(data, steps, shape, lambda targets, logs, argmax: argmax.tolist(), is_whole=True)
        return [Prediction(one.tokens, one.loss_mask, np.array(found[at])) for at, one in enumerate(data.examples)]

    def log_probs(self, examples: Examples) -> np.ndarray:
        data = self.packed(examples)
        found = self.log_probs_in(data, self.micro_batches(data), self._for_any_targets(data))
        return np.array([found[member] for member in range(len(examples))])

    def log_probs_in(self, data: PackedSequences, steps: Sequence[np.ndarray], shape: BatchShape) -> dict[int, float]:
        """Of the examples in these micro-batches, by their numbers."""
        return self._by_example(
            data, steps, shape, lambda targets, logs, argmax: float(logs.sum(dtype=np.float64)), shares_prefixes=True
        )

    def token_log_probs(self, data: PackedSequences, steps: Sequence[np.ndarray], shape: BatchShape) -> list[Any]:
        """For each example, those of its trained tokens."""
        found = self._by_example(data, steps, shape, lambda _, logs, argmax: logs.tolist(), shares_prefixes=True)
        return [found[member] for member in range(len(data.examples))]

    def own_results(
        self,
        name: str,
        function: BatchFunction,
        data: PackedSequences,
        steps: Sequence[np.ndarray],
        shape: BatchShape,
        arrays_of: Callable[[Sequences, BatchShape], Arrays] = collate,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each of this process's examples by its number, with the "values" that `function` gives for its targets."""
        backend, own = self.backend, self.own_sequences(shape)

        def put(numbers: np.ndarray) -> Any:
            sequences, fitted = unpadded([list(data.examples_in([n])) for n in numbers[own]], shape, backend.padding)
            packing, seeds = segments_of(sequences, fitted.length), np.zeros(len(own), np.int32)
            return backend.put(MicroBatch(arrays_of(sequences, fitted), packing, seeds))

        def with_targets(model: Forward, batch: Batch) -> dict[str, Tensor]:
            return function(model, batch) | {"targets": batch["targets"].clone()}

        results = backend.infer(
            f"{name} ({shape.sequences_per_device} × {shape.length})", with_targets, ahead(put, steps)
        )
        for numbers, result in zip(steps, results, strict=True):
            members, values = data.members_of(numbers[own]), result["values"][result["targets"] >= 0].float().numpy()
            yield from zip(
                members.tolist(), np.split(values, np.cumsum(data.examples.table["trained"][members])), strict=False
            )

    def _for_any_targets(self, data: PackedSequences) -> BatchShape:
        return self.shape_for([data])._replace(targets=data.length // self.backend.mesh.context)

    def _by_example(
        self,
        data: PackedSequences,
        steps: Sequence[np.ndarray],
        shape: BatchShape,
        reduce: Reduce,
        is_whole: bool = False,
        shares_prefixes: bool = False,
    ) -> dict[int, Any]:
        """`is_whole` makes every token but an example's first a target. All processes get all that `reduce` gives."""
        backend, own = self.backend, self.own_sequences(shape)

        def put(numbers: np.ndarray) -> Any:
            whole = [list(data.examples_in([number])) for number in numbers[own]]
            if is_whole:
                whole = [[replace(one, loss_mask=np.arange(len(one.tokens)) > 0) for one in row] for row in whole]
            sequences, fitted = unpadded(whole, shape, backend.padding)
            packing, seeds = segments_of(sequences, fitted.length), np.zeros(len(own), np.int32)
            return backend.put(MicroBatch(collate(sequences, fitted), packing, seeds))

        def split(numbers: np.ndarray, result: dict[str, Tensor]) -> Iterator[tuple[int, Any]]:
            """Targets keep the order of their tokens."""
            members = data.members_of(numbers[own])
            table = data.examples.table[members]
            edges = np.cumsum(table["length"] - 1 if is_whole else table["trained"])
            arrays = (result[name][result["targets"] >= 0].numpy() for name in ("targets", "logs", "argmax"))
            parts = zip(*(np.split(array, edges)[:-1] for array in arrays), strict=True)
            return ((member, reduce(*part)) for member, part in zip(members.tolist(), parts, strict=True))

        def batches() -> Iterator[Any]:
            yield from ahead(put, steps)
            self.meanwhile()

        size = shape.sequences_per_device * backend.mesh.batch_shards
        at = f", temperature {self.temperature}" * (self.temperature != 1)
        name = f"score ({size} × {shape.length}, {shape.targets} targets{at})"
        found: dict[int, Any] = {}
        results = backend.infer(name, partial(_predict, shares_prefixes, self.temperature), batches())
        for numbers, result in zip(steps, results, strict=True):
            for part in backend.process_group.gather(list(split(numbers, result))):
                found.update(part)
        return found
