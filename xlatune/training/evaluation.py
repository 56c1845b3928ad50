"""An evaluation by itself, which writes nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from upath import UPath

from xlatune.backends.contract import Backend, Job, Sliceable
from xlatune.checkpoint.resume import find_earlier
from xlatune.distributed.mesh import Region
from xlatune.export.trained import open_trained
from xlatune.optim import NoState
from xlatune.result import TrainResult
from xlatune.training.inputs import RunInputs
from xlatune.training.live import LiveModel
from xlatune.training.prefetch import Prefetcher
from xlatune.training.reference import Loading, load_with_reference
from xlatune.training.setup import Placement, Setup, set_up
from xlatune.utils import storage


class _Later:
    def __init__(self, make: Callable[[], torch.Tensor]) -> None:
        self._make = make

    def __getitem__(self, region: Region) -> torch.Tensor:
        return self._make()[region]


def evaluate(backend: Backend, inputs: RunInputs) -> TrainResult:
    config = backend.config = backend.config.for_devices(backend.mesh.batch_shards)
    trained = storage.locate(inputs.trained) if inputs.trained else None
    earlier = None
    if trained:
        earlier = find_earlier(replace(config, resume_from_checkpoint=None, overwrite_output_dir=False), trained)
    setup = set_up(config, Placement.of(backend), inputs, earlier)
    metrics = load_trained(backend, setup, trained).evaluate()
    for hook in inputs.hooks:
        hook.meet(LiveModel(backend, setup))
        metrics |= hook.evaluated(0)
    return TrainResult(config.output_dir, 0, None, [{"step": 0} | metrics])


def load_trained(backend: Backend, setup: Setup, trained: UPath | None) -> Prefetcher:
    """`trained` is a finished run, whose weights then stand in for the first ones. Returns the evaluation's feed."""
    config, blueprint, data = backend.config, setup.blueprint, setup.data
    backend.arrange(blueprint)
    size = config.per_device_eval_batch_size or config.per_device_train_batch_size
    prefetcher = Prefetcher(data.eval or data.train, setup.objective, backend, size, 1, setup.why_unpacked)
    saved: dict[str, Sliceable] = {}
    if trained:
        result = open_trained(trained)
        read = (lambda name: result.weights[name].make()) if result.is_adapter else result.reader(blueprint.base).read
        saved = {weight.name: _Later(partial(read, weight.name)) for weight in blueprint.trained}
    job, wanted = (
        Job(blueprint, setup.objective, prefetcher.shape, None, saved),
        [data.eval.examples] if data.eval else [],
    )
    folders = [trained] if trained else []
    load_with_reference(
        backend, setup, Loading(job, partial(load_for_inference, backend, job), wanted, folders, bool(trained))
    )
    return prefetcher


def load_for_inference(backend: Backend, job: Job) -> None:
    backend.config, backend.optimizer = replace(backend.config, gradient_accumulation_steps=1), NoState(0.0)
    job.blueprint.load_buffers()
    backend.choose_attention(job)
    backend.load(job)
