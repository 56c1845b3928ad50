"""What each step trains on. A data set is one such source, and the model's own answers can be another."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from upath import UPath

from xlatune.backends.contract import Job
from xlatune.config import RunConfig
from xlatune.config.functions import FUNCTIONS, Function, for_each
from xlatune.data import sampler
from xlatune.data.build import Data
from xlatune.data.collate import BatchShape, shape_of
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Example
from xlatune.distributed.signals import Stopper
from xlatune.errors import UserError
from xlatune.generation.sampling import Sampling
from xlatune.generation.sizing import Extent
from xlatune.metrics.hooks import Followed
from xlatune.model.meta_model import MetaModel
from xlatune.training.engine import Engine
from xlatune.training.evaluation import metrics_on
from xlatune.training.schedule import few_steps

if TYPE_CHECKING:
    from xlatune.training.setup import Setup


class Before(NamedTuple):
    """What is known of a run before its model is loaded."""

    steps: int
    output: UPath
    reserved: int  # bytes of its disk, for the checkpoints and the result
    stopper: Stopper


class BatchSource(ABC):
    """Every process has one, and all must give the same steps. It is pickled for worker processes."""

    name: str  # part of a run's identity. The class's own, unless it sets another
    needs_forward = True  # so a step is asked for only after the one before, and not ahead of it
    unit = "sequences"  # that the global batch counts
    may_be_empty = False  # a step, which is then an update by a gradient of 0
    needs_room_beside = False  # the models of `beside_bytes` cannot do without the devices
    loads_a_model_first = False  # in `before_loading`
    may_log_more = False  # than `eval_names`
    logs: Sequence[str] = ()  # the files that it writes into the run's folder

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def setup(self, data: Data, config: RunConfig, global_batch: int) -> None:
        """Before anything else. A step may have up to `global_batch` sequences."""
        self.data, self.config, self.global_batch = data, config, global_batch

    @property
    def examples_per_step(self) -> int:
        """At most."""
        return self.global_batch

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data.train.examples) / self.examples_per_step)

    def shape(self, sequences_per_device: int, parts: int) -> BatchShape:
        """One that holds every step's micro-batches."""
        own = shape_of(self.data.train, sequences_per_device, parts)
        return own._replace(targets=own.length // parts, longest_example=own.length, examples=self.examples_per_step)

    @abstractmethod
    def steps(self, engine: Engine, done: int) -> Iterator[PackedSequences]:
        """Those after the first `done`, without end."""

    def state(self) -> Any:
        """All that `steps` needs to go on after the step that it has just yielded, as JSON values."""
        return None

    def load_state(self, state: Any) -> None:  # noqa: B027
        """Before `steps`, in a run that resumes."""

    def known_examples(self, steps: int) -> list[Examples]:
        """Of a run of that many steps, those that a reference can score beforehand."""
        return []

    def pack(self, examples: Sequence[Example], engine: Engine) -> PackedSequences:
        length, longest = self.data.train.length, max((len(example.tokens) for example in examples), default=0)
        if not 0 < longest <= length or len(examples) > self.examples_per_step:
            raise UserError(
                f"{self.name} gave a step of {len(examples)} example(s), the longest of {longest:,} tokens. "
                f"A step has from 1 to {self.examples_per_step}, which examples_per_step says, of up to {length:,}."
            )
        for number, example in enumerate(examples, 1):
            example.check(f"{self.name}, example {number}")
        is_packed = self.config.packing and not engine.meta_model.why_unpacked
        return PackedSequences(Examples.of(examples), length, is_packed)

    # The rest is for xlatune's own sources.

    def arrange(self, setup: Setup) -> None:
        """A plan may have no data."""
        self._devices, self._setup = setup.placement.mesh.batch_shards, setup
        self.setup(cast(Data, setup.data_if_read), setup.config, setup.config.step_size(self._devices))

    def check(self) -> None:  # noqa: B027
        """Before a model is loaded, in a run or an evaluation."""

    def advice(self, total: int) -> str | None:
        """On the settings of a run of that many steps."""
        return few_steps(self.config, len(self.data.train.examples), self._devices, total)

    def micro_batched(self, config: RunConfig) -> RunConfig:
        """With batch sizes that count packed sequences."""
        return config

    def eval_shape(self, sequences_per_device: int, parts: int) -> BatchShape | None:
        return shape_of(self.data.eval, sequences_per_device, parts) if self.data.eval else None

    def generation(self) -> tuple[Extent, Sampling] | None:
        """What it samples at a time, if that is known beforehand."""
        return None

    def fingerprints(self) -> dict[str, str | None]:
        """Of the user's functions that decide the result, by their names."""
        config, functions = self.config, list[Function]()
        for name in FUNCTIONS:
            for_each(functions.append, getattr(config, name, None))
        idle = [one for one in config.metric_funcs or () if not config.criterion.name.endswith(one.name)]
        return {one.name: one.digest for one in functions if not any(one is other for other in idle) and one.digest}

    @property
    def beside_bytes(self) -> int:
        """Of other models, which it would like to shard over the devices too."""
        return 0

    @property
    def stop_tokens(self) -> Sequence[int]:
        """That it teaches the model, beside those of the data."""
        return ()

    def complete(self, meta_model: MetaModel) -> None:  # noqa: B027
        """Give a new one what the objective needs beside it."""

    def fingerprint_of_models(self) -> str | None:
        """Of the others that decide the result."""
        return None

    def other_jobs(self, shape: BatchShape) -> list[Job]:
        """For a plan: of the models that it evaluates on a step's batches."""
        return []

    def before_loading(self, engine: Engine, run: Before | None) -> str | None:
        """Work for which the devices must be empty. Returns why it stopped early. With no `run`, it only evaluates."""
        return None

    def after_finishing(self, output: UPath) -> None:  # noqa: B027
        """In the first process, once the result is written."""

    def using(self, engine: Engine) -> AbstractContextManager[None]:
        """Around all steps and evaluations on a loaded engine."""
        return nullcontext()

    def following(self, run: Followed, output: UPath) -> AbstractContextManager[None]:
        """Around all the steps of an attempt."""
        return nullcontext()

    def evaluate(self, engine: Engine, data: PackedSequences) -> dict[str, float]:
        return metrics_on(engine, data)

    def eval_names(self) -> list[str]:
        """Of the figures that `evaluate` may give."""
        prefixes = ["eval", *(f"eval_{name}" for name in self.data.eval_sets)]
        return [f"{prefix}_{name}" for prefix in prefixes for name in self._figure_names()]

    def _figure_names(self) -> Iterable[str]:
        objective = self._setup.objective
        return objective.reported(dict.fromkeys(objective.sum_names, 1.0))

    def metrics(self) -> dict[str, float]:
        """Of the step that it has just yielded. A log line has their means, and the latest of a whole number."""
        return {}

    def flush(self) -> None:  # noqa: B027
        """Before a checkpoint."""

    def look_at_result(self, engine: Engine, step: int, use_its_weights: Callable[[], None]) -> None:  # noqa: B027
        """Of a run that has ended with the weights of that step."""

    def facts_of_evaluation(self) -> dict[str, Any]:
        """For run.json: what it saw there."""
        return {}

    def facts(self) -> dict[str, Any]:
        """For run.json, at the end of an attempt."""
        return {}


class DatasetSource(BatchSource):
    """Its place in the data follows from the step, so it has no state."""

    name, needs_forward = "dataset", False

    @property
    def steps_per_epoch(self) -> int:
        return sampler.steps_per_epoch(self.data.train, self.global_batch, self.config.dataloader_drop_last)

    def shape(self, sequences_per_device: int, parts: int) -> BatchShape:
        return shape_of(self.data.train, sequences_per_device, parts)

    def steps(self, engine: Engine, done: int) -> Iterator[PackedSequences]:
        return (self.data.train.subset(numbers[numbers != sampler.EMPTY]) for numbers in self._numbers(done))

    def known_examples(self, steps: int) -> list[Examples]:
        if steps > self.steps_per_epoch:
            return [self.data.train.examples]
        return [self.data.train.examples_in(np.sort(np.concatenate(list(itertools.islice(self._numbers(0), steps)))))]

    def _numbers(self, done: int) -> Iterator[np.ndarray]:
        seed, drops = sampler.order_seed(self.config), self.config.dataloader_drop_last
        return sampler.steps_from(self.data.train, self.global_batch, seed, done, drops)
