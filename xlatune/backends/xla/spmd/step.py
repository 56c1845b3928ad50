"""The step and forward-only work, as pure functions of named tensors: the layout's state and one micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.backends.contract import Job, Update, moment_name
from xlatune.backends.update import TrainedState, apply_gradients, numbers_of
from xlatune.backends.xla.kernels.choice import Kernels, RaggedKernel
from xlatune.backends.xla.layers.remat import Layers
from xlatune.backends.xla.layers.repeats import find_repeats
from xlatune.backends.xla.lowering.ops import XlaOps
from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.lowering.rotary import rotating_by_matmul
from xlatune.backends.xla.spmd.cache import CacheLayout, DecodingLayers, ShardedCache
from xlatune.backends.xla.spmd.decoding import XlaPrograms
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import FIRST_BAD_STEP, Layout, Unit
from xlatune.backends.xla.spmd.sharding import ALL_TOKENS, BATCH, BETWEEN_LAYERS, Sharding, Spec
from xlatune.data.collate import MicroBatch
from xlatune.errors import UserError
from xlatune.model.activation_checkpointing import int8_layers, tower_linears
from xlatune.model.attention.kv_cache import CacheShape
from xlatune.model.forward import Batch, Call
from xlatune.model.moe.experts import use_kernel
from xlatune.model.ops import needing_grad
from xlatune.objectives.contract import BatchFunction, Objective
from xlatune.optim import Coefficients, Optimizer, Whole
from xlatune.patches.torch_private import buffers_of

REPORT = "/report"
NUMBERS = "/numbers"
SCALAR, ARRAY = "/scalar/", "/array/"  # before the names of what `infer` gives
_DROPOUT_SEEDS, _OF_BATCH = "/dropout_seeds", "/batch/"
_MOVES_IN_A_LAYER = 6  # of the hidden state, about, if the weights stay in place
Installed = AbstractContextManager[dict[Unit, Tensor]]


def batch_inputs(micro_batch: MicroBatch) -> Tensors:
    """On the host, under their names in the step."""
    arrays = {_OF_BATCH + name: array for name, array in micro_batch.arrays.items()}
    return {name: torch.from_numpy(a) for name, a in (arrays | {_DROPOUT_SEEDS: micro_batch.dropout_seeds}).items()}


def _check_rotary(model: torch.nn.Module) -> None:
    """Dynamic scaling keeps its frequencies from one call to the next, and a step is given its buffers anew."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            limit = module.config.max_position_embeddings  # type: ignore[union-attr]
            raise UserError(
                f"Past {limit:,} tokens this model's rotary frequencies change as it runs, which the xla backend "
                f"cannot follow. Set max_length to {limit} or less."
            )


