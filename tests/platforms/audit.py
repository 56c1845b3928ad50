"""What must not be in a step that a TPU is given. `findings` runs in a process with eight virtual devices."""

import itertools
import math
import re
from collections import Counter

from tests.support import mosaic
from xlatune.backends.xla.runtime import environment
from xlatune.config import RolloutConfig
from xlatune.config.registry import OBJECTIVES
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.checks.kv_cache import caching_of
from xlatune.plan import hlo
from xlatune.plan.compiler import compile_module
from xlatune.plan.draft import draft_of
from xlatune.plan.step_costs import weight_names
from xlatune.plan.target import Target
from xlatune.rollouts.sampler import sampling_of

CHIPS = 8
# No model has a width that 11 divides, so a dimension tells whether it counts tokens.
LENGTH = CAPACITY = 11 * 128
SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
_LARGE = 2**20  # bytes
_WHOLE_ANYWAY = 2**23  # bytes. A weight under this may stay whole, as a table of positions does
_MOVING = {"parameter", "tuple", "get-tuple-element", "while", "call", "opt-barrier"}
_AS_IT_IS = {"convert", "reshape", "copy", "slice", "transpose", "broadcast"}


class Audit:
    def __init__(self, meta_model, mesh, sequences):
        """`sequences` are those of one chip."""
        self._weights, self._rows = set(weight_names(meta_model)), CHIPS * sequences
        self._counts = {math.prod(weight.shape) for weight in meta_model.expert_weights}
        self._vocabulary = meta_model.base.config.get_text_config().vocab_size
        mixtures = meta_model.capabilities.mixtures * (mesh.expert > 1)
        # The chips of an expert axis exchange their tokens, with each one's choices.
        self._exchanged = {width for mixture in mixtures for width in (mixture.hidden, mixture.chosen)}
        self._large_weights = {
            hlo.Array("", one.shape).sides for one in meta_model.weights if one.nbytes > _WHOLE_ANYWAY
        }

    def faults(self, text, decodes):
        for number, (steps, _) in enumerate(hlo.computations(text)):
            for step in steps.values():
                if step.nbytes >= _LARGE and (fault := self._fault(step, steps, decodes, is_entry=not number)):
                    yield f"{fault}: {step.operation} {re.sub('{.*?}', '', step.shape)[:80]}"

    def _fault(self, step, steps, decodes, is_entry):
        array = max(step.arrays, key=lambda one: one.nbytes)
        if step.collective and decodes:
            # A few tokens move to each weight.
            return "a cache moves" if {CAPACITY, CAPACITY + 1} & set(array.sizes) else None
        if step.operation == "all-reduce" and _is_looked_up(steps[step.operands[0]], steps):
            return None  # the embedding stays in place, as the tokens' rows are fewer than its own
        if step.collective:
            is_weight = array.sides in self._weights or array.sides[1:] in self._weights or len(array.sides) < 2
            is_weight |= step.operation == "all-to-all" and array.count * CHIPS in self._counts
            is_exchanged = array.sides[-1] % LENGTH == 0 or array.sizes[-2] % LENGTH == 0
            return None if is_weight or (is_exchanged and array.sizes[-1] in self._exchanged) else "tokens move"
        if step.operation == "parameter" and is_entry:
            if decodes and CAPACITY in array.sizes and "replicated" in step.rest:
                return "a cache is on every chip"
            shapes = {array.sides, hlo.Array("", array.sizes[1:]).sides}
            return (
                "a large weight is on every chip"
                if "replicated" in step.rest and shapes & self._large_weights
                else None
            )
        if step.operation in _MOVING:
            return None
        if step.operation in ("sort", "topk") or "TopK" in step.rest[:200]:
            return "the vocabulary is sorted" if self._vocabulary in array.sizes else None
        if step.operation == "scatter" and steps[step.operands[-1]].arrays[0].count >= 2**16:
            return "a large scatter"
        if array.kind in ("s64", "u64", "f64") and step.operation not in _AS_IT_IS:
            return "arithmetic in 64 bits"
        has_all_rows = (self._rows, LENGTH) in itertools.pairwise(array.sizes)  # in a cache, those may be heads
        if has_all_rows and not (self._exchanged or decodes):
            return "all chips' tokens are on one"
        if step.operation == "compare" and "direction=EQ" in step.rest and _meets_its_own_maximum(step, steps):
            return "values are compared with their maximum, and may have been rounded otherwise"
        return None


def _is_looked_up(step, steps):
    return step.operation == "select" and any(steps[name].operation == "gather" for name in step.operands)


def _meets_its_own_maximum(compare, steps):
    """That is safe if they come straight from a barrier."""

    def source(name):
        while steps[name].operation in _AS_IT_IS:
            name = steps[name].operands[0]
        return steps[name]

    sides = sorted(map(source, compare.operands), key=lambda step: step.operation != "reduce")
    is_float = sides[0].arrays[0].kind in ("f32", "bf16")
    return (
        is_float and sides[0].operation == "reduce" and sides[1].operation not in ("get-tuple-element", "opt-barrier")
    )


def _kernel_faults(proto):
    for generation in ("v5e", "v6e"):
        allowed = 1024 * int(re.findall(r"vmem_limit_kib=(\d+)", environment.compiler_flags(generation, {}))[0])
        for body in mosaic.kernels_in(proto):
            if (size := mosaic.laid_out(body, generation)) > allowed:
                yield f"a kernel takes {size:,} bytes of a {generation}'s fast memory"


def findings(settings, graphs):
    """`graphs` is training, evaluation, generation or teacher. Returns the faults' counts, and the kernels'."""
    environment.prepare(None, CHIPS)

    settings = {"output_dir": "unused", "auto_fit": False, "mesh": None} | settings
    config, target = OBJECTIVES[settings.pop("objective", "sft")].config(**settings), Target.named(f"v5e-{CHIPS}")
    draft = draft_of(config, target)
    tracer, sequences = draft.tracer(draft.fit()), config.per_device_train_batch_size
    if graphs == "generation":
        shape = CacheShape(caching_of(draft.meta_model.files).slots, sequences, CAPACITY, 128)
        modules = tracer.generation(shape, sampling_of(config) if isinstance(config, RolloutConfig) else SAMPLING)
    elif graphs == "teacher":
        modules = (tracer := draft.tracer_of_teacher(draft.fit())).evaluation()
    else:
        modules = getattr(tracer, graphs)()
    audit, faults = Audit(tracer.job.meta_model, tracer.mesh, sequences), Counter()
    for module in modules:
        faults.update(audit.faults(compile_module(module, target, "cpu").text, graphs == "generation"))
        faults.update(_kernel_faults(module.proto))
    return dict(faults), sum(len(mosaic.kernels_in(module.proto)) for module in modules)
