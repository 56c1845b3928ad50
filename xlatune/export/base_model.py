"""Find the base model of a run that is to be exported."""

import json
from contextlib import suppress
from dataclasses import replace

from upath import UPath

from xlatune.checkpoint import moved_inputs
from xlatune.data.task import Task
from xlatune.errors import UserError
from xlatune.export.result import if_there
from xlatune.export.trained import Trained
from xlatune.model.loading.files import files_of
from xlatune.model.lora import key_mapping
from xlatune.model.meta_model import model_fingerprint
from xlatune.utils.console import say
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG


def rebased(trained: Trained, base: str) -> Trained:
    files = dict(trained.files)
    if trained.is_adapter:
        adapter = json.loads(files[ADAPTER_CONFIG]) | {"base_model_name_or_path": base}
        files[ADAPTER_CONFIG] = json.dumps(adapter, indent=2).encode()
    facts = {"trained_on": trained.facts["base_model"]} | trained.facts | {"base_model": base}
    return replace(trained, facts=facts, files=files)


def found_again(trained: Trained, source: UPath, trust_remote_code: bool) -> Trained:
    """On the base model that has moved with the run, if there is one and its content is the same."""
    found, recorded = moved_inputs.of_base(trained.facts, source), trained.facts["base_model"]
    for name in found if found != [recorded] else ():
        if _is_the_base(trained, name, trust_remote_code):
            if name == recorded:
                break
            say(f"The base model has moved with the run, to {name}.")
            return rebased(trained, name)
    return trained


def _is_the_base(trained: Trained, name: str, trust_remote_code: bool) -> bool:
    facts, files = trained.facts, files_of(name, None, trust_remote_code)
    wanted = (facts.get("loaded") or {}).get("fingerprint", facts["fingerprints"]["model"])
    with suppress(ValueError):
        return model_fingerprint(files, files.tensors(key_mapping.classes_of(files)[0])) == wanted
    return False


def check_is_as_it_says(trained: Trained) -> None:
    """A stored run may have a classifier's settings or files, and have trained a language model under them."""
    if Task.of_head(trained.facts):
        return
    base = if_there(files_of(trained.facts["base_model"], trained.facts["settings"].get("model_revision"), False))
    configs = [json.loads(trained.files.get(MODEL_CONFIG, b"{}")), base.raw_config() if base else {}]
    kinds = [name for config in configs for name in config.get("architectures") or () if "Classification" in name]
    task = json.loads(trained.files.get(ADAPTER_CONFIG, b"{}")).get("task_type")
    if kinds or task in ("SEQ_CLS", "TOKEN_CLS"):
        raise UserError(
            f"This run trained a language model, but its files say that it is a classifier ({(kinds or [task])[0]}). "
            "Train a classifier with `xlatune classify`, or a language model with task_type CAUSAL_LM."
        )
