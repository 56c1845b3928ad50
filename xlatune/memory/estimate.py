"""The memory that a run takes on one device, by arithmetic alone.

The counts of live tensors are fitted to the TPU compiler's peaks in `benchmarks/plan.py`. Those of
sparse experts and of recurrences are counted from the code. `benchmarks/memory.py` checks the eager step's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from xlatune.config.groups import Remat
from xlatune.data.collate import BatchShape
from xlatune.distributed.mesh import Mesh
from xlatune.model.activation_checkpointing import linear_layers, saved_linear_layers, sides
from xlatune.model.linear_attention.recurrence import TpuRecurrence
from xlatune.model.loss import LossOps
from xlatune.model.meta_model import MetaModel
from xlatune.model.moe.experts import ROUND_ROOM, Mixture, expert_modules
from xlatune.model.weights import Weight
from xlatune.optim import Optimizer


class MicroBatchPlan(NamedTuple):
    """How a step is taken. It does not change the result."""

    batch_size: int  # on a device in one micro-batch
    micro_batches: int
    remat: Remat
    whole_base: bool = False  # each device holds all the frozen weights, and so gathers none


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
    meta_model: MetaModel
    optimizer: Optimizer
    mesh: Mesh
    shape: BatchShape
    holds_scores: bool  # as plain attention does
    is_one_graph: bool = True  # else each operation keeps what its gradient needs
    sorts_all_tokens: bool = False  # each device has the rows of all, for a mixture
    keeps_first_weights: bool = False  # beside the trained ones
    cache: int = 0  # bytes, that sampling could use between two steps

    def __call__(self, plan: MicroBatchPlan) -> Estimate:
        meta_model, shards = self.meta_model, self.mesh.copy_size
        trained = sum(weight.nbytes for weight in meta_model.trained)
        fresh = trained * meta_model.dtype.itemsize // 4 if self.is_one_graph else trained
        kept, for_tower = self._for_images(plan)
        kept += sum(self._kept(layer, plan) for layer in meta_model.layers)
        # A cache can shrink, but sampling would lose more by that than training gains by weights that are unsharded.
        for_cache = (self.cache - kept) * plan.whole_base
        layers = (self._for_layer(layer, plan) for layer in meta_model.layers[-4:])
        frozen = sum(weight.nbytes for weight in meta_model.weights if not weight.trained)
        return Estimate(
            frozen // (1 if plan.whole_base else shards) + trained // shards * self.keeps_first_weights,
            trained // shards,
            sum(moment_bytes(weight, self.optimizer) for weight in meta_model.trained) // shards,
            (fresh + trained * (plan.micro_batches > 1 and self.is_one_graph)) // shards,
            kept,
            max(self._for_loss(plan), for_tower, for_cache, *layers),
        )

    @property
    def allows_whole_base(self) -> bool:
        """The tensor and expert axes compute on their shards."""
        is_only_gathered = self.mesh.copy_size > 1 and self.mesh.tensor == self.mesh.expert == 1
        return self.meta_model.is_adapter and self.is_one_graph and is_only_gathered

    def _activations(self, plan: MicroBatchPlan, width: float) -> int:
        tokens = plan.batch_size * self.shape.length / self.mesh.context
        return int(tokens * width * self.meta_model.dtype.itemsize / self.mesh.tensor)

    @property
    def _hidden(self) -> int:
        return self.meta_model.base.get_input_embeddings().weight.shape[-1]

    def _kept(self, layer: nn.Module, plan: MicroBatchPlan) -> int:
        kept = [sides(module) for module in saved_linear_layers(layer, plan.remat)]
        if not self.is_one_graph:
            inside = sum(2 * outputs + inputs for outputs, inputs in kept) + 4 * self._hidden * bool(kept)
            inside += 2 * (self._dense_width(layer) + self._rows_width(layer)) * (plan.remat is False)
            mixing = self._scores(plan) + self._recurrence(layer, plan)
            return self._activations(plan, self._hidden + inside) + mixing * bool(kept)
        # Attention's output is kept too. With nothing recomputed, that makes up for the last matmul, which is not.
        attention = self._hidden * (plan.remat == "mlp" and bool(kept))
        return self._activations(plan, self._hidden + attention + sum(outputs for outputs, _ in kept))

    def _for_images(self, plan: MicroBatchPlan) -> tuple[int, int]:
        """What is kept, and what one of the tower's layers works in. Both are counted from the code."""
        vision, layers = self.meta_model.capabilities.vision, self.meta_model.tower_layers
        size = self.meta_model.dtype.itemsize
        if not (vision and self.shape.images):
            return 0, 0
        patches = plan.batch_size * vision.patches(self.shape.images)
        tokens, shapes = patches * vision.tokens_per_patch, [sides(module) for module in linear_layers(layers[0])]
        learning = [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]
        saved = sum(sides(module)[0] for layer in learning for module in saved_linear_layers(layer, plan.remat))
        widths = len(learning) * min(inputs for _, inputs in shapes) + saved * (1 if self.is_one_graph else 3)
        pixels = 4 * patches * sum(math.prod(shape) for shape, _ in vision.inputs.values())
        keys = patches // plan.batch_size if vision.grid_functions else vision.tokens_per_patch
        scores = 6 * tokens * keys * vision.heads[0].queries * self.holds_scores // (4 if self.is_one_graph else 1)
        return 2 * pixels + tokens * widths * size, int(2.5 * tokens * size * sum(n for n, _ in shapes)) + scores

    def _mixture(self, layer: nn.Module) -> Mixture | None:
        return max(self.meta_model.capabilities.mixtures, default=None) if expert_modules(layer) else None

    def _dense_stacks(self, layer: nn.Module) -> list[nn.Parameter]:
        """Of experts that every token passes."""
        stacks = (weight for weight in layer.parameters() if weight.dim() == 3 and weight.is_floating_point())
        return [] if self._mixture(layer) else list(stacks)

    def _dense_width(self, layer: nn.Module) -> int:
        return sum(math.prod(weight.shape[:2]) for weight in self._dense_stacks(layer))

    def _rows_width(self, layer: nn.Module) -> int:
        """Of a token's rows, on their way through sparse experts."""
        mixture = self._mixture(layer)
        return mixture.chosen * (mixture.hidden + mixture.up + mixture.inner) if mixture else 0

    def _for_experts(self, layer: nn.Module, plan: MicroBatchPlan, is_copied: bool) -> int:
        if not (mixture := self._mixture(layer)):
            return 0
        inside, size, ways = set(layer.modules()), self.meta_model.dtype.itemsize, self.mesh.expert
        own = [weight for weight in self.meta_model.expert_weights if weight.slots[0][0] in inside]
        # A trained one has a gradient, and with rounds the sum of those.
        weights = sum(w.nbytes * size // 4 * (2 + (ways > 1)) if w.trained else w.nbytes * is_copied for w in own)
        expanded = mixture.experts * mixture.hidden * mixture.up * size * any(weight.is_packed for weight in own)
        expanded = min(expanded // ways, 2**30) if self.is_one_graph else expanded
        rows = 3 * self._rows_width(layer) * (ROUND_ROOM if ways > 1 else 1)
        rows *= self.mesh.batch_shards if self.sorts_all_tokens else 1
        return weights // ways + expanded + self._activations(plan, rows + 5 * ways * mixture.hidden)

    def _recurrence(self, layer: nn.Module, plan: MicroBatchPlan) -> int:
        """In fp32: a dozen tensors of a head's width, eight of a chunk's, and four of states."""
        states = self.meta_model.capabilities.states
        if not states or not any(isinstance(module, nn.Conv1d) for module in layer.modules()):
            return 0
        (heads, keys, values), chunk = max(states), TpuRecurrence.chunk
        width = heads * (6 * (keys + values) + 8 * chunk + 4 * keys * values / chunk)
        return self._activations(plan, width * 4 / self.meta_model.dtype.itemsize)

    def _scores(self, plan: MicroBatchPlan) -> int:
        counts = [heads.queries for heads in self.meta_model.capabilities.heads]
        heads = max(counts, default=self._hidden // 64) * self.holds_scores
        return 6 * plan.batch_size * heads * self.shape.length**2 // (self.mesh.context * self.mesh.tensor)

    def _for_layer(self, layer: nn.Module, plan: MicroBatchPlan) -> int:
        shapes = [sides(module) for module in linear_layers(layer)]
        count = sum(map(math.prod, shapes)) + sum(weight.numel() for weight in self._dense_stacks(layer))
        is_copied = self._is_gathered or self.meta_model.is_four_bit or self.is_one_graph
        copies = is_copied * (1 if self.meta_model.is_adapter else 2)  # the second is their gradient
        weights = copies * count * self.meta_model.dtype.itemsize // self.mesh.tensor
        width = sum(outputs for outputs, _ in shapes) + self._dense_width(layer)
        mixing = self._scores(plan) + self._recurrence(layer, plan) + self._for_experts(layer, plan, is_copied)
        return weights + self._activations(plan, 2.5 * width) + mixing

    @property
    def _is_gathered(self) -> bool:
        return self.mesh.copy_size > self.mesh.tensor

    def _for_loss(self, plan: MicroBatchPlan) -> int:
        head = self.meta_model.base.get_output_embeddings()
        vocabulary, hidden = sides(head)
        is_trained = any(parameter.requires_grad for parameter in head.parameters())
        size = self.meta_model.dtype.itemsize
        weights = vocabulary * hidden * (size * self._is_gathered + size * is_trained)
        copies = 1 if self.is_one_graph else 2  # in fp32: the logits, and their softmax
        logits = min(LossOps.chunk_logits, plan.batch_size * self.shape.targets * vocabulary) * (size + 4 * copies)
        if teacher := self.meta_model.teacher_head:  # with its states, which come in fp32
            width = teacher.vocabulary if teacher.weight is None else teacher.weight.shape[1]
            weights += width * (
                teacher.vocabulary * size * self._is_gathered + 4 * plan.batch_size * self.shape.targets
            )
        if self.meta_model.capabilities.why_whole_logits:
            logits += 4 * plan.batch_size * self.shape.length * vocabulary * size // self.mesh.context
        return (weights + logits) // self.mesh.tensor + self._activations(plan, 4 * hidden)
