"""Grouped matmuls: rows that are sorted by expert, each multiplied by its own expert's matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.patches import torch_private


class Stack(NamedTuple):
    """A matrix for each expert."""

    parts: tuple[Tensor, ...]  # the matrices, or their codes and scales
    is_flipped: bool  # they are outputs by inputs
    expand: Callable[..., Tensor] | None = None  # from the codes and scales of one expert, or of several

    def as_held(self) -> Tensor:
        return self.expand(*self.parts) if self.expand else self.parts[0]

    def matrices(self) -> Tensor:
        """[..., inputs, outputs]"""
        return self.as_held().mT if self.is_flipped else self.as_held()

    def of(self, *parts: Tensor) -> "Stack":
        return Stack(parts, self.is_flipped, self.expand)


class Grouped(ABC):
    """Made for one layer's rows. `groups` is each row's expert, in rising order, of `count`."""

    has_autograd = True

    def __init__(self, groups: Tensor, count: int) -> None:
        self.groups, self.count = groups, count
        self.numbers = torch.arange(count, device=groups.device, dtype=torch.int32)
        self.sizes = (groups == self.numbers[:, None]).sum(1, dtype=torch.int32)
        self.ends = self.running(self.sizes)

    def running(self, counts: Tensor) -> Tensor:
        """The cumulative sum over the groups, in operations that every compiler takes."""
        return torch.where(self.numbers <= self.numbers[:, None], counts, 0).sum(1, dtype=torch.int32)

    def membership(self, dtype: torch.dtype) -> Tensor:
        return (self.groups[:, None] == self.numbers).to(dtype)

    def linear(self, rows: Tensor, stack: Stack) -> Tensor:
        """`matmul` with gradients. 4-bit weights are expanded again for those, unless a compiler decides that."""
        if self.has_autograd and (not stack.expand or torch.compiler.is_compiling()):
            return self.matmul(rows, stack)
        return _Linear.apply(self, stack.of(), rows, *stack.parts)

    @abstractmethod
    def matmul(self, rows: Tensor, stack: Stack) -> Tensor: ...

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each group, its rows of `left` transposed, times those of `right`. Needed where autograd is not."""
        raise NotImplementedError


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grouped: Grouped, form: Stack, rows: Tensor, *parts: Tensor) -> Tensor:
        ctx.grouped, ctx.form = grouped, form
        ctx.save_for_backward(rows if ctx.needs_input_grad[3] else None, *parts)
        return grouped.matmul(rows, form.of(*parts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grouped, form, (rows, *parts) = ctx.grouped, ctx.form, ctx.saved_tensors
        rows_grad = grouped.matmul(grad, Stack(tuple(parts), not form.is_flipped, form.expand))
        if rows is None:
            return None, None, rows_grad, *[None] * len(parts)
        return None, None, rows_grad, grouped.outer(grad, rows) if form.is_flipped else grouped.outer(rows, grad)


class ByExpert(Grouped):
    """The reference: a matmul for each expert that has rows. It reads their counts back from the device."""

    def __init__(self, groups: Tensor, count: int) -> None:
        super().__init__(groups, count)
        self._sizes = self.sizes.tolist()

    def matmul(self, rows: Tensor, stack: Stack) -> Tensor:
        each = zip(rows.split(self._sizes), *(part.unbind() for part in stack.parts), strict=True)
        return torch.cat([own @ stack.of(*parts).matrices() for own, *parts in each if len(own)])


class GroupedMm(Grouped):
    """torch's own: a kernel on a GPU, and XLA's ragged dot under TorchTPU."""

    def matmul(self, rows: Tensor, stack: Stack) -> Tensor:
        matrices = stack.matrices()
        inputs, outputs = matrices.shape[1:]
        if inputs % 8 or outputs % 8:  # it wants rows of whole 16 bytes, which an adapter's rank need not give
            rows, matrices = F.pad(rows, (0, -inputs % 8)), F.pad(matrices, (0, -outputs % 8, 0, -inputs % 8))
        return torch_private.grouped_mm(rows, matrices, self.ends)[:, :outputs]


class Tiles(Grouped):
    """In static shapes and plain operations, at up to twice the work: each group is padded to whole tiles of rows."""

    def __init__(self, groups: Tensor, count: int) -> None:
        super().__init__(groups, count)
        total, bits = len(groups), max(len(groups) // count, 8).bit_length() - 1
        tiles = (self.sizes + (2**bits - 1)) >> bits
        tile_ends = self.running(tiles)
        shifts = ((tile_ends - tiles) << bits) - (self.ends - self.sizes)  # from a group's rows to their places

        def numbers(count: int) -> Tensor:
            return torch.arange(count, device=groups.device, dtype=torch.int32)

        most = (total >> bits) + count
        self._experts = (tile_ends <= numbers(most)[:, None]).sum(1, dtype=torch.int32).clamp(max=count - 1)
        self._rows = (numbers(most << bits).view(most, -1) - shifts.index_select(0, self._experts)[:, None]).flatten()
        self._rows = self._rows.clamp(max=total - 1)  # nothing reads the places that are left over
        self._places = numbers(total) + shifts.index_select(0, groups)

    def matmul(self, rows: Tensor, stack: Stack) -> Tensor:
        tiles = rows.index_select(0, self._rows).unflatten(0, (len(self._experts), -1))
        for_each = stack.of(*(part.index_select(0, self._experts) for part in stack.parts))
        return self.multiply(tiles, for_each).flatten(0, 1).index_select(0, self._places)

    def multiply(self, tiles: Tensor, stack: Stack) -> Tensor:
        return torch.bmm(tiles, stack.matrices())