class Step:
    """What is traced, for a run and for its plan alike."""

    scans = True

    def __init__(self, job: Job, sharding: Sharding, kernels: Kernels) -> None:
        config, optimizer = job.config, job.optimizer
        self.follow(job)
        self._sharding, self._kernels = sharding, kernels
        self._meta_model, self._has_whole_base = job.meta_model, job.whole_base
        self._model, self.beside = job.meta_model.language_model(), job.beside
        _check_rotary(self._model)
        self._in_int8 = int8_layers(job.meta_model.layers) if config.matmul_precision == "int8" else []
        self._in_tower = tower_linears(meta.base, meta.towers) if (meta := job.meta_model).tower_layers else []
        self.accumulates = config.gradient_accumulation_steps > 1
        repeats = find_repeats(job.meta_model, job.train_shape) if self.scans and config.scan_layers else []
        use_kernel(self._model, kernels.experts)
        self.layout = Layout(job, sharding.mesh, repeats, optimizer, self.accumulates)

    def follow(self, job: Job) -> None:
        """Its own job, or one that has the same layout."""
        self._config, self._optimizer, self.objective = job.config, job.optimizer, job.objective

    @property
    def functions(self) -> list[Callable[[Tensors], Tensors]]:
        """Those that make a training step. The first runs once for each micro-batch."""
        return [self.accumulate, self.update] if self.accumulates else [self.train]

    @property
    def seed(self) -> int:
        return self._config.seed

    def numbers(self, update: Update) -> Tensor:
        return torch.tensor(numbers_of(update, self._optimizer))

    def train(self, inputs: Tensors) -> Tensors:
        """A whole step of one micro-batch."""
        return self._constrained(self._apply(inputs, *self._gradients(inputs, self.objective)))

    def accumulate(self, inputs: Tensors, objective: Objective | None = None) -> Tensors:
        """One micro-batch of several."""
        totals, grads = self._gradients(inputs, objective or self.objective)
        added = {unit.sum_name: own for unit, own in grads.items()} | dict(zip(self.layout.totals, totals, strict=True))
        return self._constrained({name: inputs[name] + value for name, value in added.items()})

    def update(self, inputs: Tensors) -> Tensors:
        """The end of a step of several micro-batches."""
        grads = {unit: inputs[unit.sum_name] for unit in self.layout.trained}
        cleared = {name: torch.zeros_like(inputs[name]) for name in (*self.layout.totals, *(u.sum_name for u in grads))}
        return self._constrained(self._apply(inputs, [inputs[name][0] for name in self.layout.totals], grads) | cleared)

    def infer(self, function: BatchFunction, inputs: Tensors) -> Tensors:
        """Scalars come out whole, with the shape [1]. Other arrays are sharded like the batch."""
        self._model.eval()
        with torch.no_grad(), self._forward(function, inputs) as (results, _):
            scalars = {SCALAR + name: t.view(1) for name, t in results.items() if not t.dim()}
            arrays = {ARRAY + name: self._sharding.constrain(t, BATCH) for name, t in results.items() if t.dim()}
            return self._constrained(scalars) | arrays

    def cache_layout(self, shape: CacheShape) -> CacheLayout:
        return CacheLayout(shape, self.layout.repeats, self._sharding.mesh, self._meta_model.dtype)

    def programs(self, layout: CacheLayout, inputs: Tensors, kernel: RaggedKernel | None) -> XlaPrograms:
        """Of generation, for one trace."""

        def run(function: BatchFunction, batch: Batch, cache: ShardedCache) -> Tensors:
            self._model.eval()
            given = inputs | {_OF_BATCH + name: tensor for name, tensor in batch.items()}
            given[_DROPOUT_SEEDS] = batch["segments"][:, 0]  # of which only the count is read
            stays = self._leaves_weights_in_place(batch["tokens"].numel())
            if stays:
                given[_OF_BATCH + "positions"] = self._sharding.constrain(batch["positions"], ALL_TOKENS)
            layers = partial(self._decoding_layers, layout, cache, stays)
            with self._forward(function, given, layers, ALL_TOKENS if stays else BATCH) as (results, _):
                return results

        ops = XlaOps(self._kernels.attention, self._sharding)
        return XlaPrograms(layout, self._sharding, inputs, run, ops, kernel)

    def _leaves_weights_in_place(self, tokens: int) -> bool:
        """Unless moving these tokens to a layer's weights takes more bytes than gathering those."""
        width, mesh = self._meta_model.base.get_input_embeddings().weight.shape[-1], self._sharding.mesh
        dense = set(self._meta_model.weights).difference(self._meta_model.expert_weights)
        sharded = [w for unit in self.layout.units for w in unit.weights if unit.spec and w in dense]
        moved = _MOVES_IN_A_LAYER * len(self._meta_model.layers) * width * self._meta_model.dtype.itemsize
        return self.scans and not self._has_whole_base and moved * tokens / mesh.data < sum(w.nbytes for w in sharded)

    def _gradients(self, inputs: Tensors, objective: Objective) -> tuple[list[Tensor], dict[Unit, Tensor]]:
        self._model.train()
        with torch.enable_grad(), self._forward(objective.checked_sums, inputs) as (sums, grads):
            totals = [sums[name] * inputs[NUMBERS][0] for name in objective.sum_names]
            totals[0].backward()
        return [total.detach() for total in totals], {
            unit: grads[unit].float() if unit in grads else torch.zeros_like(inputs[unit.first.name])
            for unit in self.layout.trained
        }

    @contextmanager
    def _forward(
        self,
        function: BatchFunction,
        inputs: Tensors,
        layers: Callable[..., Installed] | None = None,
        embedded: Spec = BETWEEN_LAYERS,
    ) -> Iterator[tuple[Tensors, dict[Unit, Tensor]]]:
        """The model is as it was afterwards, so it holds on to nothing of the device's."""
        in_int8 = self._in_int8 if self._model.training else []  # the result is evaluated as it will be served
        rewrites = Rewrites(self._sharding, inputs[_DROPOUT_SEEDS], self.layout.styles, in_int8, self._in_tower)
        with ExitStack() as undo:
            for name, (module, attribute, buffer) in self.layout.buffers.items():
                buffers_of(module)[attribute] = inputs[name]
                undo.callback(buffers_of(module).update, {attribute: buffer})
            embedding = self._meta_model.base.get_input_embeddings()
            undo.enter_context(embedding.register_forward_hook(partial(self._after_embedding, embedded)))
            undo.enter_context(rotating_by_matmul(self._meta_model.base))
            undo.enter_context(rewrites.following_linears())
            grads = undo.enter_context((layers or self._layers)(rewrites, inputs))
            batch = {name.removeprefix(_OF_BATCH): t for name, t in inputs.items() if name.startswith(_OF_BATCH)}
            ops = XlaOps(self._kernels.attention, self._sharding, rewrites, self._kernels.recurrence)
            with rewrites:
                results = self._model(Call(function, batch, ops))
            yield results, grads

    def _layers(self, rewrites: Rewrites, inputs: Tensors) -> Installed:
        """Meanwhile the model computes on `inputs`. Afterwards, what it yields holds the gradients."""
        remat, routers = self._config.remat, self._model.routers
        return Layers(self._meta_model, self.layout, self._sharding, rewrites, inputs, remat, routers).installed()

    def _decoding_layers(
        self, layout: CacheLayout, cache: ShardedCache, stays: bool, rewrites: Rewrites, inputs: Tensors
    ) -> Installed:
        layers = DecodingLayers(
            self._meta_model, self.layout, self._sharding, rewrites, inputs, True, self._model.routers
        )
        layers.cache, layers.specs = cache, [held.member.spec for held in layout.held.values()]
        layers.between = ALL_TOKENS if stays else BATCH
        return layers.installed()

    def _after_embedding(self, spec: Spec, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._sharding.constrain(needing_grad(output), spec)

    def _apply(self, inputs: Tensors, totals: list[Tensor], grads: dict[Unit, Tensor]) -> Tensors:
        state = _NamedState(inputs, list(grads), self._optimizer)
        first_bad_step, report = apply_gradients(
            state, list(grads.values()), totals, inputs[NUMBERS], inputs[FIRST_BAD_STEP], self._config.max_grad_norm
        )
        return state.outputs | {FIRST_BAD_STEP: first_bad_step, REPORT: report}

    def _constrained(self, outputs: Tensors) -> Tensors:
        places = self.layout.places
        return {k: self._sharding.constrain(t, places[k].spec if k in places else {}) for k, t in outputs.items()}


class _NamedState(TrainedState):
    """Gives the new state as outputs, under the names of the inputs that they replace."""

    def __init__(self, inputs: Tensors, units: list[Unit], optimizer: Optimizer) -> None:
        self._inputs, self._units, self._optimizer = inputs, units, optimizer
        self.outputs: Tensors = {}

    def update(self, grads: Sequence[Tensor], factor: Tensor, step: Any, now: Coefficients, skip: Tensor) -> None:
        """It never skips. With no loss scale such a step ends the run, and nothing is saved after it."""
        for unit, grad in zip(self._units, grads, strict=True):
            weight = unit.first
            names = {moment: moment_name(weight, moment) for moment in self._optimizer.moments(len(weight.shape))}
            moments = {moment: self._inputs[name] for moment, name in names.items()}
            self.outputs[weight.name], moments = self._optimizer.update(
                self._inputs[weight.name], grad * factor, moments, now, weight.decays, Whole(weight.shape)
            )
            self.outputs |= {names[moment]: value for moment, value in moments.items()}
