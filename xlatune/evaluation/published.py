"""A model that has no record of a run: one on the hub or in a folder, or an export, whole or as an adapter."""

import datetime
import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from huggingface_hub import RepoCard
from peft import PeftConfig
from yaml import YAMLError

from xlatune.backends.contract import Backend, Lazy
from xlatune.checkpoint import identity
from xlatune.config import RunConfig
from xlatune.data.chat_template.defaults import split_defaults
from xlatune.data.chat_template.prompt import Prompting
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.images.processing import FILES
from xlatune.data.types import Reading
from xlatune.errors import UserError, first_line
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.settings import find_record
from xlatune.export.trained import Trained
from xlatune.generation.on_host import load_result
from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.model.loading.tasks import check_causal
from xlatune.model.lora.initial_adapter import InitialAdapter, config_json
from xlatune.model.lora.new_tokens import NewTokens
from xlatune.model.meta_model import MetaModel
from xlatune.training import models
from xlatune.training.given_adapter import needs_the_tower
from xlatune.training.host_generation import HostModels, Side
from xlatune.utils import storage
from xlatune.utils.filenames import ADAPTER_CONFIG, CARD, CARD_MARK, GENERATION, QUANTIZATION, TEXT_TAG


def open_pair(backend: Backend, config: RunConfig, adapter: str | None = None) -> Pair:
    """Of what `config.output_dir` names."""
    return Pair(backend, config, adapter) if find_record(config.output_dir) else Published(backend, config)


class Published(Pair):
    """Its files tell how it was prompted. An adapter's base is the model without it, and a whole model has none."""

    is_run = False

    def _open(self, config: RunConfig) -> None:
        self._own = own = files_of(config.output_dir, config.model_revision, config.trust_remote_code)
        try:
            self.has_base = own.has(ADAPTER_CONFIG)
            if not self.has_base:
                own.config()
        except UserError as error:
            if os.path.isdir(own.name):
                raise
            cause = str(error).replace("model_name_or_path", "the name")
            raise UserError(f"There is no folder {own.name} here, and the hub did not give it. {cause}") from None
        check_causal(own)
        card = _card(own)
        if self.has_base:
            config = _with_base(config, own, card)
        elif config.model_name_or_path != config.output_dir:
            raise UserError(f"--model_name_or_path would have no effect: {own.name} is a whole model, and no adapter.")
        self.files = ModelFiles(config)
        self.files.inherited_processor = {name: found for name in FILES if (found := own.read(name))}
        self.tokenizer = (own if own.has("tokenizer_config.json") else self.files).tokenizer()
        self.tokenizer.chat_template, defaults = split_defaults(self.tokenizer.chat_template)
        system_prompt = defaults.system_prompt if config.system_prompt is None else config.system_prompt
        self.config = replace(config, system_prompt=system_prompt)
        self.prompting = Prompting(TEXT_TAG in (card.get("tags") or ()), defaults.switches, system_prompt)
        self.was_tuned_here = CARD_MARK in (card.get("tags") or ())
        generation = (own if own.has(GENERATION) else self.files).generation_config(self.files.config())
        self.stop_tokens = saved_stop_tokens((), generation.eos_token_id, self.tokenizer)
        facts = {
            "settings": identity.settings_of(self.config) | {"max_steps": -1, "max_length": None},
            "fingerprints": {"eval_data": None},
            "global_batch": 1,
            "step": None,
            "has_chats": self.prompting.has_turns(self.tokenizer),
        }
        self.trained = Trained(facts | Reading(datetime.date.today(), None).facts(), {}, {}, {})
        if self.has_base and needs_the_tower(replace(config, adapter_name_or_path=own.name), self.files):
            self.use_vision()

    @cached_property
    def _saved(self) -> models.Saved:
        config, files, dtype, layer = self.config, self.files, self.backend.dtype, self.backend.four_bit_layer
        if not self.has_base:
            return models.Saved(MetaModel(config, files, dtype, four_bit_layer=layer, is_frozen=True), {}, {})
        tokens = NewTokens(tuple(range(files.config().get_text_config().vocab_size, len(self.tokenizer))))
        given = self._adapter_files.for_model(empty_model(files, dtype, len(self.tokenizer) * bool(tokens.ids)), files)
        given.config.base_model_name_or_path = None
        meta_model = MetaModel(config, files, dtype, tokens, None, layer, config_json(given.config))
        found = {weight: given.find((weight.name, *weight.aliases)) for weight in meta_model.trained}
        known = {name for weight in meta_model.weights for name in (weight.name, *weight.aliases, *weight.paths)}
        strays = [name for name in given.tensors if name not in known and ".original_module." not in name]
        unfit = [weight.name for weight, tensor in found.items() if tensor is None or tensor.shape != weight.shape]
        if name := next(iter(unfit + strays), None):
            raise UserError(
                f"The adapter {self._own.name} does not fit {files.name}, as {name} shows. "
                "Give the model that it was made for as --model_name_or_path."
            )
        weights = {weight.name: Lazy(tensor.clone) for weight, tensor in found.items() if tensor is not None}
        return models.Saved(meta_model, weights, {name: Lazy(tensor.clone) for name, tensor in given.tensors.items()})

    @cached_property
    def _adapter_files(self) -> InitialAdapter:
        adapter = InitialAdapter.load(self._own.name)
        adapter.check_settings()
        return adapter

    @property
    def fingerprint(self) -> list[Any]:
        adapter = self._adapter_files.fingerprint() if self.has_base else None
        return [self.meta_model.fingerprint(), adapter, self.config.load_in_4bit]

    def use(self, side: Side) -> None:
        if side == "base" and not self.has_base:
            raise UserError(f"{self._own.name} is a whole model with no record of a run, so it has no base.")
        self.side = side

    def _on_host(self) -> HostModels:
        base = self.config.model_name_or_path
        return _PublishedOnHost(self._own.name, self.config, self.stop_tokens, self.engine.caching.positions, base)


class _PublishedOnHost(HostModels):
    def __init__(self, name: str, config: RunConfig, stop_tokens: list[int], positions: int | None, base: str) -> None:
        super().__init__(storage.locate(name), config, stop_tokens, positions, None)
        self._name, self._base = name, base

    def _load(self) -> Any:
        return load_result(self._name, self._config.trust_remote_code, base=self._base)[0]


def _with_base(config: RunConfig, adapter: ModelFiles, card: dict[str, Any]) -> RunConfig:
    try:
        settings = PeftConfig.from_pretrained(adapter.name, revision=config.model_revision)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot load the adapter {adapter.name}: {first_line(error)}") from None
    base, revision = config.model_name_or_path, None
    if base == config.output_dir:
        base, revision = settings.base_model_name_or_path, settings.revision
    if not base:
        raise UserError(f"The adapter {adapter.name} does not name its base model. Give that as --model_name_or_path.")
    rounding = card[QUANTIZATION] if isinstance(card.get(QUANTIZATION), dict) else {}
    names = ("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    return replace(
        config, model_name_or_path=base, model_revision=revision, **{k: rounding[k] for k in names if k in rounding}
    )


def _card(files: ModelFiles) -> dict[str, Any]:
    with suppress(ValueError, YAMLError):
        if content := files.read(CARD):
            return RepoCard(content.decode(), ignore_metadata_errors=True).data.to_dict()
    return {}
