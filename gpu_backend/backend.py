"""The contract, kept with FSDP2 in one process a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from gpu_backend import checks, device, float16, lean_linears, onednn, recompiles, sharding
from gpu_backend.attention import ByExample, Flex
from gpu_backend.codes import ShardedCodes
from gpu_backend.update import FsdpShards
from xlatune.backends.contract import Job, Update
from xlatune.backends.eager import EagerBackend, Prepared
from xlatune.backends.eager_decoding import InPlaceDecoder, own_forward
from xlatune.backends.layer_check import compiled_layers_work
from xlatune.backends.update import LossScale, Numbers, numbers_of
from xlatune.config import RunConfig
from xlatune.data.collate import MicroBatch
from xlatune.distributed.mesh import FSDP_AXES, fit_mesh
from xlatune.distributed.rank import Rank
from xlatune.errors import Overflow
from xlatune.generation.chooser import Chooser, CpuChooser, EagerChooser
from xlatune.generation.programs import Decoder
from xlatune.generation.sampling import Filters
from xlatune.generation.sizing import Room
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.attention.shared_prefixes import SharedPrefixes
from xlatune.model.checks import kernel_check
from xlatune.model.forward import Call
from xlatune.model.moe import experts
from xlatune.model.moe.grouped_matmul import ByExpert, GroupedMm
from xlatune.model.ops import DeviceOps, WholeLogitsOps
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.objectives.contract import BatchFunction, Objective
from xlatune.optim import AdamW
from xlatune.utils.console import say
from xlatune.utils.patching import replaced

KERNELS: dict[str, Callable[[Tensor], attention.Kernel]] = {"flex": Flex, "sdpa": ByExample}
CPU_CHUNK_DIVISOR = 8  # a CPU gains nothing from larger chunks of logits
_MOST_FOR_WEIGHTS = 0.9  # of the free memory, while generating. A small cache costs less than gathering for each token


class FsdpBackend(EagerBackend):
    four_bit_layer = FourBitLinear

    def __init__(self, config: RunConfig, name: str, rank: Rank) -> None:
        self.name, self.process_group, self.devices = name, rank.process_group(), [rank.index]
        self.local_processes = rank.local_count
        self.mesh = fit_mesh(config.mesh, rank.count)
        self._device = device.open_device(name, rank)
        self._on_gpu = self._device.type == "cuda"
        self.device_kind = torch.cuda.get_device_name() if self._on_gpu else "CPU"
        self.memory = torch.cuda.get_device_properties(self._device).total_memory if self._on_gpu else None
        self.peak_flops = device.peak_flops(self.device_kind)
        self._capability = torch.cuda.get_device_capability() if self._on_gpu else None
        self.dtype = device.choose_dtype(config.asked_dtype, self._capability)
        self._owns_group = device.join_group(self._device, rank)
        self._undo, self._limit = ExitStack(), recompiles.LimitWatch()

    def _place(self, job: Job) -> None:
        self.padding = "all"  # as the layers' check has it, whatever was loaded before
        self._choose_fast_paths(job)
        if not (self._on_gpu or self._compiled):
            self._undo.enter_context(onednn.where_faster())
        with device.without_greeting():
            devices = init_device_mesh(self._device.type, (self.mesh.data, self.mesh.fsdp), mesh_dim_names=FSDP_AXES)
        over = devices if self.mesh.data > 1 else devices["fsdp"]
        self._model = sharding.shard_model(job, over, self.mesh, self._compiled)
        self._codes = codes = ShardedCodes(job.meta_model, devices.get_group("fsdp"), self._device)
        sharding.fill(self._model, codes, job, self.mesh, self.process_group.index, self._device)
        codes.check(self.process_group)
        # FSDP puts gathered copies into the layers while they run, so the sharded ones are held here.
        self._parameters = [weight.get() for weight in job.meta_model.trained]
        values, add_shards = self._local_values(), partial(_all_reduce, group=devices.get_group("fsdp"))
        self._shards = shards = FsdpShards(job, values, job.optimizer, self.mesh, self.process_group.index, add_shards)
        shards.is_fused = self._fused
        if self.dtype == torch.float16:
            self._scale = LossScale(self._device, job.saved_numbers.get("loss_scale"))
        # A compiled kernel needs one shape, and dense attention over one long sequence would cost more.
        self.padding = "none" if self._kernel == "sdpa" and not self._compiled else "tokens"
        self._untried_layers = job.meta_model.blocks if self.tries_float16(job.config) else []
        self._is_gradient_untried = self.tries_float16(job.config)

    def _run(self, function: BatchFunction, micro_batch: Prepared) -> dict[str, Tensor]:
        if not self._untried_layers:
            return super()._run(function, micro_batch)
        layers, self._untried_layers = self._untried_layers, []
        with float16.noting_largest(layers) as largest:
            results = super()._run(function, micro_batch)
        if not self.all_agree(float16.have_room(largest) and float16.are_finite(results.values())):
            raise Overflow("On its first batch, this model's activations are too large for float16.")
        return results

    def forward_backward(self, objective: Objective, micro_batches: Sequence[Prepared], update: Update) -> None:
        if self._is_gradient_untried and micro_batches:
            self._is_gradient_untried = False
            self._model.train()
            with replaced(self, "_scale", LossScale(self._device, [float16.LEAST_SCALE, 0.0])):
                self._backward(objective, micro_batches[0], numbers_of(update, self._optimizer))
            if not self.all_agree(float16.are_finite(self._take_gradients())):
                raise Overflow("On its first batch, this model's gradients are too large for float16.")
        with lean_linears.lean(self._model.train()) if self._is_lean else nullcontext():
            super().forward_backward(objective, micro_batches, update)

    @property
    def _is_lean(self) -> bool:
        return not (self._on_gpu or self._compiled) and self.dtype == torch.float32

    def _local_values(self) -> list[Tensor]:
        return [sharding.local(parameter) for parameter in self._parameters]

    def choose_attention(self, job: Job) -> str:
        names = device.attention_kernels(job.config.attention_kernel, self._capability)
        if self._on_gpu or job.config.torch_compile:
            self._limit = self._undo.enter_context(recompiles.room_for(len(job.meta_model.layers)))
        trusted = (name for name in names if self._trusts(name, job))
        self._kernel = "model" if job.meta_model.why_unpacked else next(trusted, "plain")
        self._experts = self._choose_experts(job)
        return self._kernel

    def _wants_compiling(self, config: RunConfig) -> bool:
        return self._on_gpu if config.torch_compile is None else config.torch_compile

    def fast_paths(self, config: RunConfig) -> list[tuple[str, Any]]:
        paths: list[tuple[str, Any]] = [("torch_compile", False)] * self._wants_compiling(config)
        plainer = {"flex": ["sdpa", "plain"], "sdpa": ["plain"]}.get(self._kernel, [])
        paths += [("attention_kernel", name) for name in plainer]
        return paths + [("experts_kernel", "plain")] * (self._experts == "grouped_mm")

    def _choose_fast_paths(self, job: Job) -> None:
        meta_model = job.meta_model
        kernel = experts.sorting(GroupedMm if self._experts == "grouped_mm" else ByExpert)
        experts.use_kernel(meta_model.base, torch.compiler.disable(kernel))  # its length changes, or it reads back
        self._chunked = self.all_agree(checks.chunked_loss_works(self._device, self.dtype))
        rule = job.optimizer
        self._fused = isinstance(rule, AdamW) and self.all_agree(checks.fused_adamw_works(rule, self._device))
        self._compiled = self._wants_compiling(job.config)
        if self._compiled:
            say("Compiling one layer, to compare it with the eager one.")
            meta_model.move_buffers(self._device)
            batch, ops, _ = self.put(job.objective.filler(job.train_shape))
            call = Call(job.objective.sums, batch, ops)
            self._compiled = self.all_agree(
                compiled_layers_work(meta_model, self._device, call, partial(torch.compile, dynamic=False))
            )

    def _choose_experts(self, job: Job) -> str | None:
        """torch's grouped matmul is no faster than a loop on a CPU, and an older GPU has none."""
        if not (mixtures := job.meta_model.capabilities.mixtures):
            return None
        is_fast = (self._capability or (0, 0)) >= (8, 0)
        is_wanted = job.config.experts_kernel == "grouped_mm" or (job.config.experts_kernel == "auto" and is_fast)
        check = partial(kernel_check.trusted_grouped, "grouped_mm", GroupedMm, mixtures, self.dtype, self._on_device)
        return "grouped_mm" if self.all_agree(is_wanted) and self.all_agree(check()) else "plain"

    def _trusts(self, name: str, job: Job) -> bool:
        def kernel(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, *rest: Any, **named: Any) -> Tensor:
            return KERNELS[name](segments.cpu())(query, key, value, segments, *rest, **named)

        model, length = job.meta_model.capabilities, min(job.train_shape.length, 512)
        return self.all_agree(kernel_check.trusted(name, kernel, model, self.dtype, length, self._on_device))

    def _ops_for(self, micro_batch: MicroBatch) -> DeviceOps:
        is_ours = self._kernel in KERNELS
        kernel = KERNELS[self._kernel](torch.from_numpy(micro_batch.packing)) if is_ours else attention.plain
        ops = (DeviceOps if self._chunked else WholeLogitsOps)(kernel)
        if is_ours:
            ops.kernel_for = ByExample  # type: ignore[method-assign]
        if not self._on_gpu:
            ops.chunk_logits //= CPU_CHUNK_DIVISOR
        if self.padding == "none":
            ops.prefixes = SharedPrefixes(micro_batch.arrays, self._device)
        return ops

    def _prefetch(self, tensor: Tensor) -> Tensor:
        if not self._on_gpu:
            return tensor
        with torch.cuda.device(self._device):  # this thread has its own current device
            return tensor.pin_memory().to(self._device, non_blocking=True)

    def _begin_step(self, numbers: list[float]) -> tuple[Numbers, Tensor]:
        """Copying the numbers to a GPU would wait for all its work so far."""
        return numbers, torch.zeros(len(self._objective.sum_names), device=self._device)

    def _sum_over_devices(self, tensor: Tensor) -> Tensor:
        return _all_reduce(tensor)

    def _take_gradients(self) -> list[Tensor]:
        self._shards.values = self._local_values()  # FSDP moves an uneven shard to padded storage at its first use
        return [sharding.local(grad) for grad in super()._take_gradients()]

    def _after_inference(self) -> None:
        self._model.reshard()  # type: ignore[operator]  # no backward pass follows to do it
        self._shards.values = self._local_values()

    def room(self) -> Room:
        held, memory = self._held_bytes(), self.memory
        if self._on_gpu:  # other programs' memory counts too
            torch.cuda.empty_cache()
            free, memory = torch.cuda.mem_get_info(self._device)
            held = memory - free
        room = Room.beside(held, memory, self._config.device_memory_gib, self.local_processes)
        whole = sharding.whole_bytes(self._meta_model, self.mesh)
        self._is_unsharded = self.all_agree(whole <= _MOST_FOR_WEIGHTS * max(0, room.memory))
        return room._replace(memory=room.memory - whole * self._is_unsharded, shrinks=not self._compiled)

    @contextmanager
    def decoding(self, shape: CacheShape) -> Iterator[Decoder]:
        whole = partial(sharding.unsharded, self._model, self._meta_model, self._codes, self.mesh)
        with (
            super().decoding(shape) as decoder,
            whole() if self._is_unsharded else nullcontext(),
            lean_linears.lean(self._model, shape.rows * self._is_unsharded) if self._is_lean else nullcontext(),
        ):
            yield decoder

    def _decoder(self, shape: CacheShape) -> Decoder:
        layers = self._meta_model.layers if self._compiled else []
        decoder = InPlaceDecoder(self, shape, [(one, torch.compile(own_forward(one), dynamic=False)) for one in layers])
        decoder.may_end_early = self._is_unsharded and not self._on_gpu
        return decoder

    def chooser(self, filters: Filters) -> Chooser:
        chooser = (EagerChooser if self._on_gpu else CpuChooser)(self._ops, filters)
        if self._on_gpu and self._compiled:
            chooser.threshold = torch.compile(chooser.threshold, dynamic=False)  # type: ignore[method-assign]
        return chooser

    def numbers_to_save(self) -> dict[str, Any]:
        scale = self._scale
        return {"loss_scale": [scale.value.item(), scale.good_steps.item()]} if scale else {}

    def facts(self) -> dict[str, Any]:
        return {
            "compilations": 0,  # of XLA graphs
            "cpu_fallbacks": 0,
            "attention_kernel": self._kernel,
            "experts_kernel": self._experts,
            "chunked_loss": self._chunked,
            "fused_optimizer": self._fused,
            "compiled_layers": self._compiled,
            "compiled_decoding": bool(self.decodes_compiled),
            "recompile_limit_reached": self._limit.is_reached,
        }

    def become_a_twin(self) -> None:
        self._undo, self._owns_group = ExitStack(), False

    def unload(self) -> None:
        vars(self).pop("_codes", None)
        super().unload()
        self._undo.close()
        if self._on_gpu:
            torch.cuda.empty_cache()

    def close(self) -> None:
        super().close()
        if self._owns_group:
            dist.destroy_process_group()


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    dist.all_reduce(tensor, group=group)
    return tensor
