"""The linear layers inside a block, and which of their results each level of recomputation keeps."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from xlatune.config import Recomputation
from xlatune.model.four_bit import FourBitLinear


def recomputed_part(layer: nn.Module, recomputation: Recomputation) -> nn.Module | None:
    if recomputation is False:
        return None
    return getattr(layer, "mlp", layer) if recomputation == "mlp" else layer


def products(layer: nn.Module) -> list[nn.Module]:
    """Each linear layer taken together with its adapter, and the adapters' narrow halves."""
    return [
        module
        for path, module in layer.named_modules()
        if (isinstance(module, nn.Linear | Conv1D | FourBitLinear) or hasattr(module, "base_layer"))
        and not {"base_layer", "lora_B"} & set(path.split("."))
    ]


def kept_products(layer: nn.Module, recomputation: Recomputation) -> list[nn.Module]:
    part = recomputed_part(layer, recomputation)
    again = set(part.modules()) if part else set()
    return [module for module in products(layer) if module not in again]


def sides(module: nn.Module) -> tuple[int, int]:
    """A linear layer's outputs and inputs."""
    layer: Any = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]
    if isinstance(layer, FourBitLinear):
        return layer.shape
    first, second = layer.weight.shape[-2:]
    return (second, first) if isinstance(layer, Conv1D) else (first, second)
