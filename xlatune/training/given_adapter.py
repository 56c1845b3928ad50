"""What a given adapter, and the run that made it, say about reading the data and building the model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from xlatune.checkpoint.record import read_run
from xlatune.config import DPOConfig, SFTConfig
from xlatune.data.images.processing import FILES
from xlatune.model.empty import has_tower, other_parts
from xlatune.model.hub import ModelFiles
from xlatune.model.initial_adapter import InitialAdapter
from xlatune.model.naming import classes_of
from xlatune.model.weights import plain_name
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


def size_images_like_adapter(config: SFTConfig, files: ModelFiles) -> None:
    """Its processor is used and saved again, unless this run has its own."""
    if not config.adapter_name_or_path or config.max_image_tokens or files.saved_processor:
        return
    paths = (Path(config.adapter_name_or_path, name).expanduser() for name in FILES)
    files.inherited_processor = {path.name: path.read_bytes() for path in paths if path.is_file()}


def needs_the_tower(config: SFTConfig, files: ModelFiles) -> bool:
    """Whether it has layers that the model's class for text lacks."""
    if not (config.adapter_name_or_path and has_tower(files.config())):
        return False
    whole, *for_text = classes_of(files)
    towers = tuple(f"{part}." for part in other_parts(whole))
    names = InitialAdapter.load(config.adapter_name_or_path).tensors if for_text else ()
    return any(plain_name(name).startswith(towers) for name in names)
