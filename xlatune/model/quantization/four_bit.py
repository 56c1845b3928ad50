"""Frozen linear layers and experts in 4 bits, bitsandbytes' or MXFP4, laid out so that they can be sharded.

The codes and their scales are two flat parameters of bytes. They must never be labelled as
another float type, since a copy of floats may rewrite those that look like NaNs. bitsandbytes' own
layer keeps its scales outside the parameters, unsharded, and may repack its weight on a CPU.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from xlatune.errors import UserError
from xlatune.model.loading.low_bit import E2M1, MXFP4, powers_of_two
from xlatune.model.loading.pretrained import PretrainedTensors

BLOCK = 64  # weights that share a scale
_AT_A_TIME = 2**20  # weights; quantising on a CPU takes many times their size


class Codes(NamedTuple):
    codes: Tensor  # uint8, two weights each, the first in the high half
    scales: Tensor  # fp32; for MXFP4 bf16, which holds its powers of two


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
    block: int
    scale_dtype: torch.dtype
    shape: tuple[int, int]  # outputs, inputs
    compute_dtype: torch.dtype
    is_transposed: bool  # it was a Conv1D, which stores inputs by outputs

    @classmethod
    def convert(cls, layer: Any, kind: str, dtype: torch.dtype) -> None:
        """In place, so that an adapter around the layer keeps it."""
        if kind != MXFP4:
            bitsandbytes()
        layer.kind, layer.is_transposed = kind, isinstance(layer, Conv1D)
        layer.block, layer.scale_dtype = (32, torch.bfloat16) if kind == MXFP4 else (BLOCK, torch.float32)
        layer.shape = tuple(layer.weight.T.shape if layer.is_transposed else layer.weight.shape)
        del layer.weight
        layer.__class__ = cls
        layer.compute_dtype = dtype
        for name, empty in layer.empty()._asdict().items():
            layer.register_parameter(name, nn.Parameter(empty, requires_grad=False))

    def empty(self) -> Codes:
        """The shapes and types of what `arranged` gives."""
        count = math.prod(self.shape)
        sizes = (math.ceil(count / 2), self.scale_dtype.itemsize * math.ceil(count / self.block))
        return Codes(*(torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes))

    def arranged(self, given: Codes) -> Codes:
        """bitsandbytes' codes and scales, as this layer holds them."""
        return Codes(given.codes, given.scales.view(torch.uint8))

    def expand(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight, outputs by inputs; or one for each row of `codes`."""
        shape, scales = (*codes.shape[:-1], *self.shape), scales.flatten().view(self.scale_dtype)
        count = math.prod(shape)
        if self.kind == MXFP4:
            values = F.embedding(codes.int(), _pairs(codes.device)).view(len(scales), -1)
            return (values * scales[:, None]).view(shape).to(dtype)
        # As one row, since bitsandbytes' CPU kernel assumes that no block crosses the end of a row.
        state = bitsandbytes().QuantState(scales, (1, count), blocksize=BLOCK, quant_type=self.kind, dtype=dtype)
        return bitsandbytes().dequantize_4bit(codes.flatten()[: math.ceil(count / 2), None], state).view(shape)

    def columns(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The weight, inputs by outputs, from what `arranged` gives. A stack of those gives a stack of weights."""
        return self.expand(codes, scales, self.compute_dtype).mT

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


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    return torch.tensor([[E2M1[byte >> 4], E2M1[byte & 15]] for byte in range(256)], device=device).bfloat16()


class FourBitStack(nn.Module):
    """Takes the place of a bare weight that holds a matrix for each expert. Each is held as a linear layer's is."""

    codes: Tensor
    scales: Tensor

    def __init__(
        self, weight: Tensor, is_transposed: bool, held_as: type[FourBitLinear], kind: str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.shape, self.is_transposed, self.kind = tuple(weight.shape), is_transposed, kind
        outputs, inputs = (weight.mT if is_transposed else weight).shape[1:]
        one: Any = nn.Linear(inputs, outputs, bias=False, device="meta")
        held_as.convert(one, kind, dtype)
        self.columns, self._arrange_one, self._expand = one.columns, one.arranged, one.expand
        for name, empty in one.empty()._asdict().items():
            self.register_parameter(name, nn.Parameter(empty.new_empty(len(weight), *empty.shape), False))

    def arranged(self, given: Codes) -> Codes:
        return stacked(self._arrange_one(Codes(*one)) for one in zip(*given, strict=True))

    def expand(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Outputs by inputs."""
        return self._expand(codes, scales, dtype)


FourBit = FourBitLinear | FourBitStack


def stacked(each: Iterable[Codes]) -> Codes:
    return Codes(*map(torch.stack, zip(*each, strict=True)))


def read_mxfp4(stored: PretrainedTensors, name: str) -> Codes:
    blocks, exponents = (stored.encoded(f"{stored.keys_of(name)[0]}_{part}") for part in ("blocks", "scales"))
    return Codes(((blocks << 4) | (blocks >> 4)).flatten(1), powers_of_two(exponents).bfloat16().flatten(1))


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


def published_kind(stored: PretrainedTensors, name: str) -> str | None:
    """How the weight `name` is quantised in the model's files, if it is."""
    return next((kind for kind in ("nf4", "fp4") if f"{name}.quant_state.bitsandbytes__{kind}" in stored), None)


def read_published(stored: PretrainedTensors, name: str, kind: str) -> Codes:
    library = bitsandbytes()
    parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", f"quant_state.bitsandbytes__{kind}")
    found = {part: stored.read(f"{name}.{part}") for part in parts if f"{name}.{part}" in stored}
    state = library.QuantState.from_dict(found, torch.device("cpu"))
    if state.blocksize % BLOCK:
        raise UserError(f"{name} is quantised in blocks of {state.blocksize}; xlatune reads multiples of {BLOCK}.")
    scales = library.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.float().repeat_interleave(state.blocksize // BLOCK)[: math.ceil(math.prod(state.shape) / BLOCK)]
    return Codes(stored.read(name).flatten().view(torch.uint8), scales)
