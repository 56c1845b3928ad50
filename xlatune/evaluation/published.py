"""A model that has no record of a run: one on the hub or in a folder, or an export, whole or as an adapter."""

import datetime
import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from xlatune.backends.contract import Backend
from xlatune.checkpoint import identity
from xlatune.config import RunConfig
from xlatune.data.chat_template.defaults import split_defaults
from xlatune.data.chat_template.prompt import Prompting
from xlatune.data.chat_template.stop_tokens import saved_stop_tokens
from xlatune.data.images.processing import FILES
from xlatune.data.types import Reading
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.settings import find_record
from xlatune.export.card import read_card
from xlatune.export.trained import Trained
from xlatune.generation.on_host import load_result
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.model.loading.tasks import check_causal, task_in
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.training import models
from xlatune.training.given_adapter import needs_the_tower
from xlatune.training.host_generation import HostModels, Side
from xlatune.utils import storage
from xlatune.utils.filenames import ADAPTER_CONFIG, CARD_MARK, GENERATION, TEXT_TAG


def open_pair(backend: Backend, config: RunConfig, adapter: str | None = None, is_for_scores: bool = False) -> Pair:
    """Of what `config.output_dir` names."""
    pair = Pair(backend, config, adapter) if find_record(config.output_dir) else Published(backend, config)
    if pair.files.head and not is_for_scores:
        raise UserError(f"{config.output_dir} gives scores, and no answers. Use `xlatune predict`.")
    return pair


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
        if not (task := task_in(own)):
            check_causal(own)
        card = read_card(own)
        if self.has_base:
            config = models.with_base(config, own)
        elif config.model_name_or_path != config.output_dir:
            raise UserError(f"--model_name_or_path would have no effect: {own.name} is a whole model, and no adapter.")
        self.files = ModelFiles(config)
        self.files.head = task if task and task.has_head else None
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
        self.trained = Trained(facts | Reading(datetime.date.today(), None, task=task).facts(), {}, {}, {})
        if self.has_base and needs_the_tower(replace(config, adapter_name_or_path=own.name), self.files):
            self.use_vision()

    @cached_property
    def _saved(self) -> models.Saved:
        dtype, layer = self.backend.dtype, self.backend.four_bit_layer
        return models.published(self._own, self.files, self.config, len(self.tokenizer), dtype, layer)

    @property
    def fingerprint(self) -> list[Any]:
        adapter = InitialAdapter.load(self._own.name).fingerprint() if self.has_base else None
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
