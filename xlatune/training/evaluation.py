"""An evaluation by itself, which writes nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from upath import UPath

from xlatune.backends.contract import Backend, Job, Sliceable, moment_name
from xlatune.checkpoint.resume import find_earlier
from xlatune.distributed.mesh import Region
from xlatune.export.trained import open_trained
from xlatune.result import TrainResult
from xlatune.training.inputs import RunInputs
from xlatune.training.prefetch import Prefetcher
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
    setup = set_up(config, Placement.of(backend, inputs), inputs, earlier)
    return TrainResult(config.output_dir, 0, None, [{"step": 0} | metrics_of(backend, setup, trained)])


def metrics_of(backend: Backend, setup: Setup, trained: UPath | None) -> dict[str, float]:
    """On the evaluation data. `trained` is a finished run, whose weights then stand in for the first ones."""
    config = backend.config = replace(backend.config, gradient_accumulation_steps=1)
    blueprint = setup.blueprint
    backend.arrange(blueprint)
    assert setup.data.eval
    size = config.per_device_eval_batch_size or config.per_device_train_batch_size
    prefetcher = Prefetcher(setup.data.eval, setup.objective, backend, size)
    saved: dict[str, Sliceable] = {}
    if trained:
        result = open_trained(trained)
        read = (lambda name: result.weights[name].make()) if result.is_adapter else result.reader(blueprint.base).read
        for weight in blueprint.trained:
            saved[weight.name] = _Later(partial(read, weight.name))
            for moment, dims in backend.optimizer.moments(len(weight.shape)).items():
                saved[moment_name(weight, moment)] = torch.zeros(()).expand([weight.shape[dim] for dim in dims])
    job = Job(blueprint, setup.objective, prefetcher.shape, None, saved)
    blueprint.load_buffers()
    backend.choose_attention(job)
    backend.load(job)
    return prefetcher.evaluate()
