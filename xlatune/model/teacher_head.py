"""A teacher's output layer, held among the student's frozen weights. It turns the teacher's states to logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xlatune.model.weights import Weight


def finished(logits: Tensor, config: Any) -> Tensor:
    """What a model of that text config makes of its output layer's values."""
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


class TeacherHead(nn.Module):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self, vocabulary: int, width: int | None, has_bias: bool, config: Any, read: Callable[[str], Tensor]
    ) -> None:
        """It has the first `vocabulary` rows. With no `width`, the teacher's states are its logits already."""
        super().__init__()
        self.vocabulary, self._config, self.read = vocabulary, config, read
        shapes = {"weight": width and (vocabulary, width), "bias": width and has_bias and (vocabulary,)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta"), False) if shape else None)

    def weights(self, dtype: torch.dtype) -> list[Weight]:
        named = ((f"teacher_head.{name}", name, tuple(one.shape)) for name, one in self.named_parameters())
        return [Weight(path, (), (path,), ((self, name),), shape, dtype, False, False) for path, name, shape in named]

    def forward(self, states: Tensor) -> Tensor:
        if self.weight is None:
            return states[..., : self.vocabulary]
        return finished(F.linear(states.to(self.weight.dtype), self.weight, self.bias), self._config)
