"""A model without weights, and where each weight will come from."""

import copy
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.model import heads
from xlatune.model.attention import packed as attention
from xlatune.model.checks.capabilities import capabilities_of
from xlatune.model.forward import Capabilities, LanguageModel
from xlatune.model.loading import low_bit
from xlatune.model.loading.empty import empty_model, find_layers, other_parts
from xlatune.model.loading.files import ModelFiles
from xlatune.model.loading.pretrained import PretrainedTensors
from xlatune.model.loading.unused import check_unused, differing_twin
from xlatune.model.lora import biases, targets
from xlatune.model.lora import layers as lora_layers
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.model.lora.layers import plain_name
from xlatune.model.lora.new_tokens import NewTokens
from xlatune.model.lora.qlora import FourBitLayers
from xlatune.model.lora.targets import lora_settings
from xlatune.model.moe import experts
from xlatune.model.moe.grouped_matmul import ByExpert
from xlatune.model.quantization import four_bit
from xlatune.model.teacher_head import TeacherHead
from xlatune.model.vision import attention as tower_attention
from xlatune.model.vision.forward import tower_of
from xlatune.model.vision.training import frozen_parts, projector_layers
from xlatune.model.weights import Weight, list_weights, paths_by_parameter
from xlatune.patches.peft_private import LoraLayer
from xlatune.patches.torch_private import buffers_of
from xlatune.utils.console import warn

_COPY_OF_WHOLE = re.compile(r"\.(original_module|modules_to_save)\.")  # peft may save a whole layer three times


def model_fingerprint(files: ModelFiles, stored: PretrainedTensors) -> str:
    """Of the base model's content, wherever it lies and however it is split into files."""
    ignored = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
    config = {name: value for name, value in files.raw_config().items() if name not in ignored}
    return xxhash.xxh3_128_hexdigest(json.dumps([config, stored.fingerprint()], sort_keys=True).encode())


