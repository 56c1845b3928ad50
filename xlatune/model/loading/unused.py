"""Tensors in a model's files that its layers have no place for."""

import re
from functools import cache
from typing import Any

from torch import nn

from xlatune.errors import UserError
from xlatune.model.loading.empty import find_layers
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.patches import transformers_private
from xlatune.utils.console import warn

# Older versions of transformers saved these buffers, which are now computed.
_COMPUTED = r"inv_freq$|rotary_emb\.|position_ids$|masked_bias$|causal_mask$|(attn|attention)\.bias$|_extra_state$"
OF_FOUR_BITS = r"\.weight\.((nested_)?(absmax|quant_map)$|quant_state\.)"
_WEIGHT_SCALE = re.compile(r"weight_?(global_)?scale|scale_weight|\.scales$")
_ANY_SCALE = re.compile(r"(?<!layer)(^|[._])scales?($|[._])")


def check_unused(stored: PretrainedTensors, model: Any, source: str, is_four_bit: bool) -> None:
    """Parts that are not loaded at all, such as a tower or the layers that predict further tokens, may be left."""
    modules = dict(model.named_modules())
    harmless = [_COMPUTED, *[OF_FOUR_BITS] * is_four_bit]
    harmless += [rule for part in modules.values() for rule in transformers_private.ignored_tensors(part)]
    known = model.state_dict().keys() | dict(model.named_buffers(remove_duplicate=False)).keys()
    in_blocks = {module for layer in find_layers(model) for module in layer.modules()}
    left: list[str] = []

    @cache
    def narrow() -> set[str]:
        """The weights that are stored in 8 bits, and so may need scales."""
        names = (name for name, _ in model.named_parameters() if name in stored and not is_four_bit)
        kinds = {name: [stored.about(key)[1] for key in stored.keys_of(name)] for name in names}
        return {name for name, found in kinds.items() if any(kind and kind.itemsize == 1 for kind in found)}

    for name in stored.names():
        if name in known or re.search("|".join(harmless), name):
            continue
        path = name
        while path not in modules:
            path = path.rpartition(".")[0]
        is_layer = modules[path] in in_blocks or next(modules[path].children(), None) is None
        weights = [f"{path}.{attribute}" for attribute, _ in modules[path].named_parameters(recurse=False) if is_layer]
        scaled = known if _ANY_SCALE.search(name) else weights  # a scale may lie anywhere
        if (weights and _WEIGHT_SCALE.search(name)) or (scaled and not narrow().isdisjoint(scaled)):
            raise UserError(
                f"{source} is quantised in a form that xlatune cannot read: {stored.keys_of(name)[0]} would go unused. "
                "Train on the model that it was made from, or on a 16-bit copy."
            )
        if weights or modules[path] in in_blocks:
            left += stored.keys_of(name)
    if left:
        warn(
            f"{len(left):,} tensor(s) of {source} go unused, as its config.json builds no place for them; "
            f"the first is {left[0]}. Check that the config belongs to these weights."
        )


def differing_twin(stored: PretrainedTensors, model: nn.Module) -> tuple[str, str] | None:
    """Two names that the config ties, and that the files give different values."""
    first: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in stored and (twin := first.setdefault(parameter, name)) != name:
            one, other = (stored.read(each)[::61].float() for each in (twin, name))  # a sample tells
            if one.shape != other.shape or (one - other).norm() > 0.01 * one.norm():  # more than a cast to bf16
                return twin, name
    return None
