"""The linear layers inside a block, and which of their results each level of activation checkpointing keeps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from xlatune.config.groups import Remat
from xlatune.errors import UserError
from xlatune.model.quantization.four_bit import FourBitLinear

_NARROW = 512


def remat_part(layer: nn.Module, remat: Remat) -> nn.Module | None:
    if remat is False:
        return None
    return getattr(layer, "mlp", layer) if remat == "mlp" else layer


def wrap_layer(layer: nn.Module, remat: Remat, compiled: Callable[[Any], Any] | None, remat_inside: bool) -> None:
    """With torch's own checkpointing: inside the compiled program, or around the whole of it."""
    part = remat_part(layer, remat)
    is_around = bool(part and compiled and not remat_inside)
    if part and not is_around:
        part.forward = partial(checkpoint, part.forward, use_reentrant=False)
    if compiled:
        layer.forward = compiled(layer.forward)
    if is_around:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def linear_layers(layer: nn.Module) -> list[nn.Module]:
    """Each linear layer taken together with its adapter, and the adapters' narrow halves."""
    return [
        module
        for path, module in layer.named_modules()
        if isinstance(_innermost(module), nn.Linear | Conv1D | FourBitLinear)
        and not {"base_layer", "lora_B"} & set(path.split("."))
    ]


def tower_linears(model: nn.Module, towers: Sequence[str]) -> list[nn.Module]:
    modules = (module for path in towers for module in model.get_submodule(path).modules())
    return [module for module in modules if isinstance(module, nn.Linear | FourBitLinear)]


def saved_linear_layers(layer: nn.Module, remat: Remat) -> list[nn.Module]:
    part = remat_part(layer, remat)
    again = set(part.modules()) if part else set()
    return [module for module in linear_layers(layer) if module not in again]


def int8_layers(layers: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """The large ones, without their adapters. A narrow one would gain less than its rounding costs."""
    inner = (_innermost(module) for layer in layers for module in linear_layers(layer))
    plain = (m for m in inner if type(m) is nn.Linear or isinstance(m, FourBitLinear))
    if found := [module for module in plain if min(sides(module)) > _NARROW]:
        return found
    raise UserError(
        f"matmul_precision=int8 would have no effect: no Linear in this model's layers has over {_NARROW} "
        "inputs and outputs. Remove it."
    )


def _innermost(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def sides(module: nn.Module) -> tuple[int, int]:
    """A linear layer's outputs and inputs."""
    layer = _innermost(module)
    if isinstance(layer, FourBitLinear):
        return layer.shape
    first, second = layer.weight.shape[-2:]
    return (second, first) if isinstance(layer, Conv1D) else (first, second)
