"""From packed rows to their summed loss, through the model's own forward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xlatune.errors import UserError
from xlatune.model import attention
from xlatune.model.blueprint import Blueprint
from xlatune.model.loss import LossOps


class Inputs(NamedTuple):
    tokens: Tensor  # [rows, length]
    positions: Tensor
    segments: Tensor
    order: Tensor  # each row's places, those that predict a trained token first
    targets: Tensor  # [rows, at most length]: what the places in `order` predict; negative for nothing


class DeviceOps(LossOps):
    """The parts of the forward pass that a backend may do in its own way."""

    def __init__(self, kernel: attention.Kernel) -> None:
        self.kernel = kernel

    def pick(self, hidden: Tensor, order: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states that predict `targets`, and those, in rows of the backend's choosing."""
        rows = torch.arange(len(hidden), device=hidden.device)[:, None]
        return hidden[rows, order[:, : targets.shape[1]].long()], targets


def needing_grad(embedded: Tensor) -> Tensor:
    """A recomputed layer is only visited in the backward pass if one of its inputs needs a gradient."""
    if torch.is_grad_enabled() and not embedded.requires_grad:
        return embedded.detach().requires_grad_().clone()
    return embedded


class LossModel(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.model = blueprint.base
        self._packed = not blueprint.why_unpacked
        self._config = self.model.config.get_text_config()
        head = set(self.model.get_output_embeddings().modules())
        slots = ([slot for slot in weight.slots if slot[0] in head] for weight in blueprint.trained)
        self._trained_in_head = [found[0] for found in slots if found]

    def forward(self, inputs: Inputs, ops: DeviceOps) -> Tensor:
        head = self.model.get_output_embeddings()
        hidden, targets = ops.pick(self.hidden(inputs, ops), inputs.order, inputs.targets)
        trained = [getattr(module, name) for module, name in self._trained_in_head]
        return ops.loss(hidden, targets, lambda part: self._finish(head(part)), trained, self._config.vocab_size)

    def hidden(self, inputs: Inputs, ops: DeviceOps) -> Tensor:
        """What the model gives its output layer.

        That layer answers with a few known numbers in place of logits. What the model then makes
        of them shows whether `_finish` treats logits as the model does.
        """
        head = self.model.get_output_embeddings()
        seen: list[Tensor] = []
        known = torch.linspace(-50, 50, 8).view(1, 1, 8)

        def stand_in(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return known.clone()

        # With a mask present, transformers does not read the positions back to look for packing.
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(inputs.tokens), "use_cache": False}
        if self._packed:
            arguments["position_ids"] = inputs.positions.long()
        head.forward = stand_in
        try:
            with attention.packed(inputs.segments, ops.kernel):
                logits = self.model(input_ids=inputs.tokens.long(), **arguments).logits
        finally:
            del head.forward
        if len(seen) != 1 or logits.shape != known.shape or not torch.allclose(logits.float(), self._finish(known)):
            raise UserError(f"{type(self.model).__name__} forms its logits in a way that xlatune cannot reproduce.")
        return seen[0]

    def _finish(self, logits: Tensor) -> Tensor:
        if factor := getattr(self._config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits
