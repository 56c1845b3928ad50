"""The settings with which a saved run is loaded again. It imports no torch, since a backend starts after it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from upath import UPath

from xlatune.checkpoint import migrations, moved_inputs
from xlatune.checkpoint.folds import check_is_one_model
from xlatune.config import RunConfig, ScoringConfig, groups
from xlatune.config.functions import FUNCTIONS, Function, for_each
from xlatune.config.registry import DEFAULT
from xlatune.errors import UserError
from xlatune.export.local_paths import HUB_ID
from xlatune.utils import storage
from xlatune.utils.filenames import RUN, holds_model

OF_LOADING: tuple[str, ...] = (
    "model_name_or_path",
    "adapter_name_or_path",
    "model_revision",
    "load_in_4bit",
    "trust_remote_code",
)
OF_LOADING += ("dtype", "backend", "num_devices", "mesh", "xla_strategy", "torch_compile")
_OF_A_RUN = ("adapter_name_or_path", "ref_model_name_or_path", "teacher_model_name_or_path")
_OF_THAT_ATTEMPT = (groups.HardwareSettings, groups.OutputSettings, groups.CheckpointSettings, groups.SweepSettings)
# The saved tokenizer and adapter stand in for the first four. Whether to run a model's code is not for a file to say.
_LEFT_OUT = ("chat_template_path", "chat_template", "eos_token", "adapter_name_or_path", "trust_remote_code")


def find_record(source: str) -> dict[str, Any] | None:
    """None for a model that has none, in a folder or on the hub."""
    folder = storage.locate(source)
    with storage.reading_from(folder):
        for name in (RUN, "checkpoint.json"):
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                if isinstance(record := json.loads((folder / name).read_bytes()), dict) and "settings" in record:
                    return record
        is_model, is_a_path = holds_model(folder), folder.exists() or os.path.isdir(os.path.dirname(source))
    if (is_model and storage.is_local(folder)) or (HUB_ID.fullmatch(source) and not is_a_path):
        return None
    check_is_one_model(folder)
    if is_model:
        raise UserError(f"{folder} holds a model with no record of its run. Copy it to a disk, and give that folder.")
    raise UserError(
        f"{folder} holds no run and no model. Give the output_dir of a run, a checkpoint, a model's folder or a hub id."
    )


def config_of_model(source: str, changes: Mapping[str, Any]) -> RunConfig:
    """For one that has no record. `use_peft` lets its weights be frozen and rounded."""
    if name := next((name for name in _OF_A_RUN if name in changes), None):
        raise UserError(f"--{name} would have no effect: it names what a run was given, and {source} is no run.")
    return DEFAULT(**{"output_dir": source, "model_name_or_path": source, "use_peft": True, **changes})


def config_for_answers(source: str, changes: Mapping[str, Any]) -> RunConfig:
    if not (record := find_record(source)):
        return config_of_model(source, changes)
    check_loadable(record, changes)
    length = record["settings"]["max_length"] or record["reading"]["length"]
    changes = {name: value for name, value in changes.items() if name != "adapter_name_or_path"}
    if "lmbda" in record["settings"]:  # it is now only a model, whose teacher may be gone
        record = record | {"objective": DEFAULT.objective}
    if issubclass(migrations.config_class(record), ScoringConfig):  # its columns are none of a prompt's
        own = {name: value for name, value in record["settings"].items() if not name.startswith("dataset_")}
        record = record | {"objective": DEFAULT.objective, "settings": own | {"warmup_steps": 0}}
    return config_of(source, record, {"max_length": length} | changes)


def config_of(
    source: str, record: Mapping[str, Any], changes: Mapping[str, Any], prefers_moved: bool = False
) -> RunConfig:
    """The run's model and data, on the hardware that `changes` and this machine choose."""
    folder, loaded = storage.locate(source), record.get("loaded") or {}
    bases = [named] if (named := changes.get("model_name_or_path")) else moved_inputs.of_base(record, folder)
    if not bases:
        raise UserError(
            f"The run's base model is no longer in {record['base_model']}. Give its place as --model_name_or_path."
        )
    left_out = {*_LEFT_OUT, *(entry.name for group in _OF_THAT_ATTEMPT for entry in fields(group))}
    if "reward_funcs" not in record["settings"]:  # an evaluation is told these apart from the settings
        left_out |= {entry.name for entry in fields(groups.AnswerSettings)}
    left_out.add("metric_funcs")
    names = (migrations.settings_in(record).keys() & record["settings"].keys()) - left_out
    kept = {name: record["settings"][name] for name in names}
    kept |= loaded.get("settings", {}) | {"model_name_or_path": bases[0], "output_dir": source}
    if "system_prompt" in record.get("prompting", {}):  # which it may have had from a given adapter
        kept["system_prompt"] = record["prompting"]["system_prompt"]
    if not kept.get("per_device_eval_batch_size"):  # this one is known to have fitted
        kept["per_device_eval_batch_size"] = record.get("pace", kept)["per_device_train_batch_size"]
    for name in kept.keys() & {
        "dataset_name",
        "eval_dataset_name",
        "ref_model_name_or_path",
        "teacher_model_name_or_path",
    }:
        kept[name] = located(kept[name], record, folder, prefers_moved)
    if "encoder_columns" in record and not changes.get("eval_dataset_name"):  # only the user's encoder reads them
        kept["dataset_ignore_columns"] = [*(kept["dataset_ignore_columns"] or ()), *record["encoder_columns"]]
    for name in kept.keys() & FUNCTIONS:
        kept[name] = for_each(partial(Function.recorded, folder=record["working_directory"], setting=name), kept[name])
    if "dtype" in changes:
        kept |= {"bf16": False, "fp16": False}
    return migrations.config_class(record)(**kept | dict(changes))


