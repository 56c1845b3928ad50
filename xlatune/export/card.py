"""The model card, from which the hub links a result to its base, its data and its licence."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from huggingface_hub import RepoCard, metadata_load

from xlatune.config.functions import Function
from xlatune.data.sources.files import is_on_the_hub
from xlatune.data.task import Task
from xlatune.export import classifier
from xlatune.export.assets.chat_template import what_it_holds
from xlatune.export.local_paths import HUB_ID, HubName, hub_name
from xlatune.export.snippet import continues_text, snippet
from xlatune.model.loading.files import ModelFiles
from xlatune.patches import transformers_private
from xlatune.utils.filenames import CARD, CARD_MARK, QUANTIZATION, TEXT_TAG

_OF_ROUNDING = "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant"


def model_card(
    facts: dict[str, Any],
    is_adapter: bool,
    base: ModelFiles | None = None,
    repository: str | None = None,
    files: Mapping[str, bytes] | None = None,
) -> str:
    """`base` is None if it cannot be reached. `repository` is the hub id that the result is pushed to.

    `files` are the result's small ones.
    """
    name, config = facts["base_model"], base.raw_config() if base else {}
    on_the_hub, defaults = hub_name(facts), what_it_holds(files or {})
    head: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if config.get("vision_config") else "text-generation",
        "tags": [facts.get("objective", "sft"), CARD_MARK, *[TEXT_TAG] * continues_text(facts, files)],
    }
    if task := Task.of_head(facts):
        head["pipeline_tag"] = "text-classification"
        code = classifier.snippet(facts, task, is_adapter, base, repository)
    else:
        code = snippet(facts, is_adapter, config, repository, files)
    if on_the_hub:  # the hub takes only its own ids here, and a path is nobody's business
        head |= {"base_model": on_the_hub.id, "base_model_relation": "adapter" if is_adapter else "finetune"}
    if datasets := facts.get("hub_datasets", hub_datasets(facts["settings"]["dataset_name"])):
        head["datasets"] = datasets
    if is_adapter and (settings := facts["settings"] | (facts.get("loaded") or {}).get("settings", {}))["load_in_4bit"]:
        head[QUANTIZATION] = {k: settings[k] for k in _OF_ROUNDING}
    if base:
        head |= _licence(base, on_the_hub)
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n",
            f"# A fine-tune of {head.get('base_model') or os.path.basename(name) or 'a language model'}\n",
            f"Trained with xlatune, and loaded without it{'' if repository else '. Run this in its folder'}:\n",
            f"```python\n{code}\n```\n",
            *[f"{defaults} A system turn or a keyword that you pass wins.\n"] * bool(defaults),
            "| Training | |\n| --- | --- |",
            *(f"| {label} | {value} |" for label, value in _training(facts, is_adapter).items()),
            "",
        ]
    )


def read_card(files: ModelFiles) -> dict[str, Any]:
    with suppress(ValueError, yaml.YAMLError):
        if content := files.read(CARD):
            return RepoCard(content.decode(), ignore_metadata_errors=True).data.to_dict()
    return {}


def rounding_in(card: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under which an adapter's base was rounded."""
    rounding = card[QUANTIZATION] if isinstance(card.get(QUANTIZATION), dict) else {}
    return {name: rounding[name] for name in _OF_ROUNDING if name in rounding}


def hub_datasets(names: str | list[str] | None) -> list[str]:
    """A relative folder looks like a hub id from anywhere else, so a run records these where it starts."""
    ids = filter(HUB_ID.fullmatch, [names] if isinstance(names, str) else names or [])  # so that no bucket is opened
    return [name for name in dict.fromkeys(ids) if is_on_the_hub(name)]


def _licence(base: ModelFiles, name: HubName | None) -> dict[str, Any]:
    try:
        path = transformers_private.file_if_there(base.name, CARD, base.revision)
        theirs = (metadata_load(path) if path else None) or {}
    except (OSError, ValueError, yaml.YAMLError):  # another's card is no reason to lose a result
        return {}
    licence = {key: theirs[key] for key in ("license", "license_name", "license_link") if theirs.get(key)}
    link = str(licence.get("license_link", ""))
    if name and link and "://" not in link:  # it names a file of the base's repository
        licence["license_link"] = f"https://huggingface.co/{name.id}/blob/{name.revision or 'main'}/{link}"
    return licence


def _training(facts: dict[str, Any], is_adapter: bool) -> dict[str, Any]:
    settings = facts["settings"]
    method, length = "full fine-tuning", settings["max_length"] or facts["reading"]["length"]
    if settings["use_peft"]:
        settings = settings | facts.get("adapter", {})
        kind = ("Q" if settings["load_in_4bit"] else "") + ("DoRA" if settings["use_dora"] else "LoRA")
        is_given = settings["adapter_name_or_path"]
        method = "a given adapter, trained further" if is_given else f"{kind} of rank {settings['lora_r']}"
        method += "" if is_adapter else ", merged"
    batch = f"{facts['global_batch']} sequence(s) of {length} tokens"
    if "num_generations" in settings:
        rewards = [Function(text).name for text in settings["reward_funcs"] or ()]
        rewards += ["exact_match"] * bool(settings["answer_pattern"])
        named = ", ".join(re.sub(r"\W", "_", name) for name in rewards) or "an environment's"
        method += f", by {facts['objective'].upper()} (beta {settings['beta']}) on the rewards {named}"
        batch = f"{facts['global_batch']} answers of up to {settings['max_completion_length']} tokens"
    elif task := Task.of_run(facts):
        kind = task.problem_type.replace("_", " ") + f" with {len(task.labels):,} output(s)"
        method += ", as a reward model" if task.is_reward else f", for {kind}"
        batch = f"{facts['global_batch']} {facts['batch_source']}"
    elif losses := settings.get("loss_type"):
        method += f", on preferences ({' + '.join(losses)}, beta {settings['beta']})"
        batch += " a side"
    return {
        "Method": method,
        "Steps": facts["step"],
        "Batch": batch,
        "Optimizer": f"{settings['optim']}, peak rate {settings['learning_rate']}, {settings['lr_scheduler_type']}",
        "Compute type": facts["dtype"],
    }
