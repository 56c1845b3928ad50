"""Attention over packed sequences, reached through transformers' attention and mask interfaces.

The model asks for its mask and gets a `PackingMask`, which it hands down to each layer unread. No
tensor is built or read back for it, and a recomputed layer gets the same one again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from xlatune.errors import UserError

NAME = "xlatune"


@dataclass(frozen=True)
class Rule:
    """How scores are formed, besides causally and within an example."""

    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it
    softcap: float | None = None
    dropout: float = 0.0


class Heads(NamedTuple):
    """One layer's attention, as a kernel meets it."""

    queries: int
    keys: int
    width: int
    value_width: int
    softcap: float | None
    is_windowed: bool


# query [sequences, heads, length, dim], key and value [sequences, kv heads, length, dim], and segments
# [sequences, length], which number the examples of a sequence; gives [sequences, length, heads, dim].
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Rule], Tensor]


@dataclass(frozen=True)
class PackingMask:
    segments: Tensor
    kernel: Kernel
    window: int | None = None

    def __getitem__(self, parts: Any) -> "PackingMask":
        """Gemma 4 cuts its mask to the tokens whose logits are wanted, which in training are all of them."""
        for part in parts if isinstance(parts, tuple) else (parts,):
            if not isinstance(part, slice) or part not in (slice(None), slice(0, None)):
                raise TypeError("it reads its attention mask")
        return self


_current: ContextVar[PackingMask] = ContextVar("packing_mask")


@contextmanager
def packed(segments: Tensor, kernel: Kernel) -> Iterator[None]:
    token = _current.set(PackingMask(segments, kernel))
    try:
        yield
    finally:
        _current.reset(token)


def why_unpacked(model: Any) -> str | None:
    """Why examples could see each other if this model got packed sequences; None if they could not."""
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        return "its attention does not go through transformers' attention interface"
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has layers that mix tokens by other means than causal attention"
    if any("sink" in name for name, _ in model.named_parameters()):
        return "its attention has sinks"
    return None


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> PackingMask:
    if use_vmap:
        raise UserError("This model lays its own pattern over the causal mask, which xlatune cannot reproduce.")
    return replace(_current.get(), window=local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    biased = any(others.get(name) is not None for name in ("s_aux", "position_bias"))
    if biased or not isinstance(attention_mask, PackingMask) or not getattr(module, "is_causal", True):
        raise UserError(f"{type(module).__name__} is not plain causal attention, so xlatune cannot train this model.")
    rule = Rule(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, dropout)
    return attention_mask.kernel(query, key, value, attention_mask.segments, rule), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


def visible(segments: Tensor, window: int | None) -> Tensor:
    """[sequences, query, key]: whether the query may attend to the key."""
    index = torch.arange(segments.shape[1], device=segments.device, dtype=torch.int32)
    distance = index[:, None] - index[None, :]
    near = (distance >= 0) & (distance < window) if window else distance >= 0
    return (segments[:, :, None] == segments[:, None, :]) & near


def plain(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule) -> Tensor:
    """The reference kernel. It holds every score, so its memory grows with the square of the sequence length."""
    batch_size, heads, length, _ = query.shape
    groups = key.shape[1]
    # The heads that share a key are stacked along the query axis, so keys are never repeated.
    stacked = (query * rule.scale).reshape(batch_size, groups, heads // groups * length, -1)
    scores = (stacked @ key.mT).float().view(batch_size, heads, length, length)
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores.masked_fill(~visible(segments, rule.window)[:, None], torch.finfo(torch.float32).min)
    shares = F.dropout(scores.softmax(-1).to(value.dtype), rule.dropout).view(batch_size, groups, -1, length)
    return (shares @ value).view(batch_size, heads, length, -1).transpose(1, 2).contiguous()
