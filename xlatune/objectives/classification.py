"""Classification and regression: transformers' three losses, as a weighted mean over a step's examples."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.config import ClassificationConfig
from xlatune.data.build import Data, DataRequest
from xlatune.data.classification.build import build_labelled, build_labelled_evaluation
from xlatune.data.classification.targets import dense
from xlatune.data.collate import Arrays, BatchShape, MicroBatch, Sequences
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.task import MULTI, REGRESSION, SINGLE, Task, branches
from xlatune.data.types import Example
from xlatune.errors import UserError, did_you_mean
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.scored import Scored, ends_of


def losses(problem_type: str, logits: Tensor, targets: Tensor, positive_weights: Tensor) -> Tensor:
    """Of each example. The last dimension has the labels."""
    if problem_type == SINGLE:
        return -(targets * logits.log_softmax(-1)).sum(-1)
    if problem_type == MULTI:
        return -(positive_weights * targets * F.logsigmoid(logits) + (1 - targets) * F.logsigmoid(-logits)).mean(-1)
    return (logits - targets).square().mean(-1)


class Classification(Scored):
    name, example_values = "classify", ("weight",)

    def __init__(self, config: ClassificationConfig) -> None:
        self._asked_weights, labels = config.class_weights, config.label_names or ["0", "1"]
        answers = [] if config.has_head else [[number, 0] for number in range(len(labels))]
        self._use(Task(problem_type=config.problem_type or SINGLE, labels=labels, answers=answers))

    @classmethod
    def from_config(cls, config: ClassificationConfig) -> Self:
        return cls(config)

    def _use(self, task: Task) -> None:
        self.task, self.class_weights = task, np.ones(len(task.labels), np.float32)
        self.metrics = ("accuracy",) * (task.problem_type == SINGLE and task.has_head)

    def read(self, request: DataRequest) -> Data:
        data = build_labelled(request)
        assert data.reading.task
        self._use(data.reading.task)
        if self._asked_weights:
            self.class_weights = _class_weights(self._asked_weights, self.task)
        if not self.weights(data.train.examples).any():
            raise UserError("Every training example has the weight 0.")
        return data

    def read_evaluation(self, request: DataRequest) -> PackedSequences:
        return build_labelled_evaluation(request)

    def weights(self, examples: Examples) -> np.ndarray:
        return self._weighted(examples.of_values("weight"), dense(examples.of_values("label"), self.task))

    def _weighted(self, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return weights * (targets @ self.class_weights) if self.task.problem_type == SINGLE else weights

    def normaliser(self, examples: Examples) -> float:
        """As in torch's weighted cross-entropy. A step whose weights are all 0 has no gradient."""
        own = list(examples)
        weights = np.array([one.values["weight"] for one in own])
        return float(self._weighted(weights, dense([one.values["label"] for one in own], self.task)).sum()) or 1.0

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        arrays, task, count = super().collate(sequences, shape), self.task, len(sequences)
        targets = np.zeros((*arrays["weight"].shape, len(task.labels)), np.float32)
        for row, examples in enumerate(sequences):
            targets[row, : len(examples)] = dense([one.values["label"] for one in examples], task)
        arrays |= {"labels": targets, "weight": self._weighted(arrays["weight"], targets).astype(np.float32)}
        arrays |= {"class_weights": np.tile(self.class_weights, (count, 1))}
        by_token = np.take_along_axis(np.pad(arrays["weight"], ((0, 0), (1, 0))), arrays["segments"], 1)
        arrays["shares"] = arrays["shares"] * by_token
        if task.has_head:
            return arrays | {"ends": ends_of(sequences, shape.examples)}
        if not task.is_soft:
            return arrays
        (start,) = branches(task.answers)
        back = [[int(one.loss_mask.sum()) - len(start) for one in examples] for examples in sequences]
        tokens = np.tile(np.array([answer[len(start)] for answer in task.answers], np.int32), (count, 1))
        return arrays | {"ends": ends_of(sequences, shape.examples, back), "candidates": tokens}

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        positions, count = np.arange(shape.length, dtype=np.int32), shape.sequences_per_device
        label: Any = 0 if self.task.is_hard else [1 / len(self.task.labels)] * len(self.task.labels)
        example = Example(positions % 97, positions > 0, values={"label": label, "weight": 1.0})
        return self.micro_batch([[example]] * count, shape, [0] * count)

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        hidden, targets, weights = model.hidden_sharing_prefixes(batch), batch["labels"], batch["weight"]
        if not self.task.has_head:
            return {"loss": model.with_router_loss((self._of_answers(model, hidden, batch) * weights).sum(), batch)}
        logits = model.logits_at(hidden, batch["ends"])
        each = losses(self.task.problem_type, logits, targets, batch["class_weights"][:, None])
        sums = {"loss": model.with_router_loss((each * weights).sum(), batch)}
        if self.metrics:
            is_best = (logits == logits.amax(-1, keepdim=True)).float().detach()  # a tie counts by its share
            sums["accuracy"] = ((is_best * _likeliest(targets)).sum(-1) / is_best.sum(-1) * weights).sum()
        return sums

    def _of_answers(self, model: Forward, hidden: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy of each answer's tokens, over the whole vocabulary, so that the model also gives them."""
        each = -model.by_example(model.log_probs(hidden, batch), batch)
        if not self.task.is_soft:
            return each
        # The answer is the likeliest class's. At the token where classes differ, the label's shares take its place.
        logits = model.logits_at(hidden, batch["ends"], batch["candidates"])
        return each + ((_likeliest(batch["labels"]) - batch["labels"]) * logits).sum(-1)


def _likeliest(targets: Tensor) -> Tensor:
    """One-hot. Of equals it takes the first."""
    numbers = torch.arange(targets.shape[-1], device=targets.device, dtype=torch.int32)
    first = torch.where(targets == targets.amax(-1, keepdim=True), numbers, numbers[-1]).amin(-1, keepdim=True)
    return (numbers == first).float()


def _class_weights(asked: str | Mapping[str, float], task: Task) -> np.ndarray:
    if task.problem_type == REGRESSION:
        raise UserError("class_weights would have no effect on a regression. Weigh records with dataset_weight_field.")
    if isinstance(asked, Mapping):
        if unknown := sorted(asked.keys() - {*task.labels}):
            near = did_you_mean(unknown[0], task.labels)
            raise UserError(f"class_weights has {unknown[0]!r}, which is none of the classes.{near}")
        return np.array([asked.get(name, 1.0) for name in task.labels], np.float32)
    shares = np.array(task.means)
    wanted = 1 - shares if task.problem_type == MULTI else 1 / np.count_nonzero(shares)
    return np.where((shares > 0) & (shares < 1), wanted / np.maximum(shares, 1e-12), 1).astype(np.float32)
