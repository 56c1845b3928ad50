"""From packed rows to their summed loss, through the model's own forward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xlatune.data.batches import NO_TARGET
from xlatune.errors import UserError
from xlatune.model import attention
from xlatune.model.experts import Routers
from xlatune.model.loss import Head, LossOps, cross_entropy_by_comparing


class Inputs(NamedTuple):
    tokens: Tensor  # [rows, length]
    positions: Tensor
    segments: Tensor
    order: Tensor  # each row's places, those that predict a trained token first
    targets: Tensor  # [rows, at most length]: what the places in `order` predict; negative for nothing
    shares: Tensor  # for each token, the share of its example's tokens that are trained


class Capabilities(NamedTuple):
    """How a model must be run. Each reason is None where the fast way is right."""

    why_unpacked: str | None = None  # it keeps its own attention, and gets one example a row
    why_whole_logits: str | None = None
    why_no_router_loss: str | None = None
    heads: tuple[attention.Heads, ...] = ()  # of each layer, where the attention is ours


class DeviceOps(LossOps):
    """The parts of the forward pass that a backend may do in its own way."""

    def __init__(self, kernel: attention.Kernel) -> None:
        self.kernel = kernel

    def pick(self, hidden: Tensor, order: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states that predict `targets`, and those, in rows of the backend's choosing."""
        rows = torch.arange(len(hidden), device=hidden.device)[:, None]
        return hidden[rows, order[:, : targets.shape[1]].long()], targets

    def sum_by_example(self, values: Tensor, segments: Tensor) -> Tensor:
        """For each token, the sum of `values` [rows, length, width] over its example."""
        places = segments.long()[..., None].expand_as(values)
        sums = values.new_zeros(len(values), values.shape[1] + 1, values.shape[2])
        return sums.scatter_add_(1, places, values).gather(1, places)


class WholeLogitsOps(DeviceOps):
    """The plain loss: for checks, and for a device on which the chunked one fails its own."""

    def loss(self, hidden: Tensor, targets: Tensor, head: Head, trained: Sequence[Tensor], vocabulary: int) -> Tensor:
        logits = head(hidden).flatten(0, 1).float()
        return F.cross_entropy(logits, targets.flatten().long(), ignore_index=NO_TARGET, reduction="sum")


class TpuOps(DeviceOps):
    """A TPU is slow to gather and scatter single values, so these compare."""

    cross_entropy = staticmethod(cross_entropy_by_comparing)

    def sum_by_example(self, values: Tensor, segments: Tensor) -> Tensor:
        return (segments[:, :, None] == segments[:, None, :]).to(values.dtype) @ values


def needing_grad(embedded: Tensor) -> Tensor:
    """A recomputed layer is only visited in the backward pass if one of its inputs needs a gradient."""
    if torch.is_grad_enabled():  # never a leaf, which some models would scale in place
        return (embedded if embedded.requires_grad else embedded.detach().requires_grad_()).clone()
    return embedded


class LossModel(nn.Module):
    def __init__(
        self,
        model: Any,
        capabilities: Capabilities,
        trained_in_head: Sequence[tuple[nn.Module, str]] = (),
        router_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.model, self._capabilities, self._trained_in_head = model, capabilities, trained_in_head
        self._config = self.model.config.get_text_config()
        self.routers = Routers(model, router_weight)

    def forward(self, inputs: Inputs, ops: DeviceOps) -> Tensor:
        self.routers.take(self.model)  # left by the last recomputation
        hidden, targets = ops.pick(self.hidden(inputs, ops), inputs.order, inputs.targets)
        trained = [] if self._capabilities.why_whole_logits else [getattr(*slot) for slot in self._trained_in_head]
        loss = ops.loss(hidden, targets, self._logits, trained, self._config.vocab_size)
        if not self.routers:
            return loss
        balance = self.routers.loss(self.model, inputs.shares, lambda sent: ops.sum_by_example(sent, inputs.segments))
        return loss + balance if torch.is_grad_enabled() else loss  # an evaluation reports the tokens' loss alone

    def hidden(self, inputs: Inputs, ops: DeviceOps) -> Tensor:
        """What the model gives its output layer; or on the plain path, its logits.

        That layer answers with a few known numbers in place of logits. What the model then makes
        of them shows whether `_finish` treats logits as the model does.
        """
        if self._capabilities.why_whole_logits:
            return self._run(inputs, ops)
        head = self.model.get_output_embeddings()
        seen: list[Tensor] = []
        known = torch.linspace(-50, 50, 8).view(1, 1, 8)

        def stand_in(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return known.clone()

        head.forward = stand_in
        try:
            logits = self._run(inputs, ops)
        finally:
            del head.forward
        if len(seen) != 1 or logits.shape != known.shape or not torch.allclose(logits.float(), self._finish(known)):
            raise UserError(f"{type(self.model).__name__} forms its logits in a way that xlatune cannot reproduce.")
        return seen[0]

    def _run(self, inputs: Inputs, ops: DeviceOps) -> Tensor:
        # With a mask present, transformers does not read the positions back to look for packing.
        arguments = plain_arguments(self.model, inputs.tokens.long())
        if not self._capabilities.why_unpacked:
            arguments["position_ids"] = inputs.positions.long()
        with attention.packed(inputs.segments, ops.kernel):
            return self.model(**arguments).logits

    def _logits(self, hidden: Tensor) -> Tensor:
        return (
            hidden.clone()
            if self._capabilities.why_whole_logits
            else self._finish(self.model.get_output_embeddings()(hidden))
        )

    def _finish(self, logits: Tensor) -> Tensor:
        if factor := getattr(self._config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits


def plain_arguments(model: Any, tokens: Tensor) -> dict[str, Any]:
    arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        arguments["output_router_logits"] = False  # or it works out a balancing loss of its own
    return arguments
