"""One layer of experts with biases and an adapter, under routings that are hard to get right."""

import torch

from xlatune.model.moe.experts import Experts, Projection
from xlatune.model.moe.grouped_matmul import Stack

COUNT, CHOSEN, HIDDEN, INNER, RANK = 8, 3, 20, 12, 2
FIXED = {"up": (2 * INNER, HIDDEN), "up_bias": (2 * INNER,), "down": (INNER, HIDDEN), "down_bias": (HIDDEN,)}
FIXED |= {"first": (RANK, HIDDEN), "second": (RANK, 2 * INNER)}


def case(seed, tokens):
    """By turns: even; all on the first experts; all on the last; and with every other expert left out."""
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.arange(COUNT)
    liking = [0 * numbers, -numbers, numbers, numbers % 2][seed % 4] + torch.rand(tokens, COUNT, generator=generator)
    given = {name: torch.randn(COUNT, *shape, generator=generator) / 3 for name, shape in FIXED.items()}
    given |= {name: torch.randn(tokens, HIDDEN, generator=generator) for name in ("hidden", "grad")}
    return given | {
        "shares": torch.rand(tokens, CHOSEN, generator=generator),
        "chosen": liking.topk(CHOSEN).indices.int(),
    }


def gated(both):
    return both[..., :INNER].tanh() * both[..., INNER:]


def _with_gradients(function, given):
    leaves = {name: given[name].detach().requires_grad_() for name in ("hidden", "shares", *FIXED)}
    output = function(**leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), given["grad"])
    return {"output": output.detach()} | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def both_ways(kernel, given):
    def run(hidden, shares, up, up_bias, down, down_bias, first, second):
        adapter = Stack((first,), True), Stack((second,), False)
        layer = Experts(
            Projection(Stack((up,), True), up_bias, adapter), gated, Projection(Stack((down,), False), down_bias)
        )
        return kernel(layer, hidden, given["chosen"], shares)

    return _with_gradients(run, given)


def expected(given):
    def run(hidden, shares, up, up_bias, down, down_bias, first, second):
        chosen = given["chosen"].long()
        inner = gated(torch.einsum("th,tkuh->tku", hidden, (up + second.mT @ first)[chosen]) + up_bias[chosen])
        return ((torch.einsum("tki,tkih->tkh", inner, down[chosen]) + down_bias[chosen]) * shares[..., None]).sum(1)

    return _with_gradients(run, given)
