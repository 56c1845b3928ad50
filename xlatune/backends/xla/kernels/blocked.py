"""Attention in plain XLA operations, a block of queries at a time. It runs wherever splash cannot.

A block meets only the keys that it could see: none after it but within an image, and none further back than the
longest example. The backward pass is written out, so that no score matrix is ever transposed.
"""

from typing import Any

import torch
from torch import Tensor

from xlatune.backends.xla.lowering.matmul import einsum
from xlatune.model.attention.packed import Rule, plain

BLOCKS = 4  # more would skip more scores, but each adds to the graph and to its compilation time
SHORTEST_BLOCK = 128


class Blocked:
    def __init__(self, longest_example: int) -> None:
        self._longest = longest_example

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        if rule.dropout:
            return plain(query, key, value, segments, rule, sinks)
        batch_size, heads, length, _ = query.shape
        grouped = (query * rule.scale).view(batch_size, key.shape[1], -1, length, query.shape[-1])
        ahead = rule.ahead
        is_tower = isinstance(ahead, int) and ahead > 0
        window = min(rule.window or length, length if is_tower else self._longest)
        beyond = ahead if isinstance(ahead, int) else self._longest
        size = max(SHORTEST_BLOCK, -(-length // BLOCKS))
        index = torch.arange(length, device=query.device, dtype=torch.int32)
        parts, sinks = [], None if sinks is None else sinks.float().reshape(*grouped.shape[:3], 1, 1)
        for start in range(0, length, size):
            asks, keys = slice(start, start + size), slice(max(0, start - window + 1), start + size + beyond)
            distance = index[asks, None] - index[None, keys]
            least = -ahead if isinstance(ahead, int) else -ahead[:, asks, None]
            visible = (segments[:, asks, None] == segments[:, None, keys]) & (distance >= least) & (distance < window)
            parts.append(
                _Block.apply(grouped[:, :, :, asks], key[:, :, keys], value[:, :, keys], visible, rule.softcap, sinks)
            )
        return torch.cat(parts, 3).view(batch_size, heads, length, -1).transpose(1, 2).contiguous()


class _Block(torch.autograd.Function):
    """query is [sequences, kv heads, heads that share one, queries, dim]; visible is [sequences, queries, keys]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, softcap: float | None, sinks: Any
    ) -> Tensor:
        scores = einsum("bghqd,bgkd->bghqk", query, key).float()
        ctx.slope = None
        if softcap:
            scores = torch.tanh(scores / softcap)
            ctx.slope, scores = 1 - scores * scores, scores * softcap
        scores = torch.where(visible[:, None, None], scores, torch.finfo(torch.float32).min)
        top = scores.amax(-1, keepdim=True)
        top = top if sinks is None else torch.maximum(top, sinks)
        powers, ctx.sunk = (scores - top).exp(), None if sinks is None else (sinks - top).exp()
        total = powers.sum(-1, keepdim=True)
        total = total if sinks is None else total + ctx.sunk
        output = einsum("bghqk,bgkd->bghqd", powers.to(value.dtype), value).float() / total
        ctx.kept = query, key, value, powers, total, output.clone()
        return output.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, powers, total, output = ctx.kept
        scaled = grad.float() / total
        grad = scaled.to(value.dtype)
        mean = (scaled * output).sum(-1, keepdim=True)
        scores_grad = einsum("bghqd,bgkd->bghqk", grad, value).float() - mean
        scores_grad = powers * scores_grad if ctx.slope is None else powers * scores_grad * ctx.slope
        scores_grad = scores_grad.to(value.dtype)
        query_grad = einsum("bghqk,bgkd->bghqd", scores_grad, key)
        key_grad = einsum("bghqd,bghqk->bgdk", query, scores_grad)
        value_grad = einsum("bghqd,bghqk->bgdk", grad, powers.to(value.dtype))
        sinks_grad = None if ctx.sunk is None else -(ctx.sunk * mean).sum(3, keepdim=True)
        return query_grad, key_grad.transpose(2, 3), value_grad.transpose(2, 3), None, None, sinks_grad
