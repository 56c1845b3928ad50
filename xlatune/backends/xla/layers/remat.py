"""Run the model's layers for one trace: with activation checkpointing (remat), and those that repeat in a scan.

A layer's forward pass records no gradients. The backward pass runs it again from its input and its
saved activations, and differentiates that. torch's own checkpointing does not run on XLA tensors.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor, nn

from xlatune.backends.xla.layers import shared_kv
from xlatune.backends.xla.layers.repeats import Repeats, small_buffers
from xlatune.backends.xla.layers.saved_activations import SavedActivations, keep, playing
from xlatune.backends.xla.layers.scan import Body, Stage, scan_stages
from xlatune.backends.xla.lowering.primitives import divided, take
from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Layout, Unit, slots_of
from xlatune.backends.xla.spmd.sharding import BATCH, BETWEEN_LAYERS, PARTS, Sharding, Spec
from xlatune.config.groups import Remat
from xlatune.model.activation_checkpointing import saved_linear_layers
from xlatune.model.meta_model import MetaModel
from xlatune.model.moe.routers import Routers
from xlatune.patches.torch_private import buffers_of, parameters_of, pytree

Slots = Sequence[tuple[nn.Module, str]]


class Call(NamedTuple):
    """A layer, as the model called it."""

    layer: nn.Module
    number: int | Tensor
    tensors: Sequence[Tensor]  # among its arguments; the first is the hidden state
    arguments: Any
    iteration: Tensor | None = None  # its place in the stacks, if a scan runs it

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        return self._replace(tensors=tensors)


class Layers:
    between = BETWEEN_LAYERS  # how the hidden state lies

    def __init__(
        self,
        meta_model: MetaModel,
        layout: Layout,
        sharding: Sharding,
        rewrites: Rewrites,
        state: Tensors,
        remat: Remat,
        routers: Routers,
    ) -> None:
        self.meta_model, self.sharding, self.state = meta_model, sharding, state
        self._run_of = {number: run for run in layout.repeats for number in run.layers}
        self._stage_of = {stage[0]: stage for run in layout.repeats for stage in run.stages}
        self._rewrites, self._remat, self._routers = rewrites, remat, routers
        self._unit_at = {slot: unit for unit in layout.units for weight in unit.weights for slot in weight.slots}
        self.grads: dict[Unit, Tensor] = {}
        self._waiting: list[Call] = []  # for the last layer of their scan

    def units(self, layer: nn.Module) -> list[Unit]:
        return list(dict.fromkeys(self._unit_at[slot] for slot in slots_of(layer)))

    def add_grads(self, grads: Mapping[Unit, Tensor]) -> None:
        self.grads |= {unit: self.grads[unit] + grad if unit in self.grads else grad for unit, grad in grads.items()}

    @contextmanager
    def installed(self) -> Iterator[dict[Unit, Tensor]]:
        """Meanwhile, the model's forward pass is the step's. The backward pass must run in here too."""
        inside = {slot for layer in self.meta_model.blocks for slot in slots_of(layer)}
        outside = [slot for slot in slots_of(self.meta_model.base) if slot not in inside]
        outside += slots_of(head) if (head := self.meta_model.teacher_head) else []
        with ExitStack() as undo:
            for number, layer in enumerate(self.meta_model.blocks):
                layer.forward = partial(self._called, layer, number)
                undo.callback(delattr, layer, "forward")
                for module in saved_linear_layers(layer, self._remat):
                    undo.enter_context(module.register_forward_hook(self._keep))
            leaves = undo.enter_context(self._bound(outside, self.values_of(map(self._unit_at.__getitem__, outside))))
            yield self.grads
            self.add_grads(_grads_of(leaves))

    def values_of(self, units: Iterable[Unit], iteration: Tensor | None = None) -> dict[Unit, Tensor]:
        whole = {unit: self.state[unit.first.name] for unit in units}
        return whole if iteration is None else {unit: take(stack, iteration) for unit, stack in whole.items()}

    @contextmanager
    def _bound(self, slots: Slots, unit_values: Mapping[Unit, Tensor]) -> Iterator[dict[Unit, Tensor]]:
        """Yields the tensors that will get the weights' gradients."""
        values, leaves = {}, {}
        for unit, value in unit_values.items():
            if unit.first.trained:  # cast first, so that less is gathered
                value = leaves[unit] = value.to(self.meta_model.dtype, copy=True)
                value.requires_grad_(torch.is_grad_enabled())
            values[unit] = self._placed(unit, value)
        before = [parameters_of(module)[name] for module, name in slots]
        try:
            for module, name in slots:
                parameters_of(module)[name] = values[self._unit_at[module, name]]
            yield leaves
        finally:
            for (module, name), parameter in zip(slots, before, strict=True):
                parameters_of(module)[name] = parameter

    def _placed(self, unit: Unit, value: Tensor) -> Tensor:
        value = self.sharding.constrain(value, unit.spec)
        # Gather the codes, not the four times larger weight.
        return self.sharding.constrain(value, _never_gathered(unit.spec)) if unit.first.is_packed else value

    @contextmanager
    def _buffers_in_iteration(self, call: Call) -> Iterator[None]:
        with ExitStack() as undo:
            if call.iteration is not None:
                blocks = self.meta_model.blocks
                alike = [blocks[number] for number in self._stage_of[blocks.index(call.layer)]]
                for slots in zip(*map(small_buffers, alike), strict=True):
                    (module, name), values = slots[0], [part.get_buffer(name) for part, name in slots]
                    undo.callback(buffers_of(module).update, {name: values[0]})
                    buffers_of(module)[name] = take(torch.stack(values), call.iteration)
            yield

    def scan(
        self, run: Repeats, bodies: Sequence[Body], carried: Tensor, fixed: Sequence[Tensor], reverse: bool = False
    ) -> tuple[Tensor, list[list[Tensor]]]:
        stages, inputs = list(map(Stage, bodies, run.counts)), self.state.values()
        (last,), stacks = scan_stages(stages, run.iterations, [carried], fixed, inputs, self.sharding, reverse)
        return last, stacks

    def _keep(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):  # a router that is a subclass of Linear
            return output
        return keep(output, self._rewrites.spec_after(module, output))

    def _called(self, layer: nn.Module, number: int, *args: Any, **kwargs: Any) -> Any:
        arguments = shared_kv.opened((args, kwargs))
        tensors = _tensors(arguments)
        call = Call(layer, number, tensors, arguments)
        if not (run := self._run_of.get(number)):
            trees: list[Any] = []
            output, routed, stored = pytree.tree_unflatten(_Remat.apply(self, call, trees, *tensors), trees[0])
            for shared, entries in zip(shared_kv.among((args, kwargs)), stored, strict=True):
                shared.update(entries)
            self._routers.give(routed)
            return output
        # The scan runs once all its layers' arguments are known. Until then they pass their input on.
        self._waiting.append(call)
        if number != run.layers[-1]:
            return run.shaped(tensors[0])
        calls, self._waiting = self._waiting, []
        stages, given = list[Stacked](), list[Tensor]()
        for count, numbers in zip(run.counts, run.stages, strict=True):
            own = [calls[number - run.first] for number in numbers]
            places = list(zip(*(call.tensors[1:] for call in own), strict=True))
            varies = [any(tensor is not place[0] for tensor in place) for place in places]
            stages.append(Stacked(own[0], count, run.period, varies, slice(len(given), len(given) + len(places))))
            given += [torch.stack(own) if differs else own[0] for own, differs in zip(places, varies, strict=True)]
        return run.shaped(self._scanned(run, stages, calls[0].tensors[0], given))

    def _scanned(self, run: Repeats, stages: list["Stacked"], hidden: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        learns = torch.is_grad_enabled() and hidden.requires_grad
        hidden, *routed = _Scanned.apply(self, (run, stages), learns, hidden, *arguments)
        self._routers.give([logits for stack in routed for logits in stack.unbind()])
        return hidden

    def forward(
        self, call: Call, unit_values: Mapping[Unit, Tensor], activations: SavedActivations | None
    ) -> tuple[Any, dict[Unit, Tensor]]:
        """Returns the layer's output with its routers' logits and what it stored, and what `_bound` yields."""
        tensors = iter([self.sharding.constrain(call.tensors[0], self.between), *call.tensors[1:]])
        args, kwargs = shared_kv.closed(pytree.tree_map_only(Tensor, lambda _: next(tensors), call.arguments))
        stored = shared_kv.watching((args, kwargs))
        activations = None if self._remat is True else activations
        with (
            self._bound(slots_of(call.layer), unit_values) as leaves,
            self._buffers_in_iteration(call),
            self._rewrites.in_layer(call.number),
            playing(activations),
        ):
            (hidden, *others), tree = pytree.tree_flatten(type(call.layer).forward(call.layer, *args, **kwargs))
        output = pytree.tree_unflatten([self.sharding.constrain(hidden, self.between), *others], tree)
        return (output, self._routers.take(call.layer), stored() if call.iteration is None else []), leaves

    def backward(
        self, call: Call, unit_values: Mapping[Unit, Tensor], kept: Sequence[Tensor], grads: Sequence[Any], fenced: bool
    ) -> tuple[list[Tensor | None], dict[Unit, Tensor]]:
        """The gradients of the call's tensors, and of the layer's weights."""
        needs = [tensor.requires_grad for tensor in call.tensors]
        tensors, unit_values, grads = pytree.tree_map_only(
            Tensor, lambda t: t.detach().clone(), (call.tensors, unit_values, grads)
        )
        if fenced:
            # Without a barrier the compiler finds the same work in the forward pass, and keeps its
            # results after all. The weights pass it too, or their gathered copies would be kept.
            xm.optimization_barrier_([*tensors, *unit_values.values(), *grads])
        for tensor, needed in zip(tensors, [True, *needs[1:]], strict=True):
            tensor.requires_grad_(needed)
        with torch.enable_grad(), self._rewrites:
            output, leaves = self.forward(
                call.with_tensors(tensors), unit_values, SavedActivations(kept, grads[0] if fenced else None)
            )
        pairs = zip(_tensors(output), grads, strict=True)
        learning = [(value, grad) for value, grad in pairs if value.requires_grad]
        torch.autograd.backward([value for value, _ in learning], [grad for _, grad in learning])
        return [tensor.grad for tensor in tensors], _grads_of(leaves)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _grads_of(leaves: Mapping[Unit, Tensor]) -> dict[Unit, Tensor]:
    return {unit: leaf.grad for unit, leaf in leaves.items() if leaf.grad is not None}


def _never_gathered(spec: Spec) -> Spec:
    return {dim: axes for dim, axes in spec.items() if axes in (("tensor",), ("expert",))}


class _Remat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Layers, call: Call, trees: list[Any], *tensors: Tensor) -> Any:
        ctx.layers, ctx.call, ctx.activations = layers, call, SavedActivations()
        outputs, tree = pytree.tree_flatten(
            layers.forward(call, layers.values_of(layers.units(call.layer)), ctx.activations)[0]
        )
        trees.append(tree)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layers, kept = ctx.layers, [value for value, _ in ctx.activations.written]
        unit_values = layers.values_of(layers.units(ctx.call.layer))
        given, learned = layers.backward(ctx.call, unit_values, kept, _tensors(grads), fenced=True)
        layers.add_grads(learned)
        return None, None, None, *given


