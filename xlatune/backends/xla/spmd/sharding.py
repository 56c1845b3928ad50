"""Where each tensor lives on the mesh: moving it there and back, and holding the compiler to it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch_xla.distributed.spmd as xs
from torch import Tensor

from xlatune.backends.contract import Sliceable
from xlatune.backends.xla.runtime import private
from xlatune.distributed.mesh import AXES, BATCH_AXES, Mesh, Region

Spec = Mapping[int, tuple[str, ...]]  # the mesh axes that each split dimension is spread over

BATCH: Spec = {0: BATCH_AXES}
TOKENS: Spec = {0: BATCH_AXES, 1: ("context",)}  # [sequences, length, ...]
BETWEEN_LAYERS: Spec = {0: BATCH_AXES, 1: ("context", "tensor")}
PARTS: Spec = {0: (*BATCH_AXES, "context")}  # [sequences × context, length / context, ...]
HEADS: Spec = {0: BATCH_AXES, 1: ("tensor", "context")}  # [sequences, heads, ...]: attention needs whole sequences
ALL_TOKENS: Spec = {0: ("data",)}  # on every device of one copy of the model
EXPERTS: Spec = {0: ("expert",)}


class Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: Spec

    def stacked(self, count: int) -> "Place":
        return Place((count, *self.shape), self.dtype, stacked(self.spec))


def stacked(spec: Spec) -> Spec:
    """The same, behind a first dimension that is whole."""
    return {dim + 1: axes for dim, axes in spec.items()}


class Sharding:
    def __init__(self, mesh: Mesh, devices: Sequence[int]) -> None:
        self.mesh, self.devices = mesh, devices

    @classmethod
    def of_this_host(cls, mesh: Mesh) -> "Sharding":
        return cls(mesh, private.local_devices())

    @cached_property
    def xla_mesh(self) -> Any:
        return xs.Mesh(list(range(self.mesh.size)), tuple(getattr(self.mesh, axis) for axis in AXES), AXES)

    def partition(self, spec: Spec, rank: int) -> tuple[Any, ...]:
        wide = (tuple(axis for axis in spec.get(dim, ()) if getattr(self.mesh, axis) > 1) for dim in range(rank))
        return tuple(axes or None for axes in wide)

    def _op(self, spec: Spec, rank: int) -> Any:
        partition = self.partition(spec, rank)
        return self.xla_mesh.get_op_sharding(partition if any(partition) else ())

    def from_shards(self, shards: Sequence[Tensor], spec: Spec, shape: Sequence[int]) -> Tensor:
        """One for each of this host's devices, padded to the same shape."""
        return private.from_shards(shards, self._op(spec, len(shape)), shape)

    def shards_of(self, tensor: Tensor) -> list[Tensor]:
        return private.to_shards(tensor)

    def local_shape(self, shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
        return tuple(part.stop for part in self.mesh.region(0, tuple(shape), spec))

    def put(self, source: Sliceable, place: Place) -> Tensor:
        """Read only the parts that this host's devices hold."""
        parts: dict[str, Tensor] = {}
        shards = []
        for device in self.devices:
            region = self.mesh.region(device, place.shape, place.spec)
            if str(region) not in parts:
                data = source[region]
                parts[str(region)] = torch.zeros(self.local_shape(place.shape, place.spec), dtype=place.dtype)
                parts[str(region)][tuple(map(slice, data.shape))] = data
            shards.append(parts[str(region)])
        return self.from_shards(shards, place.spec, place.shape)

    def put_whole(self, tensor: Tensor) -> Tensor:
        return self.put(tensor, Place(tuple(tensor.shape), tensor.dtype, {}))

    def put_batch(self, sequences: Tensor) -> Tensor:
        """`sequences` are those of this host's devices, in rising order and each once."""
        groups = [self.mesh.index(device, BATCH_AXES) for device in self.devices]
        blocks = dict(zip(sorted(set(groups)), sequences.chunk(len(set(groups))), strict=True))
        shape = (len(blocks[groups[0]]) * self.mesh.batch_shards, *sequences.shape[1:])
        return self.from_shards([blocks[group] for group in groups], BATCH, shape)

    def take_batch(self, tensor: Tensor) -> Tensor:
        """The reverse of `put_batch`."""
        groups = [self.mesh.index(device, BATCH_AXES) for device in self.devices]
        blocks = dict(zip(groups, self.shards_of(tensor), strict=True))
        return torch.cat([blocks[group] for group in sorted(blocks)])

    def pretend(self, places: Mapping[str, Place]) -> dict[str, Tensor]:
        """Tensors that trace like those of `put`, and take no memory."""
        wanted = {name: (shape, dtype, self._op(spec, len(shape))) for name, (shape, dtype, spec) in places.items()}
        return dict(zip(wanted, private.sharded_placeholders(wanted.values()), strict=True))

    def parts_to_save(self, tensor: Tensor, spec: Spec) -> Iterator[tuple[Region, Tensor]]:
        if any(self.mesh.saves(device, spec) for device in self.devices):
            for device, data in zip(self.devices, self.shards_of(tensor), strict=True):
                region = self.mesh.region(device, tuple(tensor.shape), spec)
                if self.mesh.saves(device, spec):
                    yield region, data[tuple(slice(part.stop - part.start) for part in region)]

    def constrain(self, tensor: Tensor, spec: Spec) -> Tensor:
        """The same values, which the compiler must lay out as `spec`; and so their gradient."""
        if self.mesh.size == 1:
            return tensor
        return _Constraint.apply(tensor, self.xla_mesh, self.partition(spec, tensor.dim()))

    def to_local(self, tensor: Tensor, spec: Spec) -> Tensor:
        """Each device's own part, for code that the compiler must not partition."""
        if self.mesh.size == 1:
            return tensor
        partition = self.partition(spec, tensor.dim())
        fresh = tensor.detach() * 1  # torch_xla would take a barrier's output for the whole tuple of them
        return xs.enable_manual_sharding(self.constrain(fresh, spec), partition, mesh=self.xla_mesh).global_tensor

    def to_global(self, tensor: Tensor, spec: Spec) -> Tensor:
        if self.mesh.size == 1:
            return tensor
        shape = [size * self.mesh.count(spec.get(dim, ())) for dim, size in enumerate(tensor.shape)]
        partition = self.partition(spec, tensor.dim())
        return xs.disable_manual_sharding(tensor, partition, shape, mesh=self.xla_mesh).global_tensor


UNSHARDED = Sharding(Mesh(1, 1), [0])  # for work that knows of no other device


class _Constraint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: Any, partition: tuple[Any, ...]) -> Tensor:
        ctx.mesh, ctx.partition = mesh, partition
        return xs.annotate_custom_sharding(tensor.clone(), mesh, partition).global_tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return xs.annotate_custom_sharding(grad.clone(), ctx.mesh, ctx.partition).global_tensor, None, None
