"""Large fp32 linear layers through oneDNN on AMD's CPUs, where torch's MKL takes three times as long."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.model.checks.kernel_check import TOLERANCE, agrees
from xlatune.patches.torch_private import onednn_linear, onednn_packed, operations_by

_LEAST_WEIGHTS, _LEAST_TOKENS = 10**5, 32  # below either, preparing each new shape costs more than it saves
_plain = F.linear


@cache
def is_faster() -> bool:
    """It goes by the vendor and not by a timing, so that a resumed run rounds as it did."""
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text() and torch.backends.mkldnn.is_available() and _works()
    return False


def where_faster() -> AbstractContextManager[Any]:
    return operations_by({"nn.functional.linear": linear}) if is_faster() else nullcontext()


def packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """A linear layer with no gradients, on its own copy of the weight. None if that is too small to gain."""
    if weight.numel() < _LEAST_WEIGHTS:
        return None
    copy = onednn_packed(weight.contiguous())

    def forward(input: Tensor) -> Tensor:
        output = onednn_linear(input.contiguous(), copy)
        return output if bias is None else output + bias

    return forward


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens, has_grad = input.shape[:-1].numel(), torch.is_grad_enabled()
    decodes = not has_grad and input.dim() == 3 and input.shape[1] == 1 < tokens  # a shape that comes again and again
    is_large = weight.dim() == 2 and weight.numel() >= _LEAST_WEIGHTS and (tokens >= _LEAST_TOKENS or decodes)
    if not (is_large and weight.is_cpu and input.dtype == weight.dtype == torch.float32):
        return _plain(input, weight, bias)
    output = _Linear.apply(input, weight) if has_grad else _product(input, weight)
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return _product(input, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (input, weight), (for_input, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        weight_grad = _product(grad.flatten(0, -2).T, input.flatten(0, -2).T) if for_weight else None
        return _product(grad, weight.T) if for_input else None, weight_grad


def _product(input: Tensor, weight: Tensor) -> Tensor:
    """oneDNN is fast on a weight that lies whole, by rows or by columns. Its result is a view, if it has three axes."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn_linear(input.contiguous(), weight).detach()


def _works() -> bool:
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) for shape in ((2, 20, 48), (64, 48), (2, 20, 64))]

    def both_ways(function: Any) -> list[Tensor]:
        inputs = [tensor.clone().requires_grad_() for tensor in given[:2]]
        output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, given[2])]

    def fast() -> list[Tensor]:
        return [*both_ways(_Linear.apply), onednn_linear(given[0], onednn_packed(given[1]))]

    def plain() -> list[Tensor]:
        return [*both_ways(_plain), _plain(*given[:2])]

    with torch.enable_grad():
        return agrees("oneDNN's matmul", "torch's own", fast, plain, TOLERANCE[torch.float32])
