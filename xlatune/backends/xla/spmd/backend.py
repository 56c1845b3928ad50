"""The contract, kept with compiled graphs on an SPMD mesh: the tuned strategy."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch_xla.experimental.callback import on_ready_event

from xlatune.backends.contract import Job, Update
from xlatune.backends.hardware import Tpu, check_matmul_precision
from xlatune.backends.xla.kernels import choice
from xlatune.backends.xla.runtime import private
from xlatune.backends.xla.spmd.base import SpmdBackend
from xlatune.backends.xla.spmd.graph import Graph, Tensors
from xlatune.backends.xla.spmd.sharding import BATCH, Sharding
from xlatune.backends.xla.spmd.state import load_state
from xlatune.backends.xla.spmd.step import Step
from xlatune.config import RunConfig
from xlatune.distributed.mesh import Mesh
from xlatune.model.forward import Capabilities
from xlatune.utils.console import say

_MOST_QUEUED = 16  # graphs. At 32 torch_xla waits with Python's lock held, which would silence the watchdog


class XlaBackend(SpmdBackend):
    is_one_graph = _has_fallback = True

    def __init__(self, config: RunConfig, tpu: Tpu | None) -> None:
        self._running: Tensor | None = None  # the last step's ticket
        with self._on_trial():
            super().__init__(config, tpu)
        check_matmul_precision(config.matmul_precision, tpu)
        self._graphs: dict[str, Graph] = {}
        self._queued = 0

    @property
    def _by_sequence(self) -> Sharding:
        return Sharding(Mesh(1, self.mesh.size), self.devices)

    def _run_once(self, function: Callable[[Tensors], Tensors], sequence: Tensors) -> Tensors:
        """Give every device the same sequence, and return what this host's last one made of it."""
        sharding = self._by_sequence
        inputs = {name: sharding.put_batch(torch.cat([one] * len(self.devices))) for name, one in sequence.items()}
        graph = Graph(lambda given: {name: sharding.constrain(t, BATCH) for name, t in function(given).items()}, inputs)
        return {name: private.to_shards(tensor)[-1] for name, tensor in graph(inputs).items()}

    def choose_attention(self, job: Job) -> str:
        config, checking = job.config, (job, self._by_sequence, self._run_once)
        with self._on_trial():
            self._kernel = choice.choose_attention(config.attention_kernel, self._tpu, *checking)
            self._experts = choice.choose_experts(config.experts_kernel, self._tpu, *checking)
            is_checked = bool(self._tpu) or config.attention_kernel == "splash"
            self._recurrence = choice.choose_recurrence(is_checked, *checking)
        return self._kernel

    def fast_paths(self, config: RunConfig) -> list[tuple[str, Any]]:
        paths = [("attention_kernel", "plain")] * (self._kernel == "splash")
        paths += [("experts_kernel", "plain")] * (self._experts == "megablox")
        return [*paths, *[("scan_layers", False)] * config.scan_layers]

    def load(self, job: Job) -> None:
        with self._on_trial():
            kernels = choice.make_kernels(self._kernel, self._experts, self._recurrence, self._tpu, job, self.sharding)
            self.step = Step(job, self.sharding, kernels)
            self.state = load_state(job, self.step.layout, self.sharding)
        self._unchecked: Capabilities | None = job.meta_model.capabilities

    def _ragged_kernel(self) -> choice.RaggedKernel | None:
        """It is checked when it is first needed, so that a run that never generates pays nothing."""
        if model := self._unchecked:
            kernel = choice.make_ragged(self._kernel, self._tpu, self.sharding)
            works = kernel and choice.trusts_ragged(kernel, model, self.dtype, self._by_sequence, self._run_once)
            self._ragged, self._unchecked = kernel if all(self.process_group.gather(bool(works))) else None, None
        return self._ragged

    def _end_step(self, name: str, function: Callable[[Tensors], Tensors], batch: Tensors, update: Update) -> Tensor:
        ticket = super()._end_step(name, function, batch, update)
        # Stay one step ahead of the device and no more, so that a stop or a time limit acts at once.
        if self._running is not None:
            on_ready_event(self._running).wait()
        self._running, self._queued = ticket, 0
        return ticket

    def _run(self, name: str, function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        inputs = ChainMap(tensors, self.state)
        if name not in self._graphs:
            say(f"Compiling the {name} graph, once.")
            self._graphs[name] = Graph(function, inputs)
        self._queued += 1
        if self.process_group.count > 1 and self._queued % _MOST_QUEUED == 0:
            xm.wait_device_ops()
        outputs = self._graphs[name](inputs)
        self.state.update((name, tensor) for name, tensor in outputs.items() if name in self.state)
        return outputs

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "graphs": list(self._graphs),
            "recurrence": self._recurrence,
            "looped_layers": sum(len(run.layers) for run in self.step.layout.repeats),
        }

    def unload(self) -> None:
        super().unload()
        self._graphs.clear()
        self._running = None
