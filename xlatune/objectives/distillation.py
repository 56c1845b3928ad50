"""Distillation: the divergence from a teacher's next-token distribution, averaged over a step's answer tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from xlatune.config import DistillationConfig
from xlatune.config.setting import AtLeast
from xlatune.data.build import Data, DataRequest
from xlatune.data.collate import NO_TARGET, Arrays, BatchShape, MicroBatch, Sequences, collate
from xlatune.data.examples import Examples
from xlatune.data.formats.columns import asked_for
from xlatune.data.formats.sft import UNKNOWN
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_sets import Prompts, build_held_out_prompts, build_prompts
from xlatune.data.readers.values import column_name
from xlatune.data.types import Example
from xlatune.errors import UserError
from xlatune.model.divergence import Divergence
from xlatune.model.forward import Batch, Forward
from xlatune.objectives.contract import LogProbs, Objective
from xlatune.utils.patching import replaced

STATES, IS_OWN, _OWN_TOKENS = "teacher_states", "is_own", "own_tokens"


class Distillation(Objective):
    name, compares_with_start = "distill", True
    # Its batch source sets these: by an example's key, the teacher's [targets, width]; and that width.
    states: Mapping[int, np.ndarray] | None = None
    width = 0

    def __init__(self, config: DistillationConfig) -> None:
        self.config, self.form = config, config.beta if config.beta in (0, 1) else None
        self.metrics = ("entropy", *("divergence", "label_loss") * bool(config.label_loss_weight))

    @classmethod
    def from_config(cls, config: DistillationConfig) -> Self:
        return cls(config)

    def read(self, request: DataRequest) -> Data:
        data = self._prompts(request) if self.config.lmbda == 1 else self._answers(request)
        if data.has_images:
            raise UserError("The data has images, and distillation is on text alone. Set ignore_images.")
        return data

    def _prompts(self, request: DataRequest) -> Data:
        data = build_prompts(request)
        if not asked_for(self.config) and [*map(column_name, cast(Prompts, data.train).columns)] == ["text"]:
            raise UserError(
                "The data has only the column text, which can mean two things.\n  Text to learn from: --lmbda 0\n"
                "  Prompts for the student to answer: --dataset_prompt_field text"
            )
        return data

    def _answers(self, request: DataRequest) -> Data:
        try:
            return super().read(self._with_room(request))
        except UserError as error:
            if UNKNOWN not in str(error):
                raise
            raise UserError(f"{error}\n  For prompts alone, set lmbda=1.") from None

    def read_evaluation(self, request: DataRequest) -> PackedSequences:
        if self.config.lmbda == 1:
            return build_held_out_prompts(request)
        return super().read_evaluation(self._with_room(request))

    def _with_room(self, request: DataRequest) -> DataRequest:
        """For the student's answers, which may be longer than the data's."""
        if request.config.max_length or not self.config.lmbda:
            return request
        least = min(2 * self.config.max_completion_length, request.limits.positions or 2**31)
        return request._replace(config=replace(request.config, max_length=AtLeast(-(-least // 128) * 128)))

    def normaliser(self, examples: Examples) -> float:
        return int(examples.table["trained"].sum())

    def constants(self, examples: Examples, log_probs: LogProbs) -> Mapping[str, float]:
        return {"beta": self.config.beta}

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        """Each target gets a row of the table of all these examples' states. Row 0 is for no target."""
        table, count, numbered = [np.zeros((1, self.width), np.float32)], 0, []
        for examples in sequences:
            numbered.append(own := list(examples))
            for at, one in enumerate(examples):
                is_target = np.append(False, one.loss_mask[1:])
                arrays = {
                    "row": count + np.cumsum(is_target),
                    _OWN_TOKENS: np.full(len(is_target), one.values.get(IS_OWN, 0)),
                }
                own[at], count = replace(one, arrays=arrays), count + is_target.sum()
                table.append(self._states_of(one))
        batch = collate(numbered, shape, ("row", _OWN_TOKENS))
        batch[STATES] = np.concatenate(table)[batch.pop("row").astype(int)]
        return batch

    def _states_of(self, example: Example) -> np.ndarray:
        if self.states is None:  # of a filler
            return np.zeros((np.count_nonzero(example.loss_mask[1:]), self.width), np.float32)
        return self.states[example.key]

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        with replaced(self, "states", None):
            return super().filler(shape, 1, {"beta": 0.5})

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return self._sums(model, batch, model.hidden_sharing_prefixes(batch))

    def held_out_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """With forward KL at temperature 1, which has one scale whatever the loss is."""
        sums = self._sums(model, batch, hidden := model.hidden_sharing_prefixes(batch))
        return sums | {"kl": model.divergence(hidden, batch[STATES], batch, Divergence(0))[0]}

    def _sums(self, model: Forward, batch: Batch, hidden: Tensor) -> dict[str, Tensor]:
        config = self.config
        kind = Divergence(batch["beta"].max() if self.form is None else self.form, config.temperature)
        loss, entropy = model.divergence(hidden, batch[STATES], batch, kind)
        sums = {"entropy": entropy}
        if config.label_loss_weight:
            labelled = {**batch, "targets": torch.where(batch[_OWN_TOKENS] > 0, NO_TARGET, batch["targets"])}
            of_labels = model.cross_entropy(hidden, labelled)
            sums |= {"divergence": loss.detach(), "label_loss": of_labels.detach()}
            loss = loss + config.label_loss_weight * of_labels
        return sums | {"loss": model.with_router_loss(loss, batch)}
