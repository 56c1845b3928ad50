"""Tell a model or an adapter that was made for another task than predicting the next token."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from xlatune.data.task import REGRESSION, SINGLE, Task
from xlatune.errors import UserError
from xlatune.model.heads import own_class
from xlatune.model.loading.files import ModelFiles, files_of
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG, TASK

_OTHER_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|RewardModel)$")
_ONLY = "xlatune trains causal language models here. Classifiers go with classify, reward and predict."


def check_class(class_name: str, name: str) -> None:
    if _OTHER_HEAD.search(class_name):
        raise UserError(
            f"{name} is a {class_name}, and {_ONLY} Give the language model that it was made from, "
            "by its name or loaded with AutoModelForCausalLM."
        )


def check_task(settings: Mapping[str, Any], name: str | None = None) -> None:
    """`settings` are a peft config's. `name` is None for a new adapter."""
    task = getattr(settings.get("task_type"), "value", settings.get("task_type"))
    made_for = (settings.get("auto_mapping") or {}).get("base_model_class", "")
    if task in (None, "CAUSAL_LM") and not _OTHER_HEAD.search(made_for):
        return
    if name is None:
        raise UserError(f'peft_config has task_type {task}, and {_ONLY} Set task_type="CAUSAL_LM".')
    raise UserError(f"{name} is an adapter for {task or made_for}, and {_ONLY} Give one of those, or start a new one.")


def check_causal(files: ModelFiles, adapter: str | None = None) -> None:
    """By the small files alone. `files` may be an adapter's. What cannot be read is refused where it is loaded."""
    if files.model_class:
        check_class(files.model_class.__name__, files.name)
    else:
        for class_name in _read(files, MODEL_CONFIG).get("architectures") or ():
            check_class(class_name, files.name)
        check_task(_read(files, ADAPTER_CONFIG), files.name)
    if adapter:
        check_task(_read(files_of(adapter, None, False), ADAPTER_CONFIG), adapter)


def task_in(files: ModelFiles) -> Task | None:
    """Of a classifier's folder. One that xlatune did not train is taken to read a column `text`."""
    if stored := _read(files, TASK):
        return Task.read(stored)
    config = _read(files, MODEL_CONFIG)
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return None
    own = files.config()
    if type(own) not in MODEL_FOR_CAUSAL_LM_MAPPING or not own_class(own):
        raise UserError(
            f"{files.name} is a {config['architectures'][0]}, and xlatune runs causal models with a plain head."
        )
    labels = [own.id2label[number] for number in range(own.num_labels)]
    kind = own.problem_type or (SINGLE if len(labels) > 1 else REGRESSION)
    padding = getattr(own.get_text_config(), "pad_token_id", None)
    return Task(
        problem_type=kind,
        labels=labels,
        pad_token_id=padding,
        text_columns=["text"],
        input_template="{text}",
        is_numbered=True,
        label_columns=["label"],
    )


def _read(files: ModelFiles, name: str) -> dict[str, Any]:
    with suppress(ValueError):  # also a UserError
        if isinstance(content := json.loads(files.read(name) or b"{}"), dict):
            return content
    return {}
