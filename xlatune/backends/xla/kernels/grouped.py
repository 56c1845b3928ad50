"""Grouped matmuls in plain XLA operations: a loop over tiles of rows, as long as the routing makes it."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.backends.xla.layers.scan import loop
from xlatune.backends.xla.lowering.matmul import einsum
from xlatune.backends.xla.lowering.primitives import divided, paste, put_at, take, take_rows
from xlatune.model.moe.grouped_matmul import Grouped, Stack


class Looped(Grouped):
    """Rows whose group is `count` are nobody's, and give 0. Even routing would fill `load` rows."""

    has_autograd = False

    def __init__(self, groups: Tensor, count: int, load: int) -> None:
        super().__init__(groups, count)
        self._even = math.ceil(load / count)
        self._tile = self.tile_for(self._even)

    def tile_for(self, even: int) -> int:
        """A group's last tile is half empty on average, and each tile reads a whole matrix."""
        return min(512, 8 * math.ceil(even / 24))

    @cached_property
    def _tiles(self) -> tuple[Tensor, Tensor]:
        """How many there are, and for each its group, its first row and how many of its group's follow."""
        counts = divided(self.sizes + (self._tile - 1), self._tile)
        ends = self.running(counts)
        tiles = torch.arange(len(self.groups) // self._tile + self.count, device=ends.device, dtype=torch.int32)
        owners = (ends <= tiles[:, None]).sum(1, dtype=torch.int32).clamp(max=self.count - 1)
        firsts = (self.ends - self.sizes - (ends - counts) * self._tile).index_select(0, owners) + tiles * self._tile
        return ends[-1], torch.stack([owners, firsts, self.ends.index_select(0, owners) - firsts], 1)

    def _over_tiles(self, body: Any, result: Tensor, *fixed: Tensor) -> Tensor:
        def iteration(index: Tensor, carry: list[Tensor], inner: list[Tensor]) -> list[Tensor]:
            return [body(carry[0], *take(inner[0], index).unbind(), *inner[1:])]

        count, table = self._tiles
        return loop(iteration, count, self.count * math.ceil(self._even / self._tile), [result], [table, *fixed])[0]

    def _padded(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, 0, self._tile))

    def _without_strays(self, rows: Tensor) -> Tensor:
        return torch.where((self.groups < self.count)[:, None], rows[: len(self.groups)], 0.0)

    def matmul(self, rows: Tensor, stack: Stack) -> Tensor:
        """A tile runs on into the next group's rows, which that group then writes over."""

        def body(result: Tensor, owner: Tensor, first: Tensor, _: Tensor, rows: Tensor, *parts: Tensor) -> Tensor:
            matrix = stack.of(*(take(part, owner) for part in parts)).as_held()
            equation = "ri,oi->ro" if stack.is_flipped else "ri,io->ro"
            return paste(result, einsum(equation, take_rows(rows, first, self._tile), matrix), {0: first})

        padded, outputs = self._padded(rows), stack.matrices().shape[-1]
        return self._without_strays(self._over_tiles(body, rows.new_zeros(len(padded), outputs), padded, *stack.parts))

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        def body(result: Tensor, owner: Tensor, first: Tensor, count: Tensor, left: Tensor, right: Tensor) -> Tensor:
            is_own = torch.arange(self._tile, device=count.device, dtype=torch.int32)[:, None] < count
            left, right = (take_rows(rows, first, self._tile) for rows in (left, right))
            added = einsum("ra,rb->ab", torch.where(is_own, left, 0.0), right)
            return put_at(result, take(result, owner) + added, owner)

        zeros = left.new_zeros(self.count, left.shape[1], right.shape[1])
        return self._over_tiles(body, zeros, self._padded(left), self._padded(right))
