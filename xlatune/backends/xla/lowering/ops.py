"""The forward pass's device operations, as they suit XLA."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor

from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.spmd.sharding import HEADS, PARTS, TOKENS, Sharding
from xlatune.model.attention.packed import Kernel, Rule
from xlatune.model.linear_attention.recurrence import Recurrence
from xlatune.model.ops import TpuOps


class XlaOps(TpuOps):
    def __init__(
        self,
        kernel: Kernel,
        sharding: Sharding,
        rewrites: Rewrites | None = None,
        recurrence: Recurrence = TpuOps.recurrence,
    ) -> None:
        super().__init__(partial(_by_heads, kernel, sharding))
        self._rewrites, self.recurrence = rewrites, recurrence
        self._sharding, self.batch_shards = sharding, sharding.mesh.batch_shards * sharding.mesh.context

    def pick(self, hidden: Tensor, order: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each device's part of a sequence becomes a sequence of its own."""
        batch_size = len(hidden) * self._sharding.mesh.context
        hidden, order, targets = (
            self._sharding.constrain(tensor.reshape(batch_size, -1, *tensor.shape[2:]), PARTS)
            for tensor in (self._sharding.constrain(hidden, TOKENS), order, targets)
        )
        return _Pick.apply(hidden, order, targets.shape[1], self._sharding), targets

    def as_picked(self, values: Tensor) -> Tensor:
        return self._sharding.constrain(
            values.reshape(len(values) * self._sharding.mesh.context, -1, values.shape[2]), PARTS
        )

    def spread(self, values: Tensor, order: Tensor) -> Tensor:
        parts = len(order) * self._sharding.mesh.context
        return super().spread(values.reshape(parts, -1), order.reshape(parts, -1)).reshape(order.shape)

    def rematerialising(self) -> AbstractContextManager[Any]:
        return self._rewrites or super().rematerialising()

    def after(self, tensor: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        tensor = tensor.clone()
        xm.optimization_barrier_([tensor, *earlier])
        return tensor


def _by_heads(
    kernel: Kernel,
    sharding: Sharding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    rule: Rule,
    sinks: Tensor | None = None,
) -> Tensor:
    """Ulysses context parallelism: an all-to-all gives each device whole sequences, for some of the heads."""
    ways = sharding.mesh.count(HEADS[1])
    if ways == 1:
        return kernel(query, key, value, segments, rule, sinks)
    copies = ways // math.gcd(ways, key.shape[1])
    key, value = (tensor[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for tensor in (key, value))
    query, key, value = (sharding.constrain(tensor, HEADS) for tensor in (query, key, value))
    return sharding.constrain(kernel(query, key, value, segments, rule, sinks), {0: HEADS[0], 2: HEADS[1]})


def _take(values: Tensor, places: Tensor, sharding: Sharding) -> Tensor:
    """values[sequence, places[sequence]], as one gather of whole vectors on each device."""
    values, places = sharding.to_local(values, PARTS), sharding.to_local(places, PARTS)
    batch_size, length, width = values.shape
    starts = torch.arange(batch_size, device=places.device, dtype=places.dtype)[:, None] * length
    taken = values.reshape(-1, width).index_select(0, (places + starts).flatten())
    return sharding.to_global(taken.view(batch_size, -1, width), PARTS)


class _Pick(torch.autograd.Function):
    """`order` is a permutation, so the gradient is a gather too. A TPU is slow to scatter."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, order: Tensor, count: int, sharding: Sharding) -> Tensor:
        ctx.order, ctx.sharding = order, sharding
        return _take(hidden, order[:, :count], sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        count = grad.shape[1]
        slots = ctx.order.argsort(dim=1).int()
        spread = _take(grad, slots.clamp(max=count - 1), ctx.sharding)
        return torch.where((slots < count)[..., None], spread, 0.0), None, None, None
