"""Which blocks of queries and keys the splash kernel computes. A plan passes numpy's arrays, a step jax's."""

import math
from typing import Any

import numpy as np

TILE = 128  # the kernel takes blocks in multiples of it
LARGEST_BLOCK = 512


def block_size(length: int) -> int:
    """For as few blocks as can be, with the least padding. Small ones would leave a chip waiting."""
    return TILE * math.ceil(length / math.ceil(length / LARGEST_BLOCK) / TILE)


def causal_blocks(length: int) -> int:
    count = math.ceil(length / block_size(length))
    return count * (count + 1) // 2


def computed_blocks(segments: Any, block: int, ahead: Any = None) -> Any:
    """[query blocks, key blocks]: the diagonal, before it those that share an example, and after it an image.

    One table serves all the sequences of a device's micro-batch, since one call of the kernel takes them all.
    """
    firsts, lasts = segments[:, ::block, None], segments[:, None, block - 1 :: block]
    count = segments.shape[1] // block
    computed = ((firsts == lasts) & (firsts != 0)).any(0) & np.tri(count, dtype=bool) | np.eye(count, dtype=bool)
    if ahead is None:
        return computed
    starts = np.arange(count) * block
    furthest = (ahead + np.arange(count * block)).reshape(-1, count, block).max((0, 2))
    return computed | (starts <= furthest[:, None]) & ~np.tri(count, dtype=bool)
