"""Whether a draft's graphs fit their chips, by a compiler."""

from typing import Any, NamedTuple

from xlatune.generation.sampling import Sampling
from xlatune.memory.fitting import GIB, Fit
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.plan.compiler import Compiled, Compiler, Module, compile_module
from xlatune.plan.cpu_compiler import LEAST_RATIO, MOST_RATIO
from xlatune.plan.draft import Draft
from xlatune.plan.target import Target
from xlatune.utils.console import say


class Verdict(NamedTuple):
    graphs: list[Compiled]
    compiler: Compiler
    fits: bool

    def facts(self) -> dict[str, Any]:
        return {"fits": self.fits, "peak_hbm_gib": max(graph.peak for graph in self.graphs) / GIB}

    def compilation(self) -> dict[str, Any]:
        return {
            "compile_seconds": sum(graph.seconds for graph in self.graphs),
            "from_cache": all(graph.is_cached for graph in self.graphs),
            "compiler_files": [str(graph.folder) for graph in self.graphs],
        }


def of_training(draft: Draft, chosen: Fit, compiler: Compiler) -> tuple[Fit, list[Module], Verdict]:
    """Steps down as training would, until the step fits or nothing smaller is left."""
    while True:
        say("Tracing the step.")
        modules = draft.tracer(chosen).training()
        verdict = _verdict(draft, chosen, modules, compiler)
        if verdict.fits or chosen.is_last:
            return chosen, modules, verdict
        say("The compiler needs more memory than that. Training would try again with less at a time.")
        chosen = draft.fit(chosen.less_memory_gib)


def of_inference(
    draft: Draft, chosen: Fit, compiler: Compiler, generation: tuple[CacheShape, Sampling] | None = None
) -> tuple[list[Module], Verdict]:
    """Of evaluation, or of generation, beside the training state."""
    say(f"Tracing {'generation' if generation else 'evaluation'}.")
    tracer = draft.tracer(chosen)
    modules = tracer.generation(*generation) if generation else tracer.evaluation()
    return modules, _verdict(draft, chosen, modules, compiler)


def of_teacher(draft: Draft, chosen: Fit, compiler: Compiler) -> Verdict | None:
    """Of its pass: beside the student's state, or by itself if it goes first."""
    if not (tracer := draft.tracer_of_teacher(chosen)):
        return None
    say("Tracing the teacher's pass.")
    return _verdict(draft, chosen, tracer.evaluation(), compiler)


def _verdict(draft: Draft, chosen: Fit, modules: list[Module], compiler: Compiler) -> Verdict:
    assert isinstance(target := draft.target, Target)
    graphs = [compile_module(module, target, compiler) for module in modules]
    peak = max(graph.peak for graph in graphs)
    fits = peak <= target.memory and not any(graph.is_refused for graph in graphs)
    if compiler == "cpu" and LEAST_RATIO <= peak / target.memory <= MOST_RATIO:  # within that compiler's error
        fits = chosen.estimate.total <= target.memory
    return Verdict(graphs, compiler, fits)
