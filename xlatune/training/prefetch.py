"""Build each step's batches and move them to the devices ahead of the loop."""

import json
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

from xlatune.data.collate import Work
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import filled_up
from xlatune.errors import UserError
from xlatune.training.batch_source import BatchSource
from xlatune.training.engine import Engine
from xlatune.utils.workers import ahead


class PrefetchedStep(NamedTuple):
    number: int
    micro_batches: list[Any]  # from the backend's `put`
    normaliser: float
    work: Work
    source_state: Any  # after it, though the source may be further by now


def prefetched(engine: Engine, source: BatchSource, done: int, total: int) -> Iterator[PrefetchedStep]:
    def not_json(value: Any) -> None:
        raise UserError(f"The state of {source.name} must be JSON's values, and holds a {type(value).__name__}.")

    def made() -> Iterator[tuple[int, PackedSequences, Any]]:
        steps = source.steps(engine, done)
        for number in range(done + 1, total + 1):
            if not isinstance(data := next(steps, None), PackedSequences):
                raise UserError(f"{source.name} gave no step {number}. It must yield what `pack` returns, without end.")
            if not 0 < len(data) <= source.global_batch:
                raise UserError(f"{source.name} gave {len(data)} sequences for a batch of {source.global_batch}.")
            yield number, data, json.loads(json.dumps(source.state(), default=not_json))

    def step(number: int, data: PackedSequences, state: Any) -> PrefetchedStep:
        shape, constants = engine.job.train_shape, constants_of(engine, data.examples)
        size = shape.sequences_per_device * engine.backend.mesh.batch_shards
        rows = enumerate(filled_up(range(len(data)), size))
        batches = [engine.put(data, numbers, shape, constants, (number, row * size)) for row, numbers in rows]
        work = Work(*(int(counts.sum()) for counts in (data.tokens, data.trained_tokens, data.attended_pairs)))
        if not (normaliser := engine.objective.normaliser(data.examples)):
            raise UserError(f"The normaliser of {engine.objective.name} is 0 at step {number}, so there is no loss.")
        return PrefetchedStep(number, batches, normaliser, work, state)

    waits = source.needs_forward or engine.objective.needs_forward
    return starmap(step, made()) if waits else ahead(lambda item: step(*item), made())


def constants_of(engine: Engine, examples: Examples) -> Mapping[str, float]:
    def refused(examples: Examples) -> Any:
        raise UserError(f"{engine.objective.name} asks for log-probabilities, so it must set needs_forward = True.")

    return engine.objective.constants(examples, engine.log_probs if engine.objective.needs_forward else refused)
