"""Which linear layers the tensor axis splits, and how, from the plans that transformers' models carry."""

import re
from typing import NamedTuple

from torch import nn

from xlatune.errors import UserError
from xlatune.model.blueprint import Blueprint
from xlatune.model.linears import linear_layers, sides


class ParallelStyle(NamedTuple):
    is_column_parallel: (
        bool  # split by outputs. Else it is row parallel: split by inputs, and the devices' results are summed
    )
    width: int  # of that side. An adapter's narrow side stays whole


def tensor_plan(blueprint: Blueprint) -> dict[nn.Module, ParallelStyle]:
    styles = {re.escape(path).replace(r"\*", r"\d+"): style for path, style in (blueprint.base.tp_plan or {}).items()}
    plan, linear = {}, set(linear_layers(blueprint.base))
    for path, module in blueprint.base.named_modules():
        style = next((style for pattern, style in styles.items() if re.fullmatch(pattern, path)), "")
        if style.startswith(("colwise", "rowwise")) and module in linear:
            outputs, inputs = sides(module)
            plan[module] = ParallelStyle(True, outputs) if style.startswith("colwise") else ParallelStyle(False, inputs)
    if not plan.keys() & {module for layer in blueprint.layers for module in layer.modules()}:
        raise UserError(
            f"transformers has no tensor-parallel plan for {type(blueprint.base).__name__}. Remove tensor from mesh."
        )
    return plan


def split_dim(path: str, rank: int, style: ParallelStyle) -> int | None:
    """The dimension of a planned layer's tensor that is split over the tensor axis."""
    if path.endswith((".codes", ".scales")):
        return rank - 1 if style.is_column_parallel else 0
    if style.is_column_parallel:
        return None if ".lora_A." in path else 0
    return None if ".lora_B." in path or rank == 1 else 1
