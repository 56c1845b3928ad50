"""The divergence of a student's distribution from a teacher's, a chunk of tokens at a time.

It is exact over the vocabulary, and neither model's full logits exist.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.model.loss import Head, LossOps


class Divergence(NamedTuple):
    """`beta` is 0 for forward KL and 1 for reverse KL. A tensor lies between them: the generalised Jensen-Shannon."""

    beta: Tensor | float
    temperature: float = 1.0

    def of(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of each place's logits: the divergence, the student's entropy, and the first's gradient."""
        logs, wanted = (self._log_probs(logits) for logits in (student, teacher))
        probs, gaps, beta = logs.exp(), wanted - logs, self.beta
        entropy = -(probs * logs).sum(-1)
        if isinstance(beta, Tensor):
            # The logarithm of the mixture over the student's. It is 0 where the two agree, and never overflows.
            is_more = gaps > 0
            mixed = (torch.where(is_more, 1 - beta, beta) * (-gaps.abs()).expm1()).log1p() + gaps.relu()
            own = -(probs * mixed).sum(-1, keepdim=True)
            value = beta * (wanted.exp() * (gaps - mixed)).sum(-1) + (1 - beta) * own.squeeze(-1)
            gradient = probs * (mixed + own) * (beta - 1)
        elif beta:
            value = -(probs * gaps).sum(-1)
            gradient = -probs * (gaps + value.unsqueeze(-1))
        else:
            value, gradient = ((theirs := wanted.exp()) * gaps).sum(-1), probs - theirs
        return value, entropy, gradient if self.temperature == 1 else gradient / self.temperature

    def _log_probs(self, logits: Tensor) -> Tensor:
        return (logits.float() if self.temperature == 1 else logits.float() / self.temperature).log_softmax(-1)


class Chunks(NamedTuple):
    """Both heads give logits of `vocabulary` tokens. A place counts where its target is not negative."""

    ops: LossOps
    divergence: Divergence
    head: Head
    teacher_head: Head
    states: Tensor  # the teacher's, beside the student's hidden states
    targets: Tensor
    vocabulary: int

    def _parts(self, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        length = self.ops.chunk_length(self.targets, 3 * self.vocabulary)  # it holds more copies than cross-entropy
        return zip(*(one.split(length, 1) for one in (hidden, self.states, self.targets >= 0)), strict=True)

    def _of(self, logits: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.divergence.of(self.ops.rounded(logits), self.ops.rounded(self.teacher_head(states)))

    @torch.no_grad()
    def by_target(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence and the student's entropy, in the shape of the targets."""
        values: list[Tensor] = []
        entropies: list[Tensor] = []
        for part, states, counts in self._parts(hidden):
            part, states = (self.ops.after(one, [*values[-1:], *entropies[-1:]]) for one in (part, states))
            for found, own in zip((values, entropies), self._of(self.head(part), states), strict=False):
                found.append(torch.where(counts, own, 0.0))
        return torch.cat(values, 1), torch.cat(entropies, 1)

    def summed(self, hidden: Tensor, trained: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The same two. `trained` are the tensors inside `head` that need gradients."""
        if torch.is_grad_enabled():
            return _WithGradients.apply(self, hidden, *trained)
        values, entropies = self.by_target(hidden)
        return values.sum(), entropies.sum()

    def with_gradients(self, hidden: Tensor, trained: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        total, entropy = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        hidden_grads: list[Tensor] = []
        sums: list[Tensor] = []
        for part, states, counts in self._parts(hidden):
            part, states = (self.ops.after(one, [total, entropy, *hidden_grads[-1:], *sums]) for one in (part, states))
            with torch.enable_grad():
                logits = self.head(part := part.detach().requires_grad_())
            values, entropies, gradient = self._of(logits.detach(), states)
            gradient = torch.where(counts.unsqueeze(-1), gradient, 0.0).to(logits.dtype)
            part_grad, *grads = torch.autograd.grad(logits, [part, *trained], gradient)
            del logits, gradient
            total, entropy = (
                so_far + torch.where(counts, own, 0.0).sum() for so_far, own in ((total, values), (entropy, entropies))
            )
            hidden_grads.append(part_grad)
            sums = [a + b for a, b in zip(sums, grads, strict=True)] if sums else [grad.float() for grad in grads]
        return total, entropy, [torch.cat(hidden_grads, 1), *sums]


class _WithGradients(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(ctx: Any, chunks: Chunks, hidden: Tensor, *trained: Tensor) -> tuple[Tensor, Tensor]:
        total, entropy, ctx.grads = chunks.with_gradients(hidden, trained)
        ctx.mark_non_differentiable(entropy)
        return total, entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return None, *((grad.float() * scale).to(grads[0].dtype) for grad in grads)
