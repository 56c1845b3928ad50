"""Policy gradients: a clipped loss of the model's own answers, as TRL's GRPO and RLOO define it.

Each token brings its weight in the step's loss, so the loss is a plain sum, and answers that have no gradient can be
left out of it.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from xlatune.config import GRPOConfig, RLOOConfig, RolloutConfig
from xlatune.data.build import Data, DataRequest
from xlatune.data.collate import BatchShape, MicroBatch
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.prompt_sets import build_held_out_prompts, build_prompts
from xlatune.model.forward import Batch, Forward
from xlatune.objectives import advantages
from xlatune.objectives.contract import LogProbs, Objective

_CLIPPED = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
_GAP, _CORRECTION = "sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean"
_TRAINED = "trained_token_share"
_CISPO_RATIO = 5.0


class Counts(NamedTuple):
    """What a loss may be divided by. Tokens are those that were drawn, in answers that are not masked."""

    answer: int  # the tokens of this one
    answers: int  # of the step
    step: int  # its tokens
    mean_step: float  # a step's share of the tokens that were sampled together


class Policy(Objective):
    # The log-probabilities are the sampler's, the trainer's before any update, and the reference's. An answer that
    # was sampled in this very step is not stale, and has no old ones.
    token_arrays = ("advantages", "weights", "sampled", "old", "is_stale", "of_reference")
    example_values = ("per_token", "per_answer")  # of the step
    compares_with_start = True
    has_kl_term = has_kl_penalty = False  # in the loss; in the reward

    def __init__(self, config: RolloutConfig) -> None:
        self.config: Any = config
        self.metrics = (*_CLIPPED, _GAP, _CORRECTION, _TRAINED)
        self.keeps_first_weights = bool(config.beta)

    @classmethod
    def from_config(cls, config: RolloutConfig) -> Self:
        return cls(config)

    def read(self, request: DataRequest) -> Data:
        return build_prompts(request)

    def read_evaluation(self, request: DataRequest) -> PackedSequences:
        return build_held_out_prompts(request)

    @abstractmethod
    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> np.ndarray:
        """[groups, answers], of `rewards` [groups, answers, functions]. `kl` is 0 unless it `has_kl_penalty`."""

    @abstractmethod
    def token_weight(self, counts: Counts) -> float: ...

    @abstractmethod
    def _log_ratios(self, by_token: Tensor, model: Forward, batch: Batch) -> Tensor | None:
        """Each answer's, or None if each token has its own."""

    def normaliser(self, examples: Examples) -> float:
        return 1.0

    def constants(self, examples: Examples, log_probs: LogProbs) -> Mapping[str, float]:
        return {"beta": self.config.beta} if self.has_kl_term else {}

    def filler(self, shape: BatchShape, group_size: int = 1, constants: Mapping[str, float] = {}) -> MicroBatch:
        return super().filler(shape, group_size, {"beta": self.config.beta} if self.has_kl_term else {})

    def reported(self, means: Mapping[str, float]) -> dict[str, float]:
        """The gap to the sampler is known only of the tokens that were trained."""
        found = {name: mean for name, mean in means.items() if name not in (_GAP, _CORRECTION)}
        return found | {name: means[name] / means[_TRAINED] for name in (_GAP, _CORRECTION) if means[_TRAINED]}

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        config, per_token = self.config, batch["per_token"][:, :1]
        log_probs = model.log_probs(model.hidden_sharing_prefixes(batch), batch, config.temperature)
        old = torch.where(batch["is_stale"] > 0, batch["old"], log_probs.detach())
        log_ratios, gap, share = log_probs - old, old - batch["sampled"], (batch["targets"] >= 0) * per_token
        ratios, counted = log_ratios.exp(), share
        if (of_answers := self._log_ratios(log_ratios, model, batch)) is not None:
            ratios = model.by_target(of_answers, batch).exp()
            counted = model.by_target(batch["per_answer"] / batch["counts"].clamp(min=1), batch)
        losses, clipped = self._surrogate(ratios, log_probs, batch["advantages"])
        # Under dropout the gap is the masks', and says nothing of the sampler.
        cap = 0 if model.is_random else config.importance_sampling_cap
        correction = gap.exp().clamp(max=cap) if cap else torch.ones_like(gap)
        losses, figures = (
            losses * correction,
            {_GAP: gap.abs(), _CORRECTION: correction, _TRAINED: torch.ones_like(gap)},
        )
        if self.has_kl_term:
            difference = batch["of_reference"] - log_probs
            figures["kl"] = (difference.exp() - difference - 1) * (
                log_ratios.exp() if config.use_bias_correction_kl else 1
            )
            losses = losses + batch["beta"][:, None] * figures["kl"]
        loss = model.with_router_loss(
            (losses * batch["weights"]).sum(), {**batch, "shares": batch["shares"] * per_token}
        )
        sums = {name: (values.detach() * share).sum() for name, values in figures.items()}
        return {"loss": loss} | sums | {name: (is_so * counted).sum() for name, is_so in clipped.items()}

    def _surrogate(self, ratios: Tensor, log_probs: Tensor, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and by the names of metrics which tokens are clipped."""
        config = self.config
        low, high = 1 - config.epsilon, 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
        below, above = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
        free = ratios.clamp(max=delta) if (delta := getattr(config, "delta", None)) else ratios
        losses = -torch.minimum(free * advantages, ratios.clamp(low, high) * advantages)
        return losses, dict(zip(_CLIPPED, (below, above, below | above), strict=True))


class GRPO(Policy):
    name = "grpo"
    config: GRPOConfig

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.has_kl_term = bool(config.beta)
        clipped = ("cispo_clip_ratio",) if config.loss_type == "cispo" else _CLIPPED
        self.metrics = (*("kl",) * self.has_kl_term, *clipped, _GAP, _CORRECTION, _TRAINED)

    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> np.ndarray:
        if self.config.multi_objective_aggregation == "sum_then_normalize":
            return advantages.group_relative(advantages.total(rewards, weights), self.config.scale_rewards)
        return advantages.standardised(advantages.total(advantages.standardised(rewards, 1), weights))

    def token_weight(self, counts: Counts) -> float:
        """TRL's bnpo divides by a micro-batch's tokens, which would tie the result to the hardware."""
        divisors = {
            "grpo": counts.answers * counts.answer,
            "dr_grpo": counts.answers * self.config.max_completion_length,
            "bnpo": counts.step,
        }
        return 1 / divisors.get(self.config.loss_type, counts.mean_step)

    def _log_ratios(self, by_token: Tensor, model: Forward, batch: Batch) -> Tensor | None:
        if self.config.importance_sampling_level == "token":
            return None
        return model.by_example(by_token, batch) / batch["counts"].clamp(min=1)

    def _surrogate(self, ratios: Tensor, log_probs: Tensor, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if self.config.loss_type != "cispo":
            return super()._surrogate(ratios, log_probs, advantages)
        highest = _CISPO_RATIO if self.config.epsilon_high is None else self.config.epsilon_high
        losses = -ratios.clamp(max=highest).detach() * advantages * log_probs
        return losses, {"cispo_clip_ratio": (ratios > highest) & (advantages > 0)}


class RLOO(Policy):
    name = "rloo"
    config: RLOOConfig

    def __init__(self, config: RLOOConfig) -> None:
        super().__init__(config)
        self.has_kl_penalty = bool(config.beta)

    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> np.ndarray:
        config, totals = self.config, advantages.total(rewards, weights)
        if config.reward_clip_range:
            totals = totals.clip(config.reward_clip_range[0], config.reward_clip_range[1])
        found = advantages.leave_one_out(totals - config.beta * kl)
        return advantages.standardised(found) if config.normalize_advantages else found

    def token_weight(self, counts: Counts) -> float:
        return 1 / (counts.answers * counts.answer)

    def _log_ratios(self, by_token: Tensor, model: Forward, batch: Batch) -> Tensor | None:
        return model.by_example(by_token, batch)
