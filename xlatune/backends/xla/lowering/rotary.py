"""Rotary positions swap a head's halves. A TPU does that faster as a matmul than by cutting and joining its lanes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from xlatune.patches.transformers_private import functions_wrapped


def rotating_by_matmul(model: nn.Module) -> AbstractContextManager[None]:
    """Most of transformers' models have a function `rotate_half`. Whatever it does is read off as a matrix."""
    return functions_wrapped(model.modules(), ["rotate_half"], lambda name, rotate: partial(_rotate, rotate))


def _rotate(rotate: Callable[[Tensor], Tensor], heads: Tensor) -> Tensor:
    width = heads.shape[-1]
    matrix, probe = rotate(torch.eye(width)[None, None])[0, 0], torch.linspace(-3, 5, width)[None, None, None]
    # One ±1 in each column, so that the matmul rounds nothing.
    is_exact = matrix.shape == (width, width) and matrix.abs().sum(0).eq(1).all() and matrix.abs().amax(0).eq(1).all()
    if (heads.dim(), heads.dtype) != (4, torch.bfloat16) or not (is_exact and (probe @ matrix).equal(rotate(probe))):
        return rotate(heads)
    return torch.einsum("bhsi,io->bhso", heads, matrix.to(heads.device, heads.dtype))
