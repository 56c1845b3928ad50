"""The end of a step, on this process's shards: unscale, clip and update, reading nothing back."""

from collections.abc import Sequence
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from xlatune.backends.contract import Update
from xlatune.backends.local_shards import LocalShards
from xlatune.optim import AdamW, clip_factor


class LossScale:
    """fp16 gradients underflow unless the loss is scaled up. A step that overflows is skipped, and the scale halved."""

    FIRST, PATIENCE = 2.0**12, 500  # the scale doubles after that many good steps

    def __init__(self, device: torch.device, enabled: bool, saved: Sequence[float] | None) -> None:
        self.enabled = enabled
        self.value, self.good_steps = torch.tensor(
            saved if saved and enabled else [self.FIRST if enabled else 1.0, 0.0], device=device
        )

    def advance(self, overflowed: Tensor) -> None:
        if self.enabled:
            self.good_steps = torch.where(overflowed, 0, self.good_steps + 1)
            grows = self.good_steps >= self.PATIENCE
            self.value = self.value * torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self.good_steps = torch.where(grows, 0, self.good_steps)


class Updater:
    def __init__(
        self, shards: LocalShards, scale: LossScale, group: dist.ProcessGroup, max_norm: float, fused: bool
    ) -> None:
        """`group` holds one whole copy of the model."""
        self._shards, self._scale, self._group, self._max_norm, self._fused = shards, scale, group, max_norm, fused
        self._first_bad = torch.zeros_like(scale.value)

    def _add_shards(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._group)
        return tensor

    @torch.no_grad()
    def apply(self, grads: list[Tensor], loss: Tensor, update: Update) -> Tensor:
        """Returns the step's metrics."""
        shards, scale = self._shards, self._scale
        # Row by row, since torch's fp32 norm of a whole large tensor drifts on a CPU.
        norms = [torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in grads]
        norm = self._add_shards(torch.cat(norms).square().sum()).sqrt() / scale.value
        divisor = scale.value / clip_factor(norm, self._max_norm)
        overflowed = ~norm.isfinite()
        if self._fused:
            assert isinstance(shards.optimizer, AdamW)
            for decay in (True, False):
                chosen = [w.decays == decay and grad.numel() > 0 for w, grad in zip(shards.weights, grads, strict=True)]
                fused_adamw(
                    shards.optimizer,
                    list(compress(shards.values, chosen)),
                    list(compress(grads, chosen)),
                    list(compress(shards.moments, chosen)),
                    decay,
                    update.step,
                    update.learning_rate,
                    divisor,
                    overflowed.float(),
                )
        else:
            now = shards.optimizer.coefficients(update.step, update.learning_rate)
            shards.update((grad / divisor for grad in grads), now, self._add_shards, skip=overflowed)
        # With loss scaling an overflow is routine, until it happens with no scale left to give up.
        is_bad = ~loss.isfinite() | (overflowed & (scale.value <= 1))
        self._first_bad = torch.where((self._first_bad == 0) & is_bad, update.step, self._first_bad)
        scale.advance(overflowed)
        return torch.stack([loss, norm, self._first_bad])


def fused_adamw(
    optimizer: AdamW,
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[dict[str, Tensor]],
    decay: bool,
    step: int,
    learning_rate: float,
    divisor: Tensor,
    skip: Tensor,
) -> None:
    if not weights:
        return
    adamw(
        weights,
        grads,
        [state["exp_avg"] for state in moments],
        [state["exp_avg_sq"] for state in moments],
        [],
        list(divisor.new_full((len(weights),), step - 1).unbind()),
        fused=True,
        grad_scale=divisor,
        found_inf=skip,
        amsgrad=False,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        lr=learning_rate,
        weight_decay=optimizer.weight_decay if decay else 0.0,
        eps=optimizer.epsilon,
        maximize=False,
    )
