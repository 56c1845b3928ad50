"""Shard and gather the 4-bit codes and their scales as bytes, beside FSDP.

FSDP2 shards only floats in the versions that users have, and on CUDA it copies them through fp32.
That rewrites all bytes that look like a NaN: https://github.com/pytorch/pytorch/issues/159333.

A layer's bytes lie end to end, and each device keeps an equal part. One all-gather brings them into
one of two buffers, while the layer before computes from the other.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import RunError, UserError
from xlatune.model.meta_model import MetaModel
from xlatune.model.weights import Weight
from xlatune.patches.torch_private import pytree

_ALIGNMENT = 256  # bytes; kernels load several at a time


@dataclass
class _Buffer:
    content: Tensor
    layer: int | None = None  # whose bytes it holds, or is receiving
    gathering: Any = None

    def wait(self) -> None:
        """On CUDA it is the stream that waits, not the host."""
        if self.gathering is not None:
            self.gathering.wait()
            self.gathering = None


class ShardedCodes:
    def __init__(self, meta_model: MetaModel, group: dist.ProcessGroup, device: torch.device) -> None:
        """`group` holds one whole copy of the model."""
        self._group, self._device = group, device
        layers = _packed_by_layer(meta_model) if group.size() > 1 else {}
        self._weights = list(layers.values())
        self._places: dict[Weight, tuple[int, int]] = {}  # its layer, and its first byte there
        self._stored: list[tuple[str, int, int, int]] = []  # of each piece kept here: name, start, stop, checksum
        self.shards: list[Tensor] = []
        for index, (layer, weights) in enumerate(layers.items()):
            *starts, size = itertools.accumulate((_aligned(weight.nbytes) for weight in weights), initial=0)
            self._places |= {weight: (index, start) for weight, start in zip(weights, starts, strict=True)}
            self.shards.append(self._zeros(_aligned(size / group.size())))
            layer.register_forward_pre_hook(partial(self._before_forward, index))
            layer.register_forward_hook(partial(self._after_forward, index))
        largest = group.size() * max(map(len, self.shards), default=0)
        self._buffers = [_Buffer(self._zeros(largest)) for _ in self.shards[:2]]
        # `data` hides the gathers from autograd, which would refuse a saved view although its bytes are back.
        self._views = {
            weight: nn.Parameter(
                self._buffers[index % 2].content.data[start : start + weight.nbytes].view(weight.shape), False
            )
            for weight, (index, start) in self._places.items()
        }

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self._device)

    def fill(self, weight: Weight, stored: Tensor) -> None:
        if stored.numel() != weight.nbytes:
            raise UserError(f"{weight.name} has another size in the model's files than its config.json asks for.")
        if weight not in self._places:
            weight.put(nn.Parameter(stored.to(self._device, copy=True), False))
            return
        index, place = self._places[weight]
        shard, stored = self.shards[index], stored.flatten()
        first = self._group.rank() * len(shard) - place  # the shard's first byte, counted from the weight's
        start, stop = max(first, 0), min(first + len(shard), len(stored))
        if start < stop:
            shard[start - first : stop - first] = stored[start:stop]
            self._stored.append((weight.name, start, stop, _checksum(stored[start:stop])))

    def check(self, process_group: ProcessGroup) -> None:
        """Gathers every layer as a step does, and compares each piece with what its owner read."""
        if not self.shards:
            return
        pieces: dict[str, list[list[Any]]] = {}
        everyones = process_group.gather(self._stored)
        for rank in dist.get_process_group_ranks(self._group):
            for name, *piece in everyones[rank]:
                pieces.setdefault(name, []).append(piece)
        wrong = []
        for index, weights in enumerate(self._weights):
            self._use(index, index + 1)
            for weight in weights:
                gathered = weight.get().cpu().flatten()
                if any(_checksum(gathered[start:stop]) != stored for start, stop, stored in pieces[weight.name]):
                    wrong.append(weight.name)
        for rank, first in enumerate(process_group.gather(wrong[0] if wrong else None)):
            if first:
                raise RunError(
                    f"The 4-bit weights that process {rank} gathered differ from the stored ones, first in {first}. "
                    "The link between the devices changes bytes, so the run would train on corrupted weights. "
                    "Check the driver and NCCL (try NCCL_P2P_DISABLE=1), or use one device."
                )

    def gathered(self) -> dict[Weight, Tensor]:
        """All layers' at once, in memory of their own."""
        layers = [self._zeros(len(shard) * self._group.size()) for shard in self.shards]
        for whole, shard in zip(layers, self.shards, strict=True):
            _all_gather(whole, shard, self._group)
        return {w: layers[index][start : start + w.nbytes].view(w.shape) for w, (index, start) in self._places.items()}

    def _before_forward(self, index: int, layer: nn.Module, args: Any) -> None:
        self._use(index, index + 1)

    def _after_forward(self, index: int, layer: nn.Module, args: Any, output: Any) -> None:
        if outputs := [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]:
            register_multi_grad_hook(outputs, lambda grad: self._use(index, index - 1), mode="any")

    def _use(self, index: int, following: int) -> None:
        self._gather(index).wait()
        for weight in self._weights[index]:
            weight.put(self._views[weight])
        if 0 <= following < len(self.shards):
            self._gather(following)

    def _gather(self, index: int) -> _Buffer:
        buffer, shard = self._buffers[index % 2], self.shards[index]
        if buffer.layer != index:
            buffer.wait()
            if buffer.layer is not None:
                take_out(self._weights[buffer.layer])  # so that a stray use fails, and reads no other layer's bytes
            whole, buffer.layer = buffer.content[: len(shard) * self._group.size()], index
            buffer.gathering = _all_gather(whole, shard, self._group, async_op=True)
        return buffer


def _all_gather(whole: Tensor, shard: Tensor, group: dist.ProcessGroup, async_op: bool = False) -> Any:
    gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # newer torch renames it
    return gather(whole, shard, group, async_op=async_op)


def take_out(weights: Sequence[Weight]) -> None:
    for weight in weights:
        for module, attribute in weight.slots:
            module.register_parameter(attribute, None)


def _packed_by_layer(meta_model: MetaModel) -> dict[nn.Module, list[Weight]]:
    """What belongs to no one layer is left out. It stays whole, as FSDP's root does throughout a step."""
    owners = [(module, layer) for layer in dict.fromkeys(meta_model.blocks) for module in layer.modules()]
    counts = Counter(module for module, _ in owners)
    owner = {module: layer for module, layer in owners if counts[module] == 1}
    found: dict[nn.Module, list[Weight]] = {}
    for weight in meta_model.weights:
        if weight.is_packed and weight.slots[0][0] in owner:
            found.setdefault(owner[weight.slots[0][0]], []).append(weight)
    return found


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _checksum(data: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(data.numpy().data)
