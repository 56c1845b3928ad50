"""Load a model to evaluate it outside a run."""

from collections.abc import Sequence
from dataclasses import replace

from upath import UPath

from xlatune.backends.contract import Backend, Job
from xlatune.checkpoint.resume import find_earlier
from xlatune.config import RunConfig
from xlatune.data.packing import PackedSequences
from xlatune.export.trained import open_trained
from xlatune.metrics.hooks import Hook
from xlatune.model.meta_model import MetaModel
from xlatune.result import TrainResult
from xlatune.training import answers, models
from xlatune.training.engine import Engine
from xlatune.training.evaluation import added_on_trial, figures_of
from xlatune.training.inputs import RunInputs
from xlatune.training.reference import Wanted, load_with_reference
from xlatune.training.setup import Placement, Setup, set_up
from xlatune.utils import storage


def evaluate(backend: Backend, config: RunConfig, inputs: RunInputs) -> TrainResult:
    """It writes nothing."""
    trained = storage.locate(inputs.trained) if inputs.trained else None
    resuming = replace(config, resume_from_checkpoint=None, overwrite_output_dir=False)
    earlier = trained and find_earlier(resuming, trained)
    setup = set_up(config, Placement.of(backend), inputs, earlier or None)
    setup.batch_source.check()
    engine, data = load_trained(backend, setup, trained), setup.data.eval or setup.data.train
    figures = evaluated(engine, setup, data, earlier["step"] if earlier else 0, inputs.hooks)
    return TrainResult(config.output_dir, 0, None, [{"step": 0} | figures])


def evaluated(
    engine: Engine, setup: Setup, data: PackedSequences, step: int, hooks: Sequence[Hook] = ()
) -> dict[str, float]:
    hooks = [*answers.hooks_of(setup), *hooks]
    with setup.batch_source.using(engine):
        for hook in hooks:
            hook.setup(engine)
        figures = figures_of(engine, setup.batch_source, data, hooks, step)
        return figures | added_on_trial(engine, hooks, figures)


def load_trained(backend: Backend, setup: Setup, trained: UPath | None) -> Engine:
    """`trained` is a finished run, whose weights then stand in for the first ones."""
    config, meta_model, data = setup.config, setup.meta_model, setup.data
    backend.arrange(meta_model, config)
    source = setup.batch_source
    config = source.micro_batched(config) if config.counts_examples else config
    sizes = config.eval_batch_size, backend.mesh.context
    shape = source.eval_shape(*sizes) or source.shape(*sizes)
    saved = models.trained_weights(open_trained(trained), meta_model) if trained else None
    beside = room_beside(backend, meta_model, source.beside_bytes)
    job = Job(config, meta_model, setup.objective, shape, saved=saved, beside=beside)
    engine = Engine.for_inference(backend, job, data.tokenizer, setup.stop_tokens)
    wanted = Wanted([data.eval.examples] if data.eval else [], [trained] if trained else [], bool(trained))
    source.before_loading(engine, None)
    load_with_reference(engine, setup, wanted)
    return engine


def room_beside(backend: Backend, meta_model: MetaModel, wanted: int) -> int:
    """A device's share of those bytes, if a model that is only evaluated leaves them, with a third to spare. Else 0."""
    both = (wanted + sum(weight.nbytes for weight in meta_model.weights)) / backend.mesh.copy_size
    smallest = min(backend.process_group.gather(backend.memory or 0)) if wanted else 0
    return 0 if smallest and both > 2 / 3 * smallest else wanted // backend.mesh.copy_size
