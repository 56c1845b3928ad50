"""Run a model's own tower on a micro-batch's images, and put the features in their tokens' places."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xlatune.model.loading.empty import find_layers
from xlatune.model.ops import DeviceOps, needing_grad
from xlatune.model.vision.attention import Edges, with_mask
from xlatune.model.vision.traits import FEATURES, GRID, OF_GRIDS, OF_PROCESSOR, REACH, Vision
from xlatune.patches.transformers_private import functions_wrapped

Batch = Mapping[str, Tensor]


def tower_of(model: Any) -> Any:
    return model.get_encoder(modality="image")


@contextmanager
def showing(model: Any, vision: Vision, batch: Batch, ops: DeviceOps) -> Iterator[None]:
    """Meanwhile the language model gets the images, as if the model had been given their pixels."""
    slots, decoder = batch[FEATURES], model.get_decoder()
    first, *deeper = (
        ops.place(part.reshape(len(slots), -1, part.shape[-1]), slots) for part in features(model, vision, batch, ops)
    )

    def embed(module: nn.Module, args: Any, kwargs: Any) -> Any:
        text = kwargs["inputs_embeds"]
        return args, kwargs | {"inputs_embeds": torch.where(slots[..., None] >= 0, first.to(text.dtype), text)}

    def add(more: Tensor, module: nn.Module, args: Any, hidden: Tensor) -> Tensor:
        return hidden + more.to(hidden.dtype)

    with ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(embed, with_kwargs=True))
        for number, more in enumerate(deeper):  # DeepStack
            hooks.enter_context(decoder.layers[number].register_forward_hook(partial(add, more)))
        yield


def features(model: Any, vision: Vision, batch: Batch, ops: DeviceOps) -> list[Tensor]:
    """Of all patches, blanks included: those for the embeddings, then those for each of the first layers."""
    tower, function, whole = tower_of(model), model.base_model.get_image_features, _KeptWhole()
    inputs = {name: batch[OF_PROCESSOR + name] for name in vision.inputs}
    inputs = {name: array if vision.is_by_example else array.flatten(0, 1) for name, array in inputs.items()}
    inputs = {name: array if array.is_floating_point() else array.long() for name, array in inputs.items()}
    hooks: list[Callable[..., Any]] = [] if vision.grid_functions else [with_mask(ops.kernel_for)]
    hooks += [_learning, partial(whole.switch, False)]  # the last runs first
    known = {name: _results_of(name, outputs, batch, ops) for name, (_, outputs) in vision.grid_functions.items()}
    inputs |= {GRID: torch.ones(1, 3, dtype=torch.long)} if known else {}
    with functions_wrapped([tower], known, lambda name, _: lambda *_, **__: known[name]), ExitStack() as undo:
        for path, rows in vision.tables.items():
            undo.enter_context(model.get_submodule(path).register_forward_pre_hook(partial(_look_up, rows)))
        for layer in find_layers(tower):
            for hook in hooks:
                undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            undo.enter_context(layer.register_forward_hook(partial(whole.switch, True)))
        with whole:
            output = function(**inputs, return_dict=True)
    parts = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
    return [part if isinstance(part, Tensor) else torch.cat(list(part)) for part in parts]


def _results_of(function: str, outputs: int | None, batch: Batch, ops: DeviceOps) -> Any:
    """What it would give for the grids of all sequences, end to end."""
    results: list[Any] = [None] * (outputs or 1)
    for name, array in batch.items():
        if name.startswith(f"{OF_GRIDS}{function}/"):
            place, kind = name.split("/")[-2:]
            if kind == "edges":
                results[int(place)] = Edges(array, ops.kernel_for(array), batch[REACH].shape[1])
                continue
            if kind == "order":
                rows = torch.arange(len(array), device=array.device, dtype=array.dtype)
                array = array + array.shape[1] * rows[:, None]
            results[int(place)] = (array if array.is_floating_point() else array.long()).flatten(0, 1)
    return tuple(results) if outputs else results[0]


def _look_up(rows: Tensor, table: nn.Module, args: Any) -> tuple[Tensor]:
    """A tower finds them by comparing fractions that are equal but for rounding, which a device may do otherwise."""
    return (rows.to(args[0].device).expand(args[0].shape),)


def _learning(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    is_first = not args[0].requires_grad and any(weight.requires_grad for weight in layer.parameters())
    return (needing_grad(args[0]), *args[1:]) if is_first else args, kwargs


class _Sizes:
    """Stands for numbers that a tower would read from the device."""


class _KeptWhole(TorchFunctionMode):
    """Around its layers, a tower drops its blanks and splits the rest by image. Here it does neither."""

    is_on = True

    def switch(self, is_on: bool, *_: Any) -> None:
        self.is_on = is_on

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_on and func is Tensor.tolist:
            return _Sizes()
        if func in (torch.split, Tensor.split) and isinstance(args[-1], _Sizes):
            return (args[0],)
        is_indexing = self.is_on and func in (Tensor.__getitem__, Tensor.__setitem__)
        if is_indexing and getattr(args[1], "dtype", None) == torch.bool:
            whole, mask, *value = args
            if not value:
                return whole.flatten(0, mask.dim() - 1)
            if isinstance(value[0], Tensor) and whole.shape == mask.shape:  # what was selected, and so is whole too
                return whole.copy_(torch.where(mask, value[0].view_as(whole), whole))
        return func(*args, **kwargs or {})
