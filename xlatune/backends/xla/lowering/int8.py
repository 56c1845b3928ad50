"""matmul_precision=int8: both factors of a large matmul are rounded to 8 bits, forward and for the input's gradient.

Each token has a scale, and so has each of the weight's outputs. Going backward, the weight's scales
multiply the gradient before that is rounded, so the same codes serve both ways.
"""

import torch
from torch import Tensor

from xlatune.backends.xla.lowering.matmul import einsum, is_for_tpu
from xlatune.backends.xla.runtime import private


def forward(input: Tensor, weight: Tensor) -> Tensor:
    codes, scales = _rounded(weight.float())
    return (_times(input.float(), codes, 1) * scales[:, 0]).to(input.dtype)


def backward(grad: Tensor, weight: Tensor) -> Tensor:
    codes, scales = _rounded(weight.float())
    return _times(grad.float() * scales[:, 0], codes, 0).to(grad.dtype)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (rows / scales).round(), scales


def _times(tokens: Tensor, weight_codes: Tensor, summed: int) -> Tensor:
    """[sequences, length, width], by the weight's dimension `summed`."""
    codes, scales = _rounded(tokens)
    if is_for_tpu():
        return private.dot_to_int32(codes.to(torch.int8), weight_codes.to(torch.int8), 2, summed).float() * scales
    return einsum("bsi,oi->bso" if summed else "bso,oi->bsi", codes, weight_codes) * scales  # a CPU is slow in int8
