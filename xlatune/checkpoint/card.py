"""The model card."""

import os
from typing import Any

import yaml

CARD = "README.md"
_MARK = "generated_from_xlatune"


def is_our_card(content: bytes) -> bool:
    return _MARK.encode() in content


def model_card(facts: dict[str, Any], is_adapter: bool) -> str:
    settings, base = facts["settings"], facts["base_model"]
    head: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sft", _MARK],
    }
    if os.path.isabs(base):  # the hub takes only its own ids here, and a path is nobody's business
        base = os.path.basename(base)
    else:
        head["base_model"] = base
    method = "full fine-tuning"
    if settings["use_peft"]:
        settings = settings | facts.get("adapter", {})
        kind = ("Q" if settings["load_in_4bit"] else "") + ("DoRA" if settings["use_dora"] else "LoRA")
        method = (
            "a given adapter, trained further"
            if settings["adapter_name_or_path"]
            else f"{kind} of rank {settings['lora_r']}"
        )
        method += "" if is_adapter else ", merged"
    rows = {
        "Method": method,
        "Steps": facts["step"],
        "Batch": f"{facts['global_batch']} rows of {settings['max_length']} tokens",
        "Optimizer": f"{settings['optim']}, peak rate {settings['learning_rate']}, {settings['lr_scheduler_type']}",
        "Compute type": facts["dtype"],
    }
    package, loader = ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n",
            f"# A fine-tune of {base}\n",
            "Trained with xlatune, and loaded without it:\n",
            f'```python\nfrom {package} import {loader}\n\nmodel = {loader}.from_pretrained("FOLDER_OR_HUB_ID")\n```\n',
            "| Training | |\n| --- | --- |",
            *(f"| {name} | {value} |" for name, value in rows.items()),
            "",
        ]
    )
