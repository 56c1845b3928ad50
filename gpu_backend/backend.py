"""The contract, kept with FSDP2 in one process a device."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from gpu_backend import checks, device, sharding
from gpu_backend.attention import ByExample, Flex
from gpu_backend.codes import ShardedCodes
from gpu_backend.ops import Pass, as_inputs
from gpu_backend.update import LossScale, Updater
from xlatune.backends.contract import Backend, Job, Shard, StepMetrics, Update
from xlatune.backends.local_shards import LocalShards
from xlatune.config import SFTConfig
from xlatune.data.batches import Batch, filler
from xlatune.distributed.mesh import BATCH_AXES, fit_mesh
from xlatune.distributed.rank import Rank
from xlatune.model import attention, kernel_check
from xlatune.model.four_bit import FourBitLinear
from xlatune.model.language_model import DeviceOps, Inputs, WholeLogitsOps
from xlatune.optim import AdamW
from xlatune.utils.console import say

KERNELS: dict[str, Callable[[Tensor], attention.Kernel]] = {"flex": Flex, "sdpa": ByExample}


class FsdpBackend(Backend):
    four_bit_layer = FourBitLinear

    def __init__(self, config: SFTConfig, name: str, rank: Rank) -> None:
        super().__init__(config)
        self.name, self.process_group, self.devices = name, rank.process_group(), [rank.index]
        self.local_processes = rank.local_count
        self.mesh = fit_mesh(config.mesh, rank.count)
        self._device = device.open_device(name, rank)
        self._on_gpu = self._device.type == "cuda"
        self.device_kind = torch.cuda.get_device_name() if self._on_gpu else "CPU"
        self.memory = torch.cuda.get_device_properties(self._device).total_memory if self._on_gpu else None
        self.peak_flops = device.peak_flops(self.device_kind)
        self.dtype = device.choose_dtype(
            config.asked_dtype, torch.cuda.get_device_capability() if self._on_gpu else None
        )
        self._owns_group = device.join_group(self._device, rank)

    def load(self, job: Job) -> None:
        self._blueprint = job.blueprint
        self._choose_fast_paths(job)
        devices = init_device_mesh(self._device.type, (self.mesh.data, self.mesh.fsdp), mesh_dim_names=BATCH_AXES)
        over = devices if self.mesh.data > 1 else devices["fsdp"]
        self._model = sharding.shard_model(job.blueprint, over, self._compiled, self.config.remat)
        codes = ShardedCodes(job.blueprint, devices.get_group("fsdp"), self._device)
        sharding.fill(self._model, codes, job, self.mesh, self.process_group.index, self._device)
        codes.check(self.process_group)
        # FSDP puts gathered copies into the layers while they run, so the sharded ones are held here.
        self._trained = [weight.get() for weight in job.blueprint.trained]
        values = [sharding.local(parameter) for parameter in self._trained]
        self._shards = LocalShards(job, values, self.optimizer, self.mesh, self.process_group.index)
        self._scale = LossScale(self._device, self.dtype == torch.float16, job.saved_numbers.get("loss_scale"))
        self._updater = Updater(
            self._shards, self._scale, devices.get_group("fsdp"), self.config.max_grad_norm, self._fused
        )

    def choose_attention(self, job: Job) -> str:
        blueprint, asked = job.blueprint, self.config.attention_kernel
        names = {
            "auto": ["flex", "sdpa"] if self._on_gpu else ["sdpa"],
            "flex": ["flex", "sdpa"],
            "sdpa": ["sdpa"],
            "plain": [],
        }
        self._kernel = (
            "model" if blueprint.why_unpacked else next((n for n in names[asked] if self._trusts(n, job)), "plain")
        )
        return self._kernel

    def _choose_fast_paths(self, job: Job) -> None:
        blueprint = job.blueprint
        self._chunked = self._all(checks.chunked_loss_works(self._device, self.dtype))
        self._fused = isinstance(self.optimizer, AdamW) and self._all(
            checks.fused_adamw_works(self.optimizer, self._device)
        )
        self._compiled = self._on_gpu if self.config.torch_compile is None else self.config.torch_compile
        if self._compiled:
            say("Compiling one layer, to compare it with the eager one.")
            blueprint.move_buffers(self._device)
            trial = self.put(filler(job.train_shape))
            self._compiled = self._all(checks.compiled_layers_work(blueprint, self._device, trial.inputs, trial.ops))

    def _trusts(self, name: str, job: Job) -> bool:
        def kernel(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: attention.Rule) -> Tensor:
            return KERNELS[name](segments.cpu())(query, key, value, segments, rule)

        def run(
            function: Callable[[kernel_check.Probe], kernel_check.Probe], probe: kernel_check.Probe
        ) -> kernel_check.Probe:
            return function({key: tensor.to(self._device) for key, tensor in probe.items()})

        length = min(job.train_shape.length, 512)
        return self._all(kernel_check.trusted(name, kernel, job.blueprint.capabilities.heads, self.dtype, length, run))

    def _all(self, passed: bool) -> bool:
        return all(self.process_group.gather(passed))

    def put(self, batch: Batch) -> Pass:
        # A compiled kernel needs one shape, and dense attention over one long row would cost more.
        inputs = as_inputs(batch, as_one_row=self._kernel == "sdpa" and not self._compiled)
        kernel = KERNELS[self._kernel](inputs.segments) if self._kernel in KERNELS else attention.plain
        ops = (DeviceOps if self._chunked else WholeLogitsOps)(kernel)
        if self._on_gpu:
            with torch.cuda.device(self._device):  # this thread has its own current device
                inputs = Inputs(*(tensor.pin_memory().to(self._device, non_blocking=True) for tensor in inputs))
        else:
            ops.chunk_logits //= 8  # a CPU gains nothing from larger chunks
        return Pass(inputs, ops, int(batch.dropout_seeds[0]))

    def train_step(self, micro_batches: Sequence[Pass], update: Update) -> Tensor:
        self._model.train()
        total = torch.zeros((), device=self._device)
        for inputs, ops, seed in micro_batches:
            torch.manual_seed(seed)
            loss = self._model(inputs, ops) / update.trained_tokens
            (loss * self._scale.value * self.mesh.size).backward()  # FSDP averages over devices; the step sums
            total += loss.detach()
        dist.all_reduce(total)
        grads = [sharding.local(torch.zeros_like(p) if p.grad is None else p.grad) for p in self._trained]
        for parameter in self._trained:
            parameter.grad = None
        # FSDP moves an uneven shard into padded storage at its first forward pass.
        self._shards.values = [sharding.local(parameter) for parameter in self._trained]
        return self._updater.apply(grads, total, update)

    def read(self, tickets: Sequence[Tensor]) -> list[StepMetrics]:
        return [StepMetrics.of(ticket) for ticket in tickets]

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterator[Pass]) -> float:
        self._model.eval()
        total = torch.zeros((), device=self._device, dtype=torch.float64)
        for inputs, ops, _ in micro_batches:
            total += self._model(inputs, ops)
        self._model.reshard()  # type: ignore[operator]  # no backward pass follows to do it
        dist.all_reduce(total)
        return total.item()

    def weight_shards(self) -> Iterator[Shard]:
        return self._shards.weight_shards()

    def moment_shards(self) -> Iterator[Shard]:
        return self._shards.moment_shards()

    def numbers_to_save(self) -> dict[str, Any]:
        scale = self._scale
        return {"loss_scale": [scale.value.item(), scale.good_steps.item()]} if scale.enabled else {}

    def facts(self) -> dict[str, Any]:
        return {
            "compilations": 0,  # of XLA graphs
            "cpu_fallbacks": 0,
            "attention_kernel": self._kernel,
            "chunked_loss": self._chunked,
            "fused_optimizer": self._fused,
            "compiled_layers": self._compiled,
        }

    def close(self) -> None:
        for name in ("_model", "_blueprint", "_trained", "_shards", "_updater"):
            vars(self).pop(name, None)
        gc.collect()
        if self._on_gpu:
            torch.cuda.empty_cache()
        if self._owns_group:
            dist.destroy_process_group()
