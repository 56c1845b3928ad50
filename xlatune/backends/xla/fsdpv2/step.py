"""The step with each layer in torch_xla's wrapper, under torch_xla's checkpointing, and with plain kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch import Tensor, nn
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from xlatune.backends.contract import Job
from xlatune.backends.xla.kernels.choice import Kernels, make_attention
from xlatune.backends.xla.kernels.experts import ShardedExperts
from xlatune.backends.xla.kernels.grouped import Looped
from xlatune.backends.xla.layers.checkpointing import checkpoint_part
from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.spmd.cache import CacheLayout, ShardedCache
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Unit
from xlatune.backends.xla.spmd.sharding import BETWEEN_LAYERS, Sharding
from xlatune.backends.xla.spmd.step import Installed, Step
from xlatune.distributed.mesh import AXES
from xlatune.model.activation_checkpointing import remat_part
from xlatune.model.linear_attention.recurrence import TpuRecurrence
from xlatune.model.moe import experts
from xlatune.model.moe.grouped_matmul import Stack, Tiles
from xlatune.patches.torch_private import pytree


class WrappedStep(Step):
    scans = False

    def __init__(self, job: Job, sharding: Sharding) -> None:
        everywhere, in_place = experts.sorting(partial(_SpreadTiles, sharding)), ShardedExperts(Looped, sharding)
        attention = make_attention("plain", None, job, sharding)
        kernels = Kernels(attention, everywhere if job.config.sorts_all_tokens else in_place, TpuRecurrence())
        super().__init__(job, sharding, kernels)
        self._rewrites: Rewrites | None = None  # of the micro-batch in progress

    def wrap(self, state: Tensors) -> None:
        """The weights come sharded. Left to the wrapper, each would be whole on the host until the first step."""
        for unit in self.layout.units:
            unit.first.put(nn.Parameter(state[unit.first.name], requires_grad=False))
        for name, (module, attribute, _) in self.layout.buffers.items():
            setattr(module, attribute, state[name])
        wrapped = {layer: self._wrapped(layer, number) for number, layer in enumerate(self._meta_model.blocks)}
        for parent in list(self._model.modules()):
            for name, child in parent.named_children():
                if child in wrapped:
                    setattr(parent, name, wrapped[child])

    def _wrapped(self, layer: nn.Module, number: int) -> nn.Module:
        if part := remat_part(layer, self._config.remat):
            checkpoint_part(part, self._model.routers, self._replaying)
        own = layer.forward

        def numbered(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            assert self._rewrites
            with self._rewrites.in_layer(number):
                return own(*args, **kwargs)

        layer.forward = MethodType(numbered, layer)
        # Its own `shard_output` would leave the activations whole along the data axis.
        return SpmdFullyShardedDataParallel(layer, mesh=self._sharding.xla_mesh, shard_output=self._shard_output)

    def _replaying(self) -> AbstractContextManager[Any]:
        assert self._rewrites
        return self._rewrites.from_here()

    def _shard_output(self, output: Any, mesh: Any) -> None:
        hidden = pytree.tree_leaves(output)[0]
        xs.mark_sharding(hidden, mesh, self._sharding.partition(BETWEEN_LAYERS, hidden.dim()))

    def _decoding_layers(
        self, layout: CacheLayout, cache: ShardedCache, stays: bool, rewrites: Rewrites, inputs: Tensors
    ) -> Installed:
        return self._layers(rewrites, inputs)

    @contextmanager
    def _layers(self, rewrites: Rewrites, inputs: Tensors) -> Iterator[dict[Unit, Tensor]]:
        """The model computes on copies, which are in the compute type and which barriers may change."""
        units, self._rewrites = self.layout.units, rewrites
        grads: dict[Unit, Tensor] = {}
        held = [unit.first.get() for unit in units]
        for unit in units:
            value = inputs[unit.first.name].to(self._meta_model.dtype if unit.first.trained else unit.first.dtype)
            unit.first.put(value.clone().requires_grad_(unit.first.trained and torch.is_grad_enabled()))
        try:
            yield grads
            grads.update((unit, grad) for unit in self.layout.trained if (grad := unit.first.get().grad) is not None)
        finally:  # whatever still holds a tensor of the trace makes it an output of the graph
            for unit, parameter in zip(units, held, strict=True):
                unit.first.put(parameter)
            self._model.routers.clear(self._model)
            self._rewrites = None


class _SpreadTiles(Tiles):
    """Every device sorts the whole micro-batch's rows, and multiplies a share of the tiles."""

    def __init__(self, sharding: Sharding, groups: Tensor, count: int) -> None:
        super().__init__(groups, count)
        self._sharding = sharding

    def multiply(self, tiles: Tensor, stack: Stack) -> Tensor:
        spread = partial(self._sharding.constrain, spec={0: AXES})
        return spread(super().multiply(spread(tiles), stack.of(*map(spread, stack.parts))))
