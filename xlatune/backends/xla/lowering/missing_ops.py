"""Operations that models call and torch_xla sends to the host or gets wrong, written with others."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from xlatune.patches.torch_private import operations_by


def supplied() -> AbstractContextManager[None]:
    return operations_by(
        {
            "linalg.solve_triangular": solve_triangular,
            "searchsorted": searchsorted,
            "bucketize": lambda values, edges, **options: searchsorted(edges, values, **options),
            "polar": polar,
            "view_as_complex": _Complex,
            "view_as_real": lambda product: product.parts,
            "Tensor.unfold": unfold,
            "Tensor.cummax": cummax,
            "Tensor.scatter": _spreading(Tensor.scatter),
            "Tensor.scatter_": _spreading(Tensor.scatter_),
        }
    )


def solve_triangular(matrix: Tensor, known: Tensor, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """Gated delta layers call it. torch_xla has only its older spelling."""
    return torch.triangular_solve(known, matrix, upper=upper, unitriangular=unitriangular).solution


def searchsorted(
    ordered: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """Sparse attention's indexers call it. It counts, since a TPU is slow to look values up.

    The answer is int64 in any case: they add an int64 scalar, and torch_xla mistypes that sum with int32.
    """
    among, sought = ordered[..., None, :], values[..., None]
    return (among <= sought if right or side == "right" else among < sought).sum(-1, dtype=torch.int32).long()


def polar(radius: Tensor, angle: Tensor) -> Tensor:
    """Rotary layers that turn pairs as complex numbers call it. The two parts are one more dimension."""
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1)


class _Complex:
    """Pairs of features, of which those layers ask no more than a product with what `polar` gave."""

    def __init__(self, parts: Tensor) -> None:
        self.parts, self.device = parts, parts.device

    def __mul__(self, other: Tensor) -> "_Complex":
        (a, b), (c, d) = self.parts.unbind(-1), other.unbind(-1)
        return _Complex(torch.stack([a * c - b * d, a * d + b * c], -1))


def unfold(tensor: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Attention over compressed keys calls it. The windows are a copy, where torch's are a view."""
    dimension %= tensor.dim()
    starts = torch.arange(0, tensor.shape[dimension] - size + 1, step, device=tensor.device)
    places = starts[:, None] + torch.arange(size, device=tensor.device)
    windows = tensor.index_select(dimension, places.flatten()).unflatten(dimension, places.shape)
    return windows.movedim(dimension + 1, -1)


def cummax(values: Tensor, dim: int) -> torch.return_types.cummax:
    """torch_xla's own aborts the TPU compiler when given int64. Each round doubles how far back a place has looked."""
    size, places = values.shape[dim], torch.ones_like(values, dtype=torch.int32).cumsum(dim) - 1

    def earlier(tensor: Tensor, distance: int) -> Tensor:
        return torch.cat([tensor.narrow(dim, 0, distance), tensor.narrow(dim, 0, size - distance)], dim)

    for bit in range((size - 1).bit_length()):
        before = earlier(values, 2**bit)
        stays = (values >= before) | values.isnan()
        values, places = torch.where(stays, values, before), torch.where(stays, places, earlier(places, 2**bit))
    return torch.return_types.cummax((values, places))


def _spreading(scatter: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch_xla spreads a number to the target's shape, which is too small where the index is larger."""

    def spread(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 3 and not isinstance(args[2], Tensor):
            args = *args[:2], torch.full_like(args[1], args[2], dtype=target.dtype)
        return scatter(target, *args, **kwargs)

    return spread
