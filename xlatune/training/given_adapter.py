"""What the run that made a given adapter says about reading the data."""

from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer

from xlatune.checkpoint.record import read_run
from xlatune.config import DPOConfig, SFTConfig
from xlatune.model.hub import ModelFiles
from xlatune.utils import storage
from xlatune.utils.console import say, warn


def reading_like_adapter(config: SFTConfig, files: ModelFiles) -> dict[str, Any]:
    """Settings for the data alone. A fine-tune only warns, since runs that have begun must read as they did."""
    name = config.adapter_name_or_path
    if not name:
        return {}
    run = read_run(storage.locate(name)) or {"settings": {}}
    if run["settings"].get("system_prompt") and not config.system_prompt:
        warn(f"{name} was trained with a system_prompt, and this run has none. To keep it, give it again.")
    template = None
    with suppress(OSError, ValueError, KeyError):  # an adapter need not come with a tokenizer
        template = None if config.chooses_template else AutoTokenizer.from_pretrained(name).chat_template
    if not template or template == (own := files.tokenizer().chat_template):
        return {}
    if isinstance(config, DPOConfig):
        say(f"Using the chat template of {name}, with which that adapter was trained.")
        return {"chat_template_path": name}
    if own:
        warn(f"{name} has another chat template than the model. To train with it, set chat_template_path={name}.")
    return {}
