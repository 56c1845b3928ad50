"""The operations of a forward pass that each backend may do in its own way."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.data.collate import NO_TARGET
from xlatune.model.attention import packed as attention
from xlatune.model.attention.shared_prefixes import SharedPrefixes
from xlatune.model.linear_attention.recurrence import Recurrence, TpuRecurrence
from xlatune.model.loss import Head, LossOps, argmax_by_comparing, cross_entropy_by_comparing, log_probs_by_comparing


def needing_grad(embedded: Tensor) -> Tensor:
    """A recomputed layer is only visited in the backward pass if one of its inputs needs a gradient."""
    if torch.is_grad_enabled():  # never a leaf, which some models would scale in place
        return (embedded if embedded.requires_grad else embedded.detach().requires_grad_()).clone()
    return embedded


class DeviceOps(LossOps):
    """As they suit eager torch."""

    recurrence = Recurrence()
    prefixes: SharedPrefixes | None = None  # of the micro-batch, where it needs no static shape

    def __init__(self, kernel: attention.Kernel) -> None:
        self.kernel = kernel

    def kernel_for(self, segments: Tensor) -> attention.Kernel:
        """For a vision tower, whose segments are not the batch's."""
        return self.kernel

    def place(self, features: Tensor, slots: Tensor) -> Tensor:
        """features[sequence, slots[sequence]], and 0 where a slot is -1."""
        taken = features.gather(1, slots.clamp(min=0).long()[..., None].expand(-1, -1, features.shape[2]))
        return torch.where(slots[..., None] >= 0, taken, 0.0)

    def pick(self, hidden: Tensor, order: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states that predict `targets`, and those, in sequences of the backend's choosing."""
        sequences = torch.arange(len(hidden), device=hidden.device)[:, None]
        return hidden[sequences, order[:, : targets.shape[1]].long()], targets

    def as_picked(self, values: Tensor) -> Tensor:
        """`values` [sequences, targets, width], in the sequences that `pick` gives."""
        return values

    def spread(self, values: Tensor, order: Tensor) -> Tensor:
        """`values`, one for each target, at the places that predict them, and 0 elsewhere."""
        slots, count = order.argsort(dim=1), values.shape[1]
        return torch.where(slots < count, values.gather(1, slots.clamp(max=count - 1)), 0.0)

    def sum_by_example(self, values: Tensor, segments: Tensor) -> Tensor:
        """For each token, the sum of `values` [sequences, length, width] over its example."""
        places = segments.long()[..., None].expand_as(values)
        sums = values.new_zeros(len(values), values.shape[1] + 1, values.shape[2])
        return sums.scatter_add_(1, places, values).gather(1, places)


class WholeLogitsOps(DeviceOps):
    """The plain loss: for checks, and for a device on which the chunked one fails its own."""

    def loss(
        self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int
    ) -> tuple[Tensor, Tensor]:
        logits, targets = head(hidden).flatten(0, 1).float(), targets.flatten()
        total = F.cross_entropy(logits, targets.long(), ignore_index=NO_TARGET, reduction="sum")
        return total, self.hits(logits.detach(), targets)

    def log_probs(
        self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int
    ) -> Tensor:
        return self.target_log_probs(head(hidden), targets)


class TpuOps(DeviceOps):
    """A TPU is slow to gather and scatter single values, so these compare."""

    recurrence: Recurrence = TpuRecurrence()
    cross_entropy = staticmethod(cross_entropy_by_comparing)
    target_log_probs = staticmethod(log_probs_by_comparing)
    argmax = staticmethod(argmax_by_comparing)

    def log_probs_and_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.target_log_probs(logits, targets), cast(Tensor, self.cross_entropy(logits, targets, True)[1])

    def sum_by_example(self, values: Tensor, segments: Tensor) -> Tensor:
        return (segments[:, :, None] == segments[:, None, :]).to(values.dtype) @ values

    def place(self, features: Tensor, slots: Tensor) -> Tensor:
        numbers = torch.arange(features.shape[1], device=slots.device, dtype=torch.int32)
        return (slots[..., None] == numbers).to(features.dtype) @ features
