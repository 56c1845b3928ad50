"""The cache of generation on the SPMD mesh. The layers of a scan share each of its tensors, as they do weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlatune.backends.xla.kernels.choice import RaggedKernel
from xlatune.backends.xla.layers.remat import Layers, Stacked
from xlatune.backends.xla.layers.repeats import Repeats
from xlatune.backends.xla.lowering.primitives import take
from xlatune.backends.xla.spmd.layout import Unit
from xlatune.backends.xla.spmd.sharding import ALL_TOKENS, BATCH, HEADS, Place, Sharding, Spec, stacked
from xlatune.distributed.mesh import Mesh
from xlatune.model.attention.kv_cache import Cache, CacheShape, Part, Slot
from xlatune.model.attention.packed import Rule
from xlatune.patches.torch_private import pytree


class _Held(NamedTuple):
    slot: Slot
    member: Place
    place: Place

    @property
    def row_dim(self) -> int:
        return len(self.place.shape) - len(self.member.shape)


def _spec_for(heads: int, mesh: Mesh) -> Spec:
    return HEADS if heads % mesh.count(HEADS[1]) == 0 else BATCH


class CacheLayout:
    def __init__(self, shape: CacheShape, repeats: Sequence[Repeats], mesh: Mesh, dtype: torch.dtype) -> None:
        stage_of = {layer: stage for run in repeats for stage in run.stages for layer in stage}
        self.shape, self.held = shape, dict[str, _Held]()  # in the order in which a trace asks for them
        for number, slot in enumerate(shape.slots):
            spec = BATCH if slot.kind == "inputs" else _spec_for(slot.sizes[0], mesh)
            sizes = slot.shape(shape.rows * mesh.batch_shards, shape.capacity)
            member, stage = Place(sizes, slot.dtype(dtype), spec), stage_of.get(slot.layer)
            if not stage or slot.layer == stage[0]:
                self.held[f"/cache/{number}"] = _Held(slot, member, member.stacked(len(stage)) if stage else member)
        self.places = {name: held.place for name, held in self.held.items()}


class ShardedCache(Cache):
    """Tokens come to the device that has their row. Left free, the compiler might move the cache to them."""

    sharding: Sharding
    kernel: RaggedKernel | None
    index: Tensor | None = None  # of the layer in its stacks, inside a scan

    def _of_layer(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else take(tensor, self.index)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        spec = _spec_for(key.shape[1], self.sharding.mesh)
        query, key, value = (self.sharding.constrain(tensor, spec) for tensor in (query, key, value))
        output = super().attend(query, key, value, segments, rule, sinks)
        return self.sharding.constrain(output, {0: spec[0], 2: spec.get(1, ())})

    def _old(self, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, rule: Rule) -> Part:
        if not (self.kernel and self._segments.shape[1] == 1 and self.kernel.takes(keys, values)):
            return super()._old(query, keys, values, hidden, rule)
        sharding, spec = self.sharding, _spec_for(query.shape[1], self.sharding.mesh)
        keys, values = (sharding.to_local(t, spec if self.index is None else stacked(spec)) for t in (keys, values))
        lengths = torch.where(self._segments[:, 0] > 0, self.filled, 0)
        hidden, lengths = (sharding.to_local(tensor.int(), BATCH) for tensor in (hidden, lengths))
        where = [lengths] if self.index is None else [lengths, sharding.to_local(self.index.view(1), {})]
        found = self.kernel(sharding.to_local(query, spec), keys, values, hidden, where, rule.softcap)
        logsumexp, output = (sharding.to_global(tensor, spec) for tensor in found)
        return Part(logsumexp, lambda share: share * output)

    def with_earlier(self, tokens: Tensor, count: int) -> Tensor:
        return self.sharding.constrain(super().with_earlier(self.sharding.constrain(tokens, BATCH), count), BATCH)

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor
    ) -> Tensor:
        spec = _spec_for(value.shape[2], self.sharding.mesh)
        placed = partial(self.sharding.constrain, spec={0: spec[0], 2: spec.get(1, ())})
        beta = None if beta is None else placed(beta)
        return placed(super().recur(placed(query), placed(key), placed(value), placed(decay), beta, segments))


class DecodingLayers(Layers):
    """They keep nothing for a backward pass. Where tokens come to the weights, the matmuls learn how each lies."""

    cache: ShardedCache
    specs: Sequence[Spec]  # of one layer's part of each of the cache's tensors

    def _placed(self, unit: Unit, value: Tensor) -> Tensor:
        if self.between != ALL_TOKENS:
            return super()._placed(unit, value)
        return self._rewrites.note_place(self.sharding.constrain(value, unit.spec), unit.spec, unit.first.paths[0])

    def _scanned(self, run: Repeats, stages: list[Stacked], hidden: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        cache, start = self.cache, len(self.cache.updates)

        def body(stage: Stacked, index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            call, before, cache.index = stage.call_at(index, carry[0], fixed), len(cache.updates), index
            (output, *_), _ = self.forward(call, self.values_of(self.units(call.layer), index), None)
            return pytree.tree_leaves(output)[:1], list(zip(cache.updates[before:], self.specs[before:], strict=False))

        hidden, stacks = self.scan(run, [partial(body, stage) for stage in stages], hidden, arguments)
        cache.index, cache.updates[start:] = None, [stack for own in stacks for stack in own]
        return hidden
