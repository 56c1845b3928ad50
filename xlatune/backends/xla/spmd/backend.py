"""The contract, kept with compiled graphs on an SPMD mesh."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.experimental.callback import on_ready_event

from xlatune.backends.contract import Backend, Job, Shard, StepMetrics, Update
from xlatune.backends.hardware import Tpu, check_matmul_precision
from xlatune.backends.xla.kernels import choice
from xlatune.backends.xla.lowering.four_bit import XlaFourBitLinear
from xlatune.backends.xla.runtime import private, startup
from xlatune.backends.xla.spmd.expert_axis import with_expert_axis
from xlatune.backends.xla.spmd.graph import Graph, Tensors
from xlatune.backends.xla.spmd.sharding import BATCH, Sharding
from xlatune.backends.xla.spmd.state import load_state, saved_shards
from xlatune.backends.xla.spmd.step import ARRAY, NUMBERS, REPORT, SCALAR, Step, batch_inputs
from xlatune.config import SFTConfig
from xlatune.data.batches import MicroBatch
from xlatune.distributed.mesh import Mesh, fit_mesh
from xlatune.errors import UserError
from xlatune.model.blueprint import Blueprint
from xlatune.objectives.contract import BatchFunction
from xlatune.utils.console import say, speaking


class XlaBackend(Backend):
    name = "xla"
    profiling = staticmethod(startup.profiling)
    four_bit_layer = XlaFourBitLinear
    is_one_graph = True

    def __init__(self, config: SFTConfig, tpu: Tpu | None) -> None:
        super().__init__(config)
        self._tpu = tpu
        if not xr.is_spmd():
            xr.use_spmd()
        count = startup.count_devices(tpu)
        if config.num_devices not in (None, count):
            cure = "A run uses every chip; leave it unset." if tpu else f"The count is fixed once. {startup.RESTART}"
            raise UserError(f"num_devices is {config.num_devices}, but XLA has {count} here. {cure}")
        self.process_group = startup.join_hosts()
        speaking.set(self.process_group.is_first)
        self.mesh = fit_mesh(config.mesh, count)
        self.devices = private.local_devices()
        self.device_kind = f"TPU {tpu.generation}" if tpu else "CPU"
        self.peak_flops, self.memory = (tpu.chip.peak_flops, tpu.chip.memory) if tpu else (None, None)
        self.dtype = startup.choose_dtype(config, tpu)
        check_matmul_precision(config.matmul_precision, tpu)
        self.sharding = Sharding(self.mesh, self.devices)
        startup.keep_compilations(config, tpu)
        startup.check_fp32_survives(lambda value: private.to_shards(self.sharding.put_whole(value))[0])
        self._counted_before = startup.counters()
        self.state: Tensors = {}
        self._graphs: dict[str, Graph] = {}
        self._running: Tensor | None = None

    def arrange(self, blueprint: Blueprint) -> None:
        if (mesh := with_expert_axis(self.mesh, self.config, blueprint)) != self.mesh:
            say(f"Keeping the experts in place on {mesh.expert} devices: their tokens take fewer bytes to move.")
            self.mesh, self.sharding = mesh, Sharding(mesh, self.devices)

    def choose_attention(self, job: Job) -> str:
        by_sequence = Sharding(Mesh(1, self.mesh.size), self.devices)

        def run_once(function: Callable[[Tensors], Tensors], sequence: Tensors) -> Tensors:
            """Give every device the same sequence, and return what this host's last one made of it."""
            inputs = {
                name: by_sequence.put_batch(torch.cat([tensor] * len(self.devices)))
                for name, tensor in sequence.items()
            }
            graph = Graph(
                lambda tensors: {name: by_sequence.constrain(t, BATCH) for name, t in function(tensors).items()}, inputs
            )
            return {name: private.to_shards(tensor)[-1] for name, tensor in graph(inputs).items()}

        config, checking = self.config, (job, by_sequence, run_once)
        self._kernel = choice.choose_attention(config.attention_kernel, self._tpu, *checking)
        self._experts = choice.choose_experts(config.experts_kernel, self._tpu, *checking)
        self._recurrence = choice.choose_recurrence(bool(self._tpu) or config.attention_kernel == "splash", *checking)
        return self._kernel

    def load(self, job: Job) -> None:
        kernels = choice.make_kernels(self._kernel, self._experts, self._recurrence, self._tpu, job, self.sharding)
        self.step = Step(job, self.config, self.optimizer, self.sharding, kernels)
        self.state = load_state(job, self.step.layout, self.sharding)

    def put(self, micro_batch: MicroBatch) -> Tensors:
        return {name: self.sharding.put_batch(tensor) for name, tensor in batch_inputs(micro_batch).items()}

    def train_step(self, micro_batches: Sequence[Tensors], update: Update) -> Tensor:
        numbers = {NUMBERS: self.sharding.put_whole(self.step.numbers(update))}
        if self.step.accumulates:
            for batch in micro_batches:
                self._run("accumulate", self.step.accumulate, batch | numbers)
            ticket = self._run("update", self.step.update, numbers)[REPORT]
        else:
            ticket = self._run("train", self.step.train, micro_batches[0] | numbers)[REPORT]
        # Stay one step ahead of the device and no more, so that a stop or a time limit acts at once.
        if self._running is not None:
            on_ready_event(self._running).wait()
        self._running = ticket
        return ticket

    def _run(self, name: str, function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        inputs = ChainMap(tensors, self.state)
        if name not in self._graphs:
            say(f"Compiling the {name} graph, once.")
            self._graphs[name] = Graph(function, inputs)
        outputs = self._graphs[name](inputs)
        self.state.update((name, tensor) for name, tensor in outputs.items() if name in self.state)
        return outputs

    def read(self, tickets: Sequence[Tensor]) -> list[StepMetrics]:
        return [StepMetrics.of(private.to_shards(ticket)[0], self.step.objective) for ticket in tickets]

    def infer(self, name: str, function: BatchFunction, micro_batches: Iterator[Tensors]) -> list[Tensors]:
        pending = [self._run(name, partial(self.step.infer, function), batch) for batch in micro_batches]
        return [dict(self._on_host(*entry) for entry in outputs.items()) for outputs in pending]

    def _on_host(self, name: str, output: Tensor) -> tuple[str, Tensor]:
        if name.startswith(SCALAR):
            return name.removeprefix(SCALAR), private.to_shards(output)[0][0]
        return name.removeprefix(ARRAY), self.sharding.take_batch(output)

    def weight_shards(self) -> Iterator[Shard]:
        entries = self.step.layout.entries.values()
        return saved_shards((e for e in entries if e.unit.first.trained and not e.moment), self.state, self.sharding)

    def moment_shards(self) -> Iterator[Shard]:
        return saved_shards((e for e in self.step.layout.entries.values() if e.moment), self.state, self.sharding)

    def facts(self) -> dict[str, Any]:
        return startup.counters(since=self._counted_before) | {
            "graphs": list(self._graphs),
            "attention_kernel": self._kernel,
            "experts_kernel": self._experts,
            "recurrence": self._recurrence,
            "looped_layers": sum(len(run.layers) for run in self.step.layout.repeats),
        }

    def close(self) -> None:
        self.state.clear()
        self._graphs.clear()
