"""Preference tuning: a loss of each answer's log-probability, averaged over a step's pairs or labelled answers.

A pair's two sides lie in one packed sequence, which therefore has twice `max_length` tokens. So a pair is never
split over devices or micro-batches, whatever their number.
"""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from xlatune.config import DPOConfig
from xlatune.data.collate import Arrays, BatchShape, MicroBatch, Sequences
from xlatune.data.examples import Examples
from xlatune.data.tokenize import ModelLimits
from xlatune.model.forward import Batch, Forward
from xlatune.objectives import preference_losses
from xlatune.objectives.contract import REFERENCE_SCORE, LogProbs, Objective
from xlatune.objectives.preference_data import Labelled, PreferenceEncoder
from xlatune.objectives.preference_losses import Answers

_OF_MODEL = ("tokens", "positions", "segments", "order", "targets", "shares")
_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins")
_METRICS = (*_REWARDS, "logps/chosen", "logps/rejected")


class Preference(Objective):
    name, encoder, compares_with_start = "dpo", PreferenceEncoder, True
    example_values = REFERENCE_SCORE, "label"

    def __init__(self, config: DPOConfig) -> None:
        self.config, self.metrics = config, _METRICS + ("kl", "has/chosen", "has/rejected") * config.is_unpaired
        self.needs_forward, self.needs_reference = config.loss_type == ["kto"], config.needs_reference
        self._is_split = False  # for a model that cannot be packed, each side is a sequence of its own to it

    @classmethod
    def from_config(cls, config: DPOConfig) -> Self:
        return cls(config)

    def setup(self, limits: ModelLimits) -> None:
        self._is_split = bool(limits.why_unpacked) and not self.config.is_unpaired

    def normaliser(self, examples: Examples) -> float:
        return len(examples)

    def reported(self, means: Mapping[str, float]) -> dict[str, float]:
        """A step with no answer of one kind adds 0 to that kind's metrics, and must not count in their mean."""
        found = dict(means)
        if not self.config.is_unpaired:
            return found
        for side in ("chosen", "rejected"):
            share = found.pop(f"has/{side}")
            for name in (f"rewards/{side}", f"logps/{side}"):
                mean = found.pop(name)
                found |= {name: mean / share} if share else {}
        del found["rewards/margins"]
        if {"rewards/chosen", "rewards/rejected"} <= found.keys():
            found["rewards/margins"] = found["rewards/chosen"] - found["rewards/rejected"]
        return found

    def referred_to(self, examples: Examples) -> list[Examples]:
        others = [examples.mismatched()] if isinstance(examples, Labelled) and self.needs_forward else []
        return [examples.members(), *others]

    def constants(self, examples: Examples, log_probs: LogProbs) -> Mapping[str, float]:
        trained = examples.members().table["trained"]
        found = {"mean_tokens": trained[:: self.config.group_size].mean(), "per_token": len(examples) / trained.sum()}
        found["beta"] = self.config.beta
        if isinstance(examples, Labelled):
            found |= {"kl": self.kl(examples, log_probs), "good_share": examples.table["is_good"].mean()}
        return found

    def kl(self, examples: Labelled, log_probs: LogProbs) -> float:
        if not self.needs_forward:
            return 0.0
        others = examples.mismatched()
        return max(0.0, float(np.mean(log_probs(others) - [self.references[side.key] for side in others])))

    def collate(self, sequences: Sequences, shape: BatchShape) -> Arrays:
        """The examples' values are [sequences, groups, members]."""
        if self._is_split:
            rows, half = [pair[member : member + 1] for pair in sequences for member in (0, 1)], shape.length // 2
            own = shape._replace(length=half, targets=min(shape.targets, half // shape.parts), examples=1)
            arrays = super().collate(rows, own)
            arrays["examples"][1::2] += arrays["examples"][1::2] >= 0
            arrays = {name: array.reshape(len(sequences), -1) for name, array in arrays.items()}
        else:
            arrays = super().collate(sequences, shape)
        size = len(sequences), -1, self.config.group_size
        return arrays | {name: arrays[name].reshape(size) for name in (*self.example_values, "counts")}

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        names = ("mean_tokens", "per_token", "beta", *("kl", "good_share") * self.config.is_unpaired)
        return super().filler(shape, self.config.group_size, dict.fromkeys(names, 0.5))

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        count, counts, config = len(batch["tokens"]), batch["counts"], copy.copy(self.config)
        config.beta = batch["beta"][:, None]  # type: ignore[assignment]  # so one compiled step serves every value
        rows = {name: batch[name].reshape(2 * count, -1) for name in _OF_MODEL} if self._is_split else batch
        log_probs = model.by_example(model.log_probs(model.hidden_sharing_prefixes(rows), rows), batch)
        # An empty place gets values at which every loss has a finite gradient.
        everything = torch.where(counts > 0, log_probs, -1.0), batch[REFERENCE_SCORE], counts.clamp(min=1)
        sides = [Answers(*parts) for parts in zip(*(tensor.unbind(-1) for tensor in everything), strict=True)]
        if self.config.is_unpaired:
            facts = batch["label"][..., 0] > 0, batch["kl"][:, None], batch["good_share"][:, None]
            found = preference_losses.of_labelled(config, sides[0], *facts)
            shares = torch.zeros_like(found["kl"]) + facts[2]
            found |= {"has/chosen": (shares > 0).float(), "has/rejected": (shares < 1).float()}
        else:
            found = preference_losses.of_pairs(config, sides[0], sides[1], batch["mean_tokens"][:, None])
        sums = {name: torch.where(counts[..., 0] > 0, values, 0.0).sum() for name, values in found.items()}
        sums = {name: value if name == "loss" else value.detach() for name, value in sums.items()}
        # The routers' loss is summed over tokens, and must come out as their mean.
        shares = (batch["shares"] * batch["per_token"][:, None]).reshape(rows["shares"].shape)
        return sums | {"loss": model.with_router_loss(sums["loss"], {**rows, "shares": shares})}
