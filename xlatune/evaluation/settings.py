"""The settings with which a saved run is loaded again. It imports no torch, since a backend starts after it."""

import glob
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from xlatune.config import SFTConfig, groups
from xlatune.config.dpo import KINDS
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.filenames import RUN

_OF_THAT_SITTING = (groups.HardwareSettings, groups.OutputSettings, groups.CheckpointSettings)
# The saved tokenizer and adapter stand in for the first four. Whether to run a model's code is not for a file to say.
_LEFT_OUT = ("chat_template_path", "chat_template", "eos_token", "adapter_name_or_path", "trust_remote_code")


def read_record(source: str) -> dict[str, Any]:
    folder = storage.locate(source)
    with storage.reading_from(folder):
        for name in (RUN, "checkpoint.json"):
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                if isinstance(record := json.loads((folder / name).read_bytes()), dict) and "settings" in record:
                    return record
    raise UserError(f"{folder} holds no run. Give the output_dir of a run, or one of its checkpoint folders.")


def config_of(source: str, record: Mapping[str, Any], changes: Mapping[str, Any]) -> SFTConfig:
    """The run's model and data, on the hardware that `changes` and this machine choose."""
    loaded, base = record.get("loaded") or {}, changes.get("model_name_or_path") or record["base_model"]
    if "differs" in loaded:
        raise UserError(
            f"This adapter was trained on a loaded model, and {loaded['differs']}. "
            "Use trainer.evaluate() and trainer.model in that script."
        )
    if "model_name_or_path" not in changes and os.path.isabs(base) and not os.path.isdir(base):
        raise UserError(f"The run's base model is no longer in {base}. Give its place as --model_name_or_path.")
    left_out = {*_LEFT_OUT, *(entry.name for group in _OF_THAT_SITTING for entry in fields(group))}
    kept = {name: value for name, value in record["settings"].items() if name not in left_out}
    kept |= loaded.get("settings", {}) | {"model_name_or_path": base, "output_dir": source}
    if not kept.get("per_device_eval_batch_size"):  # this one is known to have fitted
        kept["per_device_eval_batch_size"] = record.get("pace", kept)["per_device_train_batch_size"]
    for name in ("dataset_name", "eval_dataset_name"):
        kept[name] = _from_folder(kept[name], record.get("working_directory"))
    if kept.get("ref_model_name_or_path"):
        kept["ref_model_name_or_path"] = _from_folder(kept["ref_model_name_or_path"], record.get("working_directory"))
    if "dtype" in changes:
        kept |= {"bf16": False, "fp16": False}
    return KINDS.get(record.get("objective", "sft"), SFTConfig)(**kept | dict(changes))


def _from_folder(names: Any, folder: str | None) -> Any:
    """Relative paths mean what they meant where the run was started, if that place is still there."""
    if isinstance(names, dict):
        return {label: _from_folder(own, folder) for label, own in names.items()}
    if isinstance(names, list):
        return [_from_folder(name, folder) for name in names]
    path = names and folder and os.path.join(folder, names)
    return path if path and (os.path.exists(path) or glob.glob(path, recursive=True)) else names
