"""Set a run up, to train, evaluate, plan or inspect it. What an earlier sitting fixed stays as it was."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import xxhash

from xlatune.backends.contract import Backend
from xlatune.checkpoint import identity
from xlatune.checkpoint.identity import Identity
from xlatune.config import DPOConfig, SFTConfig
from xlatune.config.setting import AtLeast
from xlatune.data import length
from xlatune.data.notes import Kind
from xlatune.data.prepare import Data, DataRequest
from xlatune.data.reading import Reading, global_batch
from xlatune.distributed.mesh import Mesh
from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import UserError
from xlatune.metrics.log import STEP_KEYS
from xlatune.model.blueprint import Blueprint, model_fingerprint
from xlatune.model.empty import empty_model
from xlatune.model.four_bit import FourBitLinear
from xlatune.model.hub import ModelFiles, files_of
from xlatune.model.probe import capabilities_of, limits_of
from xlatune.model.tasks import check_causal
from xlatune.model.vocabulary import NewTokens, tokens_to_train
from xlatune.objectives.contract import Objective
from xlatune.objectives.preference import Preference
from xlatune.objectives.sft import SFT
from xlatune.training import first_version, named_reference
from xlatune.training.given_adapter import needs_the_tower, reading_like_adapter, size_images_like_adapter
from xlatune.training.inputs import RunInputs
from xlatune.utils.console import warn


@dataclass(frozen=True)
class Placement:
    """All that a set-up needs to know of the hardware, which may be absent."""

    mesh: Mesh
    dtype: torch.dtype = torch.float32
    four_bit_layer: type[FourBitLinear] | None = FourBitLinear
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    backend: Backend | None = None  # is told the sequence length, if that follows from the data

    @classmethod
    def of(cls, backend: Backend) -> "Placement":
        return cls(backend.mesh, backend.dtype, backend.four_bit_layer, backend.process_group, backend)


@dataclass(frozen=True)
class Setup:
    """A run's objective, its data and its weightless model."""

    config: SFTConfig  # with batch sizes for one device, and a max_length once data is read
    placement: Placement
    inputs: RunInputs
    files: ModelFiles
    objective: Objective
    earlier: dict[str, Any] | None  # an earlier sitting's record, which had a say in it
    data_if_read: Data | None = None
    corrections: list[str] = field(default_factory=list)  # why version 0.1 may have read the same data otherwise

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
    def blueprint(self) -> Blueprint:
        """Made when first asked for, so that a fault in the data costs no download, and `inspect` none at all."""
        config, files, adapter, data = self.config, self.files, self.inputs.adapter, self.data_if_read
        if self.earlier and self._is_model_as_earlier:
            tokens = NewTokens.read(self.earlier)
        else:
            new, used = (data.new_tokens, data.added_tokens) if data else ((), ())
            tokens = tokens_to_train(config, files, new, used, adapter)
        layers = self._adapter_config.encode() if self._adapter_config else None
        rounds = not self.earlier or identity.rounds_experts(self.earlier)
        dtype, four_bit_layer = self.placement.dtype, self.placement.four_bit_layer
        return Blueprint(config, files, dtype, tokens, adapter, four_bit_layer, layers, rounds)

    @property
    def why_unpacked(self) -> str | None:
        """A run that began unpacked stays so, since its steps would otherwise hold other examples."""
        began_so = self.earlier and self.earlier.get("path", {}).get("why_unpacked")
        return capabilities_of(self.files).why_unpacked or ("this run began without packing" if began_so else None)

    @cached_property
    def reference(self) -> Blueprint | None:
        """One that is named."""
        if not (name := getattr(self.config, "ref_model_name_or_path", None)):
            return None
        given, layer = self.inputs.reference_files, self.placement.four_bit_layer
        return named_reference.blueprint_of(name, given, self.blueprint, self.config, layer)

    @property
    def _reference_fingerprint(self) -> str | None:
        """A run that has begun has the reference's values. It needs none that is gone, and downloads none for this."""
        name, then = getattr(self.config, "ref_model_name_or_path", None), self.earlier
        is_at_hand = self.inputs.reference_files or os.path.isdir(os.path.expanduser(name or ""))
        if then and name == then["settings"].get("ref_model_name_or_path"):
            known = then["fingerprints"].get("reference")
            if not (known and is_at_hand):
                return known
        return named_reference.fingerprint(self.reference) if self.reference else None

    @cached_property
    def identity(self) -> Identity:
        data, adapter = self.data, self.blueprint.initial_adapter
        return Identity(
            settings=identity.settings_of(self.config) | ({"max_length": None} if data.reading.length else {}),
            model=self.blueprint.fingerprint(),
            adapter=adapter.fingerprint() if adapter else None,
            data=data.train.fingerprint,
            eval_data=data.eval.fingerprint if data.eval else None,
            global_batch=global_batch(self.config, self.placement.mesh.batch_shards),
            stream=[stage.fingerprint for stage in data.train.stages[1:]],
            adapter_settings=identity.adapter_settings_of(adapter.config) if adapter else {},
            chat_template=xxhash.xxh3_128_hexdigest(json.dumps(data.tokenizer.chat_template).encode()),
            objective=self.objective.name,
            length=int(self.config.max_length),
            reference=self._reference_fingerprint,
            uncorrected=data.uncorrected,
            corrections=self.corrections,
            overlooked=identity.overlooked_settings(self._adapter_config) if self._adapter_config else {},
        )


