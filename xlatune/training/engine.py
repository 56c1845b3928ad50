"""A model on a backend's devices: to train, to score and to sample, all on one copy of the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from xlatune.backends.contract import Backend, Job, Sliceable, StepMetrics, Update
from xlatune.checkpoint.saver import Saver
from xlatune.data.collate import BatchShape, unpadded
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Example
from xlatune.errors import UserError
from xlatune.generation.generator import Answer, Events
from xlatune.generation.on_device import DeviceGenerator
from xlatune.generation.sampling import Sampling
from xlatune.model.checks.kv_cache import Caching, caching_of
from xlatune.objectives.contract import Objective
from xlatune.optim import NoState
from xlatune.training.scoring import Scorer
from xlatune.utils.seeds import derive_seed

_USUAL_PROMPT = 512  # tokens. Later prompts may be longer than the first, and should compile nothing


class Engine:
    """Every process must call it alike, and each gets the whole result."""

    def __init__(self, backend: Backend, job: Job, tokenizer: Any = None, stop_tokens: Sequence[int] = ()) -> None:
        self.backend, self.job, self.tokenizer, self.stop_tokens = backend, job, tokenizer, list(stop_tokens)
        self.config, self.meta_model, self.objective = job.config, job.meta_model, job.objective
        self.scorer = Scorer(backend, job.config, job.meta_model.why_unpacked)
        self.has_kernels = False  # the backend has chosen them for this job
        self.step = 0  # the last one begun
        self._is_loaded = False

    @classmethod
    def for_inference(cls, backend: Backend, job: Job, tokenizer: Any = None, stop_tokens: Sequence[int] = ()) -> Self:
        """With no room for gradients or an optimizer."""
        config = replace(job.config, gradient_accumulation_steps=1)
        return cls(backend, replace(job, config=config, other_optimizer=NoState(0.0)), tokenizer, stop_tokens)

    def load(self, shape: BatchShape | None = None) -> None:
        """Unless it is loaded. `shape` is that of its batches, if the job did not know it."""
        if self._is_loaded:
            return
        self.job = replace(self.job, train_shape=shape) if shape else self.job
        self.meta_model.load_buffers()
        if not self.has_kernels:
            self.backend.choose_attention(self.job)
        self.backend.load(self.job)
        self.has_kernels = self._is_loaded = True

    def take_over(self, has_the_step: bool) -> None:
        """In place of `load`, from an engine that has the same tensors, and perhaps the same compiled step."""
        if not has_the_step:
            self.backend.forget_programs()
        self.backend.restart(self.job)
        self._is_loaded = True

    def unload(self) -> None:
        self.backend.unload()
        self.has_kernels = self._is_loaded = False

    def use_weights(self, weights: Mapping[str, Sliceable] | None) -> None:
        """In place of the trained ones, or with None their first values. Their moments stay."""
        self.backend.put_weights(replace(self.job, saved=weights))

    def put(
        self,
        data: PackedSequences,
        numbers: np.ndarray,
        shape: BatchShape,
        constants: Mapping[str, float],
        key: tuple[int, int] = (0, 0),
    ) -> Any:
        """The micro-batch of those sequences. `key` is its step and its first sequence's place there, for dropout."""
        own, (step, first) = self.scorer.own_sequences(shape), key
        seeds = [derive_seed(self.config.seed, "dropout", step, first + place) % 2**31 for place in own]
        sequences = [list(data.examples_in([number])) for number in numbers[own]]
        batch = self.objective.micro_batch(*unpadded(sequences, shape, self.backend.padding), seeds, constants)
        return self.backend.put(batch)

    def forward_backward(self, micro_batches: Sequence[Any], update: Update, loss: Objective | None = None) -> None:
        """All calls of a step have one `update`. On XLA they need a gradient_accumulation_steps above 1."""
        self.backend.forward_backward(loss or self.objective, micro_batches, update)

    def optim_step(self, update: Update) -> Any:
        """Returns a ticket for `read`."""
        return self.backend.optim_step(update)

    def train_step(self, micro_batches: Sequence[Any], update: Update) -> Any:
        """The two together, fused where that is faster."""
        return self.backend.train_step(self.objective, micro_batches, update)

    def read(self, tickets: Sequence[Any]) -> list[StepMetrics]:
        return self.backend.read(tickets)

    def log_probs(self, examples: Examples | Sequence[Example]) -> np.ndarray:
        """Of each example's trained tokens, summed. It takes one shape, whatever the examples."""
        return self.scorer.log_probs(examples if isinstance(examples, Examples) else Examples.of(examples))

    @cached_property
    def caching(self) -> Caching:
        return caching_of(self.meta_model.files)

    def generator(self, longest_prompt: int = 1) -> DeviceGenerator:
        if self.caching.why_not:
            raise UserError(f"This model cannot generate on the training device, as {self.caching.why_not}.")
        return DeviceGenerator(self.backend, self.caching, self.stop_tokens, longest_prompt)

    @cached_property
    def _generator(self) -> DeviceGenerator:
        return self.generator(min(self.config.max_length, _USUAL_PROMPT))

    def sample(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, events: Events | None = None
    ) -> list[Answer]:
        """Each prompt's new tokens, with the stop token if one came. Each step and each copy of a prompt draws anew."""
        return self._generator.generate(prompts, sampling, events, self.step)

    def save(self, saver: Saver, progress: dict[str, Any], best_step: int | None) -> None:
        state = {"weights": self.backend.weight_shards(), "optimizer": self.backend.moment_shards()}
        saver.save(progress | {"numbers": self.backend.numbers_to_save()}, state, best_step)
