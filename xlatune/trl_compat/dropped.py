"""Functions that scripts import from trl, and that it no longer has."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken

from xlatune.data.chat_template import setup
from xlatune.errors import UserError
from xlatune.trl_compat.model_sync.in_place import same_draws
from xlatune.utils.console import warn

_START, _END = "<|im_start|>", "<|im_end|>"


def setup_chat_format(
    model: Any, tokenizer: Any, format: str = "chatml", resize_to_multiple_of: int | None = None
) -> tuple[Any, Any]:
    """Gives both, in place, the ChatML template and its two tokens."""
    if format != "chatml":
        raise UserError(f"setup_chat_format knows only chatml, not {format!r}. For another, set chat_template_path.")
    if tokenizer.chat_template:
        warn("setup_chat_format replaces the chat template that this model has learned. Leave it out to keep that.")
    marks = [AddedToken(token, special=True, normalized=False) for token in (_START, _END)]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = _START, _END, _END
    tokenizer.chat_template = Path(setup.__file__).with_name("chatml.jinja").read_text()
    rows = model.get_input_embeddings().num_embeddings
    if len(tokenizer) > rows or rows % (resize_to_multiple_of or 1):
        with same_draws():
            model.resize_token_embeddings(max(rows, len(tokenizer)), resize_to_multiple_of)
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    return model, tokenizer


def get_kbit_device_map() -> dict[str, int] | None:
    """A `device_map` that puts a whole model on this process's GPU."""
    return {"": int(os.environ.get("LOCAL_RANK", 0))} if torch.cuda.is_available() else None