def set_up(
    config: SFTConfig,
    placement: Placement,
    inputs: RunInputs,
    earlier: dict[str, Any] | None = None,
    reads_data: bool = True,
) -> Setup:
    """`earlier` is what `find_earlier` gives. Only a plan may go without data."""
    batch_shards, process_group = placement.mesh.batch_shards, placement.process_group
    config, files = config.for_devices(batch_shards), inputs.files or ModelFiles(config)
    if not earlier:
        check_causal(files, config.adapter_name_or_path)
        if (reference := getattr(config, "ref_model_name_or_path", None)) and not inputs.reference_files:
            check_causal(files_of(reference, None, config.trust_remote_code))
    setup, limits = (
        Setup(config, placement, inputs, files, _checked(inputs.objective, config), earlier),
        limits_of(files),
    )
    setup.objective.meet(limits)
    if not reads_data:
        return setup
    if earlier and isinstance(config.max_length, AtLeast) and earlier["settings"]["max_length"] == config.max_length:
        setup = _with_length(setup, int(config.max_length))  # it began with that for a limit
    config, is_open = setup.config, length.is_open(setup.config)
    context = getattr(files.config().get_text_config(), "max_position_embeddings", None) if is_open else None
    limits = replace(limits, why_unpacked=setup.why_unpacked, context=context)

    # Hosts may stand on two sides of midnight.
    reading = Reading.read(earlier or process_group.first(lambda: Reading.anew(config, batch_shards).facts()))
    like_adapter, reading = reading_like_adapter(config, files, reading)
    size_images_like_adapter(config, files)

    def read(reading: Reading, caches: bool = True, **changes: Any) -> Data:
        datasets, changes = (inputs.train_dataset, inputs.eval_dataset), like_adapter | changes
        return setup.objective.read(
            DataRequest(replace(config, **changes), files.tokenizer(), limits, batch_shards, *datasets, reading, caches)
        )

    if earlier and identity.is_first_version(earlier) and not inputs.only_evaluates:
        data, corrections = first_version.read_as_then(earlier, config, reading, read, process_group)
        return replace(setup, data_if_read=data, corrections=corrections)
    # With no step to repeat, the sequences may grow for new evaluation data.
    data = read(replace(reading, length=None) if inputs.only_evaluates else reading)
    if earlier and data.uncorrected == earlier["fingerprints"]["data"] and not inputs.only_evaluates:
        _warn_of_corrections(data, earlier)
    if data.has_images or (earlier.get("sees") if earlier else needs_the_tower(config, files)):
        files.see()
    if not inputs.only_evaluates:
        _check_image_settings(config, data)
    return replace(_with_length(setup, data.train.length // config.sides) if is_open else setup, data_if_read=data)


def _warn_of_corrections(data: Data, earlier: dict[str, Any]) -> None:
    if data.train.fingerprint != data.uncorrected:
        reasons = "; ".join(data.corrections(Kind.MISREAD))
        warn(f"The version that began this run misread its data. Now {reasons}. {first_version.what_follows(earlier)}.")


def _check_image_settings(config: SFTConfig, data: Data) -> None:
    for name in ("dataset_image_field", "max_image_tokens", "train_projector", "train_vision_tower"):
        if getattr(config, name) and not (data.train.examples.sight if "train" in name else data.has_images):
            raise UserError(f"{name} would have no effect: no training record has an image that the model is shown.")


def _with_length(setup: Setup, tokens: int) -> Setup:
    setup.files.max_length = tokens
    if backend := setup.placement.backend:
        backend.config = replace(backend.config, max_length=tokens)
    return replace(setup, config=replace(setup.config, max_length=tokens))


def _checked(objective: Objective | None, config: SFTConfig) -> Objective:
    if isinstance(config, DPOConfig):
        if objective is not None:
            raise UserError("A DPOConfig has its own objective. Remove one of the two, or use an SFTConfig.")
        return Preference(config)
    if objective is None:
        return SFT()
    if not isinstance(objective, Objective):
        raise UserError(f"objective must be an instance of xlatune.Objective, not {objective!r}.")
    if taken := [name for name in objective.metrics if name in STEP_KEYS or name.startswith("eval_")]:
        raise UserError(f"The log has a use of its own for the name {taken[0]}. Give that metric another.")
    return objective
