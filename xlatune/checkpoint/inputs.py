"""Where a run's inputs lie, so that its outputs can keep off them."""

import os
from collections.abc import Iterable

from huggingface_hub import try_to_load_from_cache
from upath import UPath

from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG


def folder_of_model(name: str, revision: str | None = None) -> UPath | None:
    """Of a model, an adapter or a tokenizer on this machine. A hub model lies in the hub's cache."""
    if os.path.isdir(os.path.expanduser(name)):
        return storage.locate(name)
    for file in (MODEL_CONFIG, ADAPTER_CONFIG):
        try:
            found = try_to_load_from_cache(name, file, revision=revision)
        except ValueError:  # no hub id
            return None
        if isinstance(found, str):
            return storage.locate(os.path.dirname(found))
    return None


def check_models(config: RunConfig, output: UPath) -> list[UPath]:
    """Refuses an output that is a given model's folder. Returns the files of those models and of the template."""
    models = {
        "the base model": folder_of_model(config.model_name_or_path, config.model_revision),
        "the given adapter": config.adapter_name_or_path and folder_of_model(config.adapter_name_or_path),
        "the teacher": (teacher := getattr(config, "teacher_model_name_or_path", None)) and folder_of_model(teacher),
        "the chat template": config.chat_template_path and folder_of_model(config.chat_template_path),
    }
    for name in filter(None, (config.model_name_or_path, config.adapter_name_or_path)):
        if not os.path.exists(name) and os.path.normpath(config.output_dir) == name:
            raise UserError(
                f"A folder named {name} would hide the hub's model of that name, from this run and from every program "
                "that loads its result. Choose another output_dir."
            )
    files = []
    for what, folder in models.items():
        if folder and storage.is_same(output, folder):
            raise UserError(f"output_dir is {what}'s own folder, which the run would overwrite. Choose another.")
        files += storage.children(folder) if folder else []
    if config.chat_template_path and os.path.isfile(os.path.expanduser(config.chat_template_path)):
        files.append(storage.locate(config.chat_template_path))
    return files


def keep_off_inputs(output: UPath, names: Iterable[str], inputs: Iterable[UPath]) -> None:
    """`names` are about to be replaced or removed. An input may be a link to one of them, or lie in one."""
    near = [path for path in inputs if storage.is_within(path, output)]
    for name in names:
        if met := next((path for path in near if storage.is_within(path, output / name)), None):
            raise UserError(
                f"{met} is an input, and writing to {output} would replace or remove it. "
                "Copy it elsewhere, or choose another output_dir."
            )
