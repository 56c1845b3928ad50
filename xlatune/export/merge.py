"""Fold an adapter into its base model, one tensor at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.checkpoint.model_files import config_file
from xlatune.checkpoint.tensorfile import Promise, promised
from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.export import rebuilt
from xlatune.export.trained import Trained
from xlatune.model.lora import biases
from xlatune.model.lora.layers import plain_name
from xlatune.model.meta_model import MetaModel
from xlatune.model.weights import Weight
from xlatune.patches.peft_private import LoraLayer, ParamWrapper, TrainableTokensWrapper
from xlatune.utils.filenames import ADAPTER_CONFIG, MODEL_CONFIG

Promises = dict[str, Promise]


def merged(trained: Trained, trust_remote_code: bool) -> Trained:
    facts, loaded = trained.facts, trained.facts.get("loaded") or {}
    if "differs" in loaded:
        raise UserError(
            f"This adapter was trained on a loaded model, and {loaded['differs']}. Merge it in that script: "
            "trainer.model = trainer.model.merge_and_unload(), then trainer.save_model(folder)."
        )
    names = ("model_revision", "seed", "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    kept = {name: value for name, value in facts["settings"].items() if name in names} | loaded.get("settings", {})
    # Whether to run a model's code is for the person who exports to say, not for a file.
    kept |= {"model_name_or_path": facts["base_model"], "trust_remote_code": trust_remote_code}
    config = RunConfig(output_dir="unused", use_peft=True, **kept)
    meta_model, adapter = rebuilt.with_adapter(trained, config, getattr(torch, facts["dtype"]))
    merger, plain = _Merger(meta_model, adapter), biases.with_room(meta_model.base, meta_model.build_plain)
    if plain is None:
        raise UserError(f"{biases.NO_ROOM} Use the adapter as it is, without --merge.")
    weights: Promises = {}
    first_name: dict[nn.Parameter, str] = {}
    for name, parameter in plain.named_parameters(remove_duplicate=False):
        first = first_name.setdefault(parameter, name)
        if first != name and merger.recipe(first) == merger.recipe(name):
            continue
        if first != name:  # the adapter changed one end of a tied pair and not the other
            plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
        weights[name] = Promise(tuple(parameter.shape), meta_model.dtype, partial(merger.value, name, parameter.shape))
    buffers = {name: promised(buffer) for name, buffer in meta_model.load_buffers().items()}
    small = {name: content for name, content in trained.files.items() if name != ADAPTER_CONFIG}
    untouched = frozenset(filter(merger.is_untouched, weights))
    return Trained(facts, small | {MODEL_CONFIG: config_file(plain)}, weights, buffers, untouched=untouched)


class _Merger:
    def __init__(self, meta_model: MetaModel, adapter: Mapping[str, Promise]) -> None:
        self._meta_model, self._adapter = meta_model, adapter
        vision = meta_model.capabilities.vision
        self._seeing = tuple(f"{part}." for part in (*vision.tower, *vision.projector)) if vision else ()
        self._towers = tuple(f"{part}." for part in meta_model.towers)
        # A layer that is trained whole stands beside its frozen original, and takes its place.
        ordered = sorted(meta_model.weights, key=lambda weight: weight.trained)
        self._weights = {plain_name(path): weight for weight in ordered for path in weight.paths}

    def _adapted(self, name: str) -> tuple[Any, list[Weight]]:
        """The adapter's layer that changes the tensor `name`, and its trained weights."""
        path, _, attribute = name.rpartition(".")
        try:
            layer = self._meta_model.base.get_submodule(path)
        except AttributeError:
            return None, []
        while isinstance(layer, ParamWrapper) and layer.parameter_name != attribute:  # one for each bare weight
            layer = layer.base_layer
        if isinstance(layer, ParamWrapper):
            own = {layer.lora_A["default"], layer.lora_B["default"]}
            return layer, [weight for weight in self._meta_model.trained if weight.slots[0][0] in own]
        if attribute != "weight" or not isinstance(layer, LoraLayer | TrainableTokensWrapper):
            return None, []
        inside = set(layer.modules())
        return layer, [weight for weight in self._meta_model.trained if any(slot[0] in inside for slot in weight.slots)]

    def recipe(self, name: str) -> tuple[Weight | None, list[Weight]]:
        return self._weights.get(name), self._adapted(name)[1]

    def is_untouched(self, name: str) -> bool:
        (weight, parts), path = self.recipe(name), name.rpartition(".")[0]
        has_new_rows = self._meta_model.new_tokens.ids and path in self._meta_model.token_layers
        has_more_bias = name.endswith(".bias") and f"{path}.lora_B.default.bias" in self._weights
        has_run = f"{path}.".startswith(self._seeing) or not f"{path}.".startswith(self._towers)
        is_rounded = weight is None and (self._meta_model.is_published_in_4bit or has_run)
        is_new = name not in self._meta_model.pretrained and weight is None
        return not (parts or (weight and weight.trained) or has_new_rows or has_more_bias or is_rounded or is_new)

    @torch.no_grad()
    def value(self, name: str, shape: torch.Size) -> Tensor:
        """In float32 wherever the adapter has a part in it. It is narrowed once, when it is published."""
        if name.endswith(".bias"):
            return self._bias(name, shape)
        layer, parts = self._adapted(name)
        weight = self._weights.get(name)
        if weight is None:  # held in 4 bits; the adapter was trained against these rounded values
            value = self._meta_model.weight_of(self._weights[f"{name.removesuffix('.weight')}.codes"].slots[0][0])
        else:
            value = self._own(weight)
        if layer is None:
            return value
        for part in parts:
            part.put(nn.Parameter(self._adapter[part.name].make().float(), requires_grad=False))
        if isinstance(layer, TrainableTokensWrapper):
            tokens = layer.token_adapter
            rows = tokens.trainable_tokens_delta["default"]
            return value.to(rows.dtype, copy=True).index_copy_(0, torch.tensor(tokens.token_indices["default"]), rows)
        if isinstance(layer, ParamWrapper):  # it gives the change its weight's device and type
            layer.get_param = lambda: torch.empty(0)
        value = layer.get_delta_weight("default").reshape(shape).add_(value)
        if "default" in layer.lora_magnitude_vector:
            dora = layer.lora_magnitude_vector["default"]
            inputs = 0 if dora.fan_in_fan_out else 1
            value *= dora.weight.unsqueeze(inputs) / torch.linalg.vector_norm(value, dim=inputs, keepdim=True)
        return value

    def _own(self, weight: Weight) -> Tensor:
        if weight.trained:
            return self._adapter[weight.name].make()
        if carried := next((self._adapter[path] for path in weight.paths if path in self._adapter), None):
            return carried.make()[: weight.shape[0]]
        return self._meta_model.read(weight).to(self._meta_model.dtype)

    def _bias(self, name: str, shape: torch.Size) -> Tensor:
        value = self._own(self._weights[name]) if name in self._weights else torch.zeros(shape)
        path = name.removesuffix(".bias")
        if extra := self._weights.get(f"{path}.lora_B.default.bias"):
            return value + self._own(extra) * self._meta_model.base.get_submodule(path).scaling["default"]
        return value
