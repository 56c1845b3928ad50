"""The code in a model card. It loads, prompts and decodes as `xlatune chat` does, and so gives the same answer."""

import json
import os
from collections.abc import Mapping
from typing import Any

import transformers

from xlatune.checkpoint import migrations
from xlatune.data.chat_template.defaults import takes_only_parts
from xlatune.data.task import Task
from xlatune.export.assets.chat_template import templates_in
from xlatune.export.local_paths import hub_name
from xlatune.utils.filenames import TASK

_NEW_TOKENS = 512


def continues_text(facts: Mapping[str, Any], files: Mapping[str, bytes] | None) -> bool:
    has_no_template = files is not None and not templates_in(files)
    return (
        migrations.prompting_of(facts).as_text or facts["settings"].get("use_chat_template") is False or has_no_template
    )


def settings_in(facts: Mapping[str, Any]) -> dict[str, Any]:
    """With those by which a script loaded the model."""
    return facts["settings"] | (facts.get("loaded") or {}).get("settings", {})


def four_bit_lines(facts: Mapping[str, Any]) -> list[str]:
    settings = settings_in(facts)
    return [
        "four_bits = BitsAndBytesConfig(  # the adapter was trained on these rounded weights",
        f'    load_in_4bit=True, bnb_4bit_quant_type="{settings["bnb_4bit_quant_type"]}", '
        f"bnb_4bit_use_double_quant={bool(settings['use_bnb_nested_quant'])}, "
        f"bnb_4bit_compute_dtype=torch.{facts['dtype']}",
        ")",
    ]


def base_lines(facts: Mapping[str, Any], repository: str | None) -> list[str]:
    base = "base = adapter.base_model_name_or_path"
    if repository and not hub_name(facts):
        folder = json.dumps(f"path/to/{os.path.basename(facts['base_model'])}", ensure_ascii=False)
        base += f" or {folder}  # give the base model's folder or hub id"
    return ["adapter = PeftConfig.from_pretrained(name)", base]


def prompt_lines(task: Task) -> list[str]:
    """For a classifier. They need `re`, and its file as `task`."""
    record = json.dumps(dict.fromkeys(task.text_columns, "Hello!")).replace("`", "\\u0060")
    return [
        f"record = {record}",
        'prompt = re.sub("{([^{}]+)}", lambda found: record.get(found[1], found[0]), task["input_template"])',
    ]


def snippet(
    facts: dict[str, Any],
    is_adapter: bool,
    config: dict[str, Any],
    repository: str | None,
    files: Mapping[str, bytes] | None,
) -> str:
    """`config` is the base's config.json, and `files` are the result's small ones."""
    settings, has_vision = settings_in(facts), bool(facts.get("sees"))
    # For a multimodal model, AutoModelForCausalLM gives no class, or one whose layers have other names.
    published = (config.get("architectures") or [""])[0]
    loader = published if "text_config" in config and hasattr(transformers, published) else "AutoModelForCausalLM"
    loader = "AutoModelForImageTextToText" if has_vision else loader
    trust = ", trust_remote_code=True" if settings.get("trust_remote_code") else ""
    rounds = bool(is_adapter and settings["load_in_4bit"] and not config.get("quantization_config"))
    others = {"GenerationConfig": is_adapter, "AutoProcessor": has_vision, "BitsAndBytesConfig": rounds}
    imports = sorted(["AutoTokenizer", loader, *filter(others.get, others)])
    task = Task.of_run(facts)
    task = task if task and task.input_template else None
    lines = [
        *["import json", "import re"] * bool(task),
        *["from contextlib import suppress", ""] * is_adapter,
        "import torch",
        *["from peft import PeftConfig, PeftModel"] * is_adapter,
        f"from transformers import {', '.join(imports)}",
        *["from transformers.utils import cached_file"] * bool(task),
        "",
        f'name = "{repository or "."}"',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
    ]
    options = f'dtype=torch.{facts["dtype"]}, device_map="auto"{trust}'
    if rounds:
        options += ", quantization_config=four_bits"
        lines += four_bit_lines(facts)
    if is_adapter:
        lines += [
            *base_lines(facts, repository),
            f"model = {loader}.from_pretrained(",
            f"    base, revision=adapter.revision, {options}",
            ")",
            "if len(tokenizer) > len(model.get_input_embeddings().weight):",
            "    model.resize_token_embeddings(len(tokenizer))",
            "with suppress(OSError):  # the adapter may have stop tokens of its own",
            "    model.generation_config = GenerationConfig.from_pretrained(name)",
            "model = PeftModel.from_pretrained(model, name)",
        ]
    else:
        lines.append(f'model = {loader}.from_pretrained(name, dtype="auto", device_map="auto"{trust})')
    return "\n".join(
        [
            *lines,
            "",
            *(
                [f'task = json.load(open(cached_file(name, "{TASK}")))', *prompt_lines(task)]
                if task
                else ['prompt = "Hello!"']
            ),
            *_inputs(facts, files, trust),
            "output = model.generate(",
            f"    **inputs.to(model.device), max_new_tokens={_NEW_TOKENS}, do_sample=False, num_beams=1, "
            "repetition_penalty=1.0",
            ")",
            'answer = output[0, inputs["input_ids"].shape[1] :].cpu()',
            "stops = torch.tensor(model.generation_config.eos_token_id)",
            "print(tokenizer.decode(answer[~torch.isin(answer, stops)]))",
        ]
    )


def _inputs(facts: Mapping[str, Any], files: Mapping[str, bytes] | None, trust: str) -> list[str]:
    asked = 'add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"'
    if facts.get("sees"):
        return [
            'parts = [{"type": "image", "path": "image.png"}, {"type": "text", "text": prompt}]',
            f"inputs = AutoProcessor.from_pretrained(name{trust}).apply_chat_template(",
            f'    [{{"role": "user", "content": parts}}], {asked}',
            ")",
        ]
    if continues_text(facts, files):
        return ['inputs = tokenizer(prompt, return_tensors="pt")  # it learned to continue text, with no chat template']
    in_parts = any(map(takes_only_parts, templates_in(files or {})))
    content = '[{"type": "text", "text": prompt}]' if in_parts else "prompt"
    chat = f'chat = [{{"role": "user", "content": {content}}}]'
    return [chat, "inputs = tokenizer.apply_chat_template(", f"    chat, {asked}", ")"]
