"""The end of a step on every backend: unscale the gradients, clip them, and update. Nothing is read back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xlatune.backends.contract import Update
from xlatune.optim import Coefficients, Optimizer

# All that changes from step to step: see `numbers_of`. A backend that compiles passes them as one tensor.
Numbers = Tensor | list[float]


def numbers_of(update: Update, optimizer: Optimizer) -> list[float]:
    """The factor of the objective's sums, the step, and the optimizer's coefficients."""
    return [1 / float(update.normaliser), update.step, *optimizer.coefficients(update.step, update.learning_rate)]


class TrainedState(ABC):
    """The trained weights and their moments, as a backend holds them."""

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        """Of the whole model's gradient."""
        return torch.stack([(grad * grad).sum() for grad in grads]).sum()

    @abstractmethod
    def update(self, grads: Sequence[Tensor], factor: Tensor, step: Any, now: Coefficients, skip: Tensor) -> None:
        """One step of the optimizer, on `grads` times `factor`. `step` is a number, or a tensor as `now` is."""


class LossScale:
    """fp16 gradients underflow unless the loss is scaled up. A step that overflows is skipped, and the scale halved."""

    FIRST, PATIENCE = 2.0**12, 500  # the scale doubles after that many good steps

    def __init__(self, device: torch.device, saved: Sequence[float] | None) -> None:
        self.value, self.good_steps = torch.tensor(saved or [self.FIRST, 0.0], device=device)

    def advance(self, overflowed: Tensor) -> None:
        self.good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grows = self.good_steps >= self.PATIENCE
        self.value = self.value * torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
        self.good_steps = torch.where(grows, 0, self.good_steps)


@torch.no_grad()
def apply_gradients(
    state: TrainedState,
    grads: Sequence[Tensor],
    totals: Sequence[Tensor],
    numbers: Numbers,
    first_bad_step: Tensor,
    max_norm: float,
    scale: LossScale | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the new `first_bad_step`, which has the shape [1], and a report for `StepMetrics.of`.

    `totals` are the step's loss and metrics, over all devices.
    """
    (loss, *others), (_, step, *coefficients) = totals, numbers
    norm = state.squared_norm(grads).sqrt()
    if scale:
        norm = norm / scale.value
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0) if max_norm else torch.ones_like(norm)
    is_fine = is_finite = (loss + norm).isfinite()
    state.update(grads, factor / scale.value if scale else factor, step, coefficients, skip=~is_finite)
    if scale:  # an overflow is then routine, until there is no scale left to give up
        is_fine = is_finite | (loss.isfinite() & (scale.value > 1))
        scale.advance(~is_finite)
    earlier = first_bad_step[0]
    first = torch.where((earlier > 0) | is_fine, earlier, step)
    return first.view(1), torch.stack([loss, norm, first, *others])
