"""Attention over packed sequences, reached through transformers' attention and mask interfaces.

The model asks for its mask and gets a `PackingMask`, which it hands down to each layer unread. No
tensor is built or read back for it, and a recomputed layer gets the same one again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from xlatune.errors import UserError
from xlatune.model.linear_attention import hybrids
from xlatune.model.loading.empty import text_modules

NAME = "xlatune"


@dataclass(frozen=True)
class Rule:
    """How scores are formed, besides within an example."""

    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it
    softcap: float | None = None
    dropout: float = 0.0
    # The later tokens that a token sees too: one number in a vision tower, or [sequences, length] around images.
    ahead: int | Tensor = field(default=0, compare=False)

    @property
    def is_causal(self) -> bool:
        return isinstance(self.ahead, int) and not self.ahead


class Heads(NamedTuple):
    """One layer's attention, as a kernel meets it."""

    queries: int
    keys: int
    width: int
    value_width: int
    softcap: float | None
    is_windowed: bool
    has_sinks: bool = False
    is_causal: bool = True


class Kernel(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
    ) -> Tensor:
        """Gives [sequences, length, heads, dim].

        query is [sequences, heads, length, dim], and key and value are [sequences, kv heads, length, dim].
        segments [sequences, length] number the examples of a sequence.
        sinks [sequences, heads] are the scores of one more key, which every query sees and whose value is 0.
        """


@dataclass(frozen=True)
class PackingMask:
    segments: Tensor
    kernel: Kernel
    window: int | None = None
    ahead: int | Tensor = 0
    windowed_ahead: int | Tensor = 0  # the same, for a layer that has a window

    def __getitem__(self, parts: Any) -> "PackingMask":
        """Gemma 4 cuts its mask to the tokens whose logits are wanted, which in training are all of them."""
        for part in parts if isinstance(parts, tuple) else (parts,):
            if not isinstance(part, slice) or part not in (slice(None), slice(0, None)):
                raise TypeError("it reads its attention mask")
        return self


_current: ContextVar[PackingMask] = ContextVar("packing_mask")


@contextmanager
def packed(segments: Tensor, kernel: Kernel, *ahead: int | Tensor) -> Iterator[None]:
    token = _current.set(PackingMask(segments, kernel, None, *ahead))
    try:
        yield
    finally:
        _current.reset(token)


def why_unpacked(model: Any, is_hybrid: bool) -> str | None:
    """Why examples could see each other in packed sequences, in ways that a probe of short ones may miss."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    others = kinds - {"full_attention", "sliding_attention", "mlp", "moe"}
    if is_hybrid:  # transformers calls none of these compatible, for the sake of their caches
        others -= hybrids.LAYER_TYPES
    elif not model.is_backend_compatible():
        return "its attention does not go through transformers' attention interface"
    if others or (not is_hybrid and any(isinstance(module, nn.Conv1d) for module in text_modules(model))):
        return "it has layers that mix tokens by other means than causal attention"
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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    biased = others.get("position_bias") is not None
    if biased or not isinstance(attention_mask, PackingMask) or not getattr(module, "is_causal", True):
        raise UserError(f"{type(module).__name__} is not plain causal attention, so xlatune cannot train this model.")
    ahead = attention_mask.windowed_ahead if attention_mask.window else attention_mask.ahead
    rule = Rule(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, dropout, ahead)
    sinks = None if s_aux is None else s_aux.reshape(1, -1).expand(len(query), -1)
    return attention_mask.kernel(query, key, value, attention_mask.segments, rule, sinks), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


def visible(segments: Tensor, window: int | None, ahead: int | Tensor = 0) -> Tensor:
    """[sequences, query, key]: whether the query may attend to the key."""
    index = torch.arange(segments.shape[1], device=segments.device, dtype=torch.int32)
    distance = index[:, None] - index[None, :]
    near = distance >= -(ahead if isinstance(ahead, int) else ahead[..., None])
    near = near & (distance < window) if window else near
    return (segments[:, :, None] == segments[:, None, :]) & near


def plain(
    query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
) -> Tensor:
    """The reference kernel. It holds every score, so its memory grows with the square of the sequence length."""
    batch_size, heads, length, _ = query.shape
    groups = key.shape[1]
    # The heads that share a key are stacked along the query axis, so keys are never repeated.
    stacked = (query * rule.scale).reshape(batch_size, groups, heads // groups * length, -1)
    scores = (stacked @ key.mT).float().view(batch_size, heads, length, length)
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores.masked_fill(~visible(segments, rule.window, rule.ahead)[:, None], torch.finfo(torch.float32).min)
    shares = scores.softmax(-1)
    if sinks is not None:
        shares = shares * beside_sinks(scores.logsumexp(-1), sinks)[..., None]
    shares = F.dropout(shares.to(value.dtype), rule.dropout).view(batch_size, groups, -1, length)
    return (shares @ value).view(batch_size, heads, length, -1).transpose(1, 2).contiguous()


def beside_sinks(logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The share of each query's attention that its sink leaves to the keys."""
    return torch.sigmoid(logsumexp - sinks.float()[..., None])


def with_sink_keys(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, count: int, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For a kernel that has no sinks: `count` more keys come first, and each scores a head's sink. `query` is scaled.

    The sink is one more feature of the query, which only those keys have. Widths grow to a multiple of `step`.
    """
    width = query.shape[-1]
    extra = step - width % step
    query = torch.cat([query, sinks.to(query.dtype)[..., None, None].expand(*query.shape[:-1], extra)], -1)
    marks = (torch.arange(width + extra, device=key.device) == width).to(key.dtype)
    key = torch.cat([marks.expand(*key.shape[:2], count, -1), F.pad(key, (0, extra))], 2)
    return query, key, F.pad(value, (0, extra, count, 0))
