"""Linear layers for a CPU, with fewer passes over memory, less Python, and while decoding no weight repacked."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpu_backend import onednn
from xlatune.patches.peft_private import LoraLinear
from xlatune.utils.patching import replaced

_LEAST_ROWS, _MOST_WEIGHTS = 4, 2**29  # for a second copy of the weights to pay, and to take at most 2 GiB


@contextmanager
def lean(model: Any, rows: int = 0) -> Iterator[None]:
    """For fp32. To decode `rows` at a time, a small model's weights are packed, a plain adapter merged into them."""
    packs = rows >= _LEAST_ROWS and sum(map(Tensor.numel, model.parameters())) <= _MOST_WEIGHTS and onednn.is_faster()
    done: set[nn.Module] = set()
    with ExitStack() as undo:
        for layer in model.modules():
            forward = None
            if _is_plain(layer):
                forward = _of_adapter(layer, packs and type(layer.base_layer) is nn.Linear)
                done.update(layer.modules())
            elif packs and type(layer) is nn.Linear and layer not in done:
                forward = onednn.packed(layer.weight, layer.bias)
            if forward:
                undo.enter_context(replaced(layer, "forward", forward))
        yield


def _of_adapter(layer: Any, merges: bool) -> Callable[[Tensor], Tensor]:
    (name,) = layer.lora_A
    base, down, up, scaling = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    merged = merges and onednn.packed(torch.addmm(base.weight, up.weight, down.weight, alpha=scaling), base.bias)
    return merged or partial(_forward, base, down, up, scaling)


def _is_plain(layer: Any) -> bool:
    if layer.__class__ is not LoraLinear:
        return False
    is_one = len(layer.lora_A) == 1 and list(layer.lora_A) == layer.active_adapters
    has_more = layer.lora_variant or any(layer.lora_bias.values()) or "forward" in vars(layer)
    drops = layer.training and not all(isinstance(one, nn.Identity) for one in layer.lora_dropout.values())
    return is_one and not (drops or has_more or layer.merged or layer.disable_adapters)


def _forward(base: Any, down: Any, up: Any, scaling: float, given: Tensor) -> Tensor:
    result, low = base(given), given.reshape(-1, given.shape[-1]) @ down.weight.T
    return torch.addmm(result.reshape(len(low), -1), low, up.weight.T, alpha=scaling).view(result.shape)
