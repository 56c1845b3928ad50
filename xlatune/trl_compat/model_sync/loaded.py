"""A model and a tokenizer that the caller has loaded, standing in for their files."""

import copy
import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationConfig

from xlatune.config import RunConfig
from xlatune.data.images.processing import FILES
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.model.loading.empty import has_tower
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.model.loading.tasks import check_class
from xlatune.model.lora.layers import plain_name
from xlatune.trl_compat.model_sync.origin import origin_of

OF_ADAPTER = re.compile(r"\.(lora_\w+|trainable_tokens_\w+|modules_to_save)\.")


def bare(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def check_loaded(model: Any, has_head: bool = False) -> None:
    if not hasattr(model, "config") or not hasattr(model, "named_parameters"):
        raise UserError(f"model must be a name, a transformers model or a PeftModel, not a {type(model).__name__}.")
    if not has_head:
        check_class(type(bare(model)).__name__, "The model")
    has_adapter = bool(getattr(model, "peft_config", None))
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise UserError("Part of the model is offloaded. Pass its name: xlatune then streams it from its files.")
        is_adapter = bool(OF_ADAPTER.search(name))
        if has_adapter and weight.requires_grad != is_adapter and "bias" not in name:
            raise UserError(f"xlatune trains all of an adapter and nothing else, but {name} is set otherwise.")


class GivenFiles(ModelFiles):
    """What the caller has not given comes from the files."""

    def __init__(self, config: RunConfig, model: Any, tokenizer: Any, trains: bool, head: Task | None = None) -> None:
        super().__init__(config)
        self.head = head
        self._model = None if model is None else bare(model)
        self._tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))  # a processor holds one
        if hasattr(tokenizer, "image_processor"):
            self.saved_processor = {FILES[0]: tokenizer.to_json_string().encode()}
            self._tokenizer.chat_template = self._tokenizer.chat_template or tokenizer.chat_template
        self._is_whole = trains and not config.use_peft
        self.model_class = None if model is None else type(self._model)
        if model is not None and head:  # it is built as the language model that has the same layers
            own = bare(model).config
            self.model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(own)] if has_tower(own) else None

    def tokenizer(self) -> Any:
        return super().tokenizer() if self._tokenizer is None else copy.deepcopy(self._tokenizer)

    def config(self) -> Any:
        return super().config() if self._model is None else copy.deepcopy(self._model.config)

    def raw_config(self) -> dict[str, Any]:
        return super().raw_config() if self._model is None else json.loads(self._model.config.to_json_string())

    def generation_config(self, model_config: Any) -> Any:
        if self._model is None:
            return super().generation_config(model_config)
        return copy.deepcopy(getattr(self._model, "generation_config", None) or GenerationConfig())

    def settle_padding(self, embedding: Any) -> None:
        """A script names its padding token after loading, and that row, often the end of a turn, still learns."""
        if self._model is not None:
            embedding.padding_idx = getattr(self._model.get_input_embeddings(), "padding_idx", None)

    def added_tokens(self) -> tuple[list[int], list[int]]:
        if self._model is not None and not self._model.name_or_path:  # made from a config, and so never published
            return [], []
        rows = published_rows = self.config().get_text_config().vocab_size
        renamed = []
        with suppress(UserError):  # a loaded model's files may be gone, or hold no tokenizer
            published_rows = super().config().get_text_config().vocab_size
            if self._tokenizer is not None:
                known = super().tokenizer().get_vocab()
                added = self._tokenizer.get_added_vocab().items()
                renamed = [number for token, number in added if known.get(token) != number and number < rows]
        if rows <= published_rows:
            return [], renamed
        # Rows past the tokenizer's end are padding. peft could not load them, since it resizes to the tokenizer.
        resized = list(range(published_rows, min(rows, len(self.tokenizer()))))
        if not resized and self._tokenizer is None:
            raise UserError(
                f"The model has {rows - published_rows:,} more rows of tokens than its files. Pass its tokenizer as "
                "processing_class, so that their tokens are used and trained."
            )
        return resized, renamed

    def tensors(self, model: Any) -> PretrainedTensors:
        if self._model is None:
            return super().tensors(model)
        own = {plain_name(name) for name, _ in self._model.named_parameters() if not OF_ADAPTER.search(name)}
        if strange := own - model.state_dict().keys():
            raise UserError(f"The model has {min(strange)}, which its config does not build, so it cannot be trained.")
        frozen = {name for name, weight in self._model.named_parameters() if not weight.requires_grad}
        if self._is_whole and (frozen := frozen & {name for name, p in model.named_parameters() if p.requires_grad}):
            raise UserError(
                f"{min(frozen)} is frozen, and xlatune trains a whole model or an adapter. Pass a peft_config."
            )
        return PretrainedTensors({name: partial(Tensor.cpu, tensor) for name, tensor in self._state().items()}, model)

    def origin(self, config: RunConfig) -> dict[str, Any] | None:
        """None if the model comes from its files. Only an adapter's merge needs more than to know that it does not."""
        if self._model is None:
            return None
        files = ModelFiles(config)
        files.head = self.head
        return origin_of(self._model, self._state(), files) if config.use_peft else {}

    def _state(self) -> dict[str, Tensor]:
        state = bare(self._model).state_dict()
        return {plain_name(name): tensor for name, tensor in state.items() if not OF_ADAPTER.search(name)}
