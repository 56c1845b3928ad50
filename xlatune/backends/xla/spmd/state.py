"""Bring the state onto the devices a tensor at a time, and copy it back."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch_xla
from torch import Tensor

from xlatune.backends.contract import Job, Shard, Sliceable
from xlatune.backends.xla.lowering.primitives import put_at
from xlatune.backends.xla.runtime.private import to_shards
from xlatune.backends.xla.spmd.graph import Graph, Tensors
from xlatune.backends.xla.spmd.layout import Entry, Layout
from xlatune.backends.xla.spmd.sharding import Place, Sharding
from xlatune.distributed.mesh import Region

# Bytes. Stacks up to this size are put together on the host, which spares two small compilations.
SMALL_STACK = 2**27
_ITERATION = "/iteration"


def load_state(job: Job, layout: Layout, sharding: Sharding) -> Tensors:
    state = load_entries(job, layout.entries, sharding)
    state |= {name: sharding.put_whole(buffer) for name, (*_, buffer) in layout.buffers.items()}
    return state | zero_sums(layout, sharding)


def zero_sums(layout: Layout, sharding: Sharding) -> Tensors:
    return {name: sharding.put(torch.zeros(()).expand(at.shape), at) for name, at in layout.sums.items()}


def load_entries(job: Job, entries: dict[str, Entry], sharding: Sharding) -> Tensors:
    stacks = {name: entry for name, entry in entries.items() if entry.unit.is_stack}
    if all(_nbytes(entry.place) <= SMALL_STACK for entry in stacks.values()):
        stacks = {}
    state = {}
    for name, entry in entries.items():
        if name not in stacks:
            source = _Stacked(job, entry) if entry.unit.is_stack else _source(job, entry, 0)
            state[name] = sharding.put(source, entry.place)
    for count in sorted({len(entry.names) for entry in stacks.values()}):
        state |= _fill(job, {name: entry for name, entry in stacks.items() if len(entry.names) == count}, sharding)
    return state


def _nbytes(place: Place) -> int:
    return math.prod(place.shape) * place.dtype.itemsize


def _source(job: Job, entry: Entry, iteration: int) -> Sliceable:
    if entry.moment:
        return job.moment(entry.names[iteration], entry.member.shape)
    return job.weight(entry.unit.weights[iteration])


class _Stacked:
    def __init__(self, job: Job, entry: Entry) -> None:
        self._sources = [_source(job, entry, iteration) for iteration in range(len(entry.names))]

    def __getitem__(self, region: Region) -> Tensor:
        return torch.stack([source[region[1:]] for source in self._sources])


def _fill(job: Job, stacks: dict[str, Entry], sharding: Sharding) -> Tensors:
    """Make stacks of one depth on the devices, and write them a layer at a time."""

    def zeros(_: Tensors) -> Tensors:
        places = {name: entry.place for name, entry in stacks.items()}
        made = {name: torch.zeros(p.shape, dtype=p.dtype, device=torch_xla.device()) for name, p in places.items()}
        return {name: sharding.constrain(tensor, places[name].spec) for name, tensor in made.items()}

    def write(inputs: Tensors) -> Tensors:
        written = {name: put_at(inputs[name], inputs[f"{name}{_ITERATION}"], inputs[_ITERATION][0]) for name in stacks}
        return {name: sharding.constrain(stack, stacks[name].place.spec) for name, stack in written.items()} | {
            _ITERATION: sharding.constrain(inputs[_ITERATION] + 1, {})
        }

    state = Graph(zeros, {})({}) | {_ITERATION: sharding.put_whole(torch.zeros(1, dtype=torch.int32))}
    graph = None
    for iteration in range(len(next(iter(stacks.values())).names)):
        layer = {
            f"{name}{_ITERATION}": sharding.put(_source(job, entry, iteration), entry.member)
            for name, entry in stacks.items()
        }
        graph = graph or Graph(write, state | layer)
        state = graph(state | layer)
        del layer
        to_shards(state[_ITERATION])  # waits, or layers would pile up on the devices
    del state[_ITERATION]
    return state


def saved_shards(entries: Iterable[Entry], state: Tensors, sharding: Sharding) -> Iterator[Shard]:
    for entry in entries:
        names: Sequence[str] = entry.names
        for region, data in sharding.parts_to_save(state[names[0]], entry.place.spec):
            if entry.unit.is_stack:
                yield from (
                    Shard(name, entry.member.shape, region[1:], part) for name, part in zip(names, data, strict=True)
                )
            else:
                yield Shard(names[0], entry.member.shape, region, data)
