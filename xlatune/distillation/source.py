"""The batch source of distillation: each step's answers, the data's or the student's, with the teacher's states.

A step's number tells its records, which of them the student answers, and the draws. So there is no state to save.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
from upath import UPath

from xlatune.backends.contract import Job
from xlatune.config import DistillationConfig, RunConfig
from xlatune.data.collate import BatchShape
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import evenly
from xlatune.data.types import Example
from xlatune.distillation import first_pass, matching
from xlatune.distillation.store import StoredStates
from xlatune.distillation.teacher import Teacher
from xlatune.errors import UserError
from xlatune.generation.generator import Generator
from xlatune.generation.sampling import Sampling
from xlatune.generation.sizing import Extent
from xlatune.model.checks.capabilities import capabilities_of, limits_of
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.meta_model import MetaModel
from xlatune.objectives.distillation import IS_OWN, Distillation
from xlatune.rollouts.log_probs import packed
from xlatune.rollouts.sampler import EVALUATION
from xlatune.training.batch_source import Before, DatasetSource
from xlatune.training.engine import Engine
from xlatune.training.setup import Setup

_MICRO_BATCH_TOKENS = 4096  # on a device. More is no faster
_FULLNESS = 0.9  # of a step's sequences, about


class Taught(DatasetSource):
    name, unit, may_be_empty, needs_room_beside = "distillation", "answers", True, True
    config: DistillationConfig

    def arrange(self, setup: Setup) -> None:
        super().arrange(setup)
        self._objective, self.needs_forward = cast(Distillation, setup.objective), self.config.lmbda > 0
        self.loads_a_model_first = not self.needs_forward
        self._stored: StoredStates | None = None
        self._generator: Generator | None = None
        self._figures: dict[str, float] = {}

    # What the run is, before a model is loaded.

    @cached_property
    def _teacher(self) -> Teacher:
        setup = self._setup
        teacher = Teacher(self.config, setup.placement, setup.inputs.reference_files, setup.files.config_only)
        self._objective.width = teacher.width
        return teacher

    @cached_property
    def _shared(self) -> matching.Shared:
        """A plan may have no data, and no tokenizer."""
        rows, data = limits_of(self._setup.files).vocabulary, self._setup.data_if_read
        if not data:
            return matching.Shared(min(rows, self._teacher.rows), [])
        rows = max([rows, *(token + 1 for token in data.new_tokens)])
        used = {*data.added_tokens, *data.end_tokens}
        return matching.shared_tokens(self._teacher, data.tokenizer, rows, used, self.config)

    @cached_property
    def _may_pack(self) -> bool:
        return not (self._setup.why_unpacked or capabilities_of(self._teacher.pair.files).why_unpacked)

    def check(self) -> None:
        config, data, shared = self.config, self.data, self._shared
        matching.check_prompts(self._teacher, data.tokenizer, data.has_chats, config)
        matching.tell_of_stops(shared, {*data.end_tokens, *limits_of(self._setup.files).stop_tokens}, data.tokenizer)
        if config.lmbda and (why := caching_of(self._setup.files).why_not):
            raise UserError(f"This student cannot sample on the training device, as {why}. Set lmbda=0.")
        if 0 < config.lmbda < 1 and not any(
            _answer_start(one) > 1 for one in itertools.islice(data.train.examples, 100)
        ):
            raise UserError("The data is plain text, with no prompts for the student to answer. Set lmbda=0.")

    @property
    def stop_tokens(self) -> Sequence[int]:
        return self._shared.stop_tokens

    def complete(self, meta_model: MetaModel) -> None:
        meta_model.add_teacher_head(self._teacher.head(self._shared.vocabulary))

    def fingerprint_of_models(self) -> str:
        return self._teacher.fingerprint

    def other_jobs(self, shape: BatchShape) -> list[Job]:
        return [self._teacher.job(shape)]

    @property
    def beside_bytes(self) -> int:
        return self._teacher.nbytes if self.config.lmbda else 0

    def advice(self, total: int) -> str | None:
        return None

    def micro_batched(self, config: RunConfig) -> RunConfig:
        """Nearly every step of the data's answers fits the first micro-batch. The others are there for the rest."""
        size = config.per_device_train_batch_size
        if config.auto_fit:
            size = max(1, min(size, _MICRO_BATCH_TOKENS // config.max_length))
        if config.auto_fit and config.packing and self._may_pack and self.data and not self.config.lmbda:
            lengths = self.data.as_read.table["length"]
            tokens = self.global_batch * lengths.mean() + 2 * math.sqrt(self.global_batch) * lengths.std()
            size = min(size, math.ceil(tokens / (_FULLNESS * config.max_length * self._devices)))
        count = math.ceil(self.global_batch / (size * self._devices))
        return replace(config, per_device_train_batch_size=size, gradient_accumulation_steps=count)

    def shape(self, sequences_per_device: int, parts: int) -> BatchShape:
        length = self.config.max_length
        return BatchShape(length, length // parts, length, sequences_per_device, parts)

    def eval_shape(self, sequences_per_device: int, parts: int) -> None:
        return None

    def generation(self) -> tuple[Extent, Sampling] | None:
        config, data, new = self.config, self._setup.data_if_read, self.config.max_completion_length
        if not config.lmbda:
            return None
        sets = [one.examples.table for one in (data.train, data.eval) if one] if data else []
        longest = max((int(one["length"].max()) for one in sets), default=max(1, config.max_length - new))
        sampling = Sampling(
            new,
            temperature=config.temperature,
            top_k=config.top_k or 0,
            top_p=config.top_p,
            min_p=config.min_p or 0.0,
            repetition_penalty=config.repetition_penalty,
            seed=config.seed,
        )
        return Extent(math.ceil(config.lmbda * self.global_batch), longest, new, 1), sampling

    # While it runs.

    def before_loading(self, engine: Engine, run: Before | None) -> str | None:
        if self.config.lmbda:
            return None
        shape, backend = engine.job.train_shape, engine.backend
        if not run:
            with self._teacher.loaded(backend, shape):
                batches = (
                    self._packed(list(one), engine) for one in self._evaluated(self.data.eval or self.data.train)
                )
                self._objective.states = {k: v for data in batches for k, v in self._states(data, engine).items()}
            return None
        self._objective.states = self._stored = StoredStates(run.output, self._teacher.fingerprint, self._teacher.width)
        known = [*self.known_examples(run.steps), *([self.data.eval.examples] if self.data.eval else [])]
        sets = [PackedSequences(one, shape.length, self._may_pack) for one in known]
        return first_pass.fill(self._stored, self._teacher, backend, sets, shape, run)

    def after_finishing(self, output: UPath) -> None:
        if self._stored is not None:
            self._stored.remove()

    def using(self, engine: Engine) -> AbstractContextManager[None]:
        return self._teacher.loaded(engine.backend, engine.job.train_shape) if self.config.lmbda else nullcontext()

    def steps(self, engine: Engine, done: int) -> Iterator[PackedSequences]:
        for step, data in enumerate(super().steps(engine, done), done):
            taught = self._taught(data.examples, step * self.global_batch, step, engine)
            own = [np.count_nonzero(one.loss_mask) for one in taught.examples if one.values.get(IS_OWN)]
            self._figures = {"completions/mean_length": float(np.mean(own))} if own else {}
            yield taught

    def metrics(self) -> dict[str, float]:
        return self._figures

    def _taught(self, examples: Examples, place: int, key: int, engine: Engine) -> PackedSequences:
        """`place` is the first one's among all that the run takes, and `key` decides the draws."""
        listed = list(examples)
        if not self.config.lmbda:
            return self._packed(listed, engine)
        counts = np.floor(np.arange(place, place + len(listed) + 1) * self.config.lmbda + 1e-9)
        starts = {at: _answer_start(listed[at]) for at in np.flatnonzero(np.diff(counts)).tolist()}
        prompts = {at: listed[at].tokens[:start].tolist() for at, start in starts.items()}
        generation = self.generation()
        assert generation
        answers = self._sampler(engine).generate(list(prompts.values()), generation[1], None, key)
        for (at, prompt), answer in zip(prompts.items(), answers, strict=True):
            listed[at] = self._example(prompt, answer)
        self._objective.states = self._states(data := self._packed(listed, engine), engine)
        return data

    def _sampler(self, engine: Engine) -> Generator:
        if not self._generator:
            self._generator = generator = engine.generator()
            generator.positions = min(generator.positions or self.config.max_length, self.config.max_length - 1)
            if not engine.backend.room().shrinks and (generation := self.generation()):
                generator.prepare(generation[0])
        return self._generator

    def _example(self, prompt: list[int], answer: list[int]) -> Example:
        """A token that the teacher lacks ends it. What stands in for that is last, so no state depends on it."""
        strange = next((at for at, token in enumerate(answer) if token >= self._shared.vocabulary), None)
        tokens = np.array(prompt + (answer if strange is None else [*answer[:strange], 0]), np.int32)
        return Example(tokens, np.arange(len(tokens)) >= len(prompt), values={IS_OWN: 1.0})

    def _packed(self, examples: Sequence[Example], engine: Engine) -> PackedSequences:
        return packed(examples, engine, self._may_pack)

    def _micro_batches(self, data: PackedSequences, engine: Engine) -> list[np.ndarray]:
        """As a step has them, so that each process gets the states of its own sequences."""
        return list(evenly(len(data), engine.job.train_shape.sequences_per_device, engine.backend.mesh.batch_shards))

    def _states(self, data: PackedSequences, engine: Engine) -> dict[int, np.ndarray]:
        return self._teacher.states(data, self._micro_batches(data, engine), engine.job.train_shape)

    def _evaluated(self, data: PackedSequences, name: str | None = None) -> Iterator[Examples]:
        """A step's worth at a time, and no two sets together."""
        for own, numbers in (data.sets or {"": range(len(data))}).items():
            for start in range(0, len(numbers), self.global_batch) if name in (None, own) else ():
                yield data.examples_in(numbers[start : start + self.global_batch])

    def _figure_names(self) -> list[str]:
        return [*self._objective.sum_names, "kl"]

    def evaluate(self, engine: Engine, data: PackedSequences) -> dict[str, float]:
        """The student answers its share here too, with the same draws each time."""
        objective, totals, place = self._objective, dict[str, np.ndarray](), 0
        for name in data.sets or [""]:
            for examples in self._evaluated(data, name):
                taught, place = self._taught(examples, place, EVALUATION, engine), place + len(examples)
                constants, shape = {"beta": self.config.beta}, engine.job.train_shape
                batches = (engine.put(taught, own, shape, constants) for own in self._micro_batches(taught, engine))
                found = engine.backend.infer("evaluate", objective.held_out_sums, batches)
                sums = [sum(one[key].item() for one in found) for key in self._figure_names()]
                for prefix in ("eval", *[f"eval_{name}"] * bool(name)):
                    totals[prefix] = totals.get(prefix, 0) + np.array([objective.normaliser(taught.examples), *sums])
        return {
            f"{prefix}_{key}": float(total / own[0])
            for prefix, own in sorted(totals.items())
            for key, total in zip(self._figure_names(), own[1:], strict=True)
        }


def _answer_start(example: Example) -> int:
    """Of its last answer. A prompt alone has its end."""
    starts = np.flatnonzero(np.diff(example.loss_mask.astype(int), prepend=0) > 0)
    return int(starts[-1]) if len(starts) else len(example.tokens)
