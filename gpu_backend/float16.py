"""Whether a model fits float16 is found by trying its own weights on the first batch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.patches.torch_private import pytree

# Later batches need some room, and a few models clamp their hidden states at the limit in place of overflowing.
_LARGEST = 0.75 * torch.finfo(torch.float16).max
LEAST_SCALE = 16.0  # of the loss. With less, small gradients are lost


@contextmanager
def noting_largest(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """What it yields gets the largest value that each of them gives."""
    largest: list[Tensor] = []

    def note(layer: nn.Module, args: Any, output: Any) -> None:
        largest.append(pytree.tree_leaves(output)[0].detach().abs().max())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield largest


def have_room(largest: Iterable[Tensor]) -> bool:
    return all(bool(value <= _LARGEST) for value in largest)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
