"""The cache of generation on the SPMD mesh. The layers of a scan share each of its tensors, as they do weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.backends.xla.layers.remat import Layers, Stacked
from xlatune.backends.xla.layers.repeats import Repeats
from xlatune.backends.xla.lowering.primitives import put_along, take
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Unit
from xlatune.backends.xla.spmd.sharding import BATCH, HEADS, Place, Sharding, Spec
from xlatune.distributed.mesh import Mesh
from xlatune.model.attention.kv_cache import Cache, CacheShape, Slot
from xlatune.patches.torch_private import pytree

START = "/cache/start"


class _Held(NamedTuple):
    slot: Slot
    member: Place
    place: Place


class CacheLayout:
    def __init__(self, shape: CacheShape, repeats: Sequence[Repeats], mesh: Mesh, dtype: torch.dtype) -> None:
        stage_of = {layer: stage for run in repeats for stage in run.stages for layer in stage}
        self.held: dict[str, _Held] = {}  # in the order in which a trace asks for them
        for number, slot in enumerate(shape.slots):
            has_heads = slot.kind != "inputs" and slot.sizes[0] % mesh.count(HEADS[1]) == 0
            sizes = slot.shape(shape.sequences_per_device * mesh.batch_shards, shape.capacity)
            member, stage = Place(sizes, slot.dtype(dtype), HEADS if has_heads else BATCH), stage_of.get(slot.layer)
            if not stage or slot.layer == stage[0]:
                self.held[f"/cache/{number}"] = _Held(slot, member, member.stacked(len(stage)) if stage else member)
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

    def _scanned(self, run: Repeats, stages: list[Stacked], hidden: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        cache, start, select = self.cache, len(self.cache.updates), self.cache.select

        def body(stage: Stacked, index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            call, before = stage.call_at(index, carry[0], fixed), len(cache.updates)
            cache.select = lambda stack: take(stack, index)
            (output, *_), _ = self.forward(call, self.values_of(self.units(call.layer), index), None)
            return pytree.tree_leaves(output)[:1], list(zip(cache.updates[before:], self.specs[before:], strict=False))

        hidden, stacks = self.scan(run, [partial(body, stage) for stage in stages], hidden, arguments)
        cache.select, cache.updates[start:] = select, [stack for own in stacks for stack in own]
        return hidden
