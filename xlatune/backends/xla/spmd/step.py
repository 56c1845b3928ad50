"""The training step and the evaluation, as pure functions of named tensors: the layout's state and one pass's rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.backends.contract import Job, Update, moment_name
from xlatune.backends.xla.layers.remat import Layers
from xlatune.backends.xla.layers.repeats import find_repeats
from xlatune.backends.xla.lowering.ops import XlaOps
from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.lowering.rotary import rotating_by_matmul
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import FIRST_BAD_STEP, LOSS, Layout, Unit
from xlatune.backends.xla.spmd.sharding import BETWEEN_LAYERS, Sharding
from xlatune.config import SFTConfig
from xlatune.model.attention import Kernel
from xlatune.model.experts import STATIC, use_experts
from xlatune.model.language_model import Inputs, needing_grad
from xlatune.optim import Optimizer, Whole, clip_factor

METRICS = "/metrics"
NUMBERS = "/numbers"
DROPOUT_SEEDS = "/row_seeds"


class Step:
    def __init__(self, job: Job, config: SFTConfig, optimizer: Optimizer, sharding: Sharding, kernel: Kernel) -> None:
        self._config, self._optimizer, self._sharding = config, optimizer, sharding
        self._blueprint, self._ops = job.blueprint, XlaOps(kernel, sharding)
        self._model = job.blueprint.loss_model()
        use_experts(self._model, STATIC)
        self.accumulates = config.gradient_accumulation_steps > 1
        repeats = find_repeats(job.blueprint, job.train_shape) if config.scan_layers else None
        self.layout = Layout(job.blueprint, sharding.mesh, repeats, optimizer, self.accumulates)

    @property
    def functions(self) -> list[Callable[[Tensors], Tensors]]:
        """Those that make a training step. The first runs once for each pass."""
        return [self.accumulate, self.update] if self.accumulates else [self.train]

    def numbers(self, update: Update) -> Tensor:
        coefficients = self._optimizer.coefficients(update.step, update.learning_rate)
        return torch.tensor([1 / update.trained_tokens, update.step, *coefficients])

    def train(self, inputs: Tensors) -> Tensors:
        """A whole step of one pass."""
        loss, grads = self._gradients(inputs)
        return self._constrained(self._apply(inputs, loss, grads))

    def accumulate(self, inputs: Tensors) -> Tensors:
        """One pass of several."""
        loss, grads = self._gradients(inputs)
        sums = {unit.sum_name: inputs[unit.sum_name] + grad for unit, grad in grads.items()}
        return self._constrained(sums | {LOSS: inputs[LOSS] + loss})

    def update(self, inputs: Tensors) -> Tensors:
        """The end of a step of several passes."""
        grads = {unit: inputs[unit.sum_name] for unit in self.layout.trained}
        cleared = {name: torch.zeros_like(inputs[name]) for name in (LOSS, *(unit.sum_name for unit in grads))}
        return self._constrained(self._apply(inputs, inputs[LOSS][0], grads) | cleared)

    def evaluate(self, inputs: Tensors) -> Tensors:
        self._model.eval()
        with torch.no_grad(), self._forward(inputs) as (loss, _):
            return self._constrained({METRICS: loss.view(1)})

    def _gradients(self, inputs: Tensors) -> tuple[Tensor, dict[Unit, Tensor]]:
        self._model.train()
        with torch.enable_grad(), self._forward(inputs) as (loss, layers):
            loss = loss * inputs[NUMBERS][0]
            loss.backward()
        return loss.detach(), {
            unit: layers.grads[unit].float() if unit in layers.grads else torch.zeros_like(inputs[unit.first.name])
            for unit in self.layout.trained
        }

    @contextmanager
    def _forward(self, inputs: Tensors) -> Iterator[tuple[Tensor, Layers]]:
        """The model is as it was afterwards, so it holds on to nothing of the device's."""
        rewrites = Rewrites(self._sharding, inputs[DROPOUT_SEEDS], self.layout.styles)
        layers = Layers(
            self._blueprint,
            self.layout,
            self._sharding,
            rewrites,
            inputs,
            self._config.remat,
            self._model.routers,
        )
        with ExitStack() as undo:
            for name, (module, attribute, buffer) in self.layout.buffers.items():
                module._buffers[attribute] = inputs[name]
                undo.callback(module._buffers.update, {attribute: buffer})
            undo.enter_context(self._blueprint.base.get_input_embeddings().register_forward_hook(self._after_embedding))
            undo.enter_context(rotating_by_matmul(self._blueprint.base))
            undo.enter_context(rewrites.following_styles())
            undo.enter_context(layers.installed())
            with rewrites:
                loss = self._model(Inputs(*(inputs[f"/{name}"] for name in Inputs._fields)), self._ops)
            yield loss, layers

    def _after_embedding(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._sharding.constrain(needing_grad(output), BETWEEN_LAYERS)

    def _apply(self, inputs: Tensors, loss: Tensor, grads: dict[Unit, Tensor]) -> Tensors:
        _, step, *coefficients = inputs[NUMBERS].unbind()
        norm = torch.stack([(grad * grad).sum() for grad in grads.values()]).sum().sqrt()
        factor = clip_factor(norm, self._config.max_grad_norm)
        outputs = {}
        for unit, grad in grads.items():
            weight = unit.first
            names = {moment: moment_name(weight, moment) for moment in self._optimizer.moments(len(weight.shape))}
            moments = {moment: inputs[name] for moment, name in names.items()}
            outputs[weight.name], moments = self._optimizer.update(
                inputs[weight.name], grad * factor, moments, coefficients, weight.decays, Whole(weight.shape)
            )
            outputs |= {names[moment]: value for moment, value in moments.items()}
        earlier = inputs[FIRST_BAD_STEP][0]
        first_bad = torch.where((earlier > 0) | (loss + norm).isfinite(), earlier, step)
        return outputs | {FIRST_BAD_STEP: first_bad.view(1), METRICS: torch.stack([loss, norm, first_bad])}

    def _constrained(self, outputs: Tensors) -> Tensors:
        places = self.layout.places
        return {
            name: self._sharding.constrain(t, places[name].spec if name in places else {})
            for name, t in outputs.items()
        }
