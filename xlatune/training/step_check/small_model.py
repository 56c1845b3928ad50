"""The run's model with two layers of each kind, and noise for weights. Its hidden size and its heads stay."""

import copy
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlatune.config import RunConfig
from xlatune.model.loading.empty import empty_model, find_layers
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.model.lora.initial_adapter import config_json
from xlatune.model.lora.layers import plain_name
from xlatune.model.meta_model import MetaModel
from xlatune.model.weights import paths_by_parameter
from xlatune.patches.peft_private import LoraLayer, ParamWrapper
from xlatune.utils.seeds import derive_seed

Settings = dict[str, Any]
VOCABULARY = 8192  # a larger token stands for its remainder
WINDOW = 48  # of sliding attention, so that the examples are longer
_INNER = 4096  # of an MLP
_MOST_WEIGHTS = 1.5e9  # the host holds them in fp32
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
_LIMITS = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), VOCABULARY)
_LIMITS |= dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size"), _INNER)
_LIMITS |= dict.fromkeys(("n_group", "topk_group", "num_expert_group"), 1) | {"sliding_window": WINDOW}
# Of vectors. Sharp attention, and a state that decays at once, would magnify rounding.
_MEANS = {"bias": 0.0, "A_log": -3.0, "[qk]_(layer)?norm": 0.25}
_OF_LAYERS = re.compile(r"(layers|layer_ids|layer_indices|idxs|indexes)$")  # names of lists of layers' numbers


class SmallFiles(ModelFiles):
    def __init__(self, files: ModelFiles, config: Any) -> None:
        vars(self).update(vars(files), config_only=True, head=None)  # what was probed holds for this model too
        self._config = config

    def config(self) -> Any:
        return copy.deepcopy(self._config)

    def raw_config(self) -> Settings:
        return {}

    def generation_config(self, model_config: Any) -> Any:
        return empty_model(self, torch.float32).generation_config

    def tensors(self, model: Any) -> PretrainedTensors:
        named = paths_by_parameter(model).items()
        return PretrainedTensors({names[0]: partial(_first_value, model, names[0]) for _, names in named}, model)


def small_files(meta_model: MetaModel, expert_axis: int) -> SmallFiles:
    config, shapes = meta_model.files.config(), [_shapes_of(layer) for layer in find_layers(meta_model.build_plain())]
    whole = config.to_dict()
    whole.pop("quantization_config", None)
    nested = next((name for name in whole if vars(config).get(name) is config.get_text_config()), None)
    text = whole[nested] if nested else whole
    by_layer = [value for value in text.values() if isinstance(value, list) and len(value) == len(shapes)]
    kinds = list(zip(shapes, *by_layer, strict=True))

    def with_layers(kept: Sequence[int]) -> SmallFiles:
        settings = _narrower(_with_layers(text, len(kinds), kept), expert_axis)
        if nested:
            towers = {name: _of_tower(part) for name, part in whole.items() if _has_layers(part) and name != nested}
            settings = _narrower(whole, expert_axis) | towers | {nested: settings}
        files = SmallFiles(meta_model.files, type(config).from_dict(copy.deepcopy(settings)))
        if (count := empty_model(files, torch.float32).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"they still have {count:,} weights")
        return files

    kept = [number for number, kind in enumerate(kinds) if kinds[:number].count(kind) < 2]
    files = with_layers(kept)
    if [_shapes_of(layer) for layer in find_layers(empty_model(files, torch.float32))] == [shapes[n] for n in kept]:
        return files
    return with_layers(range(max(1, *map(kinds.index, kinds)) + 1))  # a layer's kind follows from its number


def small_meta_model(meta_model: MetaModel, files: SmallFiles, config: RunConfig, four_bit_layer: Any) -> MetaModel:
    """With the run's adapter, and in 4 bits if the run's model is."""
    layers = None
    if meta_model.is_adapter:
        adapter: dict[str, Any] = _in_every_layer(meta_model) | {"lora_dropout": 0.0}
        if rows := adapter["trainable_token_indices"]:
            own = {name: _remainders(some) for name, some in rows.items()} if isinstance(rows, dict) else None
            adapter["trainable_token_indices"] = own or _remainders(rows)
        layers = json.dumps(adapter).encode()
    config = replace(config, adapter_name_or_path=None, load_in_4bit=meta_model.is_four_bit, neftune_noise_alpha=None)
    rounds = meta_model.rounds_experts
    return MetaModel(config, files, meta_model.dtype, None, None, four_bit_layer, layers, rounds)


