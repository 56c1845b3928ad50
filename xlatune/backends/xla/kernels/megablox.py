"""jax's Pallas grouped matmuls inside a torch_xla graph."""

import functools
import math
from importlib import import_module
from typing import Any

import jax
from torch import Tensor
from torch.nn import functional as F

from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.grouped import Looped
from xlatune.backends.xla.kernels.pallas import LANES, lowered
from xlatune.backends.xla.runtime import private
from xlatune.model.moe.grouped_matmul import Stack

kernels = import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")  # its package has a function of that name

ROWS = 256  # of a tile
_EXPANDED = 1 / 32  # of a chip's memory: the most that a 4-bit stack is expanded to at once


class Megablox(Looped):
    """Its kernels take expanded weights. A 4-bit stack that is too large for that goes an expert at a time."""

    def __init__(self, tpu: Tpu | None, is_sharded: bool, groups: Tensor, count: int, load: int) -> None:
        super().__init__(groups, count, load)
        self._tpu, self._is_sharded = tpu, is_sharded

    def tile_for(self, even: int) -> int:
        """Each tile expands its matrix anew, so most groups should fit in one."""
        return min(1024, LANES * math.ceil(1.25 * even / LANES))

    def matmul(self, rows: Tensor, stack: Stack) -> Tensor:
        matrices = stack.as_held()
        if stack.expand and self._tpu and not is_expanded_whole(matrices.nbytes, self._tpu):
            return super().matmul(rows, stack)
        found = self._call("flipped" if stack.is_flipped else "matmul", _in_tiles(rows), _in_lanes(matrices, 2))
        return self._without_strays(found[:, : matrices.shape[1 if stack.is_flipped else 2]])  # it leaves them unset

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return self._call("outer", _in_tiles(left), _in_tiles(right))[:, : left.shape[1], : right.shape[1]]

    def _call(self, kind: str, left: Tensor, right: Tensor) -> Tensor:
        given = left.dtype
        if self._tpu and self._tpu.generation == "v3":  # its kernels multiply in fp32 only
            left, right = left.float(), right.float()
        dtype = str(left.dtype).removeprefix("torch.")
        program = _lower(
            kind, tuple(left.shape), tuple(right.shape), self.count, dtype, self._tpu is None, self._is_sharded
        )
        return private.call("megablox", program, [left, right, self.sizes])[0].to(given)


def is_expanded_whole(size: int, tpu: Tpu) -> bool:
    return size <= _EXPANDED * tpu.chip.memory


def _in_lanes(tensor: Tensor, dims: int) -> Tensor:
    """An adapter's narrow side is padded to the lanes, which it fills in a TPU's memory anyway."""
    padding = [extra for size in tensor.shape[::-1][:dims] for extra in (0, max(0, LANES - size))]
    return F.pad(tensor, padding) if any(padding) else tensor


def _in_tiles(rows: Tensor) -> Tensor:
    return _in_lanes(F.pad(rows, (0, 0, 0, -len(rows) % ROWS)), 1)


@functools.cache
def _lower(
    kind: str, left: tuple[int, ...], right: tuple[int, ...], count: int, dtype: str, interpret: bool, is_sharded: bool
) -> Any:
    def tile(width: int) -> int:
        """As few as fit the 16 MiB of the smallest chip's fast memory, and of equal size."""
        return LANES * math.ceil(width / math.ceil(width / (512 if dtype == "float32" else 1024)) / LANES)

    tiling = ROWS, tile(left[1]), tile(right[2 if kind == "matmul" else 1])

    def grouped(left: Any, right: Any, sizes: Any) -> tuple[Any]:
        if kind == "outer":
            return (kernels.tgmm(left.T, right, sizes, left.dtype, tiling, interpret=interpret),)
        flipped = kind == "flipped"
        return (kernels.gmm(left, right, sizes, left.dtype, tiling, transpose_rhs=flipped, interpret=interpret),)

    inputs = [*(jax.ShapeDtypeStruct(shape, dtype) for shape in (left, right)), jax.ShapeDtypeStruct((count,), "int32")]
    return lowered(grouped, inputs, interpret, is_sharded)[0]
