"""The memory that a run takes on one device, by arithmetic alone.

The counts of live tensors are fitted to the TPU compiler's peaks in `benchmarks/plan.py`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from xlatune.config.groups import Remat
from xlatune.data.batches import BatchShape
from xlatune.distributed.mesh import Mesh
from xlatune.model.blueprint import Blueprint, Weight
from xlatune.model.linears import linear_layers, saved_linear_layers, sides
from xlatune.model.loss import LossOps
from xlatune.optim import Optimizer


class MicroBatchPlan(NamedTuple):
    """How a step is taken. It does not change the result."""

    batch_size: int  # on a device in one micro-batch
    micro_batches: int
    remat: Remat


class Estimate(NamedTuple):
    """Bytes."""

    frozen_weights: int
    trained_weights: int
    optimizer: int
    gradients: int
    kept_activations: int
    working: int  # for one layer or for the loss, whichever takes more

    @property
    def total(self) -> int:
        return sum(self)


def moment_bytes(weight: Weight, optimizer: Optimizer) -> int:
    moments = optimizer.moments(len(weight.shape)).values()
    return sum(4 * math.prod(weight.shape[dim] for dim in dims) for dims in moments)


@dataclass(frozen=True)
class Estimator:
    blueprint: Blueprint
    optimizer: Optimizer
    mesh: Mesh
    shape: BatchShape
    holds_scores: bool  # as plain attention does
    is_one_graph: bool = True  # else each operation keeps what its gradient needs

    def __call__(self, plan: MicroBatchPlan) -> Estimate:
        blueprint, shards = self.blueprint, self.mesh.copy_size
        trained = sum(weight.nbytes for weight in blueprint.trained)
        fresh = trained * blueprint.dtype.itemsize // 4 if self.is_one_graph else trained
        return Estimate(
            sum(weight.nbytes for weight in blueprint.weights if not weight.trained) // shards,
            trained // shards,
            sum(moment_bytes(weight, self.optimizer) for weight in blueprint.trained) // shards,
            (fresh + trained * (plan.micro_batches > 1 and self.is_one_graph)) // shards,
            sum(self._kept(layer, plan) for layer in blueprint.layers),
            max(self._for_loss(plan), *(self._for_layer(layer, plan) for layer in blueprint.layers[-2:])),
        )

    def _activations(self, plan: MicroBatchPlan, width: float) -> int:
        tokens = plan.batch_size * self.shape.length / self.mesh.context
        return int(tokens * width * self.blueprint.dtype.itemsize / self.mesh.tensor)

    @property
    def _hidden(self) -> int:
        return self.blueprint.base.get_input_embeddings().weight.shape[-1]

    def _kept(self, layer: nn.Module, plan: MicroBatchPlan) -> int:
        kept = [sides(module) for module in saved_linear_layers(layer, plan.remat)]
        if not self.is_one_graph:
            inside = sum(2 * outputs + inputs for outputs, inputs in kept) + 4 * self._hidden * bool(kept)
            experts = self._experts_width(layer) * (plan.remat is False)
            return self._activations(plan, self._hidden + inside + 2 * experts) + self._scores(plan) * bool(kept)
        # Attention's output is kept too. With nothing recomputed, that makes up for the last matmul, which is not.
        attention = self._hidden * (plan.remat == "mlp" and bool(kept))
        return self._activations(plan, self._hidden + attention + sum(outputs for outputs, _ in kept))

    def _experts_width(self, layer: nn.Module) -> int:
        return sum(
            math.prod(weight.shape[:2])
            for weight in layer.parameters()
            if weight.dim() == 3 and weight.is_floating_point()
        )

    def _scores(self, plan: MicroBatchPlan) -> int:
        counts = [heads.queries for heads in self.blueprint.capabilities.heads]
        heads = max(counts, default=self._hidden // 64) * self.holds_scores
        return 6 * plan.batch_size * heads * self.shape.length**2 // (self.mesh.context * self.mesh.tensor)

    def _for_layer(self, layer: nn.Module, plan: MicroBatchPlan) -> int:
        shapes = [sides(module) for module in linear_layers(layer)]
        count = sum(map(math.prod, shapes)) + sum(
            w.numel() for w in layer.parameters() if w.dim() == 3 and w.is_floating_point()
        )
        is_copied = self.mesh.fsdp * self.mesh.context > 1 or self.blueprint.is_four_bit or self.is_one_graph
        copies = is_copied * (1 if self.blueprint.is_adapter else 2)  # the second is their gradient
        weights = copies * count * self.blueprint.dtype.itemsize // self.mesh.tensor
        width = sum(outputs for outputs, _ in shapes) + self._experts_width(layer)
        return weights + self._activations(plan, 2.5 * width) + self._scores(plan)

    def _for_loss(self, plan: MicroBatchPlan) -> int:
        head = self.blueprint.base.get_output_embeddings()
        vocabulary, hidden = sides(head)
        is_trained = any(parameter.requires_grad for parameter in head.parameters())
        size = self.blueprint.dtype.itemsize
        weights = vocabulary * hidden * (size * (self.mesh.fsdp * self.mesh.context > 1) + size * is_trained)
        logits = min(LossOps.chunk_logits, plan.batch_size * self.shape.targets * vocabulary) * (size + 4)
        if self.blueprint.capabilities.why_whole_logits:
            logits += 4 * plan.batch_size * self.shape.length * vocabulary * size // self.mesh.context
        return (weights + logits) // self.mesh.tensor + self._activations(plan, 4 * hidden)
