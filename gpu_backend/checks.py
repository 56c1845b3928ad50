"""Each fast path is compared with the plain one on the device itself, before it is trusted."""

import torch
from torch import Tensor

from gpu_backend.update import fused_adamw
from xlatune.model.attention import packed as attention
from xlatune.model.checks.kernel_check import TOLERANCE, agrees
from xlatune.model.ops import DeviceOps, WholeLogitsOps
from xlatune.optim import AdamW, Whole


def chunked_loss_works(device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(shape, generator=generator).to(device, dtype) for shape in ((2, 48, 64), (512, 64)))
    targets = torch.randint(-100, 512, (2, 48), generator=generator).clamp(min=-1).to(device)

    def both_ways(ops: DeviceOps) -> list[Tensor]:
        inputs = [hidden.clone().requires_grad_(), (weight / 8).requires_grad_()]
        ops.chunk_logits = 2 * 16 * 512
        loss = ops.loss(inputs[0], targets, lambda part: part @ inputs[1].T, inputs[1:], 512)[0]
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
