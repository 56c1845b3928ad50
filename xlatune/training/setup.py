"""Set a run up: its data, its weightless model, and who it is. What an earlier sitting fixed stays as it was."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash

from xlatune.backends.contract import Backend
from xlatune.checkpoint import identity
from xlatune.checkpoint.identity import Identity
from xlatune.data.prepare import Data, prepare
from xlatune.data.reading import Reading, global_batch
from xlatune.model.blueprint import Blueprint, model_fingerprint
from xlatune.model.empty import empty_model
from xlatune.model.hub import ModelFiles
from xlatune.model.probe import limits_of
from xlatune.model.vocabulary import NewTokens, tokens_to_train
from xlatune.training import first_version
from xlatune.training.inputs import RunInputs


@dataclass(frozen=True)
class Setup:
    data: Data
    blueprint: Blueprint
    corrections: list[str]  # why version 0.1 may have read the same data otherwise
    is_as_earlier: bool  # an earlier sitting's record had a say in it
    layers: str | None  # that sitting's adapter_config.json
    loaded: dict[str, Any] | None  # how a model that the caller loaded stands to its files

    def identity(self, backend: Backend) -> Identity:
        config, data, given = backend.config, self.data, self.blueprint.given
        return Identity(
            settings=identity.settings_of(config),
            model=self.blueprint.fingerprint(),
            adapter=given.fingerprint() if given else None,
            data=data.train.fingerprint,
            eval_data=data.eval.fingerprint if data.eval else None,
            global_batch=global_batch(config, backend.mesh.batch_shards),
            stream=[stage.fingerprint for stage in data.train.stages[1:]],
            adapter_settings=identity.adapter_settings_of(given.config) if given else {},
            chat_template=xxhash.xxh3_128_hexdigest(json.dumps(data.tokenizer.chat_template).encode()),
            corrections=self.corrections,
            overlooked=identity.overlooked_settings(self.layers) if self.layers else {},
        )


def set_up(backend: Backend, given: RunInputs, files: ModelFiles, earlier: dict[str, Any] | None) -> Setup:
    """`earlier` is what `find_earlier` gives. The data comes first: its faults should cost no download of weights."""
    config, process_group, devices, limits = (
        backend.config,
        backend.process_group,
        backend.mesh.batch_shards,
        limits_of(files),
    )

    def read(reading: Reading, caches: bool = True, **changes: Any) -> Data:
        return prepare(
            replace(config, **changes),
            files.tokenizer(),
            limits,
            devices,
            given.train_dataset,
            given.eval_dataset,
            reading,
            caches,
        )

    # Hosts may stand on two sides of midnight.
    reading = Reading.read(earlier or process_group.first(lambda: Reading.anew(config, devices).facts()))
    corrections: list[str] = []
    if earlier and identity.is_first_version(earlier) and not given.only_evaluates:
        data, corrections = first_version.read_as_then(earlier, config, reading, read, process_group)
    else:
        data = read(reading)
    # Another run's layers may not be in this model.
    if earlier and (given.only_evaluates or _fingerprint(files) == earlier["fingerprints"]["model"]):
        tokens, layers = NewTokens.read(earlier), earlier["layers"]
    else:
        tokens, layers = tokens_to_train(config, files, data.new_tokens, data.added_tokens, given.adapter), None
    blueprint = Blueprint(
        config, files, backend.dtype, tokens, given.adapter, backend.four_bit_layer, layers and layers.encode()
    )
    return Setup(data, blueprint, corrections, earlier is not None, layers, given.origin)


def _fingerprint(files: ModelFiles) -> str:
    return model_fingerprint(files, files.tensors(empty_model(files, torch.float32)))
