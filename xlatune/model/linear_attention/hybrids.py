"""Keep packed examples apart in short convolutions and recurrent layers.

transformers gives these layers' functions the same names in every family, and hands `seq_idx` down to them.
Each is wrapped: given a `Packing` there it runs the form below, and given anything else it is as it was.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from xlatune.model.loading.empty import text_modules
from xlatune.patches import transformers_private

LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}


@dataclass(frozen=True)
class Packing:
    segments: Tensor
    recurrence: Callable[..., Tensor]  # as a `Recurrence` is called
    with_earlier: Callable[[Tensor, int], Tensor] | None = None  # a cache's, while generating


def _convolution(
    packing: Packing,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Causal and depthwise, of [sequences, channels, length]: a sum of shifted copies, each masked by example."""
    tokens, segments, taps = hidden_states.mT, packing.segments, weight.float().unbind(1)[::-1]
    if packing.with_earlier:
        tokens = packing.with_earlier(tokens, (len(taps) - 1) * dilation)
        segments = segments.new_ones(tokens.shape[:2])
    length = tokens.shape[1]
    total = tokens.float() * taps[0]
    for back, tap in zip(range(dilation, length, dilation), taps[1:], strict=False):
        is_same = segments == F.pad(segments[:, :-back], (back, 0), value=-1)
        total = total + torch.where(is_same[..., None], F.pad(tokens[:, :-back], (0, 0, back, 0)), 0.0).float() * tap
    total = total[:, -hidden_states.shape[-1] :] if packing.with_earlier else total
    total = total if bias is None else total + bias
    return (ACT2FN[activation](total) if activation else total).to(tokens.dtype).mT


def _delta_rule(
    packing: Packing,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (tensor * (tensor.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for tensor in (query, key))
    query, key = (_for_each_head(tensor, value) for tensor in (query * query.shape[-1] ** -0.5, key))
    decay = g if g.dim() == 4 else g[..., None]
    return packing.recurrence(query, key, value, decay, beta[..., None], packing.segments), None


def _state_space(
    packing: Packing,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """Mamba 2's C is a query, and its B a key."""
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    step = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()[..., None]
    query, key, value = _for_each_head(C, hidden_states), _for_each_head(B, hidden_states), hidden_states.float()
    output = packing.recurrence(query, key, value * step, A[:, None] * step, None, packing.segments)
    return output if D is None else output + D[:, None] * value


def _for_each_head(shared: Tensor, value: Tensor) -> Tensor:
    return shared[:, :, :, None].expand(-1, -1, -1, value.shape[2] // shared.shape[2], -1).flatten(2, 3)


_PACKED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # with no fused result, a layer calls the parts
}


def prepare(model: nn.Module) -> bool:
    """Wrap the functions in the model's source files. Returns whether it has any."""
    return transformers_private.wrap_for_good(text_modules(model), _PACKED, _or_packed)


def _or_packed(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        packing = kwargs.get("seq_idx")
        return _PACKED[name](packing, *args, **kwargs) if isinstance(packing, Packing) else original(*args, **kwargs)

    return either
