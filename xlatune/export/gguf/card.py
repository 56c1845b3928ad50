"""How to run a GGUF file so that it gives the answer of `xlatune chat`, and the card that says so."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import metadata_load

from xlatune.data.chat_template.defaults import split_defaults
from xlatune.utils.filenames import CARD

ADAPTER_TEMPLATE = "adapter-template.jinja"
_BASE_FILE = "base.gguf"


class Usage(NamedTuple):
    remarks: list[str]
    commands: list[str]


def model_usage(name: str, tokenizer: Any, has_modelfile: bool) -> Usage:
    usage = _in_llama_cpp(["--model", name], tokenizer)
    if has_modelfile:
        usage.commands.append("ollama create tuned && ollama run tuned")
    else:
        usage.remarks.append("It has no Modelfile, since Ollama cannot be told to prompt it as it was trained.")
    return usage


def adapter_usage(name: str, tokenizer: Any, overrides: Mapping[str, int | bool]) -> Usage:
    """llama.cpp would take the template and the stop tokens from the base's file."""
    pairs = ",".join(f"{key}={type(value).__name__}:{str(value).lower()}" for key, value in overrides.items())
    flags = ["--model", _BASE_FILE, "--lora", name, "--chat-template-file", ADAPTER_TEMPLATE]
    usage = _in_llama_cpp(flags + ["--override-kv", pairs] * bool(pairs), tokenizer)
    usage.remarks.append(
        f"It is an adapter for llama.cpp: put a GGUF file of the base model beside it as {_BASE_FILE}. "
        "Ollama no longer takes adapters. For Ollama, export the merged model: leave out --gguf_adapter."
    )
    return usage


def _in_llama_cpp(flags: list[str], tokenizer: Any) -> Usage:
    remarks = []
    if not tokenizer.chat_template:
        remarks.append("It learned plain text, so a prompt is text to go on from, with no chat format around it.")
    elif split_defaults(tokenizer.chat_template)[1].system_prompt:
        remarks.append("The run's system prompt is in its chat template, as the default, for anyone to read.")
    return Usage(remarks, [shlex.join(["llama-cli", *flags, "--temp", "0"])])


def gguf_card(folder: Path, name: str, objective: str, usage: Usage) -> str:
    """It keeps the links to the base, the data and the licence from the card of the Hugging Face `folder`."""
    theirs = metadata_load(folder / CARD) or {}
    head = {key: value for key, value in theirs.items() if key.startswith(("license", "datasets", "pipeline_tag"))}
    head |= {"tags": ["gguf", objective, "xlatune"]} | {key: theirs[key] for key in theirs.keys() & {"base_model"}}
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n",
            f"# {name}\n",
            " ".join(["Fine-tuned with xlatune.", *usage.remarks]) + "\n",
            "```sh",
            *usage.commands,
            "```\n",
        ]
    )
