"""The model card, from which the hub links a result to its base, its data and its licence."""

import os
import re
from typing import Any

import transformers
import yaml
from huggingface_hub import metadata_load

from xlatune.data.files import is_on_the_hub
from xlatune.model import transformers_private
from xlatune.model.hub import ModelFiles
from xlatune.utils.filenames import CARD, CARD_MARK

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def model_card(
    facts: dict[str, Any], is_adapter: bool, base: ModelFiles | None = None, repository: str | None = None
) -> str:
    """`base` is None if it cannot be reached. `repository` is the hub id that the result is pushed to."""
    name, config = facts["base_model"], base.raw_config() if base else {}
    head: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if config.get("vision_config") else "text-generation",
        "tags": [facts.get("objective", "sft"), CARD_MARK],
    }
    if _HUB_ID.fullmatch(name):  # the hub takes only its own ids here, and a path is nobody's business
        head |= {"base_model": name, "base_model_relation": "adapter" if is_adapter else "finetune"}
    if datasets := facts.get("hub_datasets", hub_datasets(facts["settings"]["dataset_name"])):
        head["datasets"] = datasets
    if base:
        head |= _licence(base, head.get("base_model"))
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n",
            f"# A fine-tune of {head.get('base_model') or os.path.basename(name) or 'a language model'}\n",
            f"Trained with xlatune, and loaded without it{'' if repository else '. Run this in its folder'}:\n",
            f"```python\n{_snippet(facts, is_adapter, config, repository)}\n```\n",
            "| Training | |\n| --- | --- |",
            *(f"| {label} | {value} |" for label, value in _training(facts, is_adapter).items()),
            "",
        ]
    )


def hub_datasets(names: str | list[str] | None) -> list[str]:
    """A relative folder looks like a hub id from anywhere else, so a run records these where it starts."""
    ids = filter(_HUB_ID.fullmatch, [names] if isinstance(names, str) else names or [])  # so that no bucket is opened
    return [name for name in dict.fromkeys(ids) if is_on_the_hub(name)]


def _licence(base: ModelFiles, hub_id: str | None) -> dict[str, Any]:
    try:
        path = transformers_private.file_if_there(base.name, CARD, base.revision)
        theirs = (metadata_load(path) if path else None) or {}
    except (OSError, ValueError, yaml.YAMLError):  # another's card is no reason to lose a result
        return {}
    licence = {key: theirs[key] for key in ("license", "license_name", "license_link") if theirs.get(key)}
    link = str(licence.get("license_link", ""))
    if hub_id and link and "://" not in link:  # it names a file of the base's repository
        licence["license_link"] = f"https://huggingface.co/{hub_id}/blob/{base.revision or 'main'}/{link}"
    return licence


def _snippet(facts: dict[str, Any], is_adapter: bool, config: dict[str, Any], repository: str | None) -> str:
    settings, sees = facts["settings"], bool(facts.get("sees"))
    # For a multimodal model, AutoModelForCausalLM gives no class, or one whose layers have other names.
    published = (config.get("architectures") or [""])[0]
    loader = published if "text_config" in config and hasattr(transformers, published) else "AutoModelForCausalLM"
    loader = "AutoModelForImageTextToText" if sees else loader
    trust = ", trust_remote_code=True" if settings.get("trust_remote_code") else ""
    imports = sorted(["AutoTokenizer", loader, *["GenerationConfig"] * is_adapter, *["AutoProcessor"] * sees])
    lines = [
        *["from contextlib import suppress", ""] * is_adapter,
        *["from peft import PeftConfig, PeftModel"] * is_adapter,
        f"from transformers import {', '.join(imports)}",
        "",
        f'name = "{repository or "."}"',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
    ]
    if is_adapter:
        lines += [
            "adapter = PeftConfig.from_pretrained(name)",
            f"model = {loader}.from_pretrained(",
            f'    adapter.base_model_name_or_path, revision=adapter.revision, device_map="auto"{trust}',
            ")",
            "if len(tokenizer) > len(model.get_input_embeddings().weight):",
            "    model.resize_token_embeddings(len(tokenizer))",
            "with suppress(OSError):  # the adapter may have stop tokens of its own",
            "    model.generation_config = GenerationConfig.from_pretrained(name)",
            "model = PeftModel.from_pretrained(model, name)",
        ]
    else:
        lines.append(f'model = {loader}.from_pretrained(name, device_map="auto"{trust})')
    lines += ["", 'prompt = "Hello!"']
    plain = 'inputs = tokenizer(prompt, return_tensors="pt")'
    if sees:
        lines += [
            'parts = [{"type": "image", "path": "image.png"}, {"type": "text", "text": prompt}]',
            f"inputs = AutoProcessor.from_pretrained(name{trust}).apply_chat_template(",
            '    [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True, return_dict=True, '
            'return_tensors="pt"',
            ")",
        ]
    elif settings.get("use_chat_template") is False:
        lines.append(plain)
    else:
        lines += [
            "if tokenizer.chat_template:",
            '    chat = [{"role": "user", "content": prompt}]',
            "    inputs = tokenizer.apply_chat_template("
            'chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")',
            "else:",
            f"    {plain}",
        ]
    lines += [
        "output = model.generate(**inputs.to(model.device), max_new_tokens=256, do_sample=False)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _training(facts: dict[str, Any], is_adapter: bool) -> dict[str, Any]:
    settings = facts["settings"]
    method, length = "full fine-tuning", settings["max_length"] or facts["reading"]["length"]
    if settings["use_peft"]:
        settings = settings | facts.get("adapter", {})
        kind = ("Q" if settings["load_in_4bit"] else "") + ("DoRA" if settings["use_dora"] else "LoRA")
        method = (
            "a given adapter, trained further"
            if settings["adapter_name_or_path"]
            else f"{kind} of rank {settings['lora_r']}"
        )
        method += "" if is_adapter else ", merged"
    if losses := settings.get("loss_type"):
        method += f", on preferences ({' + '.join(losses)}, beta {settings['beta']})"
    return {
        "Method": method,
        "Steps": facts["step"],
        "Batch": f"{facts['global_batch']} sequence(s) of {length} tokens" + " a side" * bool(losses),
        "Optimizer": f"{settings['optim']}, peak rate {settings['learning_rate']}, {settings['lr_scheduler_type']}",
        "Compute type": facts["dtype"],
    }
