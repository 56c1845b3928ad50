"""The graphs of a run's training step, evaluation and generation, traced for a TPU on inputs that hold no data."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch_xla.runtime as xr

from xlatune.backends.contract import Job, Update
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.fsdpv2.step import WrappedStep
from xlatune.backends.xla.kernels.choice import make_kernels, make_ragged
from xlatune.backends.xla.lowering import matmul
from xlatune.backends.xla.runtime import private, startup
from xlatune.backends.xla.spmd.decoding import GIVEN, STEPS, Program, XlaPrograms
from xlatune.backends.xla.spmd.graph import Tensors, trace
from xlatune.backends.xla.spmd.sharding import BATCH, Place, Sharding
from xlatune.backends.xla.spmd.step import NUMBERS, Step, batch_inputs
from xlatune.distributed.mesh import Mesh
from xlatune.errors import UserError
from xlatune.generation.programs import blank_batches
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.plan.compiler import Module

Graph = tuple[Callable[[Tensors], Tensors], Tensors]  # with one device's batch


class Tracer:
    def __init__(self, job: Job, mesh: Mesh, kernel: str, experts: str | None, tpu: Tpu) -> None:
        startup.switch_spmd_on()
        if xr.device_type() != "CPU" or startup.count_devices(None) != mesh.size:
            raise UserError(f"XLA has already started in this process, on other devices. {startup.RESTART}")
        startup.set_precision(job.meta_model.dtype)
        self.job, self.mesh, self._sharding = job, mesh, Sharding(mesh, range(mesh.size))
        self._ragged = make_ragged(kernel, tpu, self._sharding)
        if job.config.xla_strategy == "spmd":
            self._step = Step(job, self._sharding, make_kernels(kernel, experts, "scan", tpu, job, self._sharding))
        else:
            self._step = WrappedStep(job, self._sharding)

    def training(self) -> list[Module]:
        """The first runs once for each micro-batch."""
        numbers = Place(tuple(self._step.numbers(Update(1, 0.0, 1)).shape), torch.float32, {})
        batch = batch_inputs(self.job.objective.filler(self.job.train_shape))
        return self._modules({step.__name__: (step, batch) for step in self._step.functions}, {NUMBERS: numbers})

    def evaluation(self) -> list[Module]:
        objective = self.job.objective
        batch = batch_inputs(objective.filler(self.job.eval_shape or self.job.train_shape))
        return self._modules({"evaluate": (partial(self._step.infer, objective.checked_sums), batch)}, {})

    def generation(self, cache: CacheShape, sampling: Sampling) -> list[Module]:
        """The last one decodes."""
        layout = self._step.cache_layout(cache)

        def graph(program: Program, batch: Tensors) -> Graph:
            given = {GIVEN + name: tensor for name, tensor in batch.items()}
            return lambda inputs: program(self._step.programs(layout, inputs, self._ragged)), given

        reading, copying, decoding = blank_batches(cache, sampling)
        graphs = {
            "prompt": graph(XlaPrograms.after_reading, reading),
            "copy": graph(XlaPrograms.after_copying, copying),
            "decode": graph(partial(XlaPrograms.after_decoding, filters=sampling.filters), decoding),
        }
        return self._modules(graphs, layout.places | {STEPS: Place((1,), torch.int32, {})})

    def _modules(self, graphs: Mapping[str, Graph], more_state: Mapping[str, Place]) -> list[Module]:
        sharding, places = self._sharding, {**self._step.layout.places, **more_state}
        state = sharding.pretend(places)
        if isinstance(self._step, WrappedStep):
            self._step.wrap(state)
        found = []
        for title, (function, one_device) in graphs.items():
            batch = {
                name: Place((len(tensor) * sharding.mesh.batch_shards, *tensor.shape[1:]), tensor.dtype, BATCH)
                for name, tensor in one_device.items()
            }
            with matmul.as_on_tpu():
                outputs, parameters = trace(function, state | sharding.pretend(batch))
            names = [parameter if isinstance(parameter, str) else None for parameter in parameters]
            beside = [place for name, place in places.items() if name not in names]
            size = sum(math.prod(sharding.local_shape(shape, spec)) * dtype.itemsize for shape, dtype, spec in beside)
            donated = [number for number, name in enumerate(names) if name in outputs]
            found.append(Module(title, private.module_of(list(outputs.values())), donated, size + self.job.beside))
        return found
