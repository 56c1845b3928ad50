"""The small model in plain transformers and peft: in fp32, and on one example at a time."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F

from xlatune.model.forward import plain_arguments
from xlatune.model.loading.empty import empty_model
from xlatune.model.lora.layers import plain_name
from xlatune.model.meta_model import MetaModel
from xlatune.model.quantization import four_bit
from xlatune.model.vision.forward import tower_of
from xlatune.model.weights import paths_by_parameter
from xlatune.patches import transformers_private
from xlatune.patches.torch_private import operations_by, parameters_of
from xlatune.training.step_check.case import Case, TrainedValues
from xlatune.training.step_check.results import Results, sketch


class HostModel:
    def __init__(self, meta_model: MetaModel) -> None:
        self._router_weight, self._trained = meta_model.router_weight, meta_model.trained
        self._plain = self._model = _with_weights(meta_model)
        if meta_model.is_adapter:
            self._model = get_peft_model(self._plain, copy.deepcopy(meta_model.model.peft_config["default"]))
        self._model.requires_grad_(False).eval()
        values = TrainedValues(meta_model)
        for weight in meta_model.trained:
            self._model.get_parameter(weight.paths[0]).copy_(values[weight.name]).requires_grad_()

    @torch.enable_grad()
    def results(self, case: Case) -> Results:
        total = 0.0
        for (_, trained), inputs in zip(case.examples, case.inputs, strict=True):
            routed = {"output_router_logits": True} if self._router_weight else {}
            output = self._model(**plain_arguments(self._plain, inputs["input_ids"]) | inputs | routed)
            counted = torch.from_numpy(trained[1:])
            loss = F.cross_entropy(output.logits[0, :-1][counted].float(), inputs["input_ids"][0, 1:][counted])
            loss = loss + self._router_weight * output.aux_loss if routed else loss
            loss = loss * counted.sum() / case.trained_tokens
            loss.backward()
            total += loss.item()
        gradients = {}
        for weight in self._trained:
            parameter = self._model.get_parameter(weight.paths[0])
            gradient, parameter.grad = torch.zeros(weight.shape) if parameter.grad is None else parameter.grad, None
            gradients[weight.name] = sketch(weight.shape, (slice(None),) * len(weight.shape), gradient).tolist()
        return Results(total, gradients)

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """Meanwhile each layer's output and attention's scores are rounded to bf16, and so are their gradients."""
        softmax = F.softmax
        with ExitStack() as undo:
            undo.enter_context(
                operations_by({"nn.functional.softmax": lambda x, *rest, **named: softmax(_rounded(x), *rest, **named)})
            )
            for layer in self._model.modules():
                undo.enter_context(layer.register_forward_hook(lambda layer, args, output: _rounded(output)))
            yield

    @torch.no_grad()
    def shortfall(self, prompt: Sequence[int], answer: Sequence[int]) -> float:
        """The most that an answer's token is below the most likely one, in standard deviations of the logits."""
        tokens = torch.tensor([[*prompt, *answer]])
        logits = self._model(**plain_arguments(self._plain, tokens)).logits[0, len(prompt) - 1 : -1].float()
        chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
        return float(((logits.amax(1) - chosen) / logits.std(1)).max())


def _rounded(value: Any) -> Any:
    return value.bfloat16().float() if getattr(value, "dtype", None) == torch.float32 else value


def _with_weights(meta_model: MetaModel) -> Any:
    """A 4-bit layer has the values that it computes with."""
    model, rounded = empty_model(meta_model.files, torch.float32), dict[str, nn.Module]()
    for path, layer in meta_model.model.named_modules():
        if isinstance(layer, four_bit.FourBit):
            name = plain_name(f"{path}.weight")
            rounded[name.removesuffix(".weight") if isinstance(layer, four_bit.FourBitStack) else name] = layer
    for paths in paths_by_parameter(model).values():
        value: Tensor = meta_model.weight_of(rounded[paths[0]]) if paths[0] in rounded else _stored(meta_model, paths)
        parameter = nn.Parameter((value.float() if value.is_floating_point() else value).contiguous(), False)
        for path in paths:
            owner, _, attribute = path.rpartition(".")
            parameters_of(model.get_submodule(owner))[attribute] = parameter
    for module in model.modules():
        if hasattr(module, "has_gate"):
            transformers_private.set_experts_implementation(module.config, "eager")
    if meta_model.capabilities.vision:
        tower_of(model).set_attn_implementation("sdpa")  # eager attention would hold gigabytes of scores
    return model


def _stored(meta_model: MetaModel, paths: Sequence[str]) -> Tensor:
    return meta_model.pretrained.read(next(path for path in paths if path in meta_model.pretrained))
