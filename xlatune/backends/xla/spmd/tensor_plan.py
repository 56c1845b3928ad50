"""Which linear layers the tensor axis splits, and how, from the plans that transformers' models carry."""

import re
from typing import NamedTuple

from torch import nn

from xlatune.errors import UserError
from xlatune.model.activation_checkpointing import linear_layers, sides
from xlatune.model.meta_model import MetaModel


class ParallelStyle(NamedTuple):
    is_column_parallel: bool  # split by outputs. Else by inputs, and the devices' results are summed
    width: int  # of that side. An adapter's narrow side stays whole


def planned_styles(meta_model: MetaModel) -> dict[nn.Module, ParallelStyle]:
    styles = {re.escape(path).replace(r"\*", r"\d+"): style for path, style in (meta_model.base.tp_plan or {}).items()}
    plan, linear = {}, set(linear_layers(meta_model.base))
    for path, module in meta_model.base.named_modules():
        style = next((style for pattern, style in styles.items() if re.fullmatch(pattern, path)), "")
        if style.startswith(("colwise", "rowwise")) and module in linear:
            outputs, inputs = sides(module)
            plan[module] = ParallelStyle(True, outputs) if style.startswith("colwise") else ParallelStyle(False, inputs)
    return plan


def tensor_plan(meta_model: MetaModel) -> dict[nn.Module, ParallelStyle]:
    plan = planned_styles(meta_model)
    if not plan.keys() & {module for layer in meta_model.layers for module in layer.modules()}:
        raise UserError(f"{type(meta_model.base).__name__} has no tensor-parallel plan. Remove tensor from mesh.")
    return plan


def split_dim(path: str, rank: int, style: ParallelStyle) -> int | None:
    """The dimension of a planned layer's tensor that is split over the tensor axis."""
    if path.endswith((".codes", ".scales")):
        return rank - 1 if style.is_column_parallel else 0
    if style.is_column_parallel:
        return None if ".lora_A." in path else 0
    return None if ".lora_B." in path or rank == 1 else 1
