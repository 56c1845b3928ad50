"""4-bit values, laid out for a TPU and expanded with plain operations.

bitsandbytes puts a block's 64 weights, and each byte's two, side by side along the last dimension.
A TPU would have to shuffle its lanes to part them. Here the weight is transposed, so that a block
runs down a tile and whole rows of bytes expand at once.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.model.loading.low_bit import E2M1, MXFP4
from xlatune.model.quantization.four_bit import BLOCK, Codes, FourBitLinear, bitsandbytes


class TiledFourBitLinear(FourBitLinear):
    """codes is [blocks in a line, half a block, lines]: byte j holds weight j of each half. A line is one output."""

    levels: list[float]

    @classmethod
    def convert(cls, layer: Any, kind: str, dtype: torch.dtype) -> None:
        super().convert(layer, kind, dtype)
        layer.levels = E2M1 if kind == MXFP4 else _levels(kind)

    @property
    def _grid(self) -> tuple[int, int]:
        """Lines, and blocks in each. Where blocks cross the ends of the weight's rows, each block is a line."""
        outputs, inputs = self.shape
        block = self.block
        return (math.ceil(outputs * inputs / block), 1) if inputs % block else (outputs, inputs // block)

    def empty(self) -> Codes:
        lines, blocks = self._grid
        return Codes(
            torch.empty(blocks, self.block // 2, lines, dtype=torch.uint8, device="meta"),
            torch.empty(blocks, lines, dtype=self.scale_dtype, device="meta"),
        )

    def arranged(self, given: Codes) -> Codes:
        lines, blocks = self._grid
        pairs = F.pad(given.codes, (0, lines * blocks * self.block // 2 - len(given.codes)))
        first, second = pairs.view(lines, blocks, 2, self.block // 4).unbind(2)
        codes = torch.stack([(first & 0xF0) | (second >> 4), (first << 4) | (second & 0x0F)], -1).flatten(2)
        return Codes(codes.permute(1, 2, 0), given.scales.view(lines, blocks).T)

    def barrier(self, tensor: Tensor) -> Tensor:
        """`tensor`, such that the backend's compiler moves no work across it."""
        return tensor

    def columns(self, codes: Tensor, scales: Tensor) -> Tensor:
        """In one pass over the bytes. Joining their halves would take two more."""
        halves = (16 - 15 * torch.arange(2, device=codes.device)).to(torch.uint8).view(2, 1, 1)
        # Compared with a Python number, torch_xla would widen the bytes to 64 bits.
        bits = [(codes.unsqueeze(-3) & (halves * (1 << bit))) != codes.new_zeros(()) for bit in range(4)]
        # A tree of choices, since a TPU is slow to look values up.
        values = [scales.new_full((), level) for level in self.levels]
        for bit in bits:
            values = [torch.where(bit, high, low) for low, high in zip(values[::2], values[1::2], strict=True)]
        # The compiler would flatten first, and so write out the codes and the scales at the weight's size.
        columns = self.barrier((values[0] * scales[..., None, None, :]).to(self.compute_dtype)).flatten(-4, -2)
        if self.shape[1] % self.block:
            return columns.mT.flatten(-2)[..., : math.prod(self.shape)].unflatten(-1, self.shape).mT
        return columns

    @property
    def weight(self) -> Tensor:
        columns = self.columns(self.codes, self.scales)
        return columns if self.is_transposed else columns.T

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.columns(self.codes, self.scales).T, self.bias)


@functools.cache
def _levels(kind: str) -> list[float]:
    """What each of the 16 codes stands for, as bitsandbytes itself expands them."""
    codes = (torch.arange(BLOCK // 2, dtype=torch.uint8) % 16 * 16)[:, None]
    state = bitsandbytes().QuantState(torch.ones(1), (1, BLOCK), blocksize=BLOCK, quant_type=kind, dtype=torch.float32)
    return bitsandbytes().dequantize_4bit(codes, state).flatten()[:32:2].tolist()
