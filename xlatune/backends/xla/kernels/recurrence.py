"""The recurrence of a hybrid's layers on XLA: each device runs its own heads, and scans over the chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xlatune.backends.xla.layers.saved_activations import keep
from xlatune.backends.xla.layers.scan import scan
from xlatune.backends.xla.lowering.primitives import apart, matmul_at, take
from xlatune.backends.xla.spmd.sharding import BATCH, HEADS, UNSHARDED, Sharding, Spec
from xlatune.model.linear_attention.recurrence import TpuRecurrence


class Scanned(TpuRecurrence):
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, segments: Tensor
    ) -> Tensor:
        mesh, given = self._sharding.mesh, [query, key, value, decay, *([] if beta is None else [beta])]
        spec = BATCH if value.shape[2] % mesh.count(HEADS[1]) else {**BATCH, 2: HEADS[1]}

        def local(segments: Tensor, *tensors: Tensor) -> Tensor:
            query, key, value, decay, *beta = tensors
            return TpuRecurrence.__call__(self, query, key, value, decay, beta[0] if beta else None, segments)

        return keep(_OnEachDevice.apply(local, self._sharding, spec, segments, *given), spec)

    def matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse is made of its own earlier results, so rounding them to bf16 would add up."""
        return matmul_at("highest" if dtype == torch.float32 else "high", left, right)

    def states(self, kept: Tensor, mixed: Tensor | None, added: Tensor, reverse: bool) -> Tensor:
        def iteration(index: Tensor, carry: list[Tensor], fixed: list[Tensor]) -> Any:
            (state,), (share, new, *matrices) = carry, (take(stack, index) for stack in fixed)
            return [sum((matrix @ state for matrix in matrices), share * state + new)], [(state, {})]

        fixed = [kept, added] if mixed is None else [kept, added, mixed]
        return scan(iteration, len(added), [torch.zeros_like(added[0])], fixed, (), UNSHARDED, reverse)[1][0]


class _OnEachDevice(torch.autograd.Function):
    """It keeps its inputs alone, and the backward pass computes the rest again."""

    @staticmethod
    def forward(ctx: Any, function: Any, sharding: Sharding, spec: Spec, segments: Tensor, *given: Tensor) -> Tensor:
        ctx.function, ctx.sharding, ctx.spec = function, sharding, spec
        ctx.local = [sharding.to_local(segments, BATCH), *(sharding.to_local(t.detach(), spec) for t in given)]
        return sharding.to_global(apart(lambda *local: [function(*local)], *ctx.local)[0], spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def gradients(grad: Tensor, segments: Tensor, *given: Tensor) -> Sequence[Tensor]:
            with torch.enable_grad():
                output = ctx.function(segments, *(tensor.requires_grad_() for tensor in given))
            return torch.autograd.grad(output, given, grad)

        found = apart(gradients, ctx.sharding.to_local(grad, ctx.spec), *ctx.local)
        return None, None, None, None, *(ctx.sharding.to_global(part, ctx.spec) for part in found)
