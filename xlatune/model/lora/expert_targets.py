"""LoRA on a mixture's experts, which transformers stacks into bare weights and people name as linear layers."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from xlatune.errors import UserError
from xlatune.patches.peft_private import (
    check_target_module_exists,
    convert_peft_adapter_state_dict_for_transformers,
    convert_peft_config_for_transformers,
)

NO_DROPOUT = (
    "peft allows neither dropout nor DoRA on a mixture's experts. Set lora_dropout to 0 and use_dora to false, "
    "or leave the experts out: by lora_experts_r=0, or by naming only the attention's layers."
)
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.lora_")


def stacks_of(model: Any) -> list[str]:
    """The paths of the weights that hold a matrix for each expert."""
    return [
        f"{path}.{attribute}"
        for path, module in model.named_modules()
        if "Experts" in type(module).__name__
        for attribute, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3
    ]


def as_peft_reads(settings: Any, model: Any) -> Any:
    """In some families, peft turns the names of the experts' layers into target_parameters."""
    converted = copy.deepcopy(settings)
    with suppress(ValueError):  # adding the adapter will say it again
        convert_peft_config_for_transformers(converted, model, None)
    return converted


def names_in(settings: Any, stack: str) -> dict[str, bool]:
    """The linear layers that a stack stands for, and whether `settings` name each."""
    path, _, attribute = stack.rpartition(".")
    parts = _FUSED.get(attribute, (attribute,))
    if settings.target_modules == "all-linear":
        settings = copy.copy(settings)
        settings.target_modules = {attribute}

    def is_named(part: str) -> bool:
        keys = (stack, f"{path}.{part}", f"{path}.0.{part}")
        return bool(settings.target_modules) and any(check_target_module_exists(settings, key) for key in keys)

    return {part: is_named(part) for part in parts}


def is_of_experts(name: str, settings: Any, model: Any) -> bool:
    """Whether one of the `target_modules` of `settings` means experts. Half of a fused pair is refused."""
    alone = copy.copy(settings)
    alone.target_modules = {name}
    stacks = stacks_of(model)
    for stack in (stack for stack in stacks if any(names_in(alone, stack).values())):
        if not all((parts := names_in(settings, stack)).values()):
            raise UserError(f"lora_target_modules: in the experts, {' and '.join(parts)} are one matrix. Name both.")
        return True
    return bool(stacks) and name not in as_peft_reads(settings, model).target_modules


def with_stacked_experts(settings: Any, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """The tensors of an adapter from transformers 4, where each expert was a layer, as peft now holds them."""
    is_by_expert = any(map(_OF_ONE_EXPERT.search, tensors)) and bool(stacks_of(model))
    if is_by_expert and (settings.alpha_pattern or settings.rank_pattern or settings.use_dora):
        raise UserError(
            "The given adapter has a LoRA for each expert, and DoRA, an alpha_pattern or a rank_pattern, which peft "
            "cannot carry over to stacked experts. Merge it with transformers 4, and train on that."
        )
    if is_by_expert and settings.lora_dropout:
        raise UserError(
            "The given adapter has a LoRA for each expert, and peft now allows no dropout there. "
            "Set lora_dropout to 0 in its adapter_config.json, which changes none of its answers."
        )
    try:
        converted = convert_peft_adapter_state_dict_for_transformers(model, settings, dict(tensors))
    except (ValueError, RuntimeError, KeyError):  # its tensors are then refused by name
        return dict(tensors)
    if is_by_expert and settings.use_rslora:  # peft doubles a fused pair's rank and alpha, and so its scale grows
        for key, tensor in converted.items():
            if key.endswith(".experts.base_layer.lora_B.weight"):
                converted[key] = tensor.float() / 2**0.5
    return converted
