"""A compiled layer is compared with the eager one on the device itself, before it is trusted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from xlatune.model.checks.kernel_check import TOLERANCE, agrees
from xlatune.model.forward import Call, LanguageModel
from xlatune.model.meta_model import MetaModel
from xlatune.patches.torch_private import pytree


class _Reached(Exception):
    pass


def compiled_layers_work(
    meta_model: MetaModel, device: torch.device, call: Call[Any], compiled: Callable[[Any], Any]
) -> bool:
    """Tries the first layer, with its real weights, before the model is sharded: a failure then harms nothing."""
    layer, model = meta_model.layers[0], LanguageModel(meta_model.base, meta_model.capabilities).eval()
    unneeded = {module for other in meta_model.layers[1:] for module in other.modules()}
    unneeded.add(meta_model.base.get_output_embeddings())
    empty = {weight: weight.get() for weight in meta_model.weights if weight.slots[0][0] not in unneeded}
    seen: list[Any] = []

    def stop(module: nn.Module, args: Any, kwargs: Any) -> None:
        seen.extend(pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs)))
        raise _Reached

    def both_ways(forward: Callable[..., Any]) -> Sequence[Tensor]:
        (hidden, *args), kwargs = seen
        hidden = hidden.clone().requires_grad_()
        output = pytree.tree_leaves(forward(hidden, *args, **kwargs))[0]
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(output, [hidden, *trained], direction, materialize_grads=True)
        return [output, torch.cat([grad.flatten() for grad in grads])]

    try:
        for weight in empty:
            dtype = meta_model.dtype if weight.trained else weight.dtype
            weight.put(nn.Parameter(meta_model.read(weight).to(device, dtype), weight.trained))
        with layer.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            model(call)
        return agrees(
            "The compiled layer",
            "eager layers",
            lambda: both_ways(compiled(layer.forward)),
            lambda: both_ways(layer.forward),
            TOLERANCE[meta_model.dtype],
        )
    finally:
        if meta_model.router_weight:  # their hooks come later, and dynamo would not notice them
            torch.compiler.reset()
        for weight, parameter in empty.items():
            weight.put(parameter)
