"""Sparse experts on the SPMD mesh.

The devices of an expert axis each keep some of the experts. They gather each other's tokens, work
on the rows that chose their own experts, and sum the results. How many rows those are depends on the
routing, so a device takes them in rounds of a fixed size, until none is left. The backward pass
computes a round's first matmul again, and so nothing of a round is kept.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.backends.xla.kernels.grouped import Looped
from xlatune.backends.xla.layers.scan import loop
from xlatune.backends.xla.lowering.primitives import apart, divided, take
from xlatune.backends.xla.spmd.sharding import EXPERTS, Sharding
from xlatune.distributed.mesh import AXES
from xlatune.model.moe.experts import ROUND_ROOM, Experts
from xlatune.patches.torch_private import pytree

Kind = Callable[[Tensor, int, int], Looped]
Work = Callable[..., list[Tensor]]  # of a round, and the tensors that all rounds share
_BLOCK_BITS = 7  # tokens are summed in blocks of 128


class ShardedExperts:
    def __init__(self, kind: Kind, sharding: Sharding) -> None:
        self._kind, self._sharding = kind, sharding

    def __call__(self, experts: Experts, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        weights = [leaf for leaf in pytree.tree_leaves(experts) if isinstance(leaf, Tensor)]
        return _Routed.apply(_Layer(self._kind, self._sharding, experts, chosen.int()), hidden, shares, *weights)


class _Round:
    """Some of a device's rows: their experts, and their places in the flattened choices."""

    def __init__(self, layer: "_Layer", groups: Tensor, places: Tensor) -> None:
        self.grouped, self.places = layer.kind(groups, layer.count, layer.load), places
        self.tokens, self._total = divided(places, layer.chosen.shape[1]), layer.tokens
        blocks = math.ceil(self._total / 2**_BLOCK_BITS)
        tokens, order = torch.where(groups < layer.count, self.tokens, blocks << _BLOCK_BITS).sort()
        self._by_token, self._order = layer.kind(tokens >> _BLOCK_BITS, blocks, layer.load), order.int()
        self._in_block = _one_hot(tokens & (2**_BLOCK_BITS - 1), 2**_BLOCK_BITS)

    def inputs(self, hidden: Tensor, shares: Tensor) -> list[Tensor]:
        return [hidden.index_select(0, self.tokens), shares.flatten().index_select(0, self.places)]

    def summed(self, rows: Tensor) -> Tensor:
        """For each token, the sum of its rows. That is a grouped matmul too, and a TPU is slow to scatter."""
        sums = self._by_token.outer(self._in_block.to(rows.dtype), rows.index_select(0, self._order))
        return sums.flatten(0, 1)[: self._total]


