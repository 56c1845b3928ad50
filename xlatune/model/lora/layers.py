"""LoRA and DoRA: peft's layers on a model that has no weights yet, and their first values."""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict
from torch import Tensor, nn
from torch.nn import functional as F

from xlatune.errors import UserError, first_line
from xlatune.model.lora.expert_targets import NO_DROPOUT, stacks_of
from xlatune.model.lora.new_tokens import LeanTokens
from xlatune.model.moe import experts
from xlatune.patches.peft_private import DoraLinearLayer, LoraLayer, ParamWrapper, TrainableTokensLayer
from xlatune.patches.torch_private import parameters_of
from xlatune.utils.seeds import derive_seed

_ADAPTER_WRAPPING = re.compile(
    r"^base_model\.model\.|\.(token_adapter|base_layer|original_module|modules_to_save\.default)(?=\.)"
)


def only_looks_linear(module: nn.Module) -> bool:
    """Some routers and grouped matmuls are subclasses of Linear whose output no adapter's can be added to."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    try:
        return bool(module(module.weight.new_zeros(2, module.in_features)).shape != (2, module.out_features))
    except NotImplementedError:  # an operation that needs values, so the layer is taken for what its class says
        return False
    except (AttributeError, IndexError, RuntimeError):
        return True


def add_adapter(model: Any, settings: Any, revision: str | None) -> Any:
    try:
        # peft's low_cpu_mem_usage would untie the layers that it has just tied.
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            warnings.filterwarnings("ignore", ".*`base_model_name_or_path` was renamed")  # the run writes its own
            warnings.filterwarnings("ignore", "`lora_bias=True` was passed")  # our export merges more than peft's
            adapted = get_peft_model(model, settings, revision=revision)
    except (ValueError, TypeError, re.error) as error:
        if settings.target_parameters and (settings.lora_dropout or settings.use_dora) and stacks_of(model):
            raise UserError(f"Cannot add the adapter: {NO_DROPOUT}") from None
        tower = " A vision tower's layers need train_vision_tower." * hasattr(model.config, "vision_config")
        raise UserError(f"Cannot add the adapter: {first_line(error)} Check lora_target_modules.{tower}") from None
    for path, module in model.named_modules():
        if isinstance(module, LoraLayer) and only_looks_linear(module.get_base_layer()):
            raise UserError(f"{path} is not a plain linear layer, and takes no adapter. Check lora_target_modules.")
        if type(module) is DoraLinearLayer:
            module.__class__ = LeanDora
        elif type(module) is ParamWrapper:
            module.__class__ = LeanParameter
            module.is_thin = experts.take_adapter(module.get_base_layer(), module.parameter_name, module)
        elif type(module) is TrainableTokensLayer:
            module.__class__ = LeanTokens
            module.trainable_tokens_original.clear()  # only for unmerging, and made of weights not yet loaded
    return adapted


def untie_lora(settings: Any) -> bool:
    """Whether peft tied the output layer's LoRA to the embedding's. If so, `settings` now name both by themselves.

    It does that with two parameters over one memory, which sharding parts.
    """
    tied, targets = getattr(settings, "target_modules_to_tie", None), settings.target_modules
    if tied:
        is_pattern = isinstance(targets, str)
        settings.target_modules = "|".join([targets, *map(re.escape, tied)]) if is_pattern else {*targets, *tied}
        settings.ensure_weight_tying = False
    return bool(tied)


def is_named(path: str, names: Iterable[str]) -> bool:
    return any(path == name or path.endswith(f".{name}") for name in names)


def saved_names(model: Any) -> dict[int, list[str]]:
    """The keys of each trained parameter, by its id, in the file that peft loads."""
    names: dict[int, list[str]] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, parameter in get_peft_model_state_dict(model, parameters, save_embedding_layers=False).items():
        names.setdefault(id(parameter), []).append(key)
    return names


def first_value(model: Any, name: str, seed: int, base_weight: Callable[[nn.Module], Tensor]) -> Tensor:
    """peft's initial value for an adapter's tensor, drawn from the seed and the name alone."""
    path, kind = re.fullmatch(r"(.*)\.(lora_\w+)\.default(?:\.weight|\.bias)?", name).groups()  # type: ignore[union-attr]
    shape = model.get_parameter(name).shape
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if kind == "lora_A" and model.peft_config["default"].init_lora_weights == "gaussian":
        return torch.randn(shape, generator=generator) / shape[0]
    if kind == "lora_A":
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if kind == "lora_embedding_B":
        return torch.randn(shape, generator=generator)
    if kind == "lora_magnitude_vector":
        layer: Any = model.get_submodule(path)
        inputs = 0 if layer.lora_magnitude_vector["default"].fan_in_fan_out else 1
        return torch.linalg.vector_norm(base_weight(layer.get_base_layer()), dim=inputs, dtype=torch.float32)
    return torch.zeros(shape)


class LeanParameter(ParamWrapper):
    """peft's adapter on a bare weight, such as a layer's experts, without torch's untraceable parametrize."""

    is_thin = False  # the experts apply its factors themselves, and no weight is changed

    def factors(self) -> tuple[Tensor, Tensor]:
        """[experts, rank, inputs], and [experts, rank, outputs] with the scale in it."""
        first, second = self.lora_A["default"].weight, self.lora_B["default"].weight * self.scaling["default"]
        return first.unflatten(0, (self.num_experts, -1)), second.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_thin:
            return self.base_layer(*args, **kwargs)
        own = parameters_of(self.get_base_layer())
        weight = own[self.parameter_name]
        own[self.parameter_name] = weight + self.get_delta_weight("default")
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            own[self.parameter_name] = weight


class LeanDora(DoraLinearLayer):
    """peft's DoRA without its identity matrix of the input's width, or the matmul B·A.

    |W + sBA|² = |W|² + 2s<WAᵀ, B> + s²<B(AAᵀ), B> row by row, which needs only rank-sized matmuls.
    """

    def forward(
        self, x: Tensor, *, lora_A: Any, lora_B: Any, scaling: float, base_layer: Any, base_result: Any = None, **_: Any
    ) -> Tensor:
        weight = base_layer.weight.T if self.fan_in_fan_out else base_layer.weight
        with torch.no_grad():
            a, b = lora_A.weight, lora_B.weight.float()
            mixed = 2 * (weight @ a.T).float() + scaling * b @ (a @ a.T).float()
            norm = (weight.float().square().sum(1) + scaling * (mixed * b).sum(1)).sqrt()
        if base_result is None:
            base_result = F.linear(x, weight)
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias
        ratio = self.weight.float() / norm
        return (ratio - 1).to(x.dtype) * base_result + (ratio * scaling).to(x.dtype) * lora_B(lora_A(x))


def plain_name(path: str) -> str:
    """A tensor's name in the model without its adapter."""
    return _ADAPTER_WRAPPING.sub("", path)
