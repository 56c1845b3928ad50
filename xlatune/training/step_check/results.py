"""A step's results, small enough to pass between processes, and how two of them are compared."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xlatune.distributed.mesh import Region

_PROJECTIONS = 64


class Results(NamedTuple):
    loss: float
    gradients: dict[str, list[float]]  # each weight's `sketch`


def sketch(shape: Sequence[int], region: Region, part: Tensor) -> Tensor:
    """Random projections of a part of a tensor. The parts' add up to the whole's, and keep distances to about 15%."""
    generator = torch.Generator().manual_seed(0)
    signs = [torch.randint(2, (size, _PROJECTIONS), generator=generator) * 2.0 - 1 for size in shape]
    *others, last = (own[span] for own, span in zip(signs, region, strict=True))
    projected = part.float() @ last
    for own in reversed(others):
        projected = (projected * own).sum(-2)
    return projected


def gradient_errors(found: Mapping[str, list[float]], wanted: Mapping[str, list[float]]) -> dict[str, float]:
    """Each error's norm over the gradient's. One that is 0 but for rounding, as a key's bias has, counts as usual."""
    norms = {name: math.hypot(*values) for name, values in wanted.items()}
    least = statistics.median([norm for norm in norms.values() if norm]) / 4
    errors = {name: math.dist(found[name], values) / max(norms[name], least) for name, values in wanted.items()}
    return {name: error if math.isfinite(error) else math.inf for name, error in errors.items()}
