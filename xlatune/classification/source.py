"""The batch sources of classifiers and reward models. A step takes so many examples, and packs them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch

from xlatune.classification.held_out import Predicted, predictions_of, targets_of
from xlatune.classification.scoring import MOST_IN_A_SEQUENCE, TextScorer, inputs_of, packed, shape_for
from xlatune.config import RunConfig
from xlatune.data.collate import BatchShape
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.task import REGRESSION
from xlatune.model.checks.capabilities import limits_of
from xlatune.objectives import classification, reward
from xlatune.objectives.scored import Scored
from xlatune.training.batch_source import DatasetSource
from xlatune.training.engine import Engine
from xlatune.training.setup import Setup

_FULLNESS = 0.9  # of a step's sequences, about
_FEW_STEPS, _LARGE_TARGET = 30, 100


class ByExample(DatasetSource):
    """Its shapes follow from all that was read, held out or not, so that every fold has the same."""

    of_loss: tuple[str, ...] = ("loss",)  # what `_of_loss` gives
    may_be_empty = True  # so its sequences are spread evenly
    _last: tuple[int, Predicted] | None = None  # the latest evaluation of this attempt, and its step

    def arrange(self, setup: Setup) -> None:
        super().arrange(setup)
        self._objective = cast(Scored, setup.objective)
        self._packs = self.config.packing and not setup.why_unpacked
        self._diagnosis: dict[str, Any] = {}

    def advice(self, total: int) -> str | None:
        task = self._objective.task
        if task.problem_type == REGRESSION and not task.is_reward:
            size = float(np.abs(self.data.train.examples.of_values("label")).mean())
            if size > _LARGE_TARGET or 0 < size < 1 / _LARGE_TARGET:
                return f"Targets of about {size:.3g} are learned badly by a new head. Scale them to about 1."
        if total < _FEW_STEPS and self.config.max_steps < 0:
            return f"The run has {total} step(s) in all, which teaches a model little. Raise num_train_epochs."
        return None

    def micro_batched(self, config: RunConfig) -> RunConfig:
        """Nearly every step fits the first micro-batch. The others are there for one that does not."""
        size = config.per_device_train_batch_size
        if self._packs and self.data:
            lengths = np.maximum(self.data.as_read.table["length"], self.data.train.length / MOST_IN_A_SEQUENCE)
            tokens = self.global_batch * lengths.mean() + 2 * math.sqrt(self.global_batch) * lengths.std()
            size = min(size, math.ceil(tokens / (_FULLNESS * self.data.train.length * self._devices)))
        count = math.ceil(self.global_batch / (size * self._devices))
        sizes: dict[str, Any] = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}
        return replace(config, per_device_eval_batch_size=None, **sizes)

    def shape(self, sequences_per_device: int, parts: int) -> BatchShape:
        length, task, lengths = self.data.train.length, self._objective.task, self.data.as_read.member_lengths()
        most = min(MOST_IN_A_SEQUENCE, self.global_batch, length // int(lengths.sum(1).min())) if self._packs else 1
        targets = min(length // parts, most * max(map(len, task.answers), default=1))
        return BatchShape(length, targets, int(lengths.max()), sequences_per_device, parts, most * lengths.shape[1])

    def eval_shape(self, sequences_per_device: int, parts: int) -> BatchShape | None:
        if not self.data.eval:
            return None
        longest = max(int(one.member_lengths().max()) for one in (self.data.as_read, self.data.eval.examples))
        longest -= min(map(len, self._objective.task.answers), default=0)
        least = self.data.train.length // (self.config.group_size if self._setup.why_unpacked else 1)
        return shape_for(self._objective.task, longest, least, sequences_per_device, parts, self._positions)

    @cached_property
    def _positions(self) -> int | None:
        return limits_of(self._setup.files).positions

    def steps(self, engine: Engine, done: int) -> Iterator[PackedSequences]:
        return (packed(step.examples, step.length, self._packs) for step in super().steps(engine, done))

    def outputs(self, engine: Engine, examples: Examples) -> np.ndarray:
        shape = self.eval_shape(engine.config.eval_batch_size, engine.backend.mesh.context)
        assert shape
        return TextScorer(engine, self._objective.task, shape).outputs(inputs_of(examples, self._objective.task))

    def evaluate(self, engine: Engine, data: PackedSequences) -> dict[str, float]:
        task, examples = self._objective.task, data.examples
        outputs = self.outputs(engine, examples)
        self._last = engine.step, Predicted(task, examples, predictions_of(outputs, task))
        by_example, found = outputs.reshape(len(examples), -1), dict[str, float]()
        sets = {f"eval_{name}": data.members_of(numbers) for name, numbers in data.sets.items()}
        for prefix, own in ({"eval": np.arange(len(examples))} | sets).items():
            figures = self._of_loss(examples.where(own), by_example[own]) | self._last[1].where(own).figures()
            found |= {f"{prefix}_{name}": value for name, value in figures.items()}
        return found

    def _figure_names(self) -> Iterable[str]:
        """Some are undefined for some labels, whatever is predicted."""
        assert self.data.eval
        task, examples = self._objective.task, self.data.eval.examples
        made_up = np.random.default_rng(0).dirichlet(np.ones(len(task.labels) + 1), len(examples))[:, 1:]
        return [*self.of_loss, *Predicted(task, examples, made_up).figures()]

    @abstractmethod
    def _of_loss(self, examples: Examples, outputs: np.ndarray) -> dict[str, float]:
        """`outputs` has a row for each example or pair."""

    def look_at_result(self, engine: Engine, step: int, use_its_weights: Callable[[], None]) -> None:
        if self.data.eval:
            if not self._last or self._last[0] != step:
                use_its_weights()
                self.evaluate(engine, self.data.eval)
            assert self._last
            self._diagnosis = {"diagnosis": self._last[1].diagnosis(engine.tokenizer)}

    def facts_of_evaluation(self) -> dict[str, Any]:
        return self._diagnosis


class Labelled(ByExample):
    name, unit = "examples", "examples"

    def _of_loss(self, examples: Examples, outputs: np.ndarray) -> dict[str, float]:
        """Weighted as in training. The other figures are not."""
        objective = cast(classification.Classification, self._objective)
        given = map(torch.tensor, (outputs, targets_of(examples, objective.task), objective.class_weights))
        each, weights = classification.losses(objective.task.problem_type, *given).numpy(), objective.weights(examples)
        return {"loss": float(each.astype(float) @ weights / (weights.sum() or 1))}


class Pairs(ByExample):
    name, unit = "pairs", "pairs"
    of_loss = "loss", "margin", "mean_reward", "min_reward", "max_reward"

    def _of_loss(self, examples: Examples, outputs: np.ndarray) -> dict[str, float]:
        (chosen, rejected), margins = torch.tensor(outputs).double().T, torch.tensor(examples.of_values("margin"))
        loss = reward.losses(chosen, rejected, margins, cast(reward.Reward, self._objective).centring)
        found = loss.mean(), (chosen - rejected).mean(), outputs.mean(), outputs.min(), outputs.max()
        return dict(zip(self.of_loss, map(float, found), strict=True))
