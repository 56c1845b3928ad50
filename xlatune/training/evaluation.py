"""The objective's loss and metrics on evaluation data, in a run or by themselves."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from upath import UPath

from xlatune.backends.contract import Backend, Job
from xlatune.checkpoint.resume import find_earlier
from xlatune.config import RunConfig
from xlatune.data.collate import shape_of
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.sampler import filled_up
from xlatune.export.trained import open_trained
from xlatune.result import TrainResult
from xlatune.training import models
from xlatune.training.engine import Engine
from xlatune.training.inputs import RunInputs
from xlatune.training.prefetch import constants_of
from xlatune.training.reference import Wanted, load_with_reference
from xlatune.training.setup import Placement, Setup, set_up
from xlatune.utils import storage
from xlatune.utils.workers import ahead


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


def evaluate(backend: Backend, config: RunConfig, inputs: RunInputs) -> TrainResult:
    """It writes nothing."""
    trained = storage.locate(inputs.trained) if inputs.trained else None
    resuming = replace(config, resume_from_checkpoint=None, overwrite_output_dir=False)
    earlier = trained and find_earlier(resuming, trained)
    setup = set_up(config, Placement.of(backend), inputs, earlier or None)
    engine, data = load_trained(backend, setup, trained), setup.data.eval or setup.data.train
    metrics = metrics_on(engine, data)
    for hook in inputs.hooks:
        hook.setup(engine)
        metrics |= hook.evaluated(0, data)
    return TrainResult(config.output_dir, 0, None, [{"step": 0} | metrics])


def load_trained(backend: Backend, setup: Setup, trained: UPath | None) -> Engine:
    """`trained` is a finished run, whose weights then stand in for the first ones."""
    config, meta_model, data = setup.config, setup.meta_model, setup.data
    backend.arrange(meta_model, config)
    shape = shape_of(data.eval or data.train, config.eval_batch_size, backend.mesh.context)
    saved = models.trained_weights(open_trained(trained), meta_model) if trained else None
    job = Job(config, meta_model, setup.objective, shape, saved=saved)
    engine = Engine.for_inference(backend, job, data.tokenizer, setup.stop_tokens)
    wanted = Wanted([data.eval.examples] if data.eval else [], [trained] if trained else [], bool(trained))
    load_with_reference(engine, setup, wanted)
    return engine
