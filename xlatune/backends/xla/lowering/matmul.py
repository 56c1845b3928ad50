"""Matmuls of tensors at the precision that was asked for."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import backends

_for_tpu = False


@contextmanager
def as_on_tpu() -> Iterator[None]:
    """To trace for a TPU that is not there."""
    global _for_tpu
    _for_tpu = True
    try:
        yield
    finally:
        _for_tpu = False


def set_precision(precision: str) -> None:
    logging.getLogger(backends.__name__).setLevel(logging.ERROR)  # it warns at every call
    backends.set_mat_mul_precision(precision)


@contextmanager
def at_precision(precision: str) -> Iterator[None]:
    before = backends.get_mat_mul_precision()
    set_precision(precision)
    try:
        yield
    finally:
        set_precision(before)


def is_for_tpu() -> bool:
    return _for_tpu or xr.device_type() == "TPU"


def einsum(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """For a result that lists the shared axes, then the left's own, then the right's own.

    torch_xla's einsum ignores the matmul precision, so on a TPU it would round fp32 factors to
    bf16. Those go through a batched matmul, which obeys it. A CPU never rounds, and is slower that way.
    """
    if left.dtype != torch.float32 or not is_for_tpu():
        return torch.einsum(equation, left, right)
    first, second, result = equation.replace("->", ",").split(",")
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    shared = [axis for axis in result if axis in first and axis in second]
    summed = [axis for axis in first if axis not in result]

    def as_matrices(tensor: Tensor, axes: str, *groups: list[str]) -> Tensor:
        ordered = tensor.permute([axes.index(axis) for group in groups for axis in group])
        return ordered.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    left = as_matrices(left, first, shared, [axis for axis in result if axis not in second], summed)
    right = as_matrices(right, second, shared, summed, [axis for axis in result if axis not in first])
    return torch.bmm(left, right).view([sizes[axis] for axis in result])
