"""Shard a model that has no weights yet, then give each process only its own part of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from gpu_backend.codes import ShardedCodes, take_out
from xlatune.backends.contract import Job
from xlatune.distributed.mesh import Mesh
from xlatune.model.activation_checkpointing import wrap_layer
from xlatune.model.forward import LanguageModel
from xlatune.model.meta_model import MetaModel
from xlatune.model.weights import Weight
from xlatune.patches.torch_private import without_forward_hooks


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """Any operation on the DTensor itself would take a hundred times as long."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _held_dtype(job: Job, weight: Weight) -> torch.dtype:
    """FSDP can widen a layer's weights for each use. So in fp32, 16 published bits stay 16."""
    if not job.only_scores or weight.trained or weight.is_packed or weight.dtype != torch.float32:
        return weight.dtype
    stored = job.weight(weight)[(slice(0, 1),) * len(weight.shape)].dtype
    return stored if stored in (torch.bfloat16, torch.float16) else weight.dtype


def shard_model(job: Job, devices: DeviceMesh, mesh: Mesh, compiled: bool) -> LanguageModel:
    meta_model, remat, ready = job.meta_model, job.config.remat, set[nn.Parameter]()
    in_blocks = {module for block in meta_model.blocks for module in block.modules()}
    for weight in meta_model.weights:
        dtype = _held_dtype(job, weight) if weight.slots[0][0] in in_blocks else weight.dtype
        weight.put(empty := nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), weight.trained))
        if mesh.copy_size == 1 and not weight.trained and dtype == meta_model.dtype:
            ready.add(empty)  # as it lies on the device. FSDP would still copy it for each use
    take_out([weight for weight in meta_model.weights if weight.is_packed])  # FSDP must never see them
    # Masters are fp32 and are cast as they are gathered; gradients are summed in fp32.
    policy = MixedPrecisionPolicy(meta_model.dtype, torch.float32, cast_forward_inputs=False)
    model, compiler = meta_model.language_model(), partial(torch.compile, dynamic=False) if compiled else None
    for layer in meta_model.blocks:  # a tower's shapes change with every micro-batch
        is_inside = remat == "mlp" and not model.routers
        wrap_layer(layer, remat, compiler if layer in meta_model.layers else None, remat_inside=is_inside)
        fully_shard(layer, mesh=devices, mp_policy=policy, ignored_params=ready)
    # Embeddings and the output layer stay together in the root: in a unit of its own, a tied one comes untied.
    fully_shard(model, mesh=devices, mp_policy=policy, reshard_after_forward=False, ignored_params=ready)
    if devices.device_type == "cpu" and devices.size() > 1:
        for unit in (model, *meta_model.blocks):  # asked for a mean, torch 2.8's gloo gives the sum
            unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
    return model


@torch.no_grad()
def fill(model: nn.Module, codes: ShardedCodes, job: Job, mesh: Mesh, index: int, device: torch.device) -> None:
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    for weight in job.meta_model.weights:
        if not weight.is_packed:
            weight.put(weight.get())  # moving unties a weight that FSDP does not hold
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    for weight in job.meta_model.weights:
        if weight.is_packed:
            codes.fill(weight, job.meta_model.read(weight))
        else:
            local(weight.get()).copy_(job.weight(weight)[mesh.region(index, weight.shape, 0)])


def whole_bytes(meta_model: MetaModel, mesh: Mesh) -> int:
    """What `unsharded` adds to a device."""
    copied = [w for w in meta_model.weights if mesh.copy_size > 1 or (w.trained and w.dtype != meta_model.dtype)]
    return sum(w.nbytes * meta_model.dtype.itemsize // 4 if w.trained else w.nbytes for w in copied)


@contextmanager
def unsharded(model: nn.Module, meta_model: MetaModel, codes: ShardedCodes, mesh: Mesh) -> Iterator[None]:
    """Meanwhile each process has all weights, as plain tensors, and FSDP is out of the way.

    Even on one device it would copy every weight for every token.
    """
    held, gathered = {weight: weight.get() for weight in meta_model.weights}, codes.gathered()
    try:
        for weight, value in held.items():
            if isinstance(value, DTensor) and mesh.copy_size > 1:
                gathered[weight] = cast(DTensor, value.detach().to(meta_model.dtype)).full_tensor()
            elif isinstance(value, DTensor):
                gathered[weight] = local(value).to(meta_model.dtype)
        for weight, value in gathered.items():
            weight.put(nn.Parameter(value, False))
        with without_forward_hooks([model, *meta_model.blocks]):
            yield
    finally:
        for weight, value in held.items():
            weight.put(value)
