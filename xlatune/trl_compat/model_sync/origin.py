"""Whether a loaded model is still the one in its files, so that its adapter can later be merged into those."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xlatune.errors import UserError, first_line
from xlatune.model.heads import HEAD_WEIGHT
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora import key_mapping
from xlatune.model.meta_model import model_fingerprint

_OF_A_HEAD = ("id2label", "label2id", "problem_type")
_OF_LOADING = ("dtype", "torch_dtype", "use_cache", "vocab_size", "quantization_config", "architectures", *_OF_A_HEAD)
_SAMPLE = 2**14


def origin_of(model: Any, loaded: Mapping[str, Tensor], files: ModelFiles) -> dict[str, Any]:
    """`loaded` are the model's tensors, without its adapter's. Has the key `differs` if the files will not do."""
    if not model.name_or_path:
        return {"differs": "it was made from a config, and has no files"}
    try:
        plain = max(key_mapping.classes_of(files), key=lambda other: type(other) is type(model))
        stored, published = files.tensors(plain), files.config()
    except UserError as error:
        return {"differs": f"its files cannot be read ({first_line(error)})"}
    if extra := {name for name in loaded if name.endswith(".weight")} - plain.state_dict().keys():
        return {"differs": f"its files lack {min(extra)}"}
    ends = (plain.get_input_embeddings().weight, plain.get_output_embeddings().weight)
    for name, weight in plain.named_parameters():
        if files.head and name == HEAD_WEIGHT:  # the adapter has it whole
            continue
        if name not in loaded or name not in stored:
            return {"differs": f"only one of the model and its files has {name}"}
        own = loaded[name]
        if f"{name}.absmax" in loaded:  # rounded to 4 bits
            continue
        own = own[: len(weight)] if any(weight is end for end in ends) else own  # new rows are the adapter's
        if not _is_alike(own, stored.read(name)):
            return {"differs": f"the script has changed its {name}"}
    origin = {"fingerprint": model_fingerprint(files, stored), "config": _changes(published, model.config)}
    if not files.raw_config().get("quantization_config") and (
        used := getattr(model.config, "quantization_config", None)
    ):
        used = used if isinstance(used, dict) else used.to_dict()
        if set(used.get("llm_int8_skip_modules") or ()) - {"lm_head", "score"}:
            return {"differs": "only some of its layers were loaded in 4 bits"}
        origin["settings"] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": used["bnb_4bit_quant_type"],
            "use_bnb_nested_quant": used["bnb_4bit_use_double_quant"],
        }
    return origin


def _is_alike(one: Tensor, other: Tensor) -> bool:
    """In a sample, and but for rounding to 16 bits."""
    step = one.numel() // _SAMPLE | 1
    ours, theirs = (tensor.flatten()[::step].cpu().float() for tensor in (one, other))
    return one.shape == other.shape and torch.allclose(ours, theirs, 2**-7, 1e-7)


def _changes(published: Any, used: Any) -> dict[str, Any]:
    before, now = (json.loads(config.get_text_config().to_json_string(use_diff=False)) for config in (published, used))
    return {
        name: value
        for name, value in now.items()
        if value != before.get(name) and name not in _OF_LOADING and not name.startswith("_")
    }