class MetaModel:
    def __init__(
        self,
        config: RunConfig,
        files: ModelFiles,
        dtype: torch.dtype,
        new_tokens: NewTokens | None = None,
        given: InitialAdapter | None = None,
        four_bit_layer: type[four_bit.FourBitLinear] | None = four_bit.FourBitLinear,
        layers: bytes | None = None,
        rounds_experts: bool = True,
        is_new_run: bool = False,
        is_frozen: bool = False,
    ) -> None:
        """`layers` is a checkpoint's adapter_config.json, which then decides what the adapter covers.

        `rounds_experts` is whether load_in_4bit reaches the experts, as it does not in a run that began without.
        `is_new_run` is whether the model is about to take its first step, and not one that a stored run has.
        `is_frozen` is for a whole model that only answers: it has no adapter, and no weight needs an fp32 copy.
        """
        self.files, self.dtype, self.seed = files, dtype, config.seed
        self._noise_alpha = config.neftune_noise_alpha
        self.new_tokens = new_tokens or NewTokens()
        self.base = self.build_plain()  # the transformers model; an adapter's layers are put inside it
        self.token_layers = targets.token_layers(self.base)
        # Files hold a tied tensor under one of its names, and an adapter may split it into copies.
        tied = (self.base, *([empty_model(files.without_head(), dtype)] if files.head else []))
        self._ties = {name: names for one in tied for names in paths_by_parameter(one).values() for name in names}
        self.published_form = low_bit.form_of(files.raw_config(), files.name)
        self.is_published_in_4bit = self.published_form == low_bit.BITSANDBYTES
        self.capabilities = capabilities_of(files)
        if files.head:
            self.capabilities = self.capabilities._replace(why_whole_logits=None)
        self.why_unpacked = self.capabilities.why_unpacked
        self.towers, vision = other_parts(self.base), self.capabilities.vision
        self.idle = frozen_parts(self.towers, vision, config) if vision else self.towers  # parts that do not learn
        self.router_weight = _router_weight(config, self.base, self.capabilities)
        if not self.why_unpacked:
            self.base.set_attn_implementation(attention.NAME)
        if vision:
            tower_attention.use_in(tower_of(self.base))
            for path in self.idle:
                self.base.get_submodule(path).requires_grad_(False)
        self.model, self.is_adapter = self.base, config.use_peft and not is_frozen
        if is_frozen:
            self.base.requires_grad_(False)
        self.initial_adapter = given or (
            InitialAdapter.load(config.adapter_name_or_path) if config.adapter_name_or_path else None
        )
        if self.initial_adapter and files.head:
            self.initial_adapter = self.initial_adapter.for_head(files.head.labels)
        self.initial_adapter = self.initial_adapter and self.initial_adapter.for_model(self.base, files)
        self._has_begun = layers is not None if self.is_adapter else not is_new_run
        if self.is_adapter:
            settings = _saved_settings(layers) if layers else self._new_settings(config)
            settings.task_type = "SEQ_CLS" if files.head else settings.task_type
            self.model = lora_layers.add_adapter(self.base, settings, config.model_revision)
            if lora_layers.untie_lora(self.model.peft_config["default"]):
                self._object(
                    "xlatune cannot honour ensure_weight_tying for LoRA on the embedding, and trains the output "
                    "layer's apart from it.",
                    f"Set it to false, with {' and '.join(self.token_layers)} in target_modules.",
                )
        if config.disable_dropout:
            _disable_dropout(self.model)
        self._four_bit = FourBitLayers(config, files, dtype, lambda: self.pretrained, self._stored)
        self.is_four_bit = config.load_in_4bit or self.is_published_in_4bit
        if self.is_four_bit:
            self._four_bit.convert_linears(self.model, four_bit_layer)
        self.rounds_experts = rounds_experts and config.load_in_4bit and not self.is_published_in_4bit
        if (self.is_adapter or is_frozen) and four_bit_layer:
            self._four_bit.convert_experts(self.model, four_bit_layer, self.rounds_experts)
        experts.use_kernel(self.base, experts.sorting(ByExpert))
        self.layers = find_layers(self.base)
        self.tower_layers = find_layers(tower_of(self.base)) if vision else []
        self.blocks = self.layers + self.tower_layers  # the units of sharding and of activation checkpointing
        self.weights = list_weights(self.model, self.is_adapter, self.idle, dtype)
        self.teacher_head: TeacherHead | None = None
        self.trained = [weight for weight in self.weights if weight.trained]
        if self.initial_adapter and not files.config_only:
            self._check_initial_adapter(self.initial_adapter)

    def _new_settings(self, config: RunConfig) -> Any:
        given = self.initial_adapter
        if given:
            given.check_settings()
            rows = given.config.trainable_token_indices or []
            has_them = all(
                set(self.new_tokens.ids) <= set(own) for own in (rows.values() if isinstance(rows, dict) else [rows])
            )
            if not (has_them or given.is_new):
                raise UserError(
                    "The chat template needs new tokens, which a trained adapter cannot be given. Merge the adapter "
                    "and train on that, or set chat_template_path to a template that needs none."
                )
        settings = copy.deepcopy(given.config) if given else lora_settings(self.base, config)
        if self.files.head:
            settings.modules_to_save = list(dict.fromkeys([*(settings.modules_to_save or ()), heads.HEAD]))
        if not given or given.is_new:
            left_out = list(self.idle)
            if (vision := self.capabilities.vision) and config.train_projector:
                settings.modules_to_save = [*(settings.modules_to_save or ()), *projector_layers(self.base, vision)]
                left_out += vision.projector
            has_experts = config.lora_experts_r != 0 and not (given and given.tensors)  # a PeftModel has its layers
            targets.complete(settings, self.base, left_out, is_own=not given, has_experts=has_experts)
        if not given and config.lora_experts_r is not None:
            targets.rank_experts(settings, self.base, config.lora_experts_r)
        targets.cover_tokens(settings, self.base, self.new_tokens.trained, not given or given.is_new)
        return settings

    def _object(self, fault: str, remedy: str) -> None:
        """A run that has begun goes on as it began."""
        if not self._has_begun:
            raise UserError(f"{fault} {remedy}")
        warn(f"{fault} This run began so, and keeps to it.")

    def _check_initial_adapter(self, given: InitialAdapter) -> None:
        """peft also saves frozen embeddings with an adapter. They may be left if they are the base model's."""
        if given.config.lora_bias and biases.with_room(self.base, self.build_plain) is None:
            warn(biases.NO_ROOM)
        taken = {name for weight in self.trained for name in (weight.name, *weight.aliases)}
        for name in [] if given.is_new else sorted(given.tensors.keys() - taken):
            if _COPY_OF_WHOLE.sub(".", name) in taken:
                continue
            own = next((t for t in self._ties.get(plain_name(name), [plain_name(name)]) if t in self.pretrained), None)
            if own is None or not _is_same(given.tensors[name], self.pretrained.read(own)):
                return self._object(
                    f"The given adapter holds {name}, which is neither trained under its adapter_config.json "
                    "nor the base model's own, and so goes unused.",
                    "Check that it was made for this model. If so, merge it with peft, and train on that.",
                )

    def build_plain(self, **changes: Any) -> Any:
        """An empty model with no adapter. `changes` are to its config."""
        return empty_model(self.files, self.dtype, max(self.new_tokens.ids, default=-1) + 1, **changes)

    def language_model(self) -> LanguageModel:
        head = set(self.base.get_output_embeddings().modules())
        slots = ([slot for slot in weight.slots if slot[0] in head] for weight in self.trained)
        in_head = [found[0] for found in slots if found]
        return LanguageModel(
            self.base, self.capabilities, in_head, self.router_weight, self._noise_alpha, self.teacher_head
        )

    def add_teacher_head(self, head: TeacherHead) -> None:
        """Before it is loaded. No file of the result gets it."""
        self.teacher_head, self.weights = head, [*self.weights, *head.weights(self.dtype)]

    def fingerprint(self) -> str:
        return model_fingerprint(self.files, self.pretrained)

    @cached_property
    def expert_weights(self) -> list[Weight]:
        """Those of the sparse experts, and of their adapters."""
        parts = [
            part
            for module in experts.expert_modules(self.base)
            for part in (module, *getattr(module, "xlatune_adapters", {}).values())
        ]
        inside = {module for part in parts for module in part.modules()}
        return [weight for weight in self.weights if weight.slots[0][0] in inside]

    @property
    def adapts_experts(self) -> bool:
        """With a rank that the settings choose."""
        return self.is_adapter and not self.initial_adapter and any(weight.trained for weight in self.expert_weights)

    @cached_property
    def pretrained(self) -> PretrainedTensors:
        # The names are those of a model with no adapter in it.
        plain, source = self.build_plain() if self.is_adapter or self.is_four_bit else self.base, self.files.name
        stored = self.files.tensors(plain)
        check_unused(stored, plain, source, self.is_published_in_4bit)
        if twins := differing_twin(stored, plain):
            fault = f"{twins[1]} of {source} goes unused: its config.json ties it to {twins[0]}, which differs."
            self._object(fault, "Set tie_word_embeddings to false there.")  # transformers would untie the two
        return stored

    def read(self, weight: Weight) -> Tensor:
        """The weight's first value, on the CPU and in any type. Cut it before casting it: it may be a mapped file."""
        if self.teacher_head and weight.slots[0][0] is self.teacher_head:
            return self.teacher_head.read(weight.slots[0][1])
        adapter = self.initial_adapter
        given = adapter.find((weight.name, *weight.aliases)) if adapter and weight.trained else None
        if given is not None and given.shape == weight.shape:
            return given
        if self.files.head and plain_name(weight.paths[0]) == heads.HEAD_WEIGHT:
            return self._first_head(weight.shape, self.files.head.labels)
        if ".trainable_tokens_delta." in weight.paths[0]:
            return self._token_rows(weight, given)
        if self.initial_adapter and weight.trained and not self.initial_adapter.is_new:
            raise _missing(weight)
        if ".lora_" in weight.paths[0]:
            return lora_layers.first_value(self.model, weight.paths[0], self.seed, self.weight_of)
        layer, attribute = weight.slots[0]
        if isinstance(layer, four_bit.FourBit) and weight.is_packed:
            return getattr(layer.arranged(self._codes_of(layer)), attribute)
        return self._stored(weight.paths, weight.shape)

    def _first_head(self, shape: tuple[int, ...], labels: Sequence[str]) -> Tensor:
        """The model's own, if it has one for these labels. A new one is 0, so it sends no noise into the model."""
        if heads.HEAD_WEIGHT in self.pretrained:
            stored = self.pretrained.read(heads.HEAD_WEIGHT)
            if rows := heads.rows_for(labels, self.files.raw_config(), len(stored)):
                self.files.check_shape(heads.HEAD_WEIGHT, tuple(stored.shape), shape)
                return stored[rows]
        return torch.zeros(shape)

    def _token_rows(self, weight: Weight, given: Tensor | None) -> Tensor:
        """A given adapter's own tokens come first."""
        layer = self.model.get_submodule(weight.paths[0].partition(".trainable_tokens_delta.")[0])
        tokens, known = layer.token_indices["default"], 0 if given is None else len(given)
        rows = self.weight_of(layer.base_layer)[tokens[known:]]
        is_trained = self.initial_adapter and not self.initial_adapter.is_new
        if is_trained and not set(tokens[known:]) <= set(self.new_tokens.trained):
            raise _missing(weight)
        if given is not None and (known > len(tokens) or given.shape[1:] != rows.shape[1:]):
            raise _missing(weight)
        return rows if given is None else torch.cat([given.float(), rows.float()])

    def _stored(self, paths: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        names = [tied for path in paths for tied in self._ties[plain_name(path)]]
        name = next((name for name in names if name in self.pretrained), None)
        if name is None:
            raise UserError(f"The files of {self.files.name} lack the tensor {names[0]}. Is config.json theirs?")
        tensor = self.pretrained.read(name)
        if self.new_tokens.ids and name.rpartition(".")[0] in self.token_layers and len(tensor) <= shape[0]:
            tensor = self.new_tokens.grow(tensor, shape[0], self.seed, name)
        self.files.check_shape(name, tuple(tensor.shape), shape)
        return tensor

    def _owning(self, layer: nn.Module, attribute: str) -> Weight:
        return next(weight for weight in self.weights if (layer, attribute) in weight.slots)

    def _codes_of(self, layer: four_bit.FourBit) -> four_bit.Codes:
        return self._four_bit.codes_of(layer, self._owning(layer, "codes").paths[0].removesuffix(".codes"))

    def weight_of(self, layer: nn.Module) -> Tensor:
        """A frozen layer's weight, on the CPU, with the values that it computes with."""
        if isinstance(layer, four_bit.FourBit):
            weight = layer.expand(*self._codes_of(layer), self.dtype)
            return weight.mT if layer.is_transposed else weight
        return self.read(self._owning(layer, "weight")).to(self.dtype)

    def move_buffers(self, device: torch.device) -> None:
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                buffers_of(module)[name] = buffer.to(device)

    def load_buffers(self) -> dict[str, Tensor]:
        """Fill the buffers that the model's files hold. Returns those."""
        kept = self.model.state_dict().keys()
        loaded = {}
        for path, buffer in self.model.named_buffers():
            name = plain_name(path)
            if path in kept and name in self.pretrained:
                loaded[name] = buffer.copy_(self.pretrained.read(name))
        return loaded

    def carried(self) -> dict[str, Tensor]:
        """Frozen tensors that the result's files must hold, by their keys there.

        New rows can only be saved by themselves where a layer has no LoRA. Elsewhere peft saves the whole layer.
        """
        if not self.is_adapter:
            frozen = (one for one in self.weights if not (one.trained or one.slots[0][0] is self.teacher_head))
            return self.load_buffers() | {one.name: self.read(one).clone() for one in frozen}
        if not (self.new_tokens.ids or self.new_tokens.added):
            return {}
        layers = {path: self.base.get_submodule(path) for path in self.token_layers}
        return {
            f"base_model.model.{path}.base_layer.weight": self.weight_of(layer.get_base_layer()).clone()
            for path, layer in layers.items()
            if isinstance(layer, LoraLayer)
        }


def _disable_dropout(model: nn.Module) -> None:
    """In the layers alone. The configs that are saved keep their rates."""
    for module in model.modules():
        names = ["p"] if isinstance(module, nn.Dropout) else [name for name in vars(module) if "drop" in name]
        for name in names:
            if isinstance(getattr(module, name), float):
                setattr(module, name, 0.0)


def _saved_settings(content: bytes) -> Any:
    saved = InitialAdapter.of_config(content)
    saved.check_settings(has_begun=True)
    return saved.config


def _missing(weight: Weight) -> UserError:
    return UserError(f"The given adapter has no {weight.name} of the shape {weight.shape}. Was it made for this model?")


def _is_same(one: Tensor, other: Tensor) -> bool:
    """But for rounding, since either may have been saved in 16 bits."""
    parts = zip(one.flatten().split(2**22), other.flatten().split(2**22), strict=False)
    return one.shape == other.shape and all(torch.allclose(a.float(), b.float(), 0.01, 1e-6) for a, b in parts)


def _router_weight(config: RunConfig, model: Any, capabilities: Capabilities) -> float:
    asked = config.router_aux_loss_coef
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) if asked is None else asked
    if asked and capabilities.why_no_router_loss:
        raise UserError(f"router_aux_loss_coef is set, but there is no router loss: {capabilities.why_no_router_loss}.")
    return 0.0 if capabilities.why_no_router_loss else weight or 0.0
