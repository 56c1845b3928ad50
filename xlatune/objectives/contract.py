"""What the loop may ask of an objective. An objective knows no device, and a backend knows no objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from xlatune.data.build import Data, DataRequest, build_data, build_evaluation
from xlatune.data.collate import Arrays, BatchShape, MicroBatch, Sequences, collate, segments_of
from xlatune.data.encoder import Encoder
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.task import Task
from xlatune.data.tokenize import ModelLimits
from xlatune.data.types import Example, Reading
from xlatune.errors import UserError
from xlatune.model.forward import Batch, Forward

# It is traced once on XLA, so it keeps static shapes and reads no value back.
BatchFunction = Callable[[Forward, Batch], dict[str, Tensor]]
LogProbs = Callable[[Examples], np.ndarray]  # each one's, under the model as it is now
REFERENCE_SCORE = "reference"  # the value that holds an example's log-probability under the reference


class Objective(ABC):
    """What a record means and what the loss is. It is pickled for worker processes."""

    name: str  # part of a run's identity. The class's own, unless it sets another
    metrics: tuple[str, ...] = ()  # the sums beside the loss. Each is logged, divided by the normaliser
    encoder = Encoder
    token_arrays: tuple[str, ...] = ()  # of the examples, that a batch carries
    example_values: tuple[str, ...] = ()
    needs_forward = False  # for its `constants`. A step's batches then wait for the step before
    needs_reference = False  # the run then scores `referred_to` before its first step
    compares_with_start = False  # for `xlatune eval`, a given adapter is part of the base
    form: Any = None  # what its step is compiled for, of the settings that are otherwise tensors
    keeps_first_weights = False  # on the devices, beside the trained ones

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)  # or a changed loss would pass for its parent's

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls()

    @property
    def head(self) -> Task | None:
        """Of the layer that it needs in the output layer's place."""
        return None

    def setup(self, limits: ModelLimits) -> None:  # noqa: B027
        """Before anything else, also in a plan that reads no data."""

    def read(self, request: DataRequest) -> Data:
        """From records to packed sequences."""
        return build_data(request._replace(encoder=self.encoder))

    def read_evaluation(self, request: DataRequest) -> PackedSequences:
        """The sets of eval_dataset_name alone."""
        return build_evaluation(request._replace(encoder=self.encoder))

    def facts(self, reading: Reading) -> dict[str, Any]:
        """For the run's record."""
        return {"encoder_columns": list(self.encoder.columns)} if self.encoder.columns else {}

    @cached_property
    def references(self) -> dict[int, float]:
        """By an example's key."""
        return {}

    def referred_to(self, examples: Examples) -> list[Examples]:
        """All whose log-probability under the reference these examples need."""
        return [examples.members()]

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        """A batch's arrays. Dimension 0 has an entry for each of `sequences`, and the other sizes follow from `shape`.

        Where a backend needs no padding, the sequences come joined into one, and `shape` changes from batch to batch.
        """
        if REFERENCE_SCORE in self.example_values:
            sequences = [list(map(self._with_reference, examples)) for examples in sequences]
        return collate(sequences, shape, self.token_arrays, self.example_values)

    def _with_reference(self, example: Example) -> Example:
        score = self.references.get(example.key) if self.needs_reference else 0.0
        if score is None and REFERENCE_SCORE not in example.values:
            raise UserError(f"{self.name} needs a reference's score. A batch source must give it as a value.")
        return replace(example, values={REFERENCE_SCORE: score or 0.0, **example.values})

    @abstractmethod
    def normaliser(self, examples: Examples) -> float:
        """What the sums over these examples are divided by. They are a whole step's, or a whole evaluation's."""

    def constants(self, examples: Examples, log_probs: LogProbs) -> Mapping[str, float]:
        """Of those same examples. Each becomes a float32 array of every batch, which `filler` must have too."""
        return {}

    @abstractmethod
    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """The "loss" and each of `metrics`, summed over a micro-batch, as float32 scalars. Padding must add 0."""

    def reported(self, means: Mapping[str, float]) -> dict[str, float]:
        """What is logged, of each sum's mean over the steps of a log line, or over an evaluation."""
        return dict(means)

    @property
    def sum_names(self) -> tuple[str, ...]:
        return "loss", *self.metrics

    def checked_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        sums = self.sums(model, batch)
        if sums.keys() != set(self.sum_names) or any(value.dim() for value in sums.values()):
            found = ", ".join(f"{name} {list(value.shape)}" for name, value in sums.items())
            raise UserError(f"{self.name}: sums must give a scalar for each of {self.sum_names}, and gave {found}.")
        return sums

    def micro_batch(
        self, sequences: Sequences, shape: BatchShape, dropout_seeds: list[int], constants: Mapping[str, float] = {}
    ) -> MicroBatch:
        arrays = {name: np.full(len(sequences), value, np.float32) for name, value in constants.items()}
        packing = segments_of(sequences, shape.length)
        return MicroBatch(self.collate(sequences, shape) | arrays, packing, np.array(dropout_seeds, np.int32))

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        """One device's, of made-up tokens, to trace a step or to try a kernel on. It is the spec of every batch."""
        positions, count = np.arange(shape.length // group_size, dtype=np.int32), shape.sequences_per_device
        arrays = dict.fromkeys(self.token_arrays, np.ones(len(positions)))
        example = Example(positions % 97, positions > 0, arrays, dict.fromkeys(self.example_values, 1.0))
        return self.micro_batch([[example] * group_size] * count, shape, [0] * count, constants)
