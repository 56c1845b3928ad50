"""Cross-entropy through the output layer, a chunk of tokens at a time, so the full logits never exist."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Head = Callable[[Tensor], Tensor]


class LossOps:
    """The loss, and the parts of it that a backend may do in its own way."""

    chunk_logits = 2**27  # values on one device at a time: 512 MiB in fp32
    batch_shards = 1  # devices that the rows of a tensor are spread over

    def loss(self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int) -> Tensor:
        """The summed loss of `targets` [rows, tokens], which are negative where there is none.

        `trained` are the tensors inside `head` that need gradients.
        """
        length = chunk_length(targets.shape[1], len(targets) // self.batch_shards, vocabulary, self.chunk_logits)
        if torch.is_grad_enabled():
            return _WithGradients.apply(targets, head, length, self, hidden, *trained)
        total = hidden.new_zeros((), dtype=torch.float32)
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            total = total + self.cross_entropy(head(self.after(part, [total])), wanted, with_grad=False)[0]
        return total

    def cross_entropy(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        """One chunk's summed loss, and its gradient."""
        places, counted = targets.clamp(min=0).long().unsqueeze(-1), (targets >= 0).unsqueeze(-1).float()
        logs = logits.log_softmax(-1, dtype=torch.float32)
        loss = -(logs.gather(-1, places) * counted).sum()
        return loss, logs.exp_().mul_(counted).scatter_add_(-1, places, -counted).to(
            logits.dtype
        ) if with_grad else None

    def after(self, tensor: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """`tensor`, not to be computed before `earlier`. Eager torch keeps the order by itself."""
        return tensor


def cross_entropy_by_comparing(logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
    """Compares where torch would gather and scatter, which are slow on a TPU."""
    exact = logits.float()
    counted = (targets >= 0).unsqueeze(-1).float()
    is_target = torch.arange(logits.shape[-1], device=logits.device, dtype=targets.dtype) == targets.unsqueeze(-1)
    shifted = exact - exact.amax(-1, keepdim=True)
    powers = shifted.exp()
    total = powers.sum(-1, keepdim=True)
    loss = (total.log() * counted).sum() - torch.where(is_target, shifted, 0.0).sum()
    return loss, (powers * (counted / total) - is_target.float()).to(logits.dtype) if with_grad else None


def chunk_length(tokens: int, rows: int, vocabulary: int, budget: int) -> int:
    """Tokens of each row in a chunk, for `rows` rows on a device: even parts, in whole TPU tiles."""
    chunks = math.ceil(tokens * rows * vocabulary / budget)
    length = math.ceil(tokens / chunks)
    return min(tokens, math.ceil(length / 128) * 128 if length > 128 else length)


class _WithGradients(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, targets: Tensor, head: Head, length: int, ops: LossOps, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads: list[Tensor] = []
        sums: list[Tensor] = []
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            part = ops.after(part, [total, *hidden_grads[-1:], *sums]).detach().requires_grad_()
            with torch.enable_grad():
                logits = head(part)
            loss, logits_grad = ops.cross_entropy(logits.detach(), wanted, with_grad=True)
            part_grad, *grads = torch.autograd.grad(logits, [part, *trained], logits_grad)
            del logits, logits_grad
            total = total + loss
            hidden_grads.append(part_grad)
            sums = (
                [so_far + grad for so_far, grad in zip(sums, grads, strict=True)]
                if sums
                else [g.float() for g in grads]
            )
        ctx.grads = [torch.cat(hidden_grads, 1), *sums]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return None, None, None, None, *((grad.float() * scale).to(grads[0].dtype) for grad in grads)
