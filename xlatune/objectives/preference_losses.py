"""The preference losses, as functions of each answer's summed log-probability. They work on any shape."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from xlatune.config import DPOConfig

# Of a log-ratio. The reference is computed in other batches, and that rounding is no preference.
TIE = 1e-3


class Answers(NamedTuple):
    log_prob: Tensor  # summed over the answer
    reference: Tensor  # the same under the reference, or 0
    tokens: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference

    @property
    def mean(self) -> Tensor:
        return self.log_prob / self.tokens


def _log_sigmoid(logits: Tensor) -> Tensor:
    """Of operations that every backend has, with the right gradient at 0."""
    is_positive = logits >= 0
    return torch.where(is_positive, 0.0, logits) - torch.where(is_positive, -logits, logits).exp().log1p()


def _smoothed(logits: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * _log_sigmoid(logits) - flipped * _log_sigmoid(-logits)


def _log_odds(answers: Answers) -> Tensor:
    mean = answers.mean.clamp(max=-1e-7)
    return mean - (-mean.expm1()).log()


def _robust(logits: Tensor, flipped: float) -> Tensor:
    return (flipped * _log_sigmoid(-logits) - (1 - flipped) * _log_sigmoid(logits)) / (1 - 2 * flipped)


# Each takes the settings, the chosen answers and the rejected ones.
_OF_PAIRS: dict[str, Callable[[DPOConfig, Answers, Answers], Tensor]] = {
    "sigmoid": lambda c, good, bad: _smoothed(c.beta * (good.log_ratio - bad.log_ratio), c.label_smoothing),
    "robust": lambda c, good, bad: _robust(c.beta * (good.log_ratio - bad.log_ratio), c.label_smoothing),
    "hinge": lambda c, good, bad: (1 - c.beta * (good.log_ratio - bad.log_ratio)).relu(),
    "ipo": lambda c, good, bad: (good.log_ratio / good.tokens - bad.log_ratio / bad.tokens - 0.5 / c.beta).square(),
    "apo_zero": lambda c, good, bad: (-c.beta * good.log_ratio).sigmoid() + (c.beta * bad.log_ratio).sigmoid(),
    "apo_down": lambda c, good, bad: (
        (c.beta * good.log_ratio).sigmoid() + (c.beta * (bad.log_ratio - good.log_ratio)).sigmoid()
    ),
    "simpo": lambda c, good, bad: _smoothed(c.beta * (good.mean - bad.mean) - c.simpo_gamma, c.label_smoothing),
    "orpo": lambda c, good, bad: -good.mean - c.beta * _log_sigmoid(_log_odds(good) - _log_odds(bad)),
}


def of_pairs(config: DPOConfig, good: Answers, bad: Answers, mean_tokens: Tensor | float) -> dict[str, Tensor]:
    """Each pair's loss and metrics. The SFT term is a mean over tokens, of which a chosen answer has `mean_tokens`."""
    terms = [
        weight * (-good.log_prob / mean_tokens if name == "sft" else _OF_PAIRS[name](config, good, bad))
        for name, weight in zip(config.loss_type, config.loss_weights or [1] * len(config.loss_type), strict=True)
    ]
    scores = [side.log_ratio if config.needs_reference else side.mean for side in (good, bad)]
    margin = scores[0] - scores[1]
    return {
        "loss": sum(terms[1:], terms[0]),
        "rewards/chosen": config.beta * scores[0],
        "rewards/rejected": config.beta * scores[1],
        "rewards/accuracies": (margin > TIE * config.needs_reference).to(margin.dtype),
        "rewards/margins": config.beta * margin,
        "logps/chosen": good.log_prob,
        "logps/rejected": bad.log_prob,
    }


def of_labelled(
    config: DPOConfig, answers: Answers, is_good: Tensor, kl: Tensor | float, good_share: Tensor
) -> dict[str, Tensor]:
    """Each answer's. `kl` is the point that an answer should gain on or fall below, and takes no gradient.

    A metric of one kind of answer is divided by that kind's share, so its mean over all is its mean over those.
    """
    gain = torch.where(is_good, answers.log_ratio - kl, kl - answers.log_ratio)
    weights = torch.where(is_good, config.desirable_weight, config.undesirable_weight) * (config.loss_weights or [1])[0]
    good, bad = torch.where(is_good, 1 / good_share, 0.0), torch.where(is_good, 0.0, 1 / (1 - good_share))
    reward = config.beta * answers.log_ratio
    return {
        "loss": weights * (-config.beta * gain).sigmoid(),
        "rewards/chosen": good * reward,
        "rewards/rejected": bad * reward,
        "rewards/accuracies": (gain > TIE).to(gain.dtype),
        "rewards/margins": (good - bad) * reward,
        "logps/chosen": good * answers.log_prob,
        "logps/rejected": bad * answers.log_prob,
        "kl": torch.zeros_like(gain) + kl,
    }
