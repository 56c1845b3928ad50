"""What a training step costs one chip: its work, what it receives, and its time."""

from collections import Counter
from typing import Any

from xlatune.backends.xla.kernels.blocks import block_size, causal_blocks
from xlatune.errors import RunError, first_line
from xlatune.memory.fitting import GIB, Fit
from xlatune.model.flops import Flops
from xlatune.model.lora.layers import plain_name
from xlatune.model.meta_model import MetaModel
from xlatune.plan import costs, roofline
from xlatune.plan.compiler import Compiled, Module, compile_module
from xlatune.plan.draft import Draft
from xlatune.plan.hlo import Array
from xlatune.plan.kernels import megablox_flops
from xlatune.plan.roofline import Cost
from xlatune.plan.target import Target
from xlatune.plan.verdict import Verdict
from xlatune.utils.console import say

_LARGEST = 5


def step_costs(draft: Draft, chosen: Fit, modules: list[Module], verdict: Verdict) -> dict[str, Any]:
    assert isinstance(target := draft.target, Target)
    times = [chosen.config.gradient_accumulation_steps, *[1] * (len(modules) - 1)]  # that each graph runs in a step
    each = [(costs.read(graph.text), runs) for graph, runs in zip(verdict.graphs, times, strict=True)]
    collectives: Counter[str] = Counter()
    for own, runs in each:
        collectives.update({kind: runs * size for kind, size in own.collectives.items()})
    floor, in_kernels = _by_arithmetic(draft, chosen, target)
    report = {
        "flops": sum(runs * own.flops for own, runs in each),
        "kernel_calls": sum(runs * own.kernel_calls for own, runs in each),
        "kernel_flops": round(sum(in_kernels.values())),
        "collective_gib": {kind: size / GIB for kind, size in collectives.items()},
    }
    if verdict.compiler == "cpu":
        return report | _time(draft, target, list(zip(verdict.graphs, times, strict=True)), in_kernels)
    chip, cycles = target.tpu.chip, sum(runs * own.cycles for own, runs in each)
    per_cycle = chip.peak_flops / chip.hertz
    report |= {
        "cycles": cycles,
        "floor_cycles": round(floor / per_cycle),
        "kernel_cycles_at_peak": round(sum(in_kernels.values()) / per_cycle),
        "estimated_step_seconds": (cycles + sum(in_kernels.values()) / per_cycle) / chip.hertz,
    }
    try:
        partitioned = [compile_module(module, target, "cpu") for module in modules]
    except RunError as error:
        say(f"There is no roofline. {first_line(error)}")
        return report
    return report | _time(draft, target, list(zip(partitioned, times, strict=True)), in_kernels)


def _by_arithmetic(draft: Draft, chosen: Fit, target: Target) -> tuple[float, dict[str, float]]:
    """A chip's useful matmuls outside attention, and all those inside each kernel."""
    config, useful, mesh = chosen.config, Flops(draft.meta_model), draft.mesh
    sequences, length = config.per_device_train_batch_size * config.gradient_accumulation_steps, config.sequence_length
    targets, sharing = draft.job(sequences).train_shape.targets * mesh.context, mesh.context * mesh.tensor
    in_kernels = {}
    if draft.kernel == "splash":
        # Both backward kernels form the scores anew: 9 matmuls a pair where 6 are useful, or 11 if recomputed.
        pairs = round(sequences * causal_blocks(length) * block_size(length) ** 2 * draft.block_share)
        in_kernels["attention"] = useful.of(0, 0, pairs) * (11 if config.remat is True else 9) / 6 / sharing
    if draft.experts == "megablox":
        in_kernels["experts"] = sequences * length * megablox_flops(draft.meta_model, mesh, target.tpu) / sharing
    return useful.of(sequences * length, sequences * targets, 0) / sharing, in_kernels


def _time(
    draft: Draft, target: Target, graphs: list[tuple[Compiled, int]], in_kernels: dict[str, float]
) -> dict[str, Any]:
    names, peak = weight_names(draft.meta_model), target.tpu.chip.peak_flops
    seconds: Counter[Cost] = Counter({Cost(f"the {k} kernel", "matmuls"): n / peak for k, n in in_kernels.items()})
    for graph, runs in graphs:
        seconds.update({cost: runs * own for cost, own in roofline.seconds_of(graph.text, target, names).items()})
    by_name: Counter[str] = Counter()
    by_limit: Counter[str] = Counter()
    for cost, own in seconds.items():
        by_name[cost.name] += own
        by_limit[cost.limit] += own
    # If the three overlap fully, and if they do not at all.
    step, steps = [max(by_limit.values()), sum(by_limit.values())], draft.steps
    return {
        "roofline": {
            "step_seconds": step,
            "steps": steps,
            "run_hours": steps and [steps * one / 3600 for one in step],
            "seconds_by_limit": dict(by_limit),
            "largest": dict(by_name.most_common(_LARGEST)),
        }
    }


def weight_names(meta_model: MetaModel) -> roofline.Names:
    """The layers that have a matrix of each shape."""
    found: dict[tuple[int, ...], dict[str, None]] = {}
    for weight in meta_model.weights:
        module, _ = weight.slots[0]
        *_, layer, last = ["", *plain_name(weight.paths[-1]).split(".")]
        name = "the adapter" if ".lora_" in weight.paths[0] else last if "proj" in last else layer
        whole = [getattr(module, side, 1) for side in ("in_features", "out_features")] * weight.is_packed
        for shape in filter(None, (weight.shape, tuple(whole))):
            if len(sides := Array("", shape).sides) > 1:
                found.setdefault(sides, {})[name] = None
    return {sides: ", ".join(names) for sides, names in found.items()}
