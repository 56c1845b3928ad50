"""Rotary positions swap a head's halves. A TPU does that faster as a matmul than by cutting and joining its lanes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from xlatune.utils.patching import replaced


@contextmanager
def rotating_by_matmul(model: nn.Module) -> Iterator[None]:
    """Most of transformers' models have a function `rotate_half`. Whatever it does is read off as a matrix."""
    with ExitStack() as patches:
        for name in {type(part).__module__ for part in model.modules()}:
            if callable(rotate := getattr(sys.modules.get(name), "rotate_half", None)):
                patches.enter_context(replaced(sys.modules[name], "rotate_half", partial(_rotate, rotate)))
        yield


def _rotate(rotate: Callable[[Tensor], Tensor], heads: Tensor) -> Tensor:
    width = heads.shape[-1]
    matrix, probe = rotate(torch.eye(width)[None, None])[0, 0], torch.linspace(-3, 5, width)[None, None, None]
    # One ±1 in each column, so that the matmul rounds nothing.
    is_exact = matrix.shape == (width, width) and matrix.abs().sum(0).eq(1).all() and matrix.abs().amax(0).eq(1).all()
    if (
        heads.dim() != 4
        or heads.dtype != torch.bfloat16
        or not is_exact
        or not torch.equal(probe @ matrix, rotate(probe))
    ):
        return rotate(heads)
    return torch.einsum("bhsi,io->bhso", heads, matrix.to(heads.device, heads.dtype))
