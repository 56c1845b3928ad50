"""Frozen linear layers in bitsandbytes' 4-bit form, laid out so that they can be sharded.

The codes and their fp32 scales are two flat parameters of bytes. They must never be labelled as
another float type, since a copy of floats may rewrite those that look like NaNs. bitsandbytes' own
layer keeps its scales outside the parameters, unsharded, and may repack its weight on a CPU.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from xlatune.errors import UserError
from xlatune.model.stored import StoredTensors

BLOCK = 64  # weights that share a scale
_AT_A_TIME = 2**20  # weights; quantising on a CPU takes many times their size


class Codes(NamedTuple):
    codes: Tensor  # uint8, two weights each
    scales: Tensor  # fp32


def bitsandbytes() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("4-bit weights need bitsandbytes. Install it with pip.") from None
    return bitsandbytes.functional


def can_quantise(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not module.weight.requires_grad


class FourBitLinear(nn.Module):
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    kind: str
    shape: tuple[int, int]  # outputs, inputs
    compute_dtype: torch.dtype
    is_transposed: bool  # it was a Conv1D, which stores inputs by outputs

    @classmethod
    def convert(cls, layer: Any, kind: str, dtype: torch.dtype) -> None:
        """In place, so that an adapter around the layer keeps it."""
        bitsandbytes()
        layer.kind, layer.is_transposed = kind, isinstance(layer, Conv1D)
        layer.shape = tuple(layer.weight.T.shape if layer.is_transposed else layer.weight.shape)
        del layer.weight
        layer.__class__ = cls
        layer.compute_dtype = dtype
        for name, empty in layer.empty()._asdict().items():
            layer.register_parameter(name, nn.Parameter(empty, requires_grad=False))

    def empty(self) -> Codes:
        """The shapes and types of what `arranged` gives."""
        count = math.prod(self.shape)
        sizes = (math.ceil(count / 2), 4 * math.ceil(count / BLOCK))
        return Codes(*(torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes))

    def arranged(self, given: Codes) -> Codes:
        """bitsandbytes' codes and scales, as this layer holds them."""
        return Codes(given.codes, given.scales.view(torch.uint8))

    def expand(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight, outputs by inputs."""
        library, count = bitsandbytes(), math.prod(self.shape)
        # As one row, since bitsandbytes' CPU kernel assumes that no block crosses the end of a row.
        state = library.QuantState(
            scales.view(torch.float32), (1, count), blocksize=BLOCK, quant_type=self.kind, dtype=dtype
        )
        return library.dequantize_4bit(codes[: math.ceil(count / 2), None], state).view(self.shape)

    @property
    def weight(self) -> Tensor:
        weight = self.expand(self.codes, self.scales, self.compute_dtype)
        return weight.T if self.is_transposed else weight

    def forward(self, input: Tensor) -> Tensor:
        output = _Matmul.apply(input, self)
        return output if self.bias is None else output + self.bias


class _Matmul(torch.autograd.Function):
    """Expands the weight again in the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(layer.codes, layer.scales)
        return F.linear(input, layer.expand(layer.codes, layer.scales, input.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.expand(*ctx.saved_tensors, grad.dtype), None


def quantise(weight: Tensor, kind: str, dtype: torch.dtype, nested: bool = False) -> Codes:
    """Rounds to `dtype` first, as transformers does. Runs on the process's GPU if it has begun to use one."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    codes, scales = [], []
    for part in weight.flatten().split(_AT_A_TIME):
        packed, state = bitsandbytes().quantize_4bit(part.to(device, dtype), blocksize=BLOCK, quant_type=kind)
        codes.append(packed.flatten().cpu())
        scales.append(state.absmax.float().cpu())
    exact = torch.cat(scales)
    if nested:  # the values of double quantisation, though they are still held in fp32
        rounded = bitsandbytes().quantize_blockwise(exact - exact.mean(), blocksize=256)
        return Codes(torch.cat(codes), bitsandbytes().dequantize_blockwise(*rounded) + exact.mean())
    return Codes(torch.cat(codes), exact)


def published_kind(stored: StoredTensors, name: str) -> str | None:
    """How the weight `name` is quantised in the model's files, if it is."""
    return next((kind for kind in ("nf4", "fp4") if f"{name}.quant_state.bitsandbytes__{kind}" in stored), None)


def read_published(stored: StoredTensors, name: str, kind: str) -> Codes:
    library = bitsandbytes()
    parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", f"quant_state.bitsandbytes__{kind}")
    found = {part: stored.read(f"{name}.{part}") for part in parts if f"{name}.{part}" in stored}
    state = library.QuantState.from_dict(found, torch.device("cpu"))
    if state.blocksize % BLOCK:
        raise UserError(f"{name} is quantised in blocks of {state.blocksize}; xlatune reads multiples of {BLOCK}.")
    scales = library.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.float().repeat_interleave(state.blocksize // BLOCK)[: math.ceil(math.prod(state.shape) / BLOCK)]
    return Codes(stored.read(name).flatten().view(torch.uint8), scales)
