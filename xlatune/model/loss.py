"""Cross-entropy through the output layer, a chunk of tokens at a time, so the full logits never exist."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Head = Callable[[Tensor], Tensor]


class LossOps:
    """The loss, and the parts of it that a backend may do in its own way."""

    chunk_logits = 2**27  # values on one device at a time: 512 MiB in fp32
    batch_shards = 1  # devices that the sequences of a tensor are spread over

    def loss(
        self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int
    ) -> tuple[Tensor, Tensor]:
        """The summed loss of `targets`, and how many of them are the most likely token.

        `targets` [sequences, tokens] are negative where there is none. `trained` are the tensors inside `head`
        that need gradients.
        """
        length = self.chunk_length(targets, vocabulary)
        if torch.is_grad_enabled():
            return _WithGradients.apply(targets, head, length, self, hidden, *trained)
        total, hits = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            logits = self.rounded(head(self.after(part, [total, hits])))
            total = total + self.cross_entropy(logits, wanted, with_grad=False)[0]
            hits = hits + self.hits(logits, wanted)
        return total, hits

    @torch.no_grad()
    def predict(self, hidden: Tensor, targets: Tensor, head: Head, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the most likely token in its place."""
        length = self.chunk_length(targets, vocabulary)
        logs: list[Tensor] = []
        tokens: list[Tensor] = []
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            logits = self.rounded(head(self.after(part, [*logs[-1:], *tokens[-1:]])))
            logs.append(self.target_log_probs(logits, wanted))
            tokens.append(self.argmax(logits))
        return torch.cat(logs, 1), torch.cat(tokens, 1)

    def chunk_length(self, targets: Tensor, vocabulary: int) -> int:
        return chunk_length(targets.shape[1], len(targets) // self.batch_shards, vocabulary, self.chunk_logits)

    def rounded(self, logits: Tensor) -> Tensor:
        """One array that all its readers share.

        XLA may give one reader a matmul's fp32 sums and another their bf16 copy. No logit would equal their maximum.
        """
        return self.after(logits, ())

    def argmax(self, logits: Tensor) -> Tensor:
        """Of logits that are `rounded`, as int32. Of equals it takes the first."""
        return logits.argmax(-1).int()

    def hits(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (self.argmax(logits) == targets).float().sum()

    def log_probs(
        self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int
    ) -> Tensor:
        """Of each target, and 0 where there is none. If `head` is trained, the backward pass forms the logits again."""
        kind = _OfFrozenHead if torch.is_grad_enabled() and hidden.requires_grad and not trained else _LogProbs
        return kind.apply(targets, head, self.chunk_length(targets, vocabulary), self, hidden, *trained)

    def target_log_probs(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One chunk's."""
        logs = logits.log_softmax(-1, dtype=torch.float32).gather(-1, targets.clamp(min=0).long().unsqueeze(-1))
        return torch.where(targets >= 0, logs.squeeze(-1), 0.0)

    def rematerialising(self) -> AbstractContextManager[Any]:
        """Around a part of the forward pass that the backward pass runs again."""
        return nullcontext()

    def cross_entropy(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        """One chunk's summed loss, and its gradient."""
        if not with_grad:
            return -self.target_log_probs(logits, targets).sum(), None
        logs, grad = self.log_probs_and_gradient(logits, targets)
        return -logs.sum(), grad

    def log_probs_and_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Of one chunk. The gradient is that of its summed loss."""
        places, counted = targets.clamp(min=0).long().unsqueeze(-1), (targets >= 0).unsqueeze(-1).float()
        logs = logits.log_softmax(-1, dtype=torch.float32)
        own = (logs.gather(-1, places) * counted).squeeze(-1)
        return own, logs.exp_().mul_(counted).scatter_add_(-1, places, -counted).to(logits.dtype)

    def after(self, tensor: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """`tensor`, not to be computed before `earlier`. Eager torch keeps the order by itself."""
        return tensor


def cross_entropy_by_comparing(logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
    """Compares where torch would gather and scatter, which are slow on a TPU."""
    exact = logits.float()
    counted = (targets >= 0).unsqueeze(-1).float()
    is_target = _is_target(logits, targets)
    shifted = exact - exact.amax(-1, keepdim=True)
    powers = shifted.exp()
    total = powers.sum(-1, keepdim=True)
    loss = (total.log() * counted).sum() - torch.where(is_target, shifted, 0.0).sum()
    return loss, (powers * (counted / total) - is_target.float()).to(logits.dtype) if with_grad else None


def log_probs_by_comparing(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.where(_is_target(logits, targets), logits.float().log_softmax(-1), 0.0).sum(-1)


def argmax_by_comparing(logits: Tensor) -> Tensor:
    """The maximum is the loss's own, so this adds one more reduction to a pass. argmax would be a pass in int64."""
    exact, count = logits.float(), logits.shape[-1]
    tokens = torch.arange(count, device=logits.device, dtype=torch.int32)
    return torch.where(exact == exact.amax(-1, keepdim=True), tokens, tokens[-1]).amin(-1)


def _is_target(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device, dtype=targets.dtype) == targets.unsqueeze(-1)


def chunk_length(tokens: int, batch_size: int, vocabulary: int, budget: int) -> int:
    """Tokens of each sequence in a chunk, for `batch_size` sequences on a device: even parts, in whole TPU tiles."""
    chunks = math.ceil(tokens * batch_size * vocabulary / budget)
    length = math.ceil(tokens / chunks)
    return min(tokens, math.ceil(length / 128) * 128 if length > 128 else length)


def _chunk_gradients(
    ops: LossOps,
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    trained: Sequence[Tensor],
    length: int,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """What `loss` gives, and the gradients of `hidden` and `trained`, in which each target counts by its weight."""
    total, hits = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
    hidden_grads: list[Tensor] = []
    sums: list[Tensor] = []
    for number, (part, wanted) in enumerate(zip(hidden.split(length, 1), targets.split(length, 1), strict=True)):
        part = ops.after(part, [total, hits, *hidden_grads[-1:], *sums]).detach().requires_grad_()
        with torch.enable_grad():
            logits = head(part)
        values = ops.rounded(logits.detach()) if weights is None else logits.detach()
        loss, logits_grad = ops.cross_entropy(values, wanted, with_grad=True)
        assert logits_grad is not None
        if weights is None:
            hits = hits + ops.hits(values, wanted)
        else:
            logits_grad = (logits_grad * weights.split(length, 1)[number].unsqueeze(-1)).to(logits.dtype)
        part_grad, *grads = torch.autograd.grad(logits, [part, *trained], logits_grad)
        del logits, values, logits_grad
        total = total + loss
        hidden_grads.append(part_grad)
        sums = [so_far + grad for so_far, grad in zip(sums, grads, strict=True)] if sums else [g.float() for g in grads]
    return total, hits, [torch.cat(hidden_grads, 1), *sums]


class _WithGradients(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, targets: Tensor, head: Head, length: int, ops: LossOps, hidden: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, hits, ctx.grads = _chunk_gradients(ops, head, hidden, targets, trained, length)
        ctx.mark_non_differentiable(hits)
        return total, hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return None, None, None, None, *((grad.float() * scale).to(grads[0].dtype) for grad in grads)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, targets: Tensor, head: Head, length: int, ops: LossOps, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        ctx.ops, ctx.arguments = ops, (head, hidden, targets, trained, length)
        chunks: list[Tensor] = []
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            chunks.append(ops.target_log_probs(head(ops.after(part, chunks[-1:])), wanted))
        return torch.cat(chunks, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (head, hidden, targets, trained, length), ctx.arguments, weights = ctx.arguments, None, -grad
        with ctx.ops.rematerialising():
            # Or a compiler would keep the forward pass's logits, to spare the work.
            hidden = ctx.ops.after(hidden.detach(), [weights])
            *_, grads = _chunk_gradients(ctx.ops, head, hidden, targets, trained, length, weights)
        return None, None, None, None, *(grad.to(hidden.dtype) for grad in grads)


class _OfFrozenHead(torch.autograd.Function):
    """A target's log-probability depends on one hidden state alone, so its gradient is known but for a factor."""

    @staticmethod
    def forward(ctx: Any, targets: Tensor, head: Head, length: int, ops: LossOps, hidden: Tensor) -> Tensor:
        logs: list[Tensor] = []
        grads: list[Tensor] = []
        for part, wanted in zip(hidden.split(length, 1), targets.split(length, 1), strict=True):
            part = ops.after(part, [*logs[-1:], *grads[-1:]]).detach().requires_grad_()
            with torch.enable_grad():
                logits = head(part)
            own, logits_grad = ops.log_probs_and_gradient(logits.detach(), wanted)
            logs.append(own)
            grads += torch.autograd.grad(logits, part, logits_grad)
            del logits, logits_grad
        ctx.grad = torch.cat(grads, 1)
        return torch.cat(logs, 1)

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        grad, ctx.grad = ctx.grad, None
        return None, None, None, None, (grad.float() * -factors.unsqueeze(-1)).to(grad.dtype)
