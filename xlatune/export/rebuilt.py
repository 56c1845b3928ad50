"""The weightless model that a saved run trained, built again from its record."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from xlatune.checkpoint.identity import rounds_experts
from xlatune.checkpoint.tensorfile import Promise
from xlatune.config import SFTConfig
from xlatune.data.images.processing import FILES
from xlatune.errors import UserError
from xlatune.export.trained import Trained
from xlatune.model import naming
from xlatune.model.blueprint import Blueprint
from xlatune.model.empty import empty_model
from xlatune.model.four_bit import FourBitLinear
from xlatune.model.hub import ModelFiles
from xlatune.model.initial_adapter import InitialAdapter, config_json
from xlatune.model.vocabulary import NewTokens
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG


class _AsLoaded(ModelFiles):
    """With what a script changed in the config of the model that it loaded."""

    changes: Mapping[str, Any] = {}

    def config(self) -> Any:
        config = super().config()
        config.get_text_config().update(self.changes)
        return config


def see_as_trained(files: ModelFiles, trained: Trained) -> None:
    if trained.facts.get("sees"):
        files.see()
        files.saved_processor = {name: trained.files[name] for name in FILES if name in trained.files}


def with_adapter(
    trained: Trained, config: SFTConfig, dtype: torch.dtype, four_bit_layer: type[FourBitLinear] | None = FourBitLinear
) -> tuple[Blueprint, dict[str, Promise]]:
    """Its own first values leave the base model as it is. The adapter's tensors come under its names for them."""
    facts, loaded = trained.facts, trained.facts.get("loaded") or {}
    files, tokens = _AsLoaded(config), NewTokens.read(facts)
    files.changes, adapter = loaded.get("config", {}), {**trained.weights, **trained.buffers}
    see_as_trained(files, trained)
    settings = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
    settings, keys = naming.for_model(settings, adapter, empty_model(files, dtype), files)
    settings.base_model_name_or_path, adapter = None, {keys[key]: tensor for key, tensor in adapter.items()}
    # The files have no rows for the tokens that a script added. The adapter's then take the place of drawn ones.
    tokens = NewTokens((*tokens.ids, *tokens.added), (), tokens.untrained)
    layers = config_json(settings)
    blueprint = Blueprint(config, files, dtype, tokens, None, four_bit_layer, layers, rounds_experts(facts))
    if blueprint.fingerprint() != loaded.get("fingerprint", facts["fingerprints"]["model"]):
        of_old = " Version 0.1 kept no record of a loaded model's files: merge such an adapter with peft."
        raise UserError(
            f"{files.name} is not the model that this adapter was trained on. "
            "Give that one as model_name_or_path." + of_old * ("loaded" not in facts)
        )
    return blueprint, adapter


def whole(trained: Trained, config: SFTConfig, dtype: torch.dtype) -> Blueprint:
    """Its first values are the base model's, with rows drawn for the tokens that the run or its script added."""
    facts, files, saved = trained.facts, ModelFiles(config), json.loads(trained.files[MODEL_CONFIG])
    see_as_trained(files, trained)
    rows = range(files.config().get_text_config().vocab_size, (saved.get("text_config") or saved).get("vocab_size", 0))
    blueprint = Blueprint(config, files, dtype, NewTokens(sorted({*NewTokens.read(facts).ids, *rows})))
    if facts.get("loaded", {}) is None and blueprint.fingerprint() != facts["fingerprints"]["model"]:
        raise UserError(f"{files.name} is not the model that this run began with. Give that as model_name_or_path.")
    return blueprint
