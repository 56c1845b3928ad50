"""Set a run up, to train, evaluate, plan or inspect it. What an earlier attempt fixed stays as it was."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import torch
import xxhash

from xlatune.backends.contract import Backend
from xlatune.checkpoint import identity, migrations
from xlatune.checkpoint.identity import Identity
from xlatune.checkpoint.migrations import Corrections
from xlatune.config import RunConfig
from xlatune.config.registry import DEFAULT, OBJECTIVES
from xlatune.config.setting import AtLeast
from xlatune.data import length
from xlatune.data.build import Data, DataRequest, new_reading
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.collate import NAMES
from xlatune.distributed.mesh import Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.generation.sizing import Room, cache_shape
from xlatune.metrics.log import STEP_KEYS
from xlatune.model.checks.capabilities import capabilities_of, limits_of
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.model.loading.tasks import check_causal
from xlatune.model.lora.new_tokens import NewTokens, tokens_to_train
from xlatune.model.meta_model import MetaModel, model_fingerprint
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.objectives.contract import REFERENCE_SCORE, Objective
from xlatune.training import models
from xlatune.training.batch_source import BatchSource
from xlatune.training.given_adapter import needs_the_tower, reading_like_adapter, size_images_like_adapter
from xlatune.training.inputs import RunInputs


@dataclass(frozen=True)
class Placement:
    """All that a set-up needs to know of the hardware, which may be absent."""

    mesh: Mesh
    dtype: torch.dtype = torch.float32
    four_bit_layer: type[FourBitLinear] | None = FourBitLinear
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    @classmethod
    def of(cls, backend: Backend) -> "Placement":
        return cls(backend.mesh, backend.dtype, backend.four_bit_layer, backend.process_group)


@dataclass(frozen=True)
class Setup:
    """A run's objective, its data and its weightless model."""

    config: RunConfig  # with batch sizes for one device, and a max_length once data is read
    placement: Placement
    inputs: RunInputs
    files: ModelFiles
    objective: Objective
    earlier: dict[str, Any] | None  # an earlier attempt's record, which had a say in it
    data_if_read: Data | None = None
    corrections: Corrections = Corrections()

    @property
    def data(self) -> Data:
        assert self.data_if_read
        return self.data_if_read

    @cached_property
    def _is_model_as_earlier(self) -> bool:
        """Another run's layers may not be in this model."""
        if not self.earlier or self.inputs.only_evaluates:
            return bool(self.earlier)
        stored = self.files.tensors(empty_model(self.files, torch.float32))
        return model_fingerprint(self.files, stored) == self.earlier["fingerprints"]["model"]

    @property
    def _adapter_config(self) -> str | None:
        return self.earlier["layers"] if self.earlier and self._is_model_as_earlier else None

    @cached_property
    def meta_model(self) -> MetaModel:
        """Made when first asked for, so that a fault in the data costs no download, and `inspect` none at all."""
        if self.inputs.shared and (loaded := self.inputs.shared.loaded):
            loaded.engine.meta_model.seed = self.config.seed
            return loaded.engine.meta_model
        config, files, adapter, data = self.config, self.files, self.inputs.adapter, self.data_if_read
        if self.earlier and self._is_model_as_earlier:
            tokens = NewTokens.read(self.earlier)
        else:
            new, used = (data.new_tokens, data.added_tokens) if data else ((), ())
            tokens = tokens_to_train(config, files, new, used, adapter)
        layers = self._adapter_config.encode() if self._adapter_config else None
        rounds = not self.earlier or migrations.rounds_experts(self.earlier)
        dtype, four_bit_layer = self.placement.dtype, self.placement.four_bit_layer
        self.batch_source.complete(
            made := MetaModel(config, files, dtype, tokens, adapter, four_bit_layer, layers, rounds)
        )
        return made

    @property
    def why_unpacked(self) -> str | None:
        """A run that began unpacked stays so, since its steps would otherwise hold other examples."""
        began_so = self.earlier and self.earlier.get("path", {}).get("why_unpacked")
        return capabilities_of(self.files).why_unpacked or ("this run began without packing" if began_so else None)

    @cached_property
    def batch_source(self) -> BatchSource:
        source = self.inputs.batch_source or resolve_name(OBJECTIVES[self.config.objective].batch_source)()
        if not isinstance(source, BatchSource):
            raise UserError(f"batch_source must be an instance of xlatune.BatchSource, not {source!r}.")
        if self.inputs.batch_source and not isinstance(self.config, DEFAULT):
            raise UserError(f"A {type(self.config).__name__} takes no batch_source. Use an {DEFAULT.__name__}.")
        source.arrange(self)
        return source

    def cache_bytes(self, mesh: Mesh) -> int:
        """On a device, for all that the batch source samples at a time."""
        if not (generation := self.batch_source.generation()) or (caching := caching_of(self.files)).why_not:
            return 0
        dtype = self.placement.dtype
        return cache_shape(caching, generation[0], mesh, dtype, Room(2**60)).bytes_per_device(dtype)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*self.data.end_tokens, *self.batch_source.stop_tokens]))

    @property
    def stop_tokens(self) -> list[int]:
        """Those that the result is saved with."""
        published = self.files.generation_config(self.meta_model.base.config).eos_token_id
        return saved_stop_tokens(self.end_tokens, published, self.data.tokenizer)

    @cached_property
    def reference(self) -> MetaModel | None:
        """One that is named."""
        if not (name := self.config.ref_model_name_or_path):
            return None
        given, layer = self.inputs.reference_files, self.placement.four_bit_layer
        return models.named(name, given, self.meta_model, self.config, layer)

    @property
    def _reference_fingerprint(self) -> str | None:
        """A run that has begun has the reference's values. It needs none that is gone, and downloads none for this."""
        name, then = self.config.ref_model_name_or_path, self.earlier
        is_at_hand = self.inputs.reference_files or os.path.isdir(os.path.expanduser(name or ""))
        if then and name == then["settings"].get("ref_model_name_or_path"):
            known = then["fingerprints"].get("reference")
            if not (known and is_at_hand):
                return known
        return models.fingerprint(self.reference) if self.reference else None

    @cached_property
    def identity(self) -> Identity:
        data, adapter = self.data, self.meta_model.initial_adapter
        return Identity(
            settings=identity.settings_of(self.config) | ({"max_length": None} if data.reading.length else {}),
            model=self.meta_model.fingerprint(),
            adapter=adapter.fingerprint() if adapter else None,
            data=data.train.fingerprint,
            eval_data=data.eval.fingerprint if data.eval else None,
            global_batch=self.batch_source.global_batch,
            stream=[stage.fingerprint for stage in data.train.stages[1:]],
            adapter_settings=identity.adapter_settings_of(adapter.config) if adapter else {},
            chat_template=xxhash.xxh3_128_hexdigest(json.dumps(data.tokenizer.chat_template).encode()),
            objective=self.objective.name,
            length=int(self.config.max_length),
            reference=self.batch_source.fingerprint_of_models() or self._reference_fingerprint,
            batch_source=self.batch_source.name,
            functions=self.batch_source.fingerprints(),
            corrections=self.corrections._replace(adapter_config=self._adapter_config),
        )


