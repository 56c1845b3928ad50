"""A plan, for a person to read."""

from typing import Any

from xlatune.memory.estimate import MicroBatchPlan
from xlatune.memory.fitting import describe
from xlatune.plan.cpu_compiler import LEAST_RATIO, MOST_RATIO
from xlatune.utils.console import table_lines


def as_text(plan: dict[str, Any]) -> str:
    peak, source = plan["estimate"]["peak_hbm_gib"], "by arithmetic"
    if plan["compiled"]:
        peak = plan["peak_hbm_gib"]
        source = f"says XLA's compiler for the {plan['compiler'].upper()}, after {plan['compile_seconds']:.0f} s"
    verdict = "fits" if plan["fits"] else "does not fit"
    keys = "per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing", "whole_base"
    chosen = MicroBatchPlan(*(plan[key] for key in keys))
    lines = [
        f"It {verdict} on {plan['tpu']}: {peak:.2f} of {plan['hbm_gib']:.2f} GiB a device, {source}.",
        *table_lines(
            ([k.replace("_", " "), f"{v:.2f} GiB"] for k, v in plan["hbm_gib_by_use"].items()), "lr", indent="  "
        ),
        f"A step takes {describe(chosen)}.",
        f"A host needs {plan['host_ram_gib']:.1f} GiB of RAM beside Python's own. The model takes "
        f"{plan['download_gib']:.1f} GiB of disk, and each checkpoint {plan['checkpoint_gib']:.2f} GiB.",
    ]
    if plan["compiler"] == "cpu":
        lines.append(
            f"There is no libtpu here. In ten steps of Llamas, the CPU's peak was from {1 - LEAST_RATIO:.0%} below "
            f"to {MOST_RATIO - 1:.0%} above the TPU's. It knows nothing of a TPU's tiles."
        )
    if "flops" in plan:
        moved = ", ".join(f"{size:.2f} GiB by {kind}" for kind, size in plan["collective_gib"].items())
        lines += [
            f"In a step, a chip does {plan['flops']:.3g} FLOP, and {plan['kernel_flops']:.3g} more in kernels.",
            f"It receives {moved or 'nothing from other chips'}.",
        ]
    if "cycles" in plan:
        lines += [
            f"The compiler estimates {plan['cycles']:.3g} cycles outside the kernels, "
            f"{plan['cycles'] / plan['floor_cycles']:.2f} times the floor.",
            f"Estimate, not a measurement: {plan['estimated_step_seconds']:.2f} s a step, "
            "with the kernels at the chip's peak and no wait for other chips.",
        ]
    if roofline := plan.get("roofline"):
        lines += _of_roofline(roofline)
    if evaluation := plan.get("evaluation"):
        verdict = "fits" if evaluation["fits"] else "does not fit. Lower per_device_eval_batch_size"
        lines.append(f"Evaluation peaks at {evaluation['peak_hbm_gib']:.2f} GiB, and {verdict}.")
    if teacher := plan.get("teacher"):
        where = "beside the student, and is counted above" if teacher["is_beside"] else "before the student is loaded"
        most = f" Its pass peaks at {teacher['peak_hbm_gib']:.2f} GiB." if "fits" in teacher else ""
        lines.append(f"The teacher takes {teacher['weights_gib']:.2f} GiB a device {where}.{most}")
    if generation := plan.get("generation"):
        lines.append(_of_generation(generation))
    if not plan["fits"]:
        lines.append("By arithmetic, any one of these would fit:" if plan["would_fit"] else "No one change would fit.")
    return "\n".join(lines + [f"  {remedy}" for remedy in plan["would_fit"]])


def _of_roofline(roofline: dict[str, Any]) -> list[str]:
    low, high = roofline["step_seconds"]
    lines = [
        f"Estimate, not a measurement: {low:.3g} to {high:.3g} s a step, from full overlap of matmuls, memory and "
        "links to none, each at the chip's limit."
    ]
    if hours := roofline["run_hours"]:
        lines.append(f"The run's {roofline['steps']:,} steps would take {hours[0]:.2g} to {hours[1]:.2g} hours.")
    largest = table_lines(([f"{time:.3f} s", name] for name, time in roofline["largest"].items()), "rl", indent="  ")
    return [*lines, "The largest costs of a step:", *largest]


def _of_generation(generation: dict[str, Any]) -> str:
    if why := generation.get("why_on_host"):
        return f"The model cannot sample on the device, as {why}. The host answers sample_prompts."
    answers = "The answers to sample_prompts"
    if generation["answers"]:
        answers = f"A batch's {generation['answers']:,} answers, {generation['at_a_time']:,} at a time,"
    line = f"{answers} take a cache of {generation['cache_gib']:.2f} GiB a device."
    line += f" By arithmetic, {generation['most_sequences']:,} of {generation['capacity']:,} tokens fit at a time."
    if "fits" not in generation:
        return line
    verdict = "fit" if generation["fits"] else "do not fit, so fewer would be made at a time"
    return (
        f"{line} Beside the training state they peak at {generation['peak_hbm_gib']:.2f} GiB, and {verdict}.\n"
        f"For a token of each, a chip receives {generation['received_mib_per_token']:.1f} MiB. Estimate, not a "
        f"measurement: {generation['estimated_tokens_per_second']:,.0f} tokens a second in all."
    ) + f" So a batch takes up to {generation['estimated_seconds']:.0f} s, beside its steps." * bool(
        generation["answers"]
    )
