"""Choose the micro-batch and the activation checkpointing that fit the device, keeping the global batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from xlatune.config import RunConfig
from xlatune.config.groups import Remat
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import OutOfMemory, UserError, first_line, is_out_of_memory
from xlatune.memory.estimate import Estimate, MicroBatchPlan
from xlatune.utils.resources import size_text

GIB = 2**30
_FILLED = 0.9  # of a device, at most: the rest covers the estimate's error
_REMAT = {
    True: "activation checkpointing of every layer",
    "mlp": "activation checkpointing of the MLPs",
    False: "every matmul's output kept",
}
_SPARE_ON_A_HOST = 2 * GIB  # for the activations of a step of short texts
REMEDIES = "Lower max_length, set use_peft and load_in_4bit, use optim=adafactor, or take more or larger devices."


@dataclass(frozen=True)
class Fit:
    config: RunConfig  # as given, with the micro-batch plan put in
    estimate: Estimate
    is_last: bool  # no plan that the settings allow takes less memory
    reason: str | None  # None if nothing was chosen
    whole_base: bool = False
    memory: int | None = None  # of a device, in bytes
    beside: int = 0  # bytes of it, in which other models have found room

    @property
    def less_memory_gib(self) -> float | None:
        """A `device_memory_gib` that leads to a plan with clearly less memory."""
        return None if self.is_last else 0.9 * self.estimate.total / _FILLED / GIB


def micro_batch_plans(config: RunConfig, is_fitted: bool) -> list[MicroBatchPlan]:
    """The fastest first. Each micro-batch gathers all weights again, so checkpointing comes before splitting."""
    batch_size, micro_batches = config.per_device_train_batch_size, config.gradient_accumulation_steps
    is_free = is_fitted and config.gradient_checkpointing is None
    levels: list[Remat] = [False, "mlp", True] if is_free else [config.remat]
    sizes = [size for size in range(batch_size, 0, -1) if batch_size % size == 0] if config.auto_fit else [batch_size]
    return [MicroBatchPlan(size, batch_size // size * micro_batches, level) for size in sizes for level in levels]


def fit(
    config: RunConfig,
    estimator: Callable[..., Estimate],
    memory: int | None,
    allows_whole_base: bool = False,
    beside: int = 0,
    cache: int = 0,
    must_lie_beside: bool = False,
) -> Fit:
    """`memory` is a device's own; None where the host's is used.

    Other models get their bytes `beside` this one, if it can still be trained, and can sample with half its `cache`.
    """

    def with_others(plan: MicroBatchPlan) -> Estimate:
        return (own := estimator(plan))._replace(frozen_weights=own.frozen_weights + beside)

    if beside:
        both = fit(config, with_others, memory, allows_whole_base)
        sampling = both.estimate._replace(kept_activations=cache // 2, working=0)
        if must_lie_beside or not both.memory or max(both.estimate.total, sampling.total) <= _FILLED * both.memory:
            return replace(both, beside=beside)
    if config.device_memory_gib:
        memory = int(min(config.device_memory_gib * GIB, memory or math.inf))
    estimates = {plan: estimator(plan) for plan in micro_batch_plans(config, config.auto_fit and memory is not None)}
    least = min(estimates, key=lambda plan: estimates[plan].total)
    fitting = (plan for plan, estimate in estimates.items() if not memory or estimate.total <= _FILLED * memory)
    plan = next(fitting, least)
    reason = None
    if memory and config.auto_fit:
        if allows_whole_base and "fsdp" not in parse_mesh(config.mesh):
            whole = plan._replace(whole_base=True)
            estimates[whole] = estimator(whole)
            plan = whole if estimates[whole].total <= _FILLED * memory else plan
        taken = size_text(estimates[plan].total)
        reason = f"Each step takes {describe(plan)}: by estimate, {taken} of a device's {size_text(memory)}."
    elif config.backend == "cpu" and config.counts_examples and config.gradient_checkpointing is None:
        keeping = plan._replace(remat=False)
        estimates[keeping] = estimator(keeping)
        plan = keeping if estimates[keeping].total - estimates[plan].total <= _SPARE_ON_A_HOST else plan
    fitted = replace(config, per_device_train_batch_size=plan.batch_size, gradient_checkpointing=plan.remat)
    fitted = replace(fitted, gradient_accumulation_steps=plan.micro_batches)
    return Fit(fitted, estimates[plan], plan == least, reason, plan.whole_base, memory)


def check_length(chosen: Fit, why_long: str) -> None:
    """`why_long` is the data's. A length that nobody asked for must not cost a load and a compilation to fail."""
    if why_long and chosen.memory and chosen.estimate.total > chosen.memory:
        raise UserError(
            f"Sequences of {chosen.config.sequence_length:,} tokens take {size_text(chosen.estimate.total)} by "
            f"estimate, and a device has {size_text(chosen.memory)}.{why_long} "
            f"To try all the same, set max_length={chosen.config.max_length}."
        )


def describe(plan: MicroBatchPlan) -> str:
    batches = f"{plan.micro_batches} micro-batch(es) of {plan.batch_size} sequence(s) a device"
    return f"{batches}, with {_REMAT[plan.remat]}" + " and the frozen weights unsharded" * plan.whole_base


@contextmanager
def explaining_memory(chosen: Fit, has_begun: Callable[[], bool], more_remedies: str = "") -> Iterator[None]:
    """Until a step has been taken, a smaller plan can start over with nothing lost."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # torch_xla raises either
        if not is_out_of_memory(error):
            raise
        smaller = chosen.less_memory_gib
        remedy = f"Set device_memory_gib={smaller:.3g}, and run it again." if smaller else REMEDIES + more_remedies
        message = f"The device ran out of memory ({first_line(error)}).\n{remedy}"
        raise OutOfMemory(message, None if has_begun() else smaller) from None
