"""The model that an engine is given, from a model's or an adapter's name, or from a run or a checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import PeftConfig

from xlatune.backends.contract import Backend, Lazy, Sliceable
from xlatune.config import RunConfig
from xlatune.errors import UserError, first_line
from xlatune.export import rebuilt
from xlatune.export.card import read_card, rounding_in
from xlatune.export.trained import Trained
from xlatune.model.heads import HEAD_WEIGHT
from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora.initial_adapter import InitialAdapter, config_json
from xlatune.model.lora.new_tokens import NewTokens
from xlatune.model.meta_model import MetaModel
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.utils.filenames import ADAPTER_CONFIG

_AS_THE_MODEL = "trust_remote_code seed max_length load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant"


def fingerprint(meta_model: MetaModel) -> str:
    """Of a model as a run starts from it."""
    adapter = meta_model.initial_adapter
    return meta_model.fingerprint() + (adapter.fingerprint() if adapter and not adapter.is_new else "")


def named(
    name: str, given: ModelFiles | None, model: MetaModel, run: RunConfig, four_bit_layer: type[FourBitLinear] | None
) -> MetaModel:
    """A second model beside the run's, such as its reference. `given` stands for one that was passed loaded.

    A whole model gets a new adapter, which changes nothing, so that its weights are held as frozen ones are.
    """
    settings: dict[str, Any] = {key: getattr(run, key) for key in _AS_THE_MODEL.split()}
    is_adapter = not given and ModelFiles(RunConfig(output_dir="unused", model_name_or_path=name)).has(ADAPTER_CONFIG)
    if is_adapter:
        base = PeftConfig.from_pretrained(name).base_model_name_or_path or model.files.name
        if os.path.isabs(base) and not os.path.isdir(base):  # it has moved, and is most often the run's own
            base = model.files.name
        settings |= {"model_name_or_path": base, "adapter_name_or_path": name}
    else:
        settings |= {"model_name_or_path": name, "lora_r": 1}
    config = RunConfig(output_dir="unused", use_peft=True, **settings)
    files, new = given or ModelFiles(config), model.new_tokens.ids
    theirs, ours = (one.tokenizer().get_vocab() for one in (files, model.files))
    added = {token: number for token, number in theirs.items() if number in new and token not in ours}
    if not given and not theirs.items() <= (ours | added).items():
        raise UserError(f"The reference {name} has another tokenizer than the model, so their tokens differ.")
    tokens = None if added else NewTokens(new)  # one that was tuned with this template has its new tokens already
    meta_model = MetaModel(config, files, model.dtype, tokens, None, four_bit_layer)
    if meta_model.why_unpacked and not model.why_unpacked:
        raise UserError(f"The reference {name} cannot be packed, as {meta_model.why_unpacked}, and the model is.")
    return meta_model


class Saved(NamedTuple):
    meta_model: MetaModel  # whose first values are the base model
    weights: Mapping[str, Sliceable]  # the trained ones
    carried: Mapping[str, Sliceable]


def saved(trained: Trained, config: RunConfig, backend: Backend, keeps_one_side: bool = False) -> Saved:
    """With `keeps_one_side` a whole model's weights are held as frozen ones, and the base's can never replace them."""
    if not trained.is_adapter:
        meta_model = rebuilt.whole(trained, config, backend.dtype, keeps_one_side)
        if not keeps_one_side:
            return Saved(meta_model, trained_weights(trained, meta_model), {})
        stored = trained.reader(meta_model.base)
        paths = (path for weight in meta_model.weights for path in weight.paths if path in stored)
        return Saved(meta_model, {}, {path: Lazy(partial(stored.read, path)) for path in paths})
    meta_model, adapter = rebuilt.with_adapter(trained, config, backend.dtype, backend.four_bit_layer)
    tensors = {name: Lazy(tensor.make) for name, tensor in adapter.items()}
    return Saved(meta_model, tensors, tensors)


def with_base(config: RunConfig, adapter: ModelFiles) -> RunConfig:
    """For an adapter that `config.output_dir` names, with the base as its card says it was rounded."""
    try:
        settings = PeftConfig.from_pretrained(adapter.name, revision=config.model_revision)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot load the adapter {adapter.name}: {first_line(error)}") from None
    base, revision = config.model_name_or_path, None
    if base == config.output_dir:
        base, revision = settings.base_model_name_or_path, settings.revision
    if not base:
        raise UserError(f"The adapter {adapter.name} does not name its base model. Give that as --model_name_or_path.")
    return replace(config, model_name_or_path=base, model_revision=revision, **rounding_in(read_card(adapter)))


def published(
    own: ModelFiles,
    files: ModelFiles,
    config: RunConfig,
    tokens: int,
    dtype: torch.dtype,
    four_bit_layer: type[FourBitLinear] | None,
) -> Saved:
    """A model with no record of a run, and that many `tokens`. If `own` are an adapter's, `files` are the base's."""
    if not own.has(ADAPTER_CONFIG):
        meta_model = MetaModel(config, files, dtype, four_bit_layer=four_bit_layer, is_frozen=True)
        if files.head and not files.config_only and HEAD_WEIGHT not in meta_model.pretrained:
            raise UserError(f"{own.name} is no classifier: its files lack {HEAD_WEIGHT}.")
        return Saved(meta_model, {}, {})
    (adapter := InitialAdapter.load(own.name)).check_settings()
    new = NewTokens(tuple(range(files.config().get_text_config().vocab_size, tokens)))
    given = adapter.for_model(empty_model(files, dtype, tokens * bool(new.ids)), files)
    given.config.base_model_name_or_path = None
    meta_model = MetaModel(config, files, dtype, new, None, four_bit_layer, config_json(given.config))
    found = {weight: given.find((weight.name, *weight.aliases)) for weight in meta_model.trained}
    known = {name for weight in meta_model.weights for name in (weight.name, *weight.aliases, *weight.paths)}
    strays = [name for name in given.tensors if name not in known and ".original_module." not in name]
    unfit = [weight.name for weight, tensor in found.items() if tensor is None or tensor.shape != weight.shape]
    if name := next(iter(unfit + strays), None):
        raise UserError(
            f"The adapter {own.name} does not fit {files.name}, as {name} shows. "
            "Give the model that it was made for as --model_name_or_path."
        )
    weights = {weight.name: Lazy(tensor.clone) for weight, tensor in found.items() if tensor is not None}
    return Saved(meta_model, weights, {name: Lazy(tensor.clone) for name, tensor in given.tensors.items()})


def trained_weights(trained: Trained, meta_model: MetaModel) -> dict[str, Sliceable]:
    if trained.is_adapter:
        return {weight.name: Lazy(trained.weights[weight.name].make) for weight in meta_model.trained}
    stored = trained.reader(meta_model.base)
    paths = {weight.name: next(path for path in weight.paths if path in stored) for weight in meta_model.trained}
    return {name: Lazy(partial(stored.read, path)) for name, path in paths.items()}
