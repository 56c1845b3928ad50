"""Read weights that were published in MXFP4 or in FP8, under the names and with the values of transformers."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlatune.errors import UserError

Readers = Mapping[str, Callable[[], Tensor]]

BITSANDBYTES, MXFP4, FP8 = "bitsandbytes", "mxfp4", "fp8"
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # what each 4-bit code stands for
_OF_ACTIVATIONS = re.compile(r"[._](activation|input)_scale$")  # for FP8 matmuls, which are not made here


@dataclass(frozen=True)
class Decoded:
    """A reader of a tensor that the files hold in parts."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    def __call__(self) -> Tensor:
        return self.make()


def form_of(config: Mapping[str, Any], name: str) -> str | None:
    """`config` is the model's config.json."""
    settings = config.get("quantization_config")
    if not settings or settings.get("load_in_4bit"):
        return BITSANDBYTES if settings else None
    if (method := settings.get("quant_method")) not in (MXFP4, FP8):
        raise UserError(
            f"{name} is quantised in another form ({method or 'unnamed'}) than MXFP4, FP8 or bitsandbytes' 4 bits. "
            "Train on the model that it was made from."
        )
    return method


def decoded(readers: Readers, config: Mapping[str, Any], name: str) -> Readers:
    form, found = form_of(config, name), dict(readers)
    for key in readers if form == MXFP4 else ():
        if (stem := key.removesuffix("_blocks")) != key and f"{stem}_scales" in readers:
            blocks, scales = found.pop(key), found.pop(f"{stem}_scales")
            *lead, outputs, count, pairs = blocks().shape
            found[stem] = Decoded((*lead, count * pairs * 2, outputs), partial(_from_mxfp4, blocks, scales))
    for key in readers if form == FP8 else ():
        stem = key.removesuffix("weight")
        scale = next((k for k in (f"{key}_scale_inv", f"{stem}scale", f"{stem}qscale_weight") if k in readers), None)
        if _OF_ACTIVATIONS.search(key):
            del found[key]
        elif scale and (codes := readers[key]()).itemsize == 1:
            shape = *codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.int8 else 1)
            block = config["quantization_config"].get("weight_block_size")
            found[key] = Decoded(shape, partial(_from_fp8, readers[key], found.pop(scale), block, f"{key} of {name}"))
        elif key.endswith("weight") and (kind := readers[key]().dtype).itemsize == 1 and kind.is_floating_point:
            raise UserError(f"{key} of {name} is in FP8, but its scales are missing. Download or copy it again.")
    return found


def powers_of_two(exponents: Tensor) -> Tensor:
    return torch.ldexp(torch.ones(()), exponents.int() - 127)


def _from_e2m1(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Each byte holds two values, the first in its low half."""
    pairs = torch.tensor([[E2M1[byte & 15], E2M1[byte >> 4]] for byte in range(256)], dtype=dtype)
    return torch.nn.functional.embedding(codes.view(torch.uint8).int(), pairs).flatten(-2)


def _from_mxfp4(blocks: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Tensor:
    """[experts, inputs, outputs], in bf16, which holds every value exactly."""
    codes = blocks()
    values = torch.empty(*codes.shape[:-1], codes.shape[-1] * 2, dtype=torch.bfloat16)
    for expert, own, exponents in zip(values, codes, scales(), strict=True):
        torch.mul(_from_e2m1(own, values.dtype), powers_of_two(exponents).bfloat16()[..., None], out=expert)
    return values.flatten(-2).mT


def _from_fp8(weight: Callable[[], Tensor], scale: Callable[[], Tensor], block: list[int] | None, what: str) -> Tensor:
    """In fp32. The last block of a side may be short."""
    codes, scales = weight(), torch.atleast_2d(scale())
    values = _from_e2m1(codes, torch.float32) if codes.dtype == torch.int8 else codes.float()
    scales = powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    sides, grid = values.shape[-2:], scales.shape[-2:]
    if not block or [math.ceil(side / size) for side, size in zip(sides, block, strict=True)] != list(grid):
        if sides[0] % grid[0] or sides[1] % grid[1]:
            raise UserError(f"{what} has the shape {tuple(sides)}, which its {tuple(grid)} scales do not tile.")
        block = [sides[0] // grid[0], sides[1] // grid[1]]
    by_column = scales.repeat_interleave(block[1], -1)[..., : sides[1]]
    for rows, factors in zip(values.split(block[0], -2), by_column.split(1, -2), strict=True):
        rows *= factors
    return values
