"""AdamW and Adafactor as pure functions of fp32 tensors, shared by every backend.

All that changes from step to step, or between the trials of a sweep, is in `coefficients`, computed on the host.
A backend that compiles passes them in as tensors, so a moving learning rate never changes its graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from xlatune.config import RunConfig

Shape = tuple[int, ...]
Coefficients = Sequence[Tensor] | Sequence[float]


@dataclass(frozen=True)
class Whole:
    """The tensor that an update is part of, for a backend that passes one shard of dimension 0.

    An update may also cover a stack of such tensors, along dimensions in front.
    """

    shape: Shape
    add_shards: Callable[[Tensor], Tensor] = lambda tensor: tensor


class Optimizer(Protocol):
    def moments(self, rank: int) -> dict[str, tuple[int, ...]]:
        """Each state tensor's name, and which dimensions of the weight it keeps. All start at zero."""

    def coefficients(self, step: int, learning_rate: float) -> list[float]: ...

    def update(
        self, weight: Tensor, grad: Tensor, moments: Mapping[str, Tensor], now: Coefficients, decay: bool, whole: Whole
    ) -> tuple[Tensor, dict[str, Tensor]]: ...


@dataclass(frozen=True)
class AdamW:
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float

    def moments(self, rank: int) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), tuple(range(rank)))

    def coefficients(self, step: int, learning_rate: float) -> list[float]:
        return [
            learning_rate,
            learning_rate / (1 - self.beta1**step),
            (1 - self.beta2**step) ** -0.5,
            self.weight_decay,
        ]

    def update(
        self, weight: Tensor, grad: Tensor, moments: Mapping[str, Tensor], now: Coefficients, decay: bool, whole: Whole
    ) -> tuple[Tensor, dict[str, Tensor]]:
        rate, step_size, correction, weight_decay = now
        mean = moments["exp_avg"] * self.beta1 + grad * (1 - self.beta1)
        square = moments["exp_avg_sq"] * self.beta2 + grad * grad * (1 - self.beta2)
        change = mean / (square.sqrt() * correction + self.epsilon) * step_size
        if decay:
            change = change + weight * (rate * weight_decay)
        return weight - change, {"exp_avg": mean, "exp_avg_sq": square}


@dataclass(frozen=True)
class Adafactor:
    """As transformers' Trainer sets it up: an outside learning rate, no momentum, updates clipped to RMS 1."""

    weight_decay: float

    def moments(self, rank: int) -> dict[str, tuple[int, ...]]:
        dims = tuple(range(rank))
        if rank < 2:
            return {"exp_avg_sq": dims}
        return {"exp_avg_sq_row": dims[:-1], "exp_avg_sq_col": dims[:-2] + dims[-1:]}

    def coefficients(self, step: int, learning_rate: float) -> list[float]:
        return [learning_rate, 1 - step**-0.8, step**-0.8, self.weight_decay]

    def update(
        self, weight: Tensor, grad: Tensor, moments: Mapping[str, Tensor], now: Coefficients, decay: bool, whole: Whole
    ) -> tuple[Tensor, dict[str, Tensor]]:
        rate, old, new, weight_decay = now
        square = grad * grad + 1e-30
        rank = len(whole.shape)
        if rank < 2:
            state = {"exp_avg_sq": moments["exp_avg_sq"] * old + square * new}
            change = grad * state["exp_avg_sq"].rsqrt()
        else:
            over_rows = whole.add_shards if rank == 2 else lambda tensor: tensor
            row = moments["exp_avg_sq_row"] * old + square.mean(-1) * new
            col = moments["exp_avg_sq_col"] * old + over_rows(square.sum(-2)) / whole.shape[-2] * new
            row_mean = over_rows(row.sum(-1, keepdim=True)) / whole.shape[-2]
            state = {"exp_avg_sq_row": row, "exp_avg_sq_col": col}
            change = grad * (row / row_mean).rsqrt().unsqueeze(-1) * col.rsqrt().unsqueeze(-2)
        squares = (change * change).sum(tuple(range(-rank, 0)), keepdim=True) if rank else change * change
        rms = (whole.add_shards(squares) / math.prod(whole.shape)).sqrt()
        change = change * (rate / rms.clamp(min=1.0))
        if decay:
            change = change + weight * (rate * weight_decay)
        return weight - change, state


class NoState(Adafactor):
    """For weights that take no step."""

    def moments(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {}


def make_optimizer(config: RunConfig) -> Optimizer:
    if config.optim == "adafactor":
        return Adafactor(config.weight_decay)
    return AdamW(config.adam_beta1, config.adam_beta2, config.adam_epsilon, config.weight_decay)
