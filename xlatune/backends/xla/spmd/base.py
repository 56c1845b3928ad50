"""What the strategies on an SPMD mesh share: one process a host, the state by name, and batches by shard."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from xlatune.backends.contract import Backend, Job, Shard, StepMetrics, Update
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.kernels.choice import RaggedKernel
from xlatune.backends.xla.lowering.four_bit import XlaFourBitLinear
from xlatune.backends.xla.runtime import startup
from xlatune.backends.xla.spmd.decoding import Program, SpmdDecoder
from xlatune.backends.xla.spmd.expert_axis import with_expert_axis
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Entry
from xlatune.backends.xla.spmd.sharding import Sharding
from xlatune.backends.xla.spmd.state import load_entries, saved_shards, zero_sums
from xlatune.backends.xla.spmd.step import ARRAY, NUMBERS, REPORT, SCALAR, Step, batch_inputs
from xlatune.config import RunConfig
from xlatune.data.collate import MicroBatch
from xlatune.distributed.mesh import fit_mesh
from xlatune.errors import TunedStepFailed, Untraceable, UserError, first_line, is_out_of_memory
from xlatune.generation.programs import Decoder
from xlatune.generation.sizing import Room
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.meta_model import MetaModel
from xlatune.objectives.contract import BatchFunction, Objective
from xlatune.utils.console import say, speaking
from xlatune.utils.patching import replaced


class SpmdBackend(Backend):
    name = "xla"
    profiling = staticmethod(startup.profiling)
    four_bit_layer = XlaFourBitLinear
    sharding_type = Sharding
    step: Step
    _graphs: Any  # that are compiled, by their names
    _kernel: str
    _experts: str | None
    _has_fallback = _has_stepped = _is_decoding = False

    def __init__(self, config: RunConfig, tpu: Tpu | None) -> None:
        self._tpu, self._strategy, self._memory_gib = tpu, config.xla_strategy, config.device_memory_gib
        count, self.host = startup.start_spmd(tpu)
        if config.num_devices not in (None, count):
            remedy = "A run uses every chip; leave it unset." if tpu else f"The count is fixed once. {startup.RESTART}"
            raise UserError(f"num_devices is {config.num_devices}, but XLA has {count} here. {remedy}")
        self.process_group = self.host.process_group()
        speaking.set(self.process_group.is_first)
        self.mesh = self._asked_mesh = fit_mesh(config.mesh, count)
        self.device_kind = f"TPU {tpu.generation}" if tpu else "CPU"
        self.peak_flops, self.memory = (tpu.chip.peak_flops, tpu.chip.memory) if tpu else (None, None)
        self.dtype = startup.choose_dtype(config, tpu)
        self.sharding = self.sharding_type.of_this_host(self.mesh)
        self.devices = self.sharding.devices
        startup.check_fp32_survives(lambda value: self.sharding.shards_of(self.sharding.put_whole(value))[0])
        self._counted_before = startup.counters()
        self.state: Tensors = {}
        self._kept: Tensors = {}

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        """Until a step has been taken, a plainer one can start over with nothing lost."""
        try:
            yield
        except Exception as error:
            is_users = isinstance(error, UserError) and not isinstance(error, Untraceable)
            if self._has_stepped or not self._has_fallback or is_users or is_out_of_memory(error):
                raise
            cause = ("" if isinstance(error, Untraceable) else f"{type(error).__name__}: ") + first_line(error)
            raise TunedStepFailed(cause) from error

    def arrange(self, meta_model: MetaModel, config: RunConfig) -> None:
        if (mesh := with_expert_axis(self._asked_mesh, config, meta_model)) != self.mesh:
            if mesh != self._asked_mesh:
                say(f"Keeping the experts in place on {mesh.expert} devices: their tokens take fewer bytes to move.")
            self.mesh, self.sharding = mesh, self.sharding_type(mesh, self.devices)

    @abstractmethod
    def _run(self, name: str, function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        """Start `function` on the state and `tensors`. Outputs that are named like the state replace it."""

    def put(self, micro_batch: MicroBatch) -> Tensors:
        return {name: self.sharding.put_batch(tensor) for name, tensor in batch_inputs(micro_batch).items()}

    def forward_backward(self, objective: Objective, micro_batches: Sequence[Tensors], update: Update) -> None:
        assert self.step.accumulates, "the job has no room for gradients: its gradient_accumulation_steps is 1"
        name = "accumulate" if objective is self.step.objective else f"accumulate ({objective.name})"
        with self._on_trial():
            numbers = self._numbers(update)
            for batch in micro_batches:
                self._run(name, partial(self.step.accumulate, objective=objective), batch | numbers)

    def optim_step(self, update: Update) -> Tensor:
        return self._end_step("update", self.step.update, {}, update)

    def train_step(self, objective: Objective, micro_batches: Sequence[Tensors], update: Update) -> Tensor:
        if self.step.accumulates or objective is not self.step.objective:
            return super().train_step(objective, micro_batches, update)
        (batch,) = micro_batches
        return self._end_step("train", self.step.train, batch, update)

    def _numbers(self, update: Update) -> Tensors:
        return {NUMBERS: self.sharding.put_whole(self.step.numbers(update))}

    def _end_step(self, name: str, function: Callable[[Tensors], Tensors], batch: Tensors, update: Update) -> Tensor:
        with self._on_trial():
            ticket = self._run(name, function, batch | self._numbers(update))[REPORT]
            if self._has_fallback and not self._has_stepped and self.read([ticket])[0].first_bad_step:
                raise FloatingPointError("its loss or gradient is not finite")
        self._has_stepped = True
        return ticket

    def read(self, tickets: Sequence[Tensor]) -> list[StepMetrics]:
        return [StepMetrics.of(self.sharding.shards_of(ticket)[0], self.step.objective) for ticket in tickets]

    def infer(self, name: str, function: BatchFunction, micro_batches: Iterator[Tensors]) -> list[Tensors]:
        with self._on_trial():
            pending = [self._run(name, partial(self.step.infer, function), batch) for batch in micro_batches]
            return [dict(self._on_host(*entry) for entry in outputs.items()) for outputs in pending]

    def _on_host(self, name: str, output: Tensor) -> tuple[str, Tensor]:
        if name.startswith(SCALAR):
            return name.removeprefix(SCALAR), self.sharding.shards_of(output)[0][0]
        return name.removeprefix(ARRAY), self.sharding.take_batch(output)

    def room(self) -> Room:
        by_name, local = self.step.layout.places, self.sharding.local_shape
        places = [*by_name.values(), *map(by_name.__getitem__, self._kept)]
        held = sum(math.prod(local(shape, spec)) * dtype.itemsize for shape, dtype, spec in places)
        return Room.beside(held + self.step.beside, self.memory, self._memory_gib, len(self.devices))

    def _ragged_kernel(self) -> RaggedKernel | None:
        return None

    @contextmanager
    def decoding(self, shape: CacheShape) -> Iterator[Decoder]:
        layout, kernel = self.step.cache_layout(shape), self._ragged_kernel()

        def run(name: str, program: Program, batch: Tensors, whole: Tensors) -> Tensors:
            inputs = {key: self.sharding.put_batch(tensor) for key, tensor in batch.items()}
            inputs |= {key: self.sharding.put_whole(tensor) for key, tensor in whole.items()}
            return self._run(name, lambda tensors: program(self.step.programs(layout, dict(tensors), kernel)), inputs)

        try:
            with self._on_trial(), replaced(self, "_is_decoding", True):
                decoder = SpmdDecoder(layout, self.sharding, run)
                self.state |= decoder.empty_cache()
                yield decoder
        finally:
            for name in layout.held:
                self.state.pop(name, None)

    @property
    def _trained(self) -> dict[str, Entry]:
        return {name: e for name, e in self.step.layout.entries.items() if e.unit.first.trained and not e.moment}

    def put_weights(self, job: Job) -> None:
        for name in self._trained:
            del self.state[name]  # there may be no room for both
        self.state |= load_entries(job, self._trained, self.sharding)

    def restart(self, job: Job) -> None:
        entries = {name: entry for name, entry in self.step.layout.entries.items() if entry.unit.first.trained}
        for name in (*entries, *self.step.layout.sums):
            del self.state[name]
        self.state |= load_entries(job, entries, self.sharding) | zero_sums(self.step.layout, self.sharding)
        self.step.follow(job)

    def forget_programs(self) -> None:
        self._graphs.clear()

    def keep_weights(self, job: Job) -> None:
        self._kept = load_entries(job, self._trained, self.sharding)

    def swap_weights(self) -> None:
        for name, other in self._kept.items():
            self._kept[name], self.state[name] = self.state[name], other

    def weight_shards(self) -> Iterator[Shard]:
        return saved_shards(self._trained.values(), self.state, self.sharding)

    def moment_shards(self) -> Iterator[Shard]:
        return saved_shards((e for e in self.step.layout.entries.values() if e.moment), self.state, self.sharding)

    def facts(self) -> dict[str, Any]:
        chosen = {"xla_strategy": self._strategy, "attention_kernel": self._kernel}
        return startup.counters(since=self._counted_before) | chosen | {"experts_kernel": self._experts}

    def become_a_twin(self) -> None:
        self.state, self._kept, self._graphs, self._has_stepped = {}, {}, type(self._graphs)(), True

    def unload(self) -> None:
        self.state.clear()
        self._kept.clear()
        self._has_stepped = False
