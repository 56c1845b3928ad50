"""A saved classifier or reward model on a backend. Its folds, if it has any, take turns on one copy of the base."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xlatune.classification.held_out import predictions_of
from xlatune.classification.scoring import TextScorer, shape_for
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.export.trained import open_trained
from xlatune.model.checks.capabilities import limits_of
from xlatune.training import models
from xlatune.utils import storage

_SHORTEST, _LEAST_TOKENS = 512, 2048  # of a sequence; on a device at a time


class Ensemble:
    def __init__(self, pair: Pair, sources: Sequence[str]) -> None:
        """`pair` is that of the first of `sources`."""
        if not (task := Task.of_run(pair.trained.facts)):
            raise UserError(f"{pair.source} is no classifier or reward model. For its answers, use `xlatune generate`.")
        self.task, self._first, self._on_device = task, pair, 0
        pair.keeps_one_side = len(sources) == 1
        self.pairs = [pair, *(self._fold(number, source) for number, source in enumerate(sources[1:], 2))]

    def _fold(self, number: int, source: str) -> Pair:
        first, folder = self._first, storage.locate(source)
        _ = first.engine  # which the copy then shares
        other = copy.copy(first)
        with storage.reading_from(folder):
            other.source, other.trained = folder, open_trained(folder)
        facts, task = other.trained.facts, Task.of_run(other.trained.facts)
        is_alike = task and replace(task, means=[]) == replace(self.task, means=[])
        if not is_alike or facts["fingerprints"]["model"] != first.trained.facts["fingerprints"]["model"]:
            raise UserError(f"{folder} is of another model or task than {first.source}, so the two cannot be averaged.")
        changes: dict[str, Any] = {"fold": number} if getattr(first.config, "fold", None) else {}
        other.config = replace(first.config, output_dir=source, **changes)
        return other

    def prepare(self, longest: int) -> None:
        """Load it, for inputs of up to that many tokens. A micro-batch has as many as the run's had."""
        pair, facts = self._first, self._first.trained.facts
        parts, positions = pair.backend.mesh.context, limits_of(pair.files).positions
        least = 1 if pair.meta_model.why_unpacked else min(_SHORTEST, (positions or _SHORTEST) // parts * parts)
        shape = shape_for(self.task, longest, least, 1, parts, positions)
        tokens = facts.get("pace", {}).get("per_device_train_batch_size", 1) * (facts["reading"]["length"] or 0)
        shape = shape._replace(sequences_per_device=max(1, max(tokens, _LEAST_TOKENS) // shape.length))
        pair.put(shape)
        self._scorer = TextScorer(pair.engine, self.task, shape)

    def outputs(self, number: int, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Of that fold."""
        if number != self._on_device:
            self._first.engine.use_weights(models.trained_weights(self.pairs[number].trained, self._first.meta_model))
            self._on_device = number
        return self._scorer.outputs(inputs)

    def predictions(self, inputs: Sequence[np.ndarray], task: Task | None = None) -> np.ndarray:
        """The mean of the folds' probabilities or numbers. `task` says otherwise how to read the outputs."""
        order = sorted(range(len(self.pairs)), key=lambda number: number != self._on_device)
        found = {number: predictions_of(self.outputs(number, inputs), task or self.task) for number in order}
        return np.mean([found[number] for number in sorted(found)], 0)
