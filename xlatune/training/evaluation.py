"""The objective's loss and metrics on evaluation data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import filled_up
from xlatune.errors import UserError
from xlatune.metrics.hooks import Hook, added_by
from xlatune.training.engine import Engine
from xlatune.utils.workers import ahead

if TYPE_CHECKING:
    from xlatune.training.batch_source import BatchSource


def metrics_on(engine: Engine, data: PackedSequences) -> dict[str, float]:
    """Over all the data and each named set, under the names in the log."""
    objective, shape = engine.objective, engine.scorer.shape_for([data])

    def means(prefix: str, sums: Sequence[Mapping[str, Any]], examples: Examples) -> dict[str, float]:
        normaliser = float(objective.normaliser(examples))
        found = {name: sum(one[name].item() for one in sums) / normaliser for name in objective.sum_names}
        return {f"{prefix}_{name}": mean for name, mean in objective.reported(found).items()}

    # A micro-batch gives one sum, so no two sets share one.
    sets = [filled_up(numbers, engine.scorer.micro_batch_size) for numbers in data.sets.values() or [range(len(data))]]
    constants = [constants_of(engine, data.examples_in(own.ravel())) for own in sets]
    items = [(numbers, fixed) for own, fixed in zip(sets, constants, strict=True) for numbers in own]
    batches = ahead(lambda item: engine.put(data, item[0], shape, item[1]), items)
    sums = engine.backend.infer("evaluate", objective.checked_sums, batches)
    metrics, rest = means("eval", sums, data.examples), iter(sums)
    for (name, numbers), own in zip(data.sets.items(), sets, strict=False):
        metrics |= means(f"eval_{name}", list(itertools.islice(rest, len(own))), data.examples_in(numbers))
    return metrics


def figures_of(
    engine: Engine, source: "BatchSource", data: PackedSequences, hooks: Sequence[Hook], step: int
) -> dict[str, float]:
    """All of one evaluation."""
    figures = source.evaluate(engine, data)
    for hook in hooks:
        figures |= hook.evaluated(step, data)
    return figures


def added_on_trial(engine: Engine, hooks: Sequence[Hook], figures: Mapping[str, float]) -> dict[str, float]:
    for hook in hooks:
        hook.on_trial(dict(figures))
    return added_by(hooks, engine.backend.process_group)


def constants_of(engine: Engine, examples: Examples) -> Mapping[str, float]:
    def refused(examples: Examples) -> Any:
        raise UserError(f"{engine.objective.name} asks for log-probabilities, so it must set needs_forward = True.")

    return engine.objective.constants(examples, engine.log_probs if engine.objective.needs_forward else refused)
