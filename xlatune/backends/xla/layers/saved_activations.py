"""What a layer's forward pass keeps under activation checkpointing. Whatever is not kept is computed again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor

from xlatune.backends.xla.spmd.sharding import Spec


class SavedActivations:
    """The first pass writes it. The second, given the same tensors, reads them in the same order."""

    def __init__(self, kept: Sequence[Tensor] | None = None, not_before: Tensor | None = None) -> None:
        self.written: list[tuple[Tensor, Spec]] = []
        self._to_read = None if kept is None else iter(kept)
        self._not_before = not_before

    def through(self, value: Tensor, spec: Spec) -> Tensor:
        """In the second pass nothing reads `value`, so the compiler leaves out the work that made it."""
        if self._to_read is None:
            self.written.append((value, spec))
            return value
        kept = next(self._to_read).clone()
        if self._not_before is not None:  # or what follows from it would be shared with the first pass, and kept too
            xm.optimization_barrier_([kept, self._not_before.clone()])
        return _Known.apply(value, kept)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, kept: Tensor) -> Tensor:
        return kept.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_current: ContextVar[SavedActivations | None] = ContextVar("saved_activations", default=None)


@contextmanager
def playing(activations: SavedActivations | None) -> Iterator[None]:
    token = _current.set(activations)
    try:
        yield
    finally:
        _current.reset(token)


def keep(value: Tensor, spec: Spec) -> Tensor:
    activations = _current.get()
    return activations.through(value, spec) if activations else value
