"""The contract, kept by tracing the step anew each time and leaving the rest to torch_xla."""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xlatune.backends.contract import Job, Update
from xlatune.backends.hardware import Tpu
from xlatune.backends.xla.fsdpv2.sharding import PublicSharding
from xlatune.backends.xla.fsdpv2.step import WrappedStep
from xlatune.backends.xla.spmd.base import SpmdBackend
from xlatune.backends.xla.spmd.graph import Tensors, as_for_xla, tracing
from xlatune.backends.xla.spmd.state import load_state
from xlatune.backends.xla.spmd.step import batch_inputs
from xlatune.config import RunConfig
from xlatune.data.collate import MicroBatch
from xlatune.utils.console import say
from xlatune.utils.seeds import derive_seed


class Fsdpv2Backend(SpmdBackend):
    sharding_type = PublicSharding

    def __init__(self, config: RunConfig, tpu: Tpu | None) -> None:
        super().__init__(config, tpu)
        self._graphs: list[str] = []

    def settings_for(self, config: RunConfig) -> RunConfig:
        return super().settings_for(config).checkpointed_by_default()

    def choose_attention(self, job: Job) -> str:
        self._kernel = "model" if job.meta_model.why_unpacked else "plain"
        if self._kernel == "plain":
            say("Attention: plain, since fsdpv2 uses no kernels.")
        kind = "plain" if job.config.sorts_all_tokens else "loop"
        self._experts = kind if job.meta_model.capabilities.mixtures else None
        self._has_fallback = self._experts == "loop"
        return self._kernel

    def fast_paths(self, config: RunConfig) -> list[tuple[str, Any]]:
        return [("experts_kernel", "plain")] * (self._experts == "loop")

    def load(self, job: Job) -> None:
        torch_xla.sync()  # else what is pending joins the first step's graph, and the second compiles anew
        with self._on_trial():
            self.step = step = WrappedStep(job, self.sharding)
            self.state = load_state(job, step.layout, self.sharding)
            step.wrap(self.state)

    def put(self, micro_batch: MicroBatch) -> Tensors:
        """It stays on the host. A sync in the main thread would take up a tensor that is not yet sharded."""
        return batch_inputs(micro_batch)

    def _numbers(self, update: Update) -> Tensors:
        torch_xla.manual_seed(derive_seed(self.step.seed, "step", update.step))
        return super()._numbers(update)

    def _run(self, name: str, function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        if name not in self._graphs:
            say(f"Compiling the {name} graph.")
            self._graphs.append(name)
        results = self._trace(function, tensors)
        xm.wait_device_ops()  # the graph before this one ran meanwhile
        torch_xla.sync()
        return results

    def _trace(self, function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        tensors = {name: self.sharding.put_batch(t) if t.is_cpu else t for name, t in tensors.items()}
        # Python's numbers must be constants where each device does its own work, and not inputs that all share.
        with tracing() if self._experts == "loop" or self._is_decoding else as_for_xla():
            outputs = function({name: tensor.clone() for name, tensor in (self.state | tensors).items()})
        with torch.no_grad():
            for name in [name for name in outputs if name in self.state]:
                self.state[name].copy_(outputs.pop(name))  # in place, so that torch_xla reuses the buffer
        return outputs

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"graphs": self._graphs}

    def unload(self) -> None:
        super().unload()
        vars(self).pop("step", None)
        self._graphs.clear()