class _Layer:
    """One call of a layer's experts. Its sizes are those of one device."""

    def __init__(self, kind: Kind, sharding: Sharding, experts: Experts, chosen: Tensor) -> None:
        self.kind, self.chosen, self._sharding, self._experts, mesh = kind, chosen, sharding, experts, sharding.mesh
        own = AXES if len(chosen) % mesh.size == 0 else tuple(axis for axis in AXES if axis != "tensor")
        self._own, self._others = {0: own}, tuple(axis for axis in own if axis != "expert")
        self.count, self.tokens = experts.count // mesh.expert, len(chosen) // mesh.count(self._others)
        self.load = self.tokens * chosen.shape[1] // mesh.expert

    def forward(self, hidden: Tensor, shares: Tensor, weights: Sequence[Tensor]) -> Tensor:
        def work(round: _Round, hidden: Tensor, shares: Tensor, *weights: Tensor) -> list[Tensor]:
            rows, row_shares = round.inputs(hidden, shares)
            return [round.summed(self._with(weights)(rows, row_shares, round.grouped))]

        local = self._local([hidden, shares], weights)
        return self._over_experts(*self._on_each_device(work, local, [0]))

    def backward(self, grad: Tensor, inputs: Sequence[Tensor], learns: Sequence[bool]) -> list[Tensor | None]:
        """`inputs` are those of `forward`, and `learns` says which of its weights need a gradient."""

        def work(round: _Round, grad: Tensor, hidden: Tensor, shares: Tensor, *weights: Tensor) -> list[Tensor]:
            pairs = zip([*round.inputs(hidden, shares), *weights], [True, True, *learns], strict=True)
            leaves = [tensor.detach().requires_grad_(learning) for tensor, learning in pairs]
            with torch.enable_grad():
                output = self._with(leaves[2:])(leaves[0], leaves[1], round.grouped)
            learning = [leaf for leaf in leaves if leaf.requires_grad]
            rows, row_shares, *learned = torch.autograd.grad(output, learning, grad.index_select(0, round.tokens))
            slots = _one_hot(round.places - round.tokens * shares.shape[1], shares.shape[1])
            by_slot = torch.where(slots, row_shares[:, None], 0.0).to(rows.dtype)
            return [round.summed(rows), round.summed(by_slot).to(shares.dtype), *learned]

        local = self._local([grad, *inputs[:2]], inputs[2:])
        like = [place for place, learning in enumerate([False, True, True, *learns]) if learning]
        hidden, shares, *learned = self._on_each_device(work, local, like)
        summed = (self._sharding.to_global(part[None], {0: self._others, 1: EXPERTS[0]}).sum(0) for part in learned)
        return [*map(self._over_experts, (hidden, shares)), *(next(summed) if wanted else None for wanted in learns)]

    def _with(self, weights: Sequence[Tensor]) -> Experts:
        rest = iter(weights)
        return pytree.tree_map_only(Tensor, lambda _: next(rest), self._experts)

    def _local(self, by_token: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        sharding = self._sharding
        gathered = [sharding.to_local(sharding.constrain(t, self._own), {0: self._others}) for t in by_token]
        return [*gathered, *(sharding.to_local(weight, EXPERTS) for weight in weights)]

    def _over_experts(self, part: Tensor) -> Tensor:
        whole = self._sharding.to_global(part[None], {**EXPERTS, 1: self._others})
        return self._sharding.constrain(whole.sum(0), self._own)

    def _on_each_device(self, work: Work, local: list[Tensor], like: list[int]) -> list[Tensor]:
        """The sums over the rounds of what `work` gives, which is like those of `local` at the places `like`."""
        firsts = torch.arange(0, self._experts.count, self.count, device=self.chosen.device, dtype=torch.int32)
        routing = self._local([self.chosen], [firsts])
        return apart(partial(self._in_rounds, work, like), *routing, *local)

    def _in_rounds(self, work: Work, like: list[int], chosen: Tensor, first: Tensor, *fixed: Tensor) -> list[Tensor]:
        chosen = chosen.flatten()
        if self._sharding.mesh.expert == 1:
            groups, places = chosen.sort()
            return work(_Round(self, groups, places.int()), *fixed)
        chosen = chosen - first
        is_own = (chosen >= 0) & (chosen < self.count)
        groups, places = torch.where(is_own, chosen, self.count).sort()
        size = min(len(chosen), 256 * math.ceil(ROUND_ROOM * self.load / 256))
        tables = [
            F.pad(numbers, (0, -len(chosen) % size), value=filler).view(-1, size)
            for numbers, filler in ((groups, self.count), (places.int(), 0))
        ]

        def iteration(index: Tensor, sums: list[Tensor], inner: list[Tensor]) -> list[Tensor]:
            found = work(_Round(self, take(inner[0], index), take(inner[1], index)), *inner[2:])
            return [total + part for total, part in zip(sums, found, strict=True)]

        rounds = divided(is_own.sum(dtype=torch.int32) + (size - 1), size)
        return loop(iteration, rounds, 1, [torch.zeros_like(fixed[place]) for place in like], [*tables, *fixed])


def _one_hot(numbers: Tensor, count: int) -> Tensor:
    return numbers[:, None] == torch.arange(count, device=numbers.device, dtype=torch.int32)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, hidden: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(hidden, shares, *weights)
        return layer.forward(hidden, shares, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.layer.backward(grad, ctx.saved_tensors, ctx.needs_input_grad[3:])
