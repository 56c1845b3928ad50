"""Build a model from its config, with no weights."""

from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from xlatune.errors import UserError, first_line
from xlatune.model.heads import put_head
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.low_bit import form_of
from xlatune.patches import transformers_private
from xlatune.patches.torch_private import operations_by

_NORMAL = torch.Tensor.normal_


def has_tower(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and bool(getattr(config, "vision_config", None))


def auto_class(config: Any, name: str, has_vision: bool = False) -> Any:
    """A multimodal model is built whole if it is to see, or has no class for its text alone."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not has_vision:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not getattr(config, "is_encoder_decoder", False):
        return AutoModelForImageTextToText
    if not hasattr(config, "auto_map"):
        raise UserError(f"{name} is a {config.model_type} model, not a causal language model.")
    return AutoModelForCausalLM


def _normal_unless_meta(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """On the meta device torch draws nothing, in Python that takes most of the time of building a model."""
    return tensor if tensor.is_meta else _NORMAL(tensor, *args, **kwargs)


def empty_model(files: ModelFiles, dtype: torch.dtype, least_vocabulary: int = 0, **changes: Any) -> Any:
    config = files.config()
    if files.model_class:
        build = transformers_private.from_config(files.model_class)
    else:
        build = partial(
            auto_class(config, files.name, files.has_vision).from_config, trust_remote_code=files.trust_remote_code
        )
    if vars(config).pop("quantization_config", None):
        form_of(files.raw_config(), files.name)  # which refuses one that cannot be read
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, least_vocabulary)
    text.update(changes)
    try:
        # Buffers are small, and some are in no file.
        with init_empty_weights(include_buffers=False), operations_by({"Tensor.normal_": _normal_unless_meta}):
            model = build(config, dtype=dtype, attn_implementation="eager")
    except (ImportError, ValueError) as error:
        raise UserError(f"transformers cannot build {files.name}: {first_line(error)}") from None
    model.tie_weights()
    if not isinstance(model.get_output_embeddings(), nn.Module):
        raise UserError(f"{type(model).__name__} does not name its output layer, so xlatune cannot train it.")
    _settle_rotary(model, files.max_length)
    if files.head:
        put_head(model, len(files.head.labels))
    if not files.pads_by_config:
        files.settle_padding(model.get_input_embeddings())
    return model


def _settle_rotary(model: nn.Module, length: int) -> None:
    """Some rotary layers read the positions back, to rescale past a limit. No sequence gets there, so they need not."""
    for module in model.modules():
        if (limit := steady_positions(module)) and length <= limit:
            module.rope_type = "default"  # type: ignore[assignment]


def steady_positions(module: nn.Module) -> int | None:
    """For a rotary layer that rescales past a limit, that limit."""
    is_rotary = isinstance(getattr(module, "rope_type", None), str)
    config: Any = getattr(module, "config", None)
    rope = (is_rotary and getattr(config, "rope_parameters", None)) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return None
    original = rope.get("original_max_position_embeddings") if rope["rope_type"] == "longrope" else None
    return original or config.max_position_embeddings


def other_parts(model: Any) -> list[str]:
    """The paths of a multimodal model's towers, which text never reaches."""
    if model.config.get_text_config() is model.config:
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(module: nn.Module, path: str) -> list[str]:
        if module in text or next(module.parameters(), None) is None:
            return []
        if not text & set(module.modules()):
            return [path]
        return [one for name, child in module.named_children() for one in beside(child, f"{path}.{name}".lstrip("."))]

    return beside(model, "")


def text_modules(model: Any) -> list[nn.Module]:
    towers = {module for path in other_parts(model) for module in model.get_submodule(path).modules()}
    return [module for module in model.modules() if module not in towers]


def find_layers(model: Any) -> list[nn.Module]:
    """The repeated blocks, which are the units of sharding and of activation checkpointing."""
    named = transformers_private.layer_class_names(model)
    inside = {module for path in other_parts(model) for module in model.get_submodule(path).modules()}
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and module not in inside]
    layers: list[nn.Module] = []
    for block in (block for blocks in lists for block in blocks):
        if block not in inside and (isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in named):
            layers.append(block)
            inside.update(block.modules())
    return layers or list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=[]))
