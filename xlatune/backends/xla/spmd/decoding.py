"""The cache of generation on the SPMD mesh. The layers of a scan share each of its tensors, as they do weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.backends.xla.layers.remat import Iteration, Layers
from xlatune.backends.xla.layers.repeats import Repeats
from xlatune.backends.xla.lowering.primitives import put_along, take
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Unit
from xlatune.backends.xla.spmd.sharding import BATCH, HEADS, Place, Sharding, Spec
from xlatune.distributed.mesh import Mesh
from xlatune.model.cache import Cache, CacheShape, Slot
from xlatune.utils.torch_private import pytree

START = "/cache/start"


class _Held(NamedTuple):
    slot: Slot
    member: Place
    place: Place


class CacheLayout:
    def __init__(self, shape: CacheShape, repeats: Sequence[Repeats], mesh: Mesh, dtype: torch.dtype) -> None:
        run_of = {layer: run for run in repeats for layer in run.layers}
        self.held: dict[str, _Held] = {}  # in the order in which a trace asks for them
        for number, slot in enumerate(shape.slots):
            has_heads = slot.kind != "inputs" and slot.sizes[0] % mesh.count(HEADS[1]) == 0
            sizes = slot.shape(shape.sequences_per_device * mesh.batch_shards, shape.capacity)
            member, run = Place(sizes, slot.dtype(dtype), HEADS if has_heads else BATCH), run_of.get(slot.layer)
            if not run or slot.layer < run.first + run.period:
                self.held[f"/cache/{number}"] = _Held(slot, member, member.stacked(run.iterations) if run else member)
        self.places = {name: held.place for name, held in self.held.items()}

    def cache(self, inputs: Tensors) -> Cache:
        return Cache([inputs[name] for name in self.held], inputs[START][0])

    def written(self, inputs: Tensors, cache: Cache, sharding: Sharding) -> Tensors:
        outputs = {}
        for (name, (slot, _, place)), update in zip(self.held.items(), cache.updates, strict=True):
            update = sharding.constrain(update.to(place.dtype), place.spec)
            new = put_along(inputs[name], update, cache.start, -2) if slot.kind == "by_token" else update
            outputs[name] = sharding.constrain(new, place.spec)
        return outputs


class DecodingLayers(Layers):
    """They keep nothing for a backward pass, and tell the matmuls where each weight lies."""

    cache: Cache
    specs: Sequence[Spec]  # of one layer's part of each of the cache's tensors

    def _placed(self, unit: Unit, value: Tensor) -> Tensor:
        return self._rewrites.note_place(self.sharding.constrain(value, unit.spec), unit.spec)

    def _scanned(self, first: Iteration, hidden: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        cache, before, select = self.cache, len(self.cache.updates), self.cache.select

        def iteration(index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            (hidden,), cache.select = carry, lambda stack: take(stack, index)
            for call in first.calls_at(index, fixed):
                unit_values = self.values_of(self.units(call.layer), index)
                (output, *_), _ = self.forward(call.with_tensors([hidden, *call.tensors[1:]]), unit_values, None)
                hidden = pytree.tree_leaves(output)[0]
            return [hidden], list(zip(cache.updates[before:], self.specs[before:], strict=False))

        (hidden,), cache.updates[before:] = self.scan(first.run, iteration, [hidden], arguments)
        cache.select = select
        return hidden
