"""Tiny models that are otherwise as published: class, towers, tensors, config keys, tokenizer and side files."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from tests.support.miniatures import families, seeing

_MAKERS = {
    "llama3.2": families.llama3_2,
    "qwen3": families.qwen3,
    "qwen3-moe": families.qwen3_moe,
    "qwen3.5": families.qwen3_5,
    "qwen3.5-moe": families.qwen3_5_moe,
    "gemma3": families.gemma3,
    "gemma4": families.gemma4,
    "gpt-oss": families.gpt_oss,
    "mistral3": families.mistral3,
    "glm4.7-flash": families.glm4_7_flash,
    "lfm2": families.lfm2,
}
NAMES = list(_MAKERS)
# To parametrise a test with. `make test` takes a dense model, a hybrid mixture, shared keys, and sinks.
_QUICK = ("llama3.2", "qwen3.5-moe", "gemma4", "gpt-oss")
FAMILIES = [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in NAMES]
_MAKERS |= {
    "smolvlm": seeing.smolvlm,
    "gemma4-large": seeing.gemma4_large,
    "qwen3-vl": seeing.qwen3_vl,
    "qwen2.5-vl": seeing.qwen2_5_vl,
    "llava": seeing.llava,
}
KNOWN_TO_TRANSFORMERS_4 = ["llama3.2", "qwen3", "qwen3-moe", "gemma3", "gpt-oss", "mistral3", "lfm2"]


def make(name, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    _MAKERS[name](Path(folder))
    return str(folder)


def published_class(folder):
    return getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])


def tensors(folder):
    """As stored, from the files that transformers would read."""
    index = Path(folder, "model.safetensors.index.json")
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return {name: tensor for file in sorted(files) for name, tensor in load_file(Path(folder, file)).items()}


def template_of(folder):
    """The chat template, wherever the publisher put it."""
    if (jinja := Path(folder, "chat_template.jinja")).exists():
        return jinja.read_text()
    files = [Path(folder, name) for name in ("chat_template.json", "tokenizer_config.json")]
    return json.loads(next(file for file in files if file.exists()).read_text())["chat_template"]
