"""What a classifier's result has of its own: its config.json, and the code in its card."""

import json
from collections.abc import Mapping
from typing import Any

from xlatune.data.task import MULTI, SINGLE, Task
from xlatune.export.assets import json_edit
from xlatune.export.snippet import base_lines, four_bit_lines, prompt_lines, settings_in
from xlatune.model import heads
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora import key_mapping
from xlatune.utils.filenames import TASK

_GENERIC, _AUTO = "GenericForSequenceClassification", "AutoModelForSequenceClassification"


def with_head(config: bytes, task: Task, files: ModelFiles) -> bytes:
    """`files` have a config of this family."""
    keys = {name: value for name, value in json.loads(config).items() if name not in ("num_labels", "_num_labels")}
    keys |= {
        "architectures": [heads.own_class(files.config()) or _GENERIC],
        "problem_type": task.problem_type,
        "id2label": {str(number): name for number, name in enumerate(task.labels)},
        "label2id": {name: number for number, name in enumerate(task.labels)},
    }
    for section in filter(None, (keys, keys.get("text_config"))):
        section["pad_token_id"] = task.pad_token_id
    return json_edit.edited(config, keys)


def snippet(facts: Mapping[str, Any], task: Task, is_adapter: bool, base: ModelFiles | None, name: str | None) -> str:
    """`name` is the result's on the hub."""
    trust = ", trust_remote_code=True" if settings_in(facts).get("trust_remote_code") else ""
    is_rounded = base and base.raw_config().get("quantization_config")
    rounds = bool(is_adapter and settings_in(facts)["load_in_4bit"] and not is_rounded)
    loader, defining = _AUTO, []
    if base and not heads.own_class(base.config()):
        loader, defining = "Classifier", _class_for(key_mapping.classes_of(base)[0])
    imports = [*[_AUTO] * (not defining), "AutoTokenizer", *["BitsAndBytesConfig"] * rounds]
    lines = [
        "import json",
        *["import re"] * bool(task.input_template),
        "",
        "import torch",
        *["from peft import PeftConfig, PeftModel"] * is_adapter,
        f"from transformers import {', '.join(imports)}",
        "from transformers.utils import cached_file",
        *defining,
        "",
        f'name = "{name or "."}"',
        f'task = json.load(open(cached_file(name, "{TASK}")))',
        f'tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right"{trust})',
    ]
    if is_adapter:
        options = f'dtype=torch.{facts["dtype"]}, device_map="auto"{trust}' + ", quantization_config=four_bits" * rounds
        lines += [
            *(four_bit_lines(facts) if rounds else ()),
            *base_lines(facts, name),
            f"model = {loader}.from_pretrained(",
            f"    base, revision=adapter.revision, {options},",
            '    id2label=dict(enumerate(task["labels"])), problem_type=task["problem_type"],',
            "    ignore_mismatched_sizes=True,",
            ")  # it warns of a new head, which the adapter then replaces",
            'model.config.get_text_config().pad_token_id = task["pad_token_id"]',
            "if len(tokenizer) > len(model.get_input_embeddings().weight):",
            "    model.resize_token_embeddings(len(tokenizer))",
            "model = PeftModel.from_pretrained(model, name)",
        ]
    else:
        lines.append(f'model = {loader}.from_pretrained(name, dtype="auto", device_map="auto"{trust})')
    squashed = {SINGLE: ".softmax(-1)", MULTI: ".sigmoid()"}.get(task.problem_type, "")
    lines += ["", *_inputs(task), "with torch.no_grad():"]
    lines += [f"    scores = model(**inputs.to(model.device), use_cache=False).logits.float(){squashed}"]
    return "\n".join([*lines, 'print(dict(zip(task["labels"], scores[0].tolist())))'])


def _class_for(model: Any) -> list[str]:
    family = heads.pretrained_base(model)
    return [
        f"from transformers.modeling_layers import {_GENERIC}",
        f"from {family.__module__} import {family.__name__}",
        "",
        "",
        f"class Classifier({_GENERIC}, {family.__name__}):  # transformers has none for this family",
        f'    base_model_prefix = "{model.base_model_prefix}"',
        "",
    ]


def _inputs(task: Task) -> list[str]:
    cutting = f", cut to {task.max_length:,} tokens at the {task.truncation_side}" if task.max_length else ""
    note = f"  # it was trained on texts{cutting}" * bool(cutting)
    if task.input_template:
        return [*prompt_lines(task), f'inputs = tokenizer([prompt], padding=True, return_tensors="pt"){note}']
    if task.is_reward and not task.uses_chat_template:
        return [f'inputs = tokenizer(["A prompt. Its answer." + tokenizer.eos_token], return_tensors="pt"){note}']
    return [
        'chat = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}]',
        f'inputs = tokenizer.apply_chat_template([chat], padding=True, return_dict=True, return_tensors="pt"){note}',
    ]
