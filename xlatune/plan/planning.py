"""`xlatune plan`: whether a run fits a TPU and what it costs there, first by arithmetic, then by the compiler."""

import shutil
from pathlib import Path
from typing import Any

from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.memory import host
from xlatune.memory.fitting import GIB, Fit
from xlatune.model.loading.low_bit import BITSANDBYTES, FP8, MXFP4
from xlatune.plan import verdict
from xlatune.plan.compiler import best_installed
from xlatune.plan.draft import Draft, draft_of
from xlatune.plan.generation import of_generation
from xlatune.plan.step_costs import step_costs
from xlatune.plan.target import OtherDevices, Target
from xlatune.utils.console import say
from xlatune.utils.resources import size_text


def plan(
    config: RunConfig,
    target: Target | OtherDevices,
    save_hlo: str | None = None,
    compiles: bool = True,
    reads_data: bool = True,
) -> dict[str, Any]:
    if save_hlo and not compiles:
        raise UserError("save_hlo would have no effect: with compile=false there is no module.")
    draft = draft_of(config, target, reads_data)
    if compiles and draft.config.backend == "torchtpu":
        raise UserError("The torchtpu backend's step cannot be compiled without its chip. Set compile=false.")
    chosen, memory, compiler = draft.fit(), target.memory, best_installed() if compiles else None
    fits = "fits" if draft.fits_by_estimate else "does not fit"
    say(f"By arithmetic it {fits}: about {size_text(chosen.estimate.total)} of each device's {size_text(memory)}.")
    report: dict[str, Any] = {
        "tpu": str(target),
        "fits": draft.fits_by_estimate,
        "compiled": compiles,
        "compiler": compiler,
        "hbm_gib": memory / GIB,
        "estimate": {"fits": draft.fits_by_estimate, "peak_hbm_gib": chosen.estimate.total / GIB},
    }
    if compiler:
        chosen, modules, training = verdict.of_training(draft, chosen, compiler)
        report |= training.facts() | training.compilation()
        if not any(graph.is_refused for graph in training.graphs):
            report |= step_costs(draft, chosen, modules, training)
        if save_hlo:
            name = "given.pb" if save_hlo.endswith(".pb") else "given.txt"
            shutil.copyfile(training.graphs[0].folder / name, Path(save_hlo))
        if report["fits"] and draft.job(1).eval_shape:
            report["evaluation"] = verdict.of_inference(draft, chosen, compiler)[1].facts()
    if draft.teacher_bytes:
        teaching = verdict.of_teacher(draft, chosen, compiler) if compiler else None
        report["teacher"] = {"weights_gib": draft.teacher_bytes / GIB, "is_beside": bool(chosen.beside)}
        report["teacher"] |= teaching.facts() if teaching else {}
        report["fits"] &= report["teacher"].get("fits", True)
    report |= _from_settings(draft, chosen, report.get("peak_hbm_gib"))
    if config.sample_prompts or draft.source.generation():
        report["generation"] = generation = of_generation(draft, chosen, compiler if report["fits"] else None)
        if draft.source.generation():
            report["fits"] &= bool(generation.get("most_sequences"))
            if (roofline := report.get("roofline")) and roofline["run_hours"] and "estimated_seconds" in generation:
                batches = roofline["steps"] * draft.source.global_batch / generation["answers"]
                sampling = batches / getattr(config, "num_iterations", 1) * generation["estimated_seconds"] / 3600
                roofline["run_hours"] = [hours + sampling for hours in roofline["run_hours"]]
    shortfall = max(1.0, report.get("peak_hbm_gib", 0) * GIB / chosen.estimate.total)
    return report | {"would_fit": [] if report["fits"] else _remedies(draft, 0.9 * memory / shortfall)}


def _from_settings(draft: Draft, chosen: Fit, peak_gib: float | None) -> dict[str, Any]:
    meta_model, config = draft.meta_model, chosen.config
    parts = {name: size / GIB for name, size in chosen.estimate._asdict().items()}
    if peak_gib is not None:
        parts["working"] = max(0.0, peak_gib - sum(parts.values()) + parts["working"])
    stored = sum(weight.numel() * weight.element_size() for weight in meta_model.build_plain().parameters())
    frozen = sum(weight.nbytes for weight in meta_model.weights if not weight.trained)
    is_as_held = meta_model.is_adapter and meta_model.published_form in (BITSANDBYTES, MXFP4)
    checkpoint = host.state_bytes(meta_model, draft.optimizer)
    return {
        "hbm_gib_by_use": parts,
        "mesh": draft.mesh.sizes,
        "attention_kernel": draft.kernel,
        "attention_block_share": draft.block_share if draft.kernel == "splash" else None,
        "experts_kernel": draft.experts,
        "per_device_train_batch_size": config.per_device_train_batch_size,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "gradient_checkpointing": config.gradient_checkpointing,
        "whole_base": chosen.whole_base,
        "host_ram_gib": (host.loading_bytes(meta_model) + checkpoint / draft.target.hosts) / GIB,
        "download_gib": (frozen if is_as_held else stored // (2 if meta_model.published_form == FP8 else 1)) / GIB,
        "checkpoint_gib": checkpoint / GIB,
    }


def _remedies(draft: Draft, most: float) -> list[str]:
    """Each one change that, by arithmetic, brings it down to `most` bytes."""
    config, devices = draft.config, draft.target.devices

    def first_fitting(options: list[dict[str, Any]]) -> list[str]:
        for changes in options:
            try:
                changed = draft.changed(**changes)
            except UserError:  # the other settings rule it out
                continue
            if max(changed.fit().estimate.total, changed.teacher_bytes) <= most:
                return [" ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())]
        return []

    halvings = [2**power for power in range(1, 10)]
    lighter: list[list[dict[str, Any]]] = [
        [{"auto_fit": True}] * (not config.auto_fit),
        [{"gradient_checkpointing": True}] * (config.remat is not True),
        [{"optim": "adafactor"}] * (config.optim != "adafactor"),
        [{"use_peft": True}] * (not config.use_peft)
        + [{"use_peft": True, "load_in_4bit": True}] * (not config.load_in_4bit),
        [{"teacher_load_in_4bit": True}] * (not getattr(config, "teacher_load_in_4bit", True)),
        [{"lora_experts_r": rank} for rank in (4, 0) if draft.meta_model.adapts_experts and rank < config.lora_r],
        [{"max_length": config.max_length // part} for part in halvings if config.max_length // part >= 128]
        * (not draft.source.generation()),
        [{"mesh": f"context={size}"} for size in halvings if devices % size == 0 and size > draft.mesh.context]
        * (config.backend == "xla"),
    ]
    others = map(draft.on, draft.target.larger())
    larger = (one.target for one in others if max(one.fit().estimate.total, one.teacher_bytes) <= most)
    return [remedy for options in lighter for remedy in first_fitting(options)] + [
        f"--tpu {t}" for t in [next(larger, None)] if t
    ]
