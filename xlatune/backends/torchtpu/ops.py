"""The forward pass's device operations, as they suit TorchTPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.model.attention.packed import Rule, plain, visible
from xlatune.model.ops import TpuOps
from xlatune.model.quantization.tiled import TiledFourBitLinear

tpu: Any = getattr(torch, "tpu", None)


def masked_sdpa(
    query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
) -> Tensor:
    """TorchTPU gives this to its flash kernel. Its splash kernel takes no segments."""
    if rule.softcap or rule.dropout or sinks is not None:
        return plain(query, key, value, segments, rule, sinks)
    copies = query.shape[1] // key.shape[1]
    key, value = (tensor[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for tensor in (key, value))
    mask = visible(segments, rule.window, rule.ahead)[:, None]
    return F.scaled_dot_product_attention(query, key, value, mask, scale=rule.scale).transpose(1, 2).contiguous()


class TorchTpuFourBitLinear(TiledFourBitLinear):
    def barrier(self, tensor: Tensor) -> Tensor:
        return tpu.ops.optimization_barrier([tensor])[0] if tensor.device.type == "tpu" else tensor


class TorchTpuOps(TpuOps):
    def after(self, tensor: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        return tpu.ops.optimization_barrier([tensor.detach(), *earlier])[0]