class Stacked(NamedTuple):
    """A stage of a scan. Its layers differ from the first in their weights, their numbers and some arguments."""

    first: Call
    times: int  # in one period
    period: int
    varies: list[bool]  # for each argument but the hidden state. Those that do are stacked
    span: slice  # of its arguments among the scan's

    def call_at(self, index: Tensor, hidden: Tensor, arguments: Sequence[Tensor], learn: Sequence[bool] = ()) -> Call:
        given = [take(t, index) if differs else t for t, differs in zip(arguments[self.span], self.varies, strict=True)]
        for tensor, needs in zip(given, learn[self.span], strict=False):
            tensor.requires_grad_(needs)
        passed = divided(index, self.times) * (self.period - self.times)  # the other stages' layers
        return self.first._replace(number=index + passed + self.first.number, tensors=[hidden, *given], iteration=index)


class _Scanned(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layers: Layers, scanned: tuple[Repeats, list[Stacked]], learns: bool, hidden: Tensor, *arguments: Any
    ) -> tuple[Tensor, ...]:
        """Gives the hidden state, and a stack of logits for each router in each stage."""
        ctx.layers, ctx.scanned, ctx.arguments = layers, scanned, arguments
        run, stages, ctx.routers = *scanned, []  # how many each stage has

        def body(stage: Stacked, index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            call, activations = stage.call_at(index, carry[0], fixed), SavedActivations()
            values = layers.values_of(layers.units(call.layer), index)
            (output, logits, _), _ = layers.forward(call, values, activations)
            ctx.routers.append(len(logits))
            kept = [(carry[0], BETWEEN_LAYERS), *activations.written]
            return _tensors(output)[:1], [(tensor, PARTS) for tensor in logits] + kept * learns

        hidden, stacks = layers.scan(run, [partial(body, stage) for stage in stages], hidden, arguments)
        ctx.kept = [own[count:] for own, count in zip(stacks, ctx.routers, strict=True)]
        return hidden, *(stack for own, count in zip(stacks, ctx.routers, strict=True) for stack in own[:count])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *routed_grads: Tensor) -> tuple[Tensor | None, ...]:
        layers, (run, stages), rest = ctx.layers, ctx.scanned, iter(routed_grads)
        routed = [list(islice(rest, count)) for count in ctx.routers]
        given, structure = pytree.tree_flatten((list(ctx.arguments), ctx.kept, routed))
        found: dict[int, tuple[list[Unit], list[Tensor | None]]] = {}  # by stage, the gradients that one layer gives

        def body(number: int, index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            stage, (arguments, *stacks) = stages[number], pytree.tree_unflatten(fixed, structure)
            (hidden, *kept), more = ([take(stack, index) for stack in each[number]] for each in stacks)
            call = stage.call_at(index, hidden, arguments, ctx.needs_input_grad[4:])
            unit_values, is_fenced = layers.values_of(layers.units(call.layer), index), stage.times == 1 < len(stages)
            (grad, *others), learned = layers.backward(call, unit_values, kept, [*carry, *more], is_fenced)
            found[number] = list(learned), others
            specs = [(t, BATCH if t.shape[:1] == grad.shape[:1] else {}) for t in others if t is not None]
            return [grad], [(value, unit.spec) for unit, value in learned.items()] + specs

        grad, stacks = layers.scan(run, [partial(body, number) for number in range(len(stages))], grad, given, True)
        summed: list[Tensor | None] = []
        for number, stage in enumerate(stages):
            (units, others), own = found[number], iter(stacks[number])
            layers.add_grads({unit: next(own) for unit in units})
            pairs = zip(others, stage.varies, strict=True)
            summed += [None if one is None else next(own) if differs else next(own).sum(0) for one, differs in pairs]
        return None, None, None, grad, *summed
