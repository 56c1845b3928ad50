"""Narrow trained weights to 16 bits, and keep what they learned.

A short run moves most weights by less than half a step of bfloat16, so rounding to nearest gives the base model back.
Stochastic rounding is right on average. Its noise follows from a tensor's name and a value's position alone.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

from xlatune.errors import UserError

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_CHUNK = 2**16  # values that stay in the CPU's cache; a multiple of the 4 that one draw serves


def narrowed(tensor: Tensor, dtype: torch.dtype, name: str, base: Tensor | None = None) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, or stays if `dtype` holds it.

    `base` is the tensor before training, which may have fewer rows. A value that is still the base's goes to nearest.
    """
    if dtype not in SIXTEEN_BITS or tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor.to(dtype)
    values, result = tensor.detach().reshape(-1), torch.empty(tensor.numel(), dtype=dtype)
    before = base.reshape(-1) if base is not None and base.shape[1:] == tensor.shape[1:] else values[:0]
    # numpy keeps a bit generator's raw stream the same in every version. The type is in the seed, since noise that
    # was used for one narrowing would bias the next.
    generator = np.random.PCG64(xxhash.xxh3_128_intdigest(f"{name} {dtype}".encode()))
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK].float()
        draws = generator.random_raw(-(-len(chunk) // 4)).astype("<u8", copy=False).view("<u2")[: len(chunk)]
        noise = torch.from_numpy(draws.astype(np.float32)).mul_(2**-16)
        known = before[start : start + len(chunk)].float()
        noise[: len(known)].masked_fill_(chunk[: len(known)] == known, 1.0)
        result[start : start + _CHUNK] = _rounded(chunk, dtype, noise, name)
    return result.view(tensor.shape)


def _rounded(values: Tensor, dtype: torch.dtype, noise: Tensor, name: str) -> Tensor:
    """`noise` is in [0, 1]. No step here rounds but the first, so every CPU gives the same bits."""
    nearest = values.to(dtype)
    if not nearest.sum(dtype=torch.float32).isfinite():
        _fix_extremes(nearest, values, name)
    size = nearest.float().abs_()
    error = values.abs().sub_(size).nan_to_num_(0.0)
    # Below the sign, a float's bits count its magnitudes in order, subnormals included.
    bits, step = nearest.view(torch.int16), error.sign().to(torch.int16)
    gap = (bits + step).view(dtype).float().abs_().sub_(size).abs_()  # infinite past the largest, so never taken
    return (bits + step * (gap.mul_(noise) < error.abs_())).view(dtype)


def _fix_extremes(nearest: Tensor, values: Tensor, name: str) -> None:
    largest, overflows = torch.finfo(nearest.dtype).max, nearest.isinf() & values.isfinite()
    if nearest.dtype == torch.float16 and overflows.any():
        raise UserError(
            f"{name} holds {values[overflows].abs().max():.3g}, and float16 ends at {largest:,.0f}. "
            "Export with --dtype bfloat16, or --gguf bf16."
        )
    nearest[overflows] = values[overflows].clamp(-largest, largest).to(nearest.dtype)
    nearest.masked_fill_(values.isnan(), torch.nan)  # a cast's NaN differs with the CPU's vector width
