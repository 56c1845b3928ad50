"""Find the layers that compute alike, so that a scan can run them.

Nothing is assumed about the architecture. The model is traced once with every torch call noted,
and two layers are alike if they made the same calls on the same outside tensors. An argument that
no other layer gets, such as a per-layer embedding, counts as the same.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xlatune.backends.xla.layers import shared_kv
from xlatune.backends.xla.spmd.graph import tracing
from xlatune.data.collate import Arrays, BatchShape
from xlatune.data.images.budget import Budget
from xlatune.model.attention.packed import Rule
from xlatune.model.forward import LanguageModel
from xlatune.model.meta_model import MetaModel
from xlatune.model.moe.experts import Experts, use_kernel
from xlatune.model.ops import DeviceOps, needing_grad
from xlatune.patches.torch_private import buffers_of, outside_function_modes, parameters_of, pytree

# The scan stacks its layers' buffers anew in each iteration. Layers that read a larger one of their own stay out of it.
_LARGEST_BUFFER = 2**12


class Repeats(NamedTuple):
    """From layer `first` on, one period of layers comes `iterations` times.

    A period is a stage of `counts[0]` equal layers, then one of `counts[1]`, and so on. Each stage is compiled once.
    """

    first: int
    counts: tuple[int, ...]
    iterations: int
    outputs: int = 0  # of a layer that returns a tuple: its hidden state, then Nones

    @property
    def period(self) -> int:
        return sum(self.counts)

    @property
    def layers(self) -> range:
        return range(self.first, self.first + self.period * self.iterations)

    @property
    def stages(self) -> list[list[int]]:
        """Each one's layers over all iterations, in the order in which their weights are stacked."""
        edges = pairwise(accumulate(self.counts, initial=0))
        return [[n for n in self.layers if low <= (n - self.first) % self.period < high] for low, high in edges]

    def shaped(self, hidden: Tensor) -> Any:
        return (hidden, *[None] * (self.outputs - 1)) if self.outputs else hidden