def set_up(
    config: RunConfig,
    placement: Placement,
    inputs: RunInputs,
    earlier: dict[str, Any] | None = None,
    reads_data: bool = True,
) -> Setup:
    """`earlier` is what `find_earlier` gives. Only a plan may go without data."""
    batch_shards, process_group = placement.mesh.batch_shards, placement.process_group
    config, files = config.for_devices(batch_shards), inputs.files or ModelFiles(config)
    files.pads_by_config = bool(earlier and migrations.pads_by_config(earlier))
    if not (earlier or config.has_head):
        check_causal(files, config.adapter_name_or_path)
        if (reference := config.ref_model_name_or_path) and not inputs.reference_files:
            check_causal(files_of(reference, None, config.trust_remote_code))
    objective = _checked(inputs.objective, config)
    setup = Setup(config, placement, inputs, files, objective, earlier)
    limits = limits_of(files)
    setup.objective.setup(limits)
    if not reads_data:
        files.head = objective.head
        return setup
    if earlier and isinstance(config.max_length, AtLeast) and earlier["settings"]["max_length"] == config.max_length:
        setup = _with_length(setup, int(config.max_length))  # it began with that for a limit
    config, is_open = setup.config, length.is_open(setup.config)
    context = getattr(files.config().get_text_config(), "max_position_embeddings", None) if is_open else None
    limits = replace(limits, why_unpacked=setup.why_unpacked, context=context)

    # Hosts may stand on two sides of midnight.
    reading = migrations.reading_of(earlier or process_group.first(lambda: new_reading(config, batch_shards).facts()))
    like_adapter, reading = reading_like_adapter(config, files, reading, earlier)
    size_images_like_adapter(config, files)
    if inputs.only_evaluates:  # with no step to repeat, the sequences may grow for new evaluation data
        reading = replace(reading, length=None)
    datasets = inputs.train_dataset, inputs.eval_dataset
    request = DataRequest(replace(config, **like_adapter), files.tokenizer(), limits, batch_shards, *datasets, reading)
    resumed = None if inputs.only_evaluates else earlier
    data, corrections = migrations.read_data(request, setup.objective.read, resumed, process_group)
    files.head = objective.head
    if data.has_images or (earlier.get("sees") if earlier else needs_the_tower(config, files)):
        files.use_vision()
    if not inputs.only_evaluates:
        _check_image_settings(config, data)
    setup = _with_length(setup, data.train.length // config.group_size) if is_open else setup
    setup = replace(setup, data_if_read=data, corrections=corrections)
    if inputs.shared:
        inputs.shared.keep_for(setup)
    return setup


def _check_image_settings(config: RunConfig, data: Data) -> None:
    for name in ("dataset_image_field", "max_image_tokens", "train_projector", "train_vision_tower"):
        if getattr(config, name) and not (data.train.examples.vision_config if "train" in name else data.has_images):
            raise UserError(f"{name} would have no effect: no training record has an image that the model is shown.")


def _with_length(setup: Setup, tokens: int) -> Setup:
    setup.files.max_length = tokens
    return replace(setup, config=replace(setup.config, max_length=tokens))


def objective_of(config: RunConfig) -> Objective:
    return resolve_name(OBJECTIVES[config.objective].objective).from_config(config)


def _checked(objective: Objective | None, config: RunConfig) -> Objective:
    if objective is None:
        return objective_of(config)
    if not isinstance(config, DEFAULT):
        raise UserError(f"A {type(config).__name__} has its own objective. Remove one, or use an {DEFAULT.__name__}.")
    if not isinstance(objective, Objective):
        raise UserError(f"objective must be an instance of xlatune.Objective, not {objective!r}.")
    if objective.needs_reference and REFERENCE_SCORE not in objective.example_values:
        raise UserError(f"{objective.name} needs a reference, so its example_values must have {REFERENCE_SCORE!r}.")
    if taken := [name for name in objective.metrics if name in STEP_KEYS or name.startswith("eval_")]:
        raise UserError(f"The log has a use of its own for the name {taken[0]}. Give that metric another.")
    if taken := [name for name in (*objective.token_arrays, *objective.example_values) if name in NAMES]:
        raise UserError(f"A batch has a use of its own for the name {taken[0]}. Give that array or value another.")
    return objective
