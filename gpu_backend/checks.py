"""Each fast path is compared with the plain one on the device itself, before it is trusted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gpu_backend.update import fused_adamw
from xlatune.model import attention
from xlatune.model.blueprint import Blueprint
from xlatune.model.kernel_check import TOLERANCE, agrees
from xlatune.model.language_model import Call, LanguageModel
from xlatune.model.ops import DeviceOps, WholeLogitsOps
from xlatune.optim import AdamW, Whole
from xlatune.utils.torch_private import pytree


def chunked_loss_works(device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(shape, generator=generator).to(device, dtype) for shape in ((2, 48, 64), (512, 64)))
    targets = torch.randint(-100, 512, (2, 48), generator=generator).clamp(min=-1).to(device)

    def both_ways(ops: DeviceOps) -> list[Tensor]:
        inputs = [hidden.clone().requires_grad_(), (weight / 8).requires_grad_()]
        ops.chunk_logits = 2 * 16 * 512
        loss = ops.loss(inputs[0], targets, lambda part: part @ inputs[1].T, inputs[1:], 512)
        return [loss, *torch.autograd.grad(loss, inputs)]

    fast, plain = DeviceOps(attention.plain), WholeLogitsOps(attention.plain)
    return agrees(
        "The chunked loss", "whole logits", lambda: both_ways(fast), lambda: both_ways(plain), TOLERANCE[dtype]
    )


def fused_adamw_works(optimizer: AdamW, device: torch.device) -> bool:
    weight, grad, mean, square = torch.rand(4, 33, 7, generator=torch.Generator().manual_seed(0)).to(device)
    moments = {"exp_avg": mean, "exp_avg_sq": square}

    def fused() -> list[Tensor]:
        new, state = weight.clone(), {name: value.clone() for name, value in moments.items()}
        fused_adamw(optimizer, [new], [grad * 4], [state], True, 3, 0.1, weight.new_full((), 4), weight.new_zeros(()))
        return [new - weight, *state.values()]

    def plain() -> list[Tensor]:
        new, state = optimizer.update(weight, grad, moments, optimizer.coefficients(3, 0.1), True, Whole((33, 7)))
        return [new - weight, *state.values()]

    return agrees("The fused optimizer", "the plain one", fused, plain, TOLERANCE[torch.float32])


class _Reached(Exception):
    pass


def compiled_layers_work(blueprint: Blueprint, device: torch.device, call: Call[Any]) -> bool:
    """Tries the first layer, with its real weights, before the model is sharded: a failure then harms nothing."""
    layer, model = blueprint.layers[0], LanguageModel(blueprint.base, blueprint.capabilities).eval()
    unneeded = {module for other in blueprint.layers[1:] for module in other.modules()}
    unneeded.add(blueprint.base.get_output_embeddings())
    empty = {weight: weight.get() for weight in blueprint.weights if weight.slots[0][0] not in unneeded}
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
            dtype = blueprint.dtype if weight.trained else weight.dtype
            weight.put(nn.Parameter(blueprint.read(weight).to(device, dtype), weight.trained))
        with layer.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            model(call)
        return agrees(
            "The compiled layer",
            "eager layers",
            lambda: both_ways(torch.compile(layer.forward, dynamic=False)),
            lambda: both_ways(layer.forward),
            TOLERANCE[blueprint.dtype],
        )
    finally:
        if blueprint.router_weight:  # their hooks come later, and dynamo would not notice them
            torch.compiler.reset()
        for weight, parameter in empty.items():
            weight.put(parameter)