def small_buffers(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    members = ((part, name, value) for part in layer.modules() for name, value in buffers_of(part).items())
    return [(part, name) for part, name, value in members if value is not None and value.numel() <= _LARGEST_BUFFER]


def longest_repeats(kinds: Sequence[object]) -> Repeats | None:
    """The run that leaves the fewest layers to compile. A kind of None repeats nothing."""
    found = []
    for period in range(1, len(kinds) // 2 + 1):
        for first in range(len(kinds) - 2 * period + 1):
            pattern, iterations = kinds[first : first + period], 1
            while None not in pattern and kinds[first + iterations * period :][:period] == pattern:
                iterations += 1
            if iterations > 1:
                found.append(Repeats(first, tuple(len(list(equal)) for _, equal in groupby(pattern)), iterations))
    return max(found, key=lambda run: len(run.layers) - len(run.counts), default=None)


def find_repeats(meta_model: MetaModel, shape: BatchShape) -> list[Repeats]:
    """Numbered as the blueprint's blocks are."""
    vision = meta_model.capabilities.vision
    images = vision.collate([[]], shape.length, Budget(0, 0, vision)) if vision else {}
    found = _repeats_among(meta_model.layers, meta_model, shape.length, images)
    in_tower = _repeats_among(meta_model.tower_layers, meta_model, shape.length, images) if images else []
    return found + [run._replace(first=run.first + len(meta_model.layers)) for run in in_tower]


def _repeats_among(layers: list[nn.Module], meta_model: MetaModel, length: int, images: Arrays) -> list[Repeats]:
    notes = _Notes(meta_model, layers)

    def kernel(
        query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        notes.note(rule, (query, key, value, segments, sinks))
        return (query[..., :1] * value[:, :1]).transpose(1, 2).contiguous()

    def experts(layer: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Layers may differ in their activation, which is not noted unless it runs."""
        notes.note("experts", (layer.up.bias, layer.down.bias, hidden, chosen, shares))
        return hidden * layer.activation(hidden[:, :1].expand(-1, layer.up.weight.matrices().shape[-1]))[:, :1]

    def stand_in(tensor: Tensor) -> Tensor:
        dtype = meta_model.dtype if tensor.requires_grad else tensor.dtype
        return xb.create_placeholder_tensor(tuple(tensor.shape), dtype).requires_grad_(tensor.requires_grad)

    use_kernel(meta_model.base, experts)
    with ExitStack() as undo, tracing(), torch.enable_grad():
        for module in meta_model.base.modules():
            for members in (parameters_of(module), buffers_of(module)):
                undo.callback(members.update, dict(members))
                members.update({name: stand_in(tensor) for name, tensor in members.items() if tensor is not None})
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(notes.enter, with_kwargs=True))
            undo.enter_context(layer.register_forward_hook(notes.leave))
        embedding = meta_model.base.get_input_embeddings()
        undo.enter_context(embedding.register_forward_hook(lambda module, args, output: needing_grad(output)))
        sequence = xb.create_placeholder_tensor((1, length), torch.int32)
        arrays = {name: stand_in(torch.from_numpy(array)) for name, array in images.items()}
        with notes:
            LanguageModel(meta_model.base, meta_model.capabilities).train().dry_run(sequence, DeviceOps(kernel), arrays)
    kinds, runs = notes.kinds() if notes.called == layers else [], []
    while found := longest_repeats(kinds):
        kinds = [None if number in found.layers else kind for number, kind in enumerate(kinds)]
        if len({notes.outputs[number] for number in found.layers}) == 1:
            runs.append(found._replace(outputs=notes.outputs[found.first]))
    return runs


class _Outside(NamedTuple):
    """A tensor that a layer did not make, by its id."""

    tensor: int
    kind: str = "outside"


class _Notes(TorchFunctionMode):
    def __init__(self, meta_model: MetaModel, layers: list[nn.Module]) -> None:
        super().__init__()
        self.called: list[nn.Module] = []
        self.outputs: list[int] = []
        self._tied = {module for weight in meta_model.weights if len(weight.slots) > 1 for module, _ in weight.slots}
        self._last = layers[-1]
        self._logs: list[list[Any]] = []
        self._arguments: list[dict[_Outside, str]] = []  # the places of the tensors that each layer was given
        self._odd: set[int] = set()  # layers that no scan can run
        self._names: dict[int, int] | None = None  # of the present layer's own tensors, by id
        self._made_by: dict[int, int] = {}  # the layers' outputs, by id
        self._stored_by: dict[int, int] = {}  # what the layers left in shared KV, by id
        self._alive: list[Any] = []  # so that no id is used twice

    def kinds(self) -> list[object]:
        users = Counter(key for arguments in self._arguments for key in arguments)
        logs = [
            [
                (what, tree, [own.get(t, t) if isinstance(t, _Outside) and users[t] == 1 else t for t in told])
                for what, tree, told in log
            ]
            for own, log in zip(self._arguments, self._logs, strict=True)
        ]
        return [None if number in self._odd else logs.index(log) for number, log in enumerate(logs)]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_attribute = getattr(func, "__name__", None) == "__get__" and not isinstance(result, Tensor)
        if self._names is not None or not is_attribute:  # between layers, asking for a shape uses no output
            self.note(func, (args, kwargs), result)
        return result

    def note(self, what: object, arguments: Any, result: Any = None) -> None:
        leaves, tree = pytree.tree_flatten(arguments)
        names = self._names or {}
        self._alive += [leaves, result]
        # A scan shows no one the outputs of its layers, except the last.
        self._odd |= {self._made_by[id(leaf)] for leaf in leaves if id(leaf) in self._made_by and id(leaf) not in names}
        self._odd |= {self._stored_by[id(leaf)] for leaf in leaves if id(leaf) in self._stored_by}
        if self._names is not None:
            told = [
                t if not isinstance(t, Tensor) else (names[id(t)],) if id(t) in names else _Outside(id(t))
                for t in leaves
            ]
            self._logs[-1].append((what, tree, told))
            self._name(pytree.tree_leaves(result))

    def _name(self, values: Sequence[Any]) -> None:
        assert self._names is not None
        for value in values:
            if isinstance(value, Tensor):
                self._names.setdefault(id(value), len(self._names))

    def enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        number = len(self.called)
        self.called.append(layer)
        hidden, others = (args[0] if args else None), [*args[1:], *kwargs.values()]
        if number and self._made_by.get(id(hidden)) != number - 1:
            self._odd.add(number - 1)
        with outside_function_modes():
            own: list[tuple[str, Tensor]] = [*layer.named_parameters(remove_duplicate=False)]
            own += [(name, part.get_buffer(name)) for part, name in small_buffers(layer)]
            given = [leaf for leaf in pytree.tree_leaves(others) if isinstance(leaf, Tensor)]
            named = [*own, *((f"argument {place}", tensor) for place, tensor in enumerate(given))]
            self._logs.append([("has", None, [(name, t.shape, t.dtype, t.requires_grad) for name, t in named])])
        self._arguments.append({_Outside(id(tensor)): name for name, tensor in named[len(own) :]})
        self._alive.append(given)
        can_tell_others = any(isinstance(value, dict | list) for value in others)
        if hidden is None or can_tell_others or self._tied & set(layer.modules()):
            self._odd.add(number)
        self._names, self._stored = {}, shared_kv.watching((args, kwargs))
        self._name([hidden, *(tensor for _, tensor in own)])

    def leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        number = len(self.called) - 1
        hidden, *others = pytree.tree_leaves(output)
        self.outputs.append(0 if output is hidden else len(output))
        self.note("returns", output)
        self._names = None
        with outside_function_modes():
            is_carried = bool(args) and (hidden.shape, hidden.dtype) == (args[0].shape, args[0].dtype)
        stored = pytree.tree_leaves(self._stored())
        self._stored_by |= {id(leaf): number for leaf in stored if isinstance(leaf, Tensor)}
        is_followed = all(isinstance(leaf, Tensor) for leaf in stored)  # no use of anything else would be seen
        if not is_carried or not is_followed or any(other is not None for other in others):
            self._odd.add(number)
        if layer is not self._last:
            self._made_by[id(hidden)] = number
