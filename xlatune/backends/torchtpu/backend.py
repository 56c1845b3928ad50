"""The contract, kept on one chip with compiled layers, and deferred operations around them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.backends.contract import Job
from xlatune.backends.eager import EagerBackend
from xlatune.backends.eager_decoding import EagerDecoder, own_forward
from xlatune.backends.hardware import Tpu, choose_dtype, not_started
from xlatune.backends.layer_check import compiled_layers_work
from xlatune.backends.local_shards import LocalShards
from xlatune.backends.torchtpu import private
from xlatune.backends.torchtpu.ops import TorchTpuFourBitLinear, TorchTpuOps, masked_sdpa, tpu
from xlatune.backends.update import Numbers
from xlatune.config import RunConfig
from xlatune.distributed.mesh import Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.generation.chooser import Chooser
from xlatune.generation.programs import Decoder
from xlatune.generation.sampling import Filters
from xlatune.model.activation_checkpointing import wrap_layer
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.checks import kernel_check
from xlatune.model.forward import Call
from xlatune.model.moe import experts
from xlatune.model.moe.grouped_matmul import GroupedMm, Tiles
from xlatune.model.ops import needing_grad
from xlatune.patches import torch_private, transformers_private
from xlatune.utils.console import say


class TorchTpuBackend(EagerBackend):
    name = "torchtpu"
    four_bit_layer = TorchTpuFourBitLinear

    def __init__(self, config: RunConfig, chip: Tpu | None) -> None:
        if getattr(torch.accelerator.current_accelerator(), "type", None) != "tpu":
            raise UserError("backend is torchtpu, but TorchTPU sees no TPU. Choose a TPU runtime, or set backend=cpu.")
        self.mesh, self.devices, self.process_group = Mesh(1, 1), [0], ProcessGroup()
        self.device_kind = f"TPU {chip.generation}" if chip else "CPU"
        self.peak_flops, self.memory = (chip.chip.peak_flops, chip.chip.memory) if chip else (None, None)
        self.dtype = getattr(torch, choose_dtype(config.asked_dtype, chip))
        self._device = torch.device("tpu")
        torch.set_float32_matmul_precision("highest")
        private.cut_only_when_told()
        tpu.eager_mode = tpu.EagerMode.DEFER_AND_FUSE
        try:
            # The barrier's first call changes a flag of its own, on which a layer traced earlier would be traced anew.
            tpu.ops.optimization_barrier([torch.zeros(1).to(self._device)])[0].cpu()
        except RuntimeError as error:
            raise not_started(error) from None
        self._compiled_before = private.compilations()

    def settings_for(self, config: RunConfig) -> RunConfig:
        return super().settings_for(config).checkpointed_by_default()

    def choose_attention(self, job: Job) -> str:
        meta_model, length = job.meta_model, min(job.train_shape.length, 1024)
        self._experts = self._choose_experts(job)
        self._kernel = "model" if meta_model.why_unpacked else "plain"
        is_wanted = self._kernel == "plain" and job.config.attention_kernel != "plain"
        if is_wanted and meta_model.capabilities.has_sinks:
            # With sinks as extra keys, about one step in seven gets a wrong gradient for the queries on the CPU plugin.
            # No check at start-up would catch that.
            say("Attention: plain, as TorchTPU's own gives wrong gradients with sinks now and then.")
        elif is_wanted and kernel_check.trusted(
            "sdpa", masked_sdpa, meta_model.capabilities, self.dtype, length, self._on_device
        ):
            self._kernel = "sdpa"
        return self._kernel

    def fast_paths(self, config: RunConfig) -> list[tuple[str, Any]]:
        paths: list[tuple[str, Any]] = [("torch_compile", False)] * (config.torch_compile is not False)
        paths += [("attention_kernel", "plain")] * (self._kernel == "sdpa")
        return paths + [("experts_kernel", "plain")] * (self._experts == "grouped_mm")

    def _choose_experts(self, job: Job) -> str | None:
        """Its grouped matmul is a ragged dot, which only a TPU's compiler takes."""
        if not (mixtures := job.meta_model.capabilities.mixtures):
            return None
        is_wanted = job.config.experts_kernel == "grouped_mm" or (job.config.experts_kernel == "auto" and self.memory)
        is_trusted = is_wanted and kernel_check.trusted_grouped(
            "grouped_mm", GroupedMm, mixtures, self.dtype, self._on_device
        )
        return "grouped_mm" if is_trusted else "plain"

    def _compiling_works(self, job: Job) -> bool:
        say("Compiling one layer, to compare it with the eager one.")
        batch, ops, _ = self.put(job.objective.filler(job.train_shape))
        call = Call(job.objective.sums, {name: tensor.to(self._device) for name, tensor in batch.items()}, ops)
        works = compiled_layers_work(job.meta_model, self._device, call, _compiled)
        torch.compiler.reset()
        return works

    def _place(self, job: Job) -> None:
        meta_model, masters = job.meta_model, []
        self._ops = TorchTpuOps(masked_sdpa if self._kernel == "sdpa" else attention.plain)
        meta_model.move_buffers(self._device)
        experts.use_kernel(meta_model.base, experts.sorting(GroupedMm if self._experts == "grouped_mm" else Tiles))
        self._is_compiled = job.config.torch_compile is not False and self._compiling_works(job)
        for weight in meta_model.weights:
            value = job.weight(weight)[self.mesh.region(0, weight.shape, None)].to(weight.dtype)
            value = value.contiguous().to(self._device)
            if weight.trained:
                masters.append(value)
                value = value.to(self.dtype, copy=True)
            weight.put(nn.Parameter(value, weight.trained))
        self._parameters = [weight.get() for weight in meta_model.trained]  # of the masters, to compute with
        self._shards = LocalShards(job, masters, job.optimizer, self.mesh, 0)
        # So that the first layer is compiled like the others.
        meta_model.base.get_input_embeddings().register_forward_hook(lambda module, args, output: needing_grad(output))
        self._model = meta_model.language_model()
        # Each layer's two passes are programs of their own. In one, the compiler would undo the checkpointing.
        # Dynamo lets no router's logits out of a checkpointed part.
        compiled = _compiled if self._is_compiled else None
        for layer in meta_model.layers:
            wrap_layer(layer, job.config.remat, compiled, remat_inside=not self._model.routers)
        for layer in meta_model.tower_layers:
            wrap_layer(layer, job.config.remat, None, remat_inside=True)
        torch.accelerator.synchronize()

    def _prefetch(self, tensor: Tensor) -> Tensor:
        return tensor  # moving it from another thread would cut the deferred work in a different place each time

    def _begin_step(self, numbers: list[float]) -> tuple[Numbers, Tensor]:
        on_device = super()._begin_step(numbers)
        self._grads = [torch.zeros_like(master) for master in self._shards.values]
        torch.accelerator.synchronize()  # from here on, each micro-batch does the same work, however many there are
        return on_device

    def _after_forward(self) -> None:
        torch.accelerator.synchronize()

    def _held_bytes(self) -> int:
        return super()._held_bytes() + sum(copy.nbytes for copy in self._parameters)

    @contextmanager
    def decoding(self, shape: CacheShape) -> Iterator[Decoder]:
        with transformers_private.as_if_traced(), torch_private.recompile_limit(64), super().decoding(shape) as decoder:
            yield decoder

    def _decoder(self, shape: CacheShape) -> Decoder:
        layers = self._meta_model.layers if self._is_compiled else []
        return EagerDecoder(self, shape, [(layer, _compiled(own_forward(layer))) for layer in layers])

    def chooser(self, filters: Filters) -> Chooser:
        chooser = Chooser(self._ops, filters)
        if self._is_compiled:
            chooser.threshold = _compiled(chooser.threshold)  # type: ignore[method-assign]
        return chooser

    def settled(self, tensors: list[Tensor]) -> list[Tensor]:
        """TorchTPU ends a program at each operation whose result is still held, and at each that is used across such
        an end. So all that is held must come from one last operation.
        """
        self._model.routers.clear(self._model)
        tensors[:] = tpu.ops.optimization_barrier(tensors)
        torch.accelerator.synchronize()
        return tensors

    def _after_backward(self) -> None:
        for so_far, copy in zip(self._grads, self._parameters, strict=True):
            if copy.grad is not None:
                so_far += copy.grad
            copy.grad = None
        torch.accelerator.synchronize()

    def _take_gradients(self) -> list[Tensor]:
        grads, self._grads = self._grads, []
        return grads

    @torch.no_grad()
    def _after_update(self) -> None:
        for copy, master in zip(self._parameters, self._shards.values, strict=True):
            copy.copy_(master)
        torch.accelerator.synchronize()

    def facts(self) -> dict[str, Any]:
        return {
            "compilations": private.compilations() - self._compiled_before,
            "cpu_fallbacks": 0,  # TorchTPU raises where it has no operation
            "attention_kernel": self._kernel,
            "experts_kernel": self._experts,
            "compiled_layers": self._is_compiled,
            "compiled_decoding": bool(self.decodes_compiled),
        }

    def unload(self) -> None:
        self._grads = []
        torch.compiler.reset()
        super().unload()


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo does not start a trace in torch's own `checkpoint`.
    return torch.compile(lambda *args, **kwargs: forward(*args, **kwargs), backend="tpu", dynamic=False)
