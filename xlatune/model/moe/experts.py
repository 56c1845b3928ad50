"""A mixture's experts, run on the tokens that chose them alone. They are reached through transformers' interface.

Each choice of an expert by a token is a row. The rows are sorted by expert and go through grouped
matmuls, so no shape depends on the routing, and no token is dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from xlatune.model.moe.grouped_matmul import Grouped, Stack
from xlatune.model.quantization.four_bit import FourBitStack
from xlatune.patches import transformers_private

NAME = "xlatune"
ROUND_ROOM = 1.25  # on an expert axis: the rows that a device takes at a time, over those of even routing


class Mixture(NamedTuple):
    """The sizes of one layer's experts."""

    experts: int
    chosen: int  # by each token
    hidden: int
    up: int  # outputs of the first projection, the gate's included
    inner: int


class Projection(NamedTuple):
    """Every tensor's first dimension is the experts."""

    weight: Stack
    bias: Tensor | None = None
    adapter: tuple[Stack, ...] = ()  # LoRA's two thin factors, the second one scaled

    def __call__(self, rows: Tensor, grouped: Grouped, bias_shares: Tensor | None = None) -> Tensor:
        output = grouped.linear(rows, self.weight)
        if self.adapter:
            output = output + grouped.linear(grouped.linear(rows, self.adapter[0]), self.adapter[1])
        if self.bias is None:
            return output
        bias = grouped.membership(rows.dtype) @ self.bias
        return output + (bias if bias_shares is None else (bias * bias_shares).to(rows.dtype))


class Experts(NamedTuple):
    up: Projection
    activation: Callable[[Tensor], Tensor]
    down: Projection

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.up.weight.parts[0])

    def __call__(self, rows: Tensor, shares: Tensor, grouped: Grouped) -> Tensor:
        """The router's shares come before the last matmul, so that their gradient does not need its result."""
        inner = self.activation(self.up(rows, grouped)) * shares[:, None]
        return self.down(inner.to(rows.dtype), grouped, shares[:, None])


# hidden [tokens, width], and each token's experts and their shares [tokens, chosen]; gives [tokens, width].
Kernel = Callable[[Experts, Tensor, Tensor, Tensor], Tensor]


def sorting(kind: Callable[[Tensor, int], Grouped]) -> Kernel:
    """For a device that has all experts, and leaves the gradients to autograd."""

    def run(experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        groups, order = (part.int() for part in chosen.flatten().sort(stable=True))
        inverse = order.argsort().int()  # torch_xla aborts when a sort's own result is used as an index
        rows = _Permuted.apply(hidden[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1), order, inverse)
        rows = experts(rows, _Permuted.apply(shares.flatten(), order, inverse), kind(groups, experts.count))
        return _Permuted.apply(rows, inverse, order).unflatten(0, chosen.shape).sum(1)

    return run


class _Permuted(torch.autograd.Function):
    """Its gradient is a gather too. A TPU is slow to scatter, and a GPU does it in no fixed order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def expert_modules(model: nn.Module) -> list[Any]:
    """Those that go through transformers' experts interface, but for any with a norm after each expert."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed")
        if not getattr(module, "has_post_expert_norm", False)
    ]


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def use_kernel(model: nn.Module, kernel: Kernel) -> None:
    for module in expert_modules(model):
        transformers_private.set_experts_implementation(module.config, NAME)
        module.xlatune_kernel = kernel


def take_adapter(module: Any, name: str, adapter: Any) -> bool:
    """Whether `module` is experts, which then apply the factors of this adapter on their weight `name`."""
    if is_taken := module in expert_modules(module) and name in stack_names(module):
        module.xlatune_adapters = getattr(module, "xlatune_adapters", {}) | {name: adapter}
    return is_taken


def _projection(module: Any, name: str, dtype: torch.dtype) -> Projection:
    weight, adapter = getattr(module, name), getattr(module, "xlatune_adapters", {}).get(name)
    if isinstance(weight, FourBitStack):
        stack = Stack((weight.codes, weight.scales), False, weight.columns)
    else:
        stack = Stack((weight,), not module.is_transposed)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if adapter is None:
        return Projection(stack, bias)
    first, second = adapter.factors()
    return Projection(stack, bias, (Stack((first.to(dtype),), True), Stack((second.to(dtype),), False)))


def _forward(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    up, down = (_projection(module, name, hidden.dtype) for name in stack_names(module))
    activation = transformers_private.gate_of(module) if module.has_gate else module.act_fn
    return module.xlatune_kernel(Experts(up, activation, down), hidden, chosen, shares)


ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
