"""A head in place of the output layer, as transformers' sequence classification classes have it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from xlatune.patches import transformers_private

HEAD, HEAD_WEIGHT = "score", "score.weight"


def backbone_of(model: Any) -> Any:
    return model.get_decoder() if model.base_model is model else model.base_model


def put_head(model: Any, outputs: int) -> None:
    """Into a language model that has no weights. What it loses is then in `replaced_by_head`."""
    layer, backbone = model.get_output_embeddings(), backbone_of(model)
    model.replaced_by_head = [name for name, child in model.named_children() if backbone not in child.modules()]
    for name in model.replaced_by_head:
        delattr(model, name)
    width, dtype = layer.weight.shape[-1], layer.weight.dtype
    model.add_module(HEAD, nn.Linear(width, outputs, bias=False, device="meta", dtype=dtype))
    model.get_output_embeddings = MethodType(_head, model)
    transformers_private.forget_ties(model)


def _head(model: Any) -> nn.Module:
    return model.get_submodule(HEAD)


def has_head(model: Any) -> bool:
    return hasattr(model, "replaced_by_head")


def rows_for(labels: Sequence[str], config: Mapping[str, Any], count: int) -> list[int] | None:
    """Of a stored head of `count` rows, with that config.json. None if it was trained for other labels."""
    names = {name: int(number) for number, name in (config.get("id2label") or {}).items()}
    if count != len(labels):
        return None
    if names.keys() == {*labels}:
        return [names[name] for name in labels]
    return [*range(count)] if count == 1 or all(name.startswith("LABEL_") for name in names) else None


def own_class(config: Any) -> str | None:
    """The name of the family's sequence classification class, if it has one, and that has this head."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with suppress(ValueError), torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
            inside = f"{model.base_model_prefix}."
            if [name for name, _ in model.named_parameters() if not name.startswith(inside)] == [HEAD_WEIGHT]:
                return type(model).__name__
    return None


def pretrained_base(model: Any) -> Any:
    """The class that all models of this one's family derive from."""
    return next(kind for kind in type(model).__mro__ if kind.__name__.endswith("PreTrainedModel"))
