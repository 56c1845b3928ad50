"""Attention for packed sequences that spends nothing on other examples' tokens.

Each kernel is made for one micro-batch, from its segments while they are still on the host. A vision tower's are
read back, once a micro-batch.
"""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

from xlatune.model.attention.packed import Rule, beside_sinks, plain, visible, with_sink_keys
from xlatune.patches import torch_private


class ByExample:
    """torch's fused attention, called on each example alone."""

    def __init__(self, segments: Tensor) -> None:
        self._lengths = [[len(list(run)) for _, run in itertools.groupby(sequence)] for sequence in segments.tolist()]

    @torch.compiler.disable  # the lengths change with every micro-batch
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        if query.is_cuda:  # the memory-efficient kernel, the only fused one on a T4, takes no grouped heads
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        lengths = list(itertools.chain(*self._lengths))
        examples = zip(*(t.transpose(1, 2).flatten(0, 1).split(lengths) for t in (query, key, value)), strict=True)
        own = (None if sinks is None else sinks[row, None] for row, each in enumerate(self._lengths) for _ in each)
        rules = [rule] * len(lengths)
        if isinstance(rule.ahead, Tensor):
            rules = [replace(rule, ahead=part[None]) for part in rule.ahead.flatten().split(lengths)]
        outputs = [
            _one(*(part.transpose(0, 1)[None] for part in parts), rule=its, sinks=next(own))
            for parts, its in zip(examples, rules, strict=True)
        ]
        return torch.cat(outputs, 1).unflatten(1, segments.shape)[0]


def _one(query: Tensor, key: Tensor, value: Tensor, *, rule: Rule, sinks: Tensor | None) -> Tensor:
    length, width, scale = query.shape[2], value.shape[3], rule.scale
    if rule.softcap:
        return plain(query, key, value, query.new_ones(1, length), rule, sinks)
    is_masked = (rule.window or length) < length or isinstance(rule.ahead, Tensor)
    mask = visible(query.new_ones(1, length), rule.window, rule.ahead)[0] if is_masked else None
    if sinks is not None:  # their key gets a query too, so that the mask stays causal
        (query, key, value), scale = with_sink_keys(query * scale, key, value, sinks, 1, 8), 1.0
        query, mask = F.pad(query, (0, 0, 1, 0)), None if mask is None else F.pad(mask, (1, 0, 1, 0), value=True)
    grouped = query.shape[1] != key.shape[1]
    options: dict[str, Any] = {"is_causal": mask is None and rule.is_causal, "scale": scale, "enable_gqa": grouped}
    output = F.scaled_dot_product_attention(query, key, value, mask, rule.dropout, **options)
    return (output if sinks is None else output[:, :, 1:, :width]).transpose(1, 2)


class Flex:
    """One compiled kernel for all sequences, which skips the blocks that hold no visible key."""

    def __init__(self, segments: Tensor) -> None:
        self._fallback = ByExample(segments)
        self._masks: dict[int | None, Any] = {}

    @torch.compiler.disable  # it is compiled by itself, so that a layer's graph does not depend on the mask
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        if rule.dropout or not rule.is_causal:
            return self._fallback(query, key, value, segments, rule, sinks)
        if rule.window not in self._masks:
            self._masks[rule.window] = _block_mask(segments, rule.window)
        given = query, key, value, _capping(rule.softcap), self._masks[rule.window], rule.scale
        try:
            output = _compiled(flex.flex_attention, True)(*given, enable_gqa=True, return_lse=sinks is not None)
        except torch_private.recompile_limit_error():  # run eagerly, it would hold every score
            return self._fallback(query, key, value, segments, rule, sinks)
        if sinks is not None:
            output = (output[0] * beside_sinks(output[1], sinks)[..., None]).to(query.dtype)
        return output.transpose(1, 2).contiguous()


def _block_mask(segments: Tensor, window: int | None) -> Any:
    sequences, length = segments.shape
    reach = window or length
    padded = F.pad(segments, (0, -length % 128), value=-1)  # the kernel looks at whole blocks

    def has_vision(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (padded[sequence, query] == padded[sequence, key]) & (query >= key) & (query - key < reach)

    return _compiled(flex.create_block_mask)(has_vision, sequences, None, length, length, segments.device)


@functools.cache
def _capping(cap: float | None) -> Any:
    return cap and (lambda score, *_: torch.tanh(score / cap) * cap)


@functools.cache
def _compiled(function: Any, or_raise: bool = False) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=or_raise)
