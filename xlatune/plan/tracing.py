"""The graphs of a run's training step, traced for a TPU on inputs that hold no data."""

import math

import torch
import torch_xla.runtime as xr

from xlatune.backends.contract import Job, Update
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.fsdpv2.step import WrappedStep
from xlatune.backends.xla.kernels.choice import make_kernels
from xlatune.backends.xla.lowering import matmul
from xlatune.backends.xla.runtime import private, startup
from xlatune.backends.xla.spmd.graph import trace
from xlatune.backends.xla.spmd.sharding import BATCH, Place, Sharding
from xlatune.backends.xla.spmd.step import NUMBERS, Step, batch_inputs
from xlatune.config import SFTConfig
from xlatune.distributed.mesh import Mesh
from xlatune.errors import UserError
from xlatune.optim import make_optimizer
from xlatune.plan.compiler import Module


def start(devices: int) -> None:
    if not xr.is_spmd():
        xr.use_spmd()
    if xr.device_type() != "CPU" or startup.count_devices(None) != devices:
        raise UserError(f"XLA has already started in this process, on other devices. {startup.RESTART}")


def modules(config: SFTConfig, job: Job, mesh: Mesh, kernel: str, experts: str | None, tpu: Tpu) -> list[Module]:
    startup.set_precision(job.blueprint.dtype)
    sharding = Sharding(mesh, range(mesh.size))
    building = job, config, make_optimizer(config), sharding
    is_tuned = config.xla_strategy == "spmd"
    step = (
        Step(*building, make_kernels(kernel, experts, "scan", tpu, job, sharding))
        if is_tuned
        else WrappedStep(*building)
    )
    batch = {
        name: Place((len(tensor) * mesh.batch_shards, *tensor.shape[1:]), tensor.dtype, BATCH)
        for name, tensor in batch_inputs(job.objective.filler(job.train_shape)).items()
    }
    numbers = {NUMBERS: Place(tuple(step.numbers(Update(1, 0.0, 1)).shape), torch.float32, {})}
    inputs = sharding.pretend(step.layout.places | batch | numbers)
    if isinstance(step, WrappedStep):
        step.wrap(inputs)
    found = []
    for function in step.functions:
        with matmul.as_on_tpu():
            outputs, parameters = trace(function, inputs)
        names = [parameter if isinstance(parameter, str) else None for parameter in parameters]
        beside = [place for name, place in step.layout.places.items() if name not in names]
        found.append(
            Module(
                function.__name__,
                private.module_of(list(outputs.values())),
                [number for number, name in enumerate(names) if name in outputs],
                sum(math.prod(sharding.local_shape(shape, spec)) * dtype.itemsize for shape, dtype, spec in beside),
            )
        )
    return found
