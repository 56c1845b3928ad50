"""`xlatune plan`: whether a run fits a TPU and what it costs there, first by arithmetic, then by the compiler."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import cached_property
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch

from xlatune.backends.choose import check_kernels
from xlatune.backends.contract import Job
from xlatune.backends.hardware import check_matmul_precision, choose_dtype
from xlatune.backends.xla.kernels.blocks import block_size, causal_blocks
from xlatune.backends.xla.lowering.four_bit import XlaFourBitLinear
from xlatune.backends.xla.spmd.expert_axis import with_expert_axis
from xlatune.config import SFTConfig
from xlatune.data.batches import BatchShape, shape_of
from xlatune.distributed.mesh import fit_mesh
from xlatune.errors import UserError
from xlatune.generation.on_device import cache_shape
from xlatune.memory import host
from xlatune.memory.estimate import Estimator
from xlatune.memory.fitting import GIB, Fit, fit
from xlatune.model.cache_probe import caching_of
from xlatune.model.flops import Flops
from xlatune.model.hub import ModelFiles
from xlatune.model.quantised import BITSANDBYTES, FP8, MXFP4
from xlatune.optim import make_optimizer
from xlatune.plan import compiler
from xlatune.plan.compiler import Compiled
from xlatune.plan.kernels import attention_block_share, megablox_flops
from xlatune.plan.target import OtherDevices, Target
from xlatune.training.inputs import RunInputs
from xlatune.training.setup import Placement, Setup, set_up
from xlatune.utils.console import say
from xlatune.utils.resources import size_text

_TEMPLATE_TOKENS = 64


class Draft:
    """A run as training would set it up on the target, with no weight read."""

    def __init__(self, setup: Setup, target: Target | OtherDevices, kernel: str) -> None:
        self.setup, self.target, self.kernel = setup, target, kernel
        self.config, self.blueprint = setup.config, setup.blueprint
        self.is_tuned = self.config.backend == "xla" and self.config.xla_strategy == "spmd"
        self.mesh = setup.placement.mesh
        if self.is_tuned:
            self.mesh = with_expert_axis(self.mesh, self.config, self.blueprint)
        has_experts = bool(self.blueprint.capabilities.mixtures)
        fast = "megablox" if self.is_tuned else "grouped_mm"
        self.experts = ("plain" if self.config.experts_kernel == "plain" else fast) if has_experts else None
        self.optimizer = make_optimizer(self.config)

    def changed(self, **settings: Any) -> "Draft":
        """Without its data, which these settings might pack otherwise."""
        config = replace(self.config, **settings)
        placement = replace(self.setup.placement, mesh=fit_mesh(config.mesh, self.target.devices))
        return Draft(
            replace(self.setup, config=config, placement=placement, data_if_read=None), self.target, self.kernel
        )

    def on(self, target: Target) -> "Draft":
        placement = replace(self.setup.placement, mesh=fit_mesh(self.config.mesh, target.devices))
        return Draft(replace(self.setup, placement=placement), target, self.kernel)

    def job(self, batch_size: int) -> Job:
        length, parts, data = self.config.sequence_length, self.mesh.context, self.setup.data_if_read
        # With no data, the worst case: one example fills a sequence, and all of it carries loss.
        shape = (
            shape_of(data.train, batch_size, parts)
            if data
            else BatchShape(length, length // parts, self.config.max_length, batch_size, parts)
        )
        evaluation = shape_of(data.eval, batch_size, parts) if data and data.eval else None
        return Job(self.blueprint, self.setup.objective, shape, evaluation)

    def fit(self, memory_gib: float | None = None) -> Fit:
        estimator = Estimator(
            self.blueprint,
            self.optimizer,
            self.mesh,
            self.job(1).train_shape,
            self.kernel in ("plain", "model"),
            self.is_tuned,
        )
        config = replace(self.config, device_memory_gib=memory_gib) if memory_gib else self.config
        return fit(config, estimator, self.target.memory, estimator.allows_whole_base)

    @cached_property
    def fits_by_estimate(self) -> bool:
        return self.fit().estimate.total <= self.target.memory


def plan(
    config: SFTConfig,
    target: Target | OtherDevices,
    save_hlo: str | None = None,
    compiles: bool = True,
    reads_data: bool = True,
) -> dict[str, Any]:
    if config.xla_strategy == "classic" or (target.tpu and config.backend not in ("auto", "xla", "torchtpu")):
        raise UserError("A TPU's plan is not for that backend or strategy. Remove backend, use_cpu or xla_strategy.")
    if config.backend == "auto":
        is_colabs = util.find_spec("torch_tpu") and target.devices == 1 and not util.find_spec("torch_xla")
        config = replace(config, backend="torchtpu" if is_colabs else "xla")
    check_kernels(config, config.backend)
    if config.xla_strategy == "fsdpv2" or config.backend == "torchtpu":
        config = config.checkpointed_by_default()
    if config.xla_strategy == "fsdpv2" or (config.backend == "xla" and not target.tpu):
        config = replace(config, attention_kernel="plain", experts_kernel="plain")
    if compiles and config.backend == "torchtpu":
        raise UserError("The torchtpu backend's step cannot be compiled without its chip. Set compile=false.")
    if save_hlo and not compiles:
        raise UserError("save_hlo would have no effect: with compile=false there is no module.")
    if config.num_devices not in (None, target.devices):
        raise UserError(f"num_devices is {config.num_devices}, but {target} has {target.devices}. Leave it unset.")
    if config.max_length is None and not (reads_data and config.dataset_name):
        raise UserError(
            "With max_length=None the sequence length follows from the data. Set dataset_name or max_length."
        )
    check_matmul_precision(config.matmul_precision, target.tpu)
    files = ModelFiles(config, config_only=True)
    placement = Placement(fit_mesh(config.mesh, target.devices), _dtype(config, target, files), XlaFourBitLinear)
    setup = set_up(config, placement, RunInputs(files=files), reads_data=reads_data and bool(config.dataset_name))
    fast = "splash" if config.backend == "xla" else "sdpa"
    fast = "plain" if config.backend == "torchtpu" and setup.blueprint.capabilities.has_sinks else fast
    kernel = "model" if setup.blueprint.why_unpacked else "plain" if config.attention_kernel == "plain" else fast
    draft = Draft(setup, target, kernel)
    chosen, memory = draft.fit(), target.memory
    verdict = "fits" if draft.fits_by_estimate else "does not fit"
    say(f"By arithmetic it {verdict}: about {size_text(chosen.estimate.total)} of each device's {size_text(memory)}.")
    report: dict[str, Any] = {
        "tpu": str(target),
        "fits": draft.fits_by_estimate,
        "compiled": compiles,
        "hbm_gib": memory / GIB,
        "estimate": {"fits": draft.fits_by_estimate, "peak_hbm_gib": chosen.estimate.total / GIB},
    }
    if compiles:
        assert isinstance(target, Target)
        chosen, compiled = _compile(draft, target, chosen)
        report |= _from_compiler(draft, target, chosen, compiled)
        if save_hlo:
            shutil.copyfile(
                compiled[0].folder / ("given.pb" if save_hlo.endswith(".pb") else "given.txt"), Path(save_hlo)
            )
    report |= _from_settings(draft, chosen, report.get("peak_hbm_gib"))
    if config.sample_prompts:
        report["generation"] = _generation(draft, chosen, compiles and report["fits"])
    shortfall = max(1.0, report.get("peak_hbm_gib", 0) * GIB / chosen.estimate.total)
    return report | {"would_fit": [] if report["fits"] else _cures(draft, 0.9 * memory / shortfall)}


def _dtype(config: SFTConfig, target: Target | OtherDevices, files: ModelFiles) -> torch.dtype:
    if config.backend in ("xla", "torchtpu"):
        return getattr(torch, choose_dtype(config.asked_dtype, target.tpu))
    capability = torch.cuda.get_device_capability() if config.backend == "cuda" else None
    return import_module("gpu_backend.device").choose_dtype(config.asked_dtype, capability, files.config().model_type)


def _compile(draft: Draft, target: Target, chosen: Fit) -> tuple[Fit, list[Compiled]]:
    """Steps down as training would, until the compiler accepts the step or nothing smaller is left."""
    compiler.check_installed()
    from xlatune.plan import tracing

    tracing.start(draft.target.devices)
    while True:
        say("Tracing the step.")
        job = replace(draft.job(chosen.config.per_device_train_batch_size), whole_base=chosen.whole_base)
        modules = tracing.modules(chosen.config, job, draft.mesh, draft.kernel, draft.experts, target.tpu)
        compiled = [compiler.compile_module(module, target) for module in modules]
        if all(graph.fits for graph in compiled) or chosen.is_last:
            return chosen, compiled
        say("The compiler needs more memory than that. Training would try again with less at a time.")
        chosen = draft.fit(chosen.less_memory_gib)


def _generation(draft: Draft, chosen: Fit, compiles: bool) -> dict[str, Any]:
    """Of the answers to sample_prompts, beside the training state. A token is taken to be one byte of a prompt."""
    config, blueprint, target, caching = chosen.config, draft.blueprint, draft.target, caching_of(draft.blueprint.files)
    if caching.why_not:
        return {"why_on_host": caching.why_not}
    lengths = [len(f"{config.system_prompt or ''}{prompt}".encode()) for prompt in config.sample_prompts or ()]
    sizes = len(lengths), max(lengths) + _TEMPLATE_TOKENS, config.sample_max_tokens
    cache = cache_shape(caching.slots, *sizes, draft.mesh, blueprint.dtype, target.memory)
    report: dict[str, Any] = {"sequences_per_device": cache.sequences_per_device, "capacity": cache.capacity}
    report["cache_gib"] = cache.bytes_per_device(blueprint.dtype) / GIB
    if compiles:
        from xlatune.plan import tracing

        assert isinstance(target, Target)
        say("Tracing generation.")
        job = replace(draft.job(config.per_device_train_batch_size), whole_base=chosen.whole_base)
        modules = tracing.modules(config, job, draft.mesh, draft.kernel, draft.experts, target.tpu, cache)
        compiled = [compiler.compile_module(module, target) for module in modules]
        report["fits"] = all(graph.fits for graph in compiled)
        report["peak_hbm_gib"] = max(graph.peak for graph in compiled) / GIB
    return report


def _from_compiler(draft: Draft, target: Target, chosen: Fit, compiled: list[Compiled]) -> dict[str, Any]:
    report: dict[str, Any] = {
        "fits": all(graph.fits for graph in compiled),
        "peak_hbm_gib": max(graph.peak for graph in compiled) / GIB,
        "compile_seconds": sum(graph.seconds for graph in compiled),
        "from_cache": all(graph.is_cached for graph in compiled),
        "compiler_files": [str(graph.folder) for graph in compiled],
    }
    if not report["fits"]:
        return report
    config, chip = chosen.config, target.tpu.chip
    runs = [(graph.costs, config.gradient_accumulation_steps if graph is compiled[0] else 1) for graph in compiled]
    collectives: Counter[str] = Counter()
    cycles = flops = kernel_calls = 0
    for costs, times in runs:
        assert costs
        cycles, flops = cycles + times * costs.cycles, flops + times * costs.flops
        kernel_calls += times * costs.kernel_calls
        collectives.update({kind: times * size for kind, size in costs.collectives.items()})
    batch_size = config.per_device_train_batch_size * config.gradient_accumulation_steps
    sharing, job = draft.mesh.context * draft.mesh.tensor, draft.job(batch_size)
    useful = Flops(draft.blueprint)
    floor = (
        useful.of(batch_size * config.sequence_length, batch_size * job.train_shape.targets * draft.mesh.context, 0)
        / sharing
    )
    # Both backward kernels form the scores anew: 9 matmuls a pair where 6 are useful, or 11 if recomputed.
    matmuls = (11 if config.remat is True else 9) * (draft.kernel == "splash")
    pairs = (
        causal_blocks(config.sequence_length) * block_size(config.sequence_length) ** 2 * _block_share(draft, config)
    )
    kernel_flops = useful.of(0, 0, round(batch_size * pairs)) * matmuls / 6 / sharing
    if draft.experts == "megablox":
        per_token = megablox_flops(draft.blueprint, draft.mesh, target.tpu)
        kernel_flops += batch_size * config.sequence_length * per_token / sharing
    per_cycle = chip.peak_flops / chip.hertz
    return report | {
        "flops": flops,
        "cycles": cycles,
        "floor_cycles": round(floor / per_cycle),
        "kernel_calls": kernel_calls,
        "kernel_flops": round(kernel_flops),
        "kernel_cycles_at_peak": round(kernel_flops / per_cycle),
        "collective_gib": {kind: size / GIB for kind, size in collectives.items()},
        "estimated_step_seconds": (cycles + kernel_flops / per_cycle) / chip.hertz,
    }


def _block_share(draft: Draft, config: SFTConfig) -> float:
    data = draft.setup.data_if_read
    return attention_block_share(data.train, config.per_device_train_batch_size) if data else 1.0


def _from_settings(draft: Draft, chosen: Fit, peak_gib: float | None) -> dict[str, Any]:
    blueprint, config = draft.blueprint, chosen.config
    parts = {name: size / GIB for name, size in chosen.estimate._asdict().items()}
    if peak_gib is not None:
        parts["working"] = max(0.0, peak_gib - sum(parts.values()) + parts["working"])
    stored = sum(weight.numel() * weight.element_size() for weight in blueprint.build_plain().parameters())
    frozen = sum(weight.nbytes for weight in blueprint.weights if not weight.trained)
    is_as_held = blueprint.is_adapter and blueprint.published_form in (BITSANDBYTES, MXFP4)
    checkpoint = host.state_bytes(blueprint, draft.optimizer)
    return {
        "hbm_gib_by_use": parts,
        "mesh": draft.mesh.sizes,
        "attention_kernel": draft.kernel,
        "attention_block_share": _block_share(draft, config) if draft.kernel == "splash" else None,
        "experts_kernel": draft.experts,
        "per_device_train_batch_size": config.per_device_train_batch_size,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "gradient_checkpointing": config.gradient_checkpointing,
        "whole_base": chosen.whole_base,
        "host_ram_gib": (host.loading_bytes(blueprint) + checkpoint / draft.target.hosts) / GIB,
        "download_gib": (frozen if is_as_held else stored // (2 if blueprint.published_form == FP8 else 1)) / GIB,
        "checkpoint_gib": checkpoint / GIB,
    }


def _cures(draft: Draft, most: float) -> list[str]:
    """Each one change that, by arithmetic, brings it down to `most` bytes."""
    config, devices = draft.config, draft.target.devices

    def first_fitting(options: list[dict[str, Any]]) -> list[str]:
        for changes in options:
            try:
                changed = draft.changed(**changes)
            except UserError:  # the other settings rule it out
                continue
            if changed.fit().estimate.total <= most:
                return [" ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())]
        return []

    halvings = [2**power for power in range(1, 10)]
    lighter: list[list[dict[str, Any]]] = [
        [{"auto_fit": True}] * (not config.auto_fit),
        [{"gradient_checkpointing": True}] * (config.remat is not True),
        [{"optim": "adafactor"}] * (config.optim != "adafactor"),
        [{"use_peft": True}] * (not config.use_peft)
        + [{"use_peft": True, "load_in_4bit": True}] * (not config.load_in_4bit),
        [{"lora_experts_r": rank} for rank in (4, 0) if draft.blueprint.adapts_experts and rank < config.lora_r],
        [{"max_length": config.max_length // part} for part in halvings if config.max_length // part >= 128],
        [{"mesh": f"context={size}"} for size in halvings if devices % size == 0 and size > draft.mesh.context]
        * (config.backend == "xla"),
    ]
    larger = (target for target in draft.target.larger() if draft.on(target).fit().estimate.total <= most)
    return [cure for options in lighter for cure in first_fitting(options)] + [
        f"--tpu {t}" for t in [next(larger, None)] if t
    ]
