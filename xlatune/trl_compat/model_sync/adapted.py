"""Changes in place to a script's model that has an adapter."""

from typing import Any

from torch import nn

from xlatune.patches.peft_private import AuxiliaryTrainingWrapper, BaseTunerLayer, TrainableTokensWrapper
from xlatune.trl_compat.model_sync.loaded import bare


def take_adapter_off(model: Any) -> None:
    """peft's `unload` needs a PeftModel, and keeps the trained copy of a layer in place of the original."""
    _unwrap(bare(model))
    vars(bare(model)).pop("peft_config", None)


def _unwrap(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, AuxiliaryTrainingWrapper):
            child = child.original_module
        elif isinstance(child, BaseTunerLayer):
            child = child.get_base_layer()
        setattr(module, name, child)
        _unwrap(child)


def untie_for_merging(model: Any) -> None:
    """peft merges in place, so a change to one of two tied layers would reach the other too.

    The output layer gets a copy of its weight, which changes no result. peft then unties the config when it merges.
    """
    layers = bare(model).get_input_embeddings(), bare(model).get_output_embeddings()
    ends = [end.token_adapter if isinstance(end, TrainableTokensWrapper) else end for end in layers]
    if (
        None in ends
        or not any(isinstance(end, BaseTunerLayer) for end in ends)
        or getattr(ends[1], "tied_adapter", None)
    ):
        return
    embedding, head = (end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends)
    if embedding.weight is head.weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
