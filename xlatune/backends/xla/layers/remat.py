"""Run the model's layers for one trace: with activation checkpointing (remat), and those that repeat in a scan.

A layer's forward pass records no gradients. The backward pass runs it again from its input and its
saved activations, and differentiates that. torch's own checkpointing does not run on XLA tensors.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor, nn

from xlatune.backends.xla.layers import shared_kv
from xlatune.backends.xla.layers.repeats import small_buffers
from xlatune.backends.xla.layers.saved_activations import SavedActivations, keep, playing
from xlatune.backends.xla.layers.scan import Body, scan, take
from xlatune.backends.xla.lowering.rewrite import Rewrites
from xlatune.backends.xla.spmd.graph import Tensors
from xlatune.backends.xla.spmd.layout import Layout, Unit, slots_of
from xlatune.backends.xla.spmd.sharding import BETWEEN_LAYERS, PARTS, Sharding, Spec
from xlatune.config.groups import Remat
from xlatune.model.blueprint import Blueprint
from xlatune.model.experts import Routers
from xlatune.model.linears import saved_linear_layers
from xlatune.utils.torch_private import buffers_of, parameters_of, pytree

Slots = Sequence[tuple[nn.Module, str]]


class Call(NamedTuple):
    """A layer, as the model called it."""

    layer: nn.Module
    number: int | Tensor
    tensors: Sequence[Tensor]  # among its arguments; the first is the hidden state
    arguments: Any
    iteration: Tensor | None = None  # of the scan, if that runs it

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        return self._replace(tensors=tensors)


class Layers:
    def __init__(
        self,
        blueprint: Blueprint,
        layout: Layout,
        sharding: Sharding,
        rewrites: Rewrites,
        state: Tensors,
        remat: Remat,
        routers: Routers,
    ) -> None:
        self.blueprint, self.sharding, self.state, self.repeats = blueprint, sharding, state, layout.repeats
        self._rewrites, self._remat, self._routers = rewrites, remat, routers
        self._unit_at = {slot: unit for unit in layout.units for weight in unit.weights for slot in weight.slots}
        self.grads: dict[Unit, Tensor] = {}
        self._first_iteration: list[Call] = []

    def units(self, layer: nn.Module) -> list[Unit]:
        return list(dict.fromkeys(self._unit_at[slot] for slot in slots_of(layer)))

    def add_grads(self, grads: Mapping[Unit, Tensor]) -> None:
        self.grads |= {unit: self.grads[unit] + grad if unit in self.grads else grad for unit, grad in grads.items()}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Meanwhile, the model's forward pass is the step's. The backward pass must run in here too."""
        inside = {slot for layer in self.blueprint.layers for slot in slots_of(layer)}
        outside = [slot for slot in slots_of(self.blueprint.base) if slot not in inside]
        with ExitStack() as undo:
            for number, layer in enumerate(self.blueprint.layers):
                layer.forward = partial(self._called, layer, number)
                undo.callback(delattr, layer, "forward")
                for module in saved_linear_layers(layer, self._remat):
                    undo.enter_context(module.register_forward_hook(self._keep))
            leaves = undo.enter_context(self._bound(outside, self.values_of(map(self._unit_at.__getitem__, outside))))
            yield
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
                value = leaves[unit] = value.to(self.blueprint.dtype, copy=True).requires_grad_(torch.is_grad_enabled())
            values[unit] = self.sharding.constrain(value, unit.spec)
            if unit.first.is_packed:  # gather the codes, not the four times larger weight
                values[unit] = self.sharding.constrain(values[unit], _tensor_axis_of(unit.spec))
        before = [parameters_of(module)[name] for module, name in slots]
        try:
            for module, name in slots:
                parameters_of(module)[name] = values[self._unit_at[module, name]]
            yield leaves
        finally:
            for (module, name), parameter in zip(slots, before, strict=True):
                parameters_of(module)[name] = parameter

    @contextmanager
    def _buffers_in_iteration(self, call: Call) -> Iterator[None]:
        with ExitStack() as undo:
            if self.repeats and call.iteration is not None:
                layers = self.blueprint.layers
                alike = layers[layers.index(call.layer) : self.repeats.layers.stop : self.repeats.period]
                for slots in zip(*map(small_buffers, alike), strict=True):
                    (module, name), values = slots[0], [part.get_buffer(name) for part, name in slots]
                    undo.callback(buffers_of(module).update, {name: values[0]})
                    buffers_of(module)[name] = take(torch.stack(values), call.iteration)
            yield

    def scan(
        self, body: Body, carry: Sequence[Tensor], fixed: Sequence[Tensor], reverse: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        assert self.repeats
        return scan(body, self.repeats.iterations, carry, fixed, self.state.values(), self.sharding, reverse)

    def _keep(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):  # a router that is a subclass of Linear
            return output
        return keep(output, self._rewrites.spec_after(module, output))

    def _called(self, layer: nn.Module, number: int, *args: Any, **kwargs: Any) -> Any:
        arguments = shared_kv.opened((args, kwargs))
        tensors = _tensors(arguments)
        call = Call(layer, number, tensors, arguments)
        if not self.repeats or number not in self.repeats.layers:
            trees: list[Any] = []
            output, routed, stored = pytree.tree_unflatten(_Remat.apply(self, call, trees, *tensors), trees[0])
            for shared, entries in zip(shared_kv.among((args, kwargs)), stored, strict=True):
                shared.update(entries)
            self._routers.give(routed)
            return output
        # The scan runs once its body is known. The other layers that it stands for pass its result on.
        hidden = tensors[0]
        if len(self._first_iteration) < self.repeats.period:
            self._first_iteration.append(call)
            if len(self._first_iteration) == self.repeats.period:
                hidden, *routed = _Scanned.apply(self, self._first_iteration, torch.is_grad_enabled(), hidden)
                self._routers.give([logits for stack in routed for logits in stack.unbind()])
        return self.repeats.shaped(hidden)

    def forward(
        self, call: Call, unit_values: Mapping[Unit, Tensor], activations: SavedActivations | None
    ) -> tuple[Any, dict[Unit, Tensor]]:
        """Returns the layer's output with its routers' logits and what it stored, and what `_bound` yields."""
        tensors = iter([self.sharding.constrain(call.tensors[0], BETWEEN_LAYERS), *call.tensors[1:]])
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
        output = pytree.tree_unflatten([self.sharding.constrain(hidden, BETWEEN_LAYERS), *others], tree)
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


def _tensor_axis_of(spec: Spec) -> Spec:
    return {dim: axes for dim, axes in spec.items() if axes == ("tensor",)}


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


class _Scanned(torch.autograd.Function):
    """`calls` are those of the first iteration. A later one differs only in its own tensors and its number."""

    @staticmethod
    def forward(ctx: Any, layers: Layers, calls: list[Call], learns: bool, hidden: Tensor) -> tuple[Tensor, ...]:
        """Gives the hidden state, and a stack of logits for each router in an iteration."""
        ctx.layers, ctx.calls, ctx.kept, ctx.routed = layers, calls, [], []  # the last two count for each call

        def iteration(index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            (hidden,), kept, routed = carry, [], []
            for call in _in_iteration(calls, index, fixed):
                activations, unit_values = SavedActivations(), layers.values_of(layers.units(call.layer), index)
                (output, logits, _), _ = layers.forward(
                    call.with_tensors([hidden, *call.tensors[1:]]), unit_values, activations
                )
                kept += [(hidden, BETWEEN_LAYERS), *activations.written]
                routed += [(tensor, PARTS) for tensor in logits]
                ctx.kept.append(1 + len(activations.written))
                ctx.routed.append(len(logits))
                hidden = _tensors(output)[0]
            return [hidden], routed + kept * learns

        (hidden,), stacks = layers.scan(iteration, [hidden], _fixed(calls))
        ctx.stacks = stacks[sum(ctx.routed) :]
        return hidden, *stacks[: sum(ctx.routed)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *routed_grads: Tensor) -> tuple[Tensor | None, ...]:
        layers, calls, units, stacks = ctx.layers, ctx.calls, [], [*ctx.stacks, *routed_grads]

        def iteration(index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            (grad,), yielded = carry, []
            saved = iter([take(stack, index) for stack in fixed[: len(stacks)]])
            all_activations, routed = (
                [[next(saved) for _ in range(n)] for n in counts] for counts in (ctx.kept, ctx.routed)
            )
            these = _in_iteration(calls, index, fixed[len(stacks) :])
            for call, (hidden, *kept), more in reversed(list(zip(these, all_activations, routed, strict=True))):
                unit_values = layers.values_of(layers.units(call.layer), index)
                call = call.with_tensors([hidden, *call.tensors[1:]])
                (grad, *_), learned = layers.backward(call, unit_values, kept, [grad, *more], fenced=len(calls) > 1)
                units.extend(learned)
                yielded += [(value, unit.spec) for unit, value in learned.items()]
            return [grad], yielded

        (grad,), learned = layers.scan(iteration, [grad], [*stacks, *_fixed(calls)], reverse=True)
        layers.add_grads(dict(zip(units, learned, strict=True)))
        return None, None, None, grad


def _fixed(calls: Sequence[Call]) -> list[Tensor]:
    return [tensor for call in calls for tensor in call.tensors[1:]]


def _in_iteration(calls: Sequence[Call], index: Tensor, fixed: Sequence[Tensor]) -> list[Call]:
    rest = iter(fixed)
    return [
        call._replace(
            number=index * len(calls) + call.number,
            tensors=[call.tensors[0], *(next(rest) for _ in call.tensors[1:])],
            iteration=index,
        )
        for call in calls
    ]
