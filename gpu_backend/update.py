"""The trained state under FSDP2, with torch's fused AdamW."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from xlatune.backends.local_shards import LocalShards
from xlatune.optim import AdamW, Coefficients


class FsdpShards(LocalShards):
    is_fused = False

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        # Row by row, since torch's fp32 norm of a whole large tensor drifts on a CPU.
        norms = [torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in grads]
        return self._add_shards(torch.cat(norms).square().sum())

    def update(self, grads: Sequence[Tensor], factor: Tensor, step: Any, now: Coefficients, skip: Tensor) -> None:
        if not self.is_fused:
            return super().update(grads, factor, step, now, skip)
        assert isinstance(self.optimizer, AdamW)
        for decay in (True, False):
            chosen = [w.decays == decay and grad.numel() > 0 for w, grad in zip(self.weights, grads, strict=True)]
            fused_adamw(
                self.optimizer,
                list(compress(self.values, chosen)),
                list(compress(grads, chosen)),
                list(compress(self.moments, chosen)),
                decay,
                step,
                float(now[0]),
                1 / factor,
                skip.float(),
            )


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