def _in_every_layer(meta_model: MetaModel) -> Settings:
    """The adapter's settings, such that what it trains in any layer it trains in all. The copy lacks the late ones."""
    adapter = json.loads(config_json(meta_model.model.peft_config["default"]))
    adapter |= {"layers_to_transform": None, "layers_pattern": None}
    for name in ("modules_to_save", "target_parameters"):
        adapter[name] = adapter[name] and sorted({re.split(r"(?:^|\.)\d+\.", path)[-1] for path in adapter[name]})
    if re.search(r"\W\d", str([adapter["target_modules"], adapter["exclude_modules"]])):
        adapted = (
            plain_name(f"{path}.").removesuffix(".")
            for path, layer in meta_model.base.named_modules()
            if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
        )
        patterns = {re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(path)) for path in adapted}
        adapter |= {"target_modules": "|".join(sorted(patterns)), "exclude_modules": None}
    return adapter


def _remainders(tokens: Sequence[int]) -> list[int]:
    return sorted({token % VOCABULARY for token in tokens})


def _shapes_of(layer: torch.nn.Module) -> list[tuple[str, int]]:
    return [(name, weight.dim()) for name, weight in layer.named_parameters()]


def _has_layers(part: Any) -> bool:
    return isinstance(part, dict) and any(name in part for name in _DEPTHS)


def _of_tower(settings: Settings) -> Settings:
    """Its first layer and its last, which may attend differently. DeepStack takes the second one's output."""
    depth = next(settings[name] for name in _DEPTHS if name in settings)
    small = _with_layers(settings, depth, sorted({0, depth - 1}))
    return small | {name: [min(1, depth - 1)] for name in small if name.endswith("indexes") and settings[name]}


def _narrower(settings: Settings, expert_axis: int) -> Settings:
    """Every token takes all the experts that are left, since rounding can tip a close choice between two."""
    small = dict(settings)
    chosen = next((small[name] for name in _CHOSEN if isinstance(small.get(name), int)), None)
    for name, value in small.items():
        if chosen and name in _EXPERTS + _CHOSEN and type(value) is int and value:
            small[name] = math.ceil(max(2, chosen) / expert_axis) * expert_axis
        elif name in _LIMITS and type(value) is int:
            small[name] = min(value, _LIMITS[name])
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            small[name] = _remainders(value) if isinstance(value, list) else value % VOCABULARY if value > 0 else value
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            small[name] = 0.0
    return small


def _with_layers(settings: Settings, depth: int, kept: Sequence[int]) -> Settings:
    small = dict(settings)
    for name, value in settings.items():
        if name in _DEPTHS and value == depth:
            small[name] = len(kept)
        elif name in ("first_k_dense_replace", "num_dense_layers") and value:
            small[name] = sum(number < value for number in kept)
        elif name == "num_kv_shared_layers" and value:
            small[name] = sum(number >= depth - value for number in kept)
        elif name == "per_layer_config" and value:
            small[name] = {kept.index(int(number)): own for number, own in value.items() if int(number) in kept}
        elif isinstance(value, list) and len(value) == depth and value != list(range(depth)):
            small[name] = [value[number] for number in kept]
        elif isinstance(value, list) and _OF_LAYERS.search(name):
            small[name] = [kept.index(number) for number in value if number in kept]
    return small


def noise(name: str, shape: Sequence[int]) -> Tensor:
    """Standard normal values that 16 bits hold. Each row is a shifted view of one draw, so they cost a copy."""
    strides = [1, 257, 8191, 16381, 32749][: len(shape)][::-1]
    count = 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    drawn = torch.randn(count, generator=torch.Generator().manual_seed(derive_seed(0, name)))
    return drawn.bfloat16().float().as_strided(tuple(shape), strides)


def _first_value(model: Any, name: str) -> Tensor:
    """Such that activations are of size 1, and attention and the next token are neither even nor certain."""
    empty, layer = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    if not empty.is_floating_point():
        return torch.zeros(empty.shape, dtype=empty.dtype)
    if empty.dim() < 2:
        mean = next((mean for pattern, mean in _MEANS.items() if re.search(pattern, name)), 1.0)
        return (mean + noise(name, empty.shape) / 16).bfloat16().float()
    inputs = math.prod(empty.shape[1:]) if empty.dim() > 3 else empty.shape[-1]
    # A tied table whose rows dominate the hidden state would predict each token to follow itself.
    size = math.sqrt(inputs) * float(getattr(layer, "embed_scale", 1))
    return noise(name, empty.shape) / 2 ** round(math.log2(size))
