"""A model's weights, each listed once with every place that shares it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.model.lora import layers as lora_layers
from xlatune.model.lora.layers import plain_name
from xlatune.model.quantization import four_bit
from xlatune.patches.torch_private import parameters_of

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")  # the rule of transformers' Trainer


@dataclass(frozen=True, eq=False)
class Weight:
    name: str  # in the output's files if it is trained, else in the model
    aliases: tuple[str, ...]  # other keys that an adapter's file repeats it under
    paths: tuple[str, ...]  # in the model; several when tied
    slots: tuple[tuple[nn.Module, str], ...]
    shape: tuple[int, ...]
    dtype: torch.dtype  # as held: fp32 if trained, else the compute type
    trained: bool
    decays: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        """Whether it holds the codes or the scales of a 4-bit layer."""
        return _is_packed(self.slots[0])

    def put(self, tensor: Tensor) -> None:
        """Make `tensor` this weight in every layer that shares it."""
        for module, attribute in self.slots:
            parameters_of(module)[attribute] = tensor

    def get(self) -> Tensor:
        module, attribute = self.slots[0]
        return parameters_of(module)[attribute]


def _is_packed(slot: tuple[nn.Module, str]) -> bool:
    return isinstance(slot[0], four_bit.FourBit) and slot[1] != "bias"


def paths_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    paths: dict[nn.Parameter, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(path)
    return paths


def list_weights(model: Any, is_adapter: bool, idle: Sequence[str], dtype: torch.dtype) -> list[Weight]:
    """`idle` are the parts that do not learn, and must stay as they are."""
    saved = lora_layers.saved_names(model) if is_adapter else {}
    weights = []
    for parameter, found in paths_by_parameter(model).items():
        slots = tuple((model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in found)
        trained = parameter.requires_grad
        name, *aliases = saved[id(parameter)] if trained and is_adapter else found[:1]
        decays = not isinstance(slots[0][0], nn.LayerNorm) and not _NO_DECAY.search(found[0].lower())
        decays &= not plain_name(found[0]).startswith(tuple(f"{part}." for part in idle))
        held = torch.float32 if trained else parameter.dtype if _is_packed(slots[0]) else dtype
        weights.append(Weight(name, tuple(aliases), tuple(found), slots, tuple(parameter.shape), held, trained, decays))
    return weights
