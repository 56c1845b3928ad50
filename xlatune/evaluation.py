"""An evaluation by itself, which writes nothing."""

from dataclasses import replace

import torch

from xlatune.backends.contract import Backend, Job, Sliceable, moment_name
from xlatune.checkpoint import storage
from xlatune.checkpoint.export import open_trained
from xlatune.checkpoint.tensorfile import Promise
from xlatune.data.prepare import prepare
from xlatune.feed import Feed
from xlatune.given import Given
from xlatune.mesh import Region
from xlatune.model.blueprint import Blueprint
from xlatune.model.hub import ModelFiles
from xlatune.model.trial import limits_of
from xlatune.model.vocabulary import NewTokens
from xlatune.result import TrainResult


class _Later:
    def __init__(self, promise: Promise) -> None:
        self._promise = promise

    def __getitem__(self, region: Region) -> torch.Tensor:
        return self._promise.make()[region]


def evaluate(backend: Backend, given: Given) -> TrainResult:
    config = backend.config = replace(
        backend.config.for_devices(backend.mesh.row_groups), gradient_accumulation_steps=1
    )
    files = given.files or ModelFiles(config)
    data = prepare(
        config, files.tokenizer(), limits_of(files), backend.mesh.row_groups, given.train_dataset, given.eval_dataset
    )
    assert data.eval
    feed = Feed(data.eval, config.per_device_eval_batch_size or config.per_device_train_batch_size, backend)
    blueprint = Blueprint(
        config, files, backend.dtype, NewTokens(data.new_tokens), given.adapter, backend.four_bit_layer
    )
    saved: dict[str, Sliceable] = {}
    if given.trained:
        saved |= {name: _Later(tensor) for name, tensor in open_trained(storage.locate(given.trained)).weights.items()}
        for weight in blueprint.trained:
            for moment, dims in backend.optimizer.moments(len(weight.shape)).items():
                saved[moment_name(weight, moment)] = torch.zeros(()).expand([weight.shape[dim] for dim in dims])
    job = Job(blueprint, feed.shape, None, saved)
    blueprint.load_buffers()
    backend.choose_attention(job)
    backend.load(job)
    return TrainResult(config.output_dir, 0, None, [{"step": 0, "eval_loss": feed.mean_loss()}])
