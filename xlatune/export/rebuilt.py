"""The weightless model that a saved run trained, built again from its record."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from xlatune.checkpoint import migrations
from xlatune.checkpoint.tensorfile import Promise
from xlatune.config import RunConfig
from xlatune.data.images.processing import FILES
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.export.trained import Trained
from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora import key_mapping
from xlatune.model.lora.initial_adapter import InitialAdapter, config_json
from xlatune.model.lora.new_tokens import NewTokens
from xlatune.model.meta_model import MetaModel
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG


class _AsLoaded(ModelFiles):
    """With what a script changed in the config of the model that it loaded."""

    changes: Mapping[str, Any] = {}

    def config(self) -> Any:
        config = super().config()
        config.get_text_config().update(self.changes)
        return config


def build_as_trained(files: ModelFiles, trained: Trained) -> None:
    """With its head, and with its tower if it saw images."""
    files.head = Task.of_head(trained.facts)
    if trained.facts.get("sees"):
        files.use_vision()
        files.saved_processor = {name: trained.files[name] for name in FILES if name in trained.files}


def with_adapter(
    trained: Trained, config: RunConfig, dtype: torch.dtype, four_bit_layer: type[FourBitLinear] | None = FourBitLinear
) -> tuple[MetaModel, dict[str, Promise]]:
    """Its own first values leave the base model as it is. The adapter's tensors come under its names for them."""
    facts, loaded = trained.facts, trained.facts.get("loaded") or {}
    files, tokens = _AsLoaded(config), NewTokens.read(facts)
    files.changes, adapter = loaded.get("config", {}), {**trained.weights, **trained.buffers}
    build_as_trained(files, trained)
    settings = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
    settings, keys = key_mapping.for_model(settings, adapter, empty_model(files, dtype), files)
    settings.base_model_name_or_path, adapter = None, {keys[key]: tensor for key, tensor in adapter.items()}
    # The files have no rows for the tokens that a script added. The adapter's then take the place of drawn ones.
    tokens = NewTokens((*tokens.ids, *tokens.added), (), tokens.untrained)
    layers = config_json(settings)
    meta_model = MetaModel(config, files, dtype, tokens, None, four_bit_layer, layers, migrations.rounds_experts(facts))
    if meta_model.fingerprint() != loaded.get("fingerprint", facts["fingerprints"]["model"]):
        raise UserError(
            f"{files.name} is not the model that this adapter was trained on. "
            "Give that one as model_name_or_path." + migrations.remedy_for_other_base(facts)
        )
    return meta_model, adapter


def whole(trained: Trained, config: RunConfig, dtype: torch.dtype, is_frozen: bool = False) -> MetaModel:
    """Its first values are the base model's, with rows drawn for the tokens that the run or its script added."""
    facts, files, saved = trained.facts, ModelFiles(config), json.loads(trained.files[MODEL_CONFIG])
    build_as_trained(files, trained)
    rows = range(files.config().get_text_config().vocab_size, (saved.get("text_config") or saved).get("vocab_size", 0))
    meta_model = MetaModel(
        config, files, dtype, NewTokens(sorted({*NewTokens.read(facts).ids, *rows})), is_frozen=is_frozen
    )
    if facts.get("loaded", {}) is None and meta_model.fingerprint() != facts["fingerprints"]["model"]:
        raise UserError(f"{files.name} is not the model that this run began with. Give that as model_name_or_path.")
    return meta_model