def check_loadable(record: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    if "load_in_4bit" in changes and not record["settings"]["use_peft"]:
        raise UserError("--load_in_4bit is for an adapter or a plain model. Export this run, and give the export.")
    if "differs" in (loaded := record.get("loaded") or {}):
        raise UserError(
            f"This adapter was trained on a loaded model, and {loaded['differs']}. "
            "Use trainer.evaluate() and trainer.model in that script."
        )
    if "adapter_name_or_path" in changes and record.get("starts_from_base", True):
        raise UserError(
            "--adapter_name_or_path would have no effect: it names the adapter that DPO or GRPO started from, "
            "and this run's base has none."
        )
    if "teacher_model_name_or_path" in changes and "lmbda" not in record["settings"]:
        raise UserError("--teacher_model_name_or_path would have no effect: this run had no teacher.")
    if "ref_model_name_or_path" in changes and not record["settings"].get("ref_model_name_or_path"):
        raise UserError("--ref_model_name_or_path would have no effect: this run named no reference.")


def for_new_data(record: Mapping[str, Any], names: Any) -> dict[str, Any]:
    """Changes under which the data of `names` is read whole. What chose among the run's own records does not apply."""
    settings = record["settings"]
    changes: dict[str, Any] = dict.fromkeys(settings.keys() & {"eval_fraction", "max_examples", "folds", "fold"})
    is_known = {*_each(names)} <= {*_each(settings["dataset_name"]), *_each(settings["eval_dataset_name"])}
    if not is_known:
        changes |= dict.fromkeys(("dataset_config", "dataset_filter"))
    if not is_known or "[" in settings["dataset_test_split"]:
        changes["dataset_test_split"] = RunConfig.dataset_test_split
    if migrations.cut_by_default(record):
        changes["max_length"] = None
    return changes


def located(names: Any, record: Mapping[str, Any], source: UPath, prefers_moved: bool) -> Any:
    """Each where it was, or where it is if it moved with the run. One that is in neither place keeps its name."""
    if isinstance(names, dict):
        return {label: located(own, record, source, prefers_moved) for label, own in names.items()}
    if isinstance(names, list):
        return [located(name, record, source, prefers_moved) for name in names]
    found = moved_inputs.places(names, record, source) if names else []
    return found[-1 if prefers_moved else 0] if found else names


def has_moved(names: Any, record: Mapping[str, Any]) -> bool:
    """Whether one of them is not on this disk where it was. That holds of a hub id too."""
    return not all(moved_inputs.unmoved(name, record) for name in _each(names))


def _each(names: Any) -> list[str]:
    if isinstance(names, dict | list):
        return [name for own in (names.values() if isinstance(names, dict) else names) for name in _each(own)]
    return [names] if names else []
