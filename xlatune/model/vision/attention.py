"""A tower's attention, through the same kernels as the language model's: within an image, and in both directions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from xlatune.model.attention.packed import Kernel, PackingMask, Rule
from xlatune.patches import transformers_private

# With that word in its name, a tower of grids hands all its images to one call, with their edges.
NAME = "xlatune_flash"


class Edges(PackingMask):
    """Stands for cu_seqlens too, of which a tower asks only the longest difference, and passes that on."""

    def __getitem__(self, parts: Any) -> Any:
        return torch.zeros(1, dtype=torch.int32, device="cpu")


def use_in(tower: nn.Module) -> None:
    for module in tower.modules():
        if hasattr(module, "config"):
            transformers_private.set_attention_implementation(module.config, NAME)


def with_mask(kernel_for: Callable[[Tensor], Kernel]) -> Callable[..., Any]:
    """A hook for the layers of a tower of tiles. As an argument, the mask reaches a recomputed layer too."""
    made: list[Edges] = []

    def hook(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        names = list(inspect.signature(type(layer).forward).parameters)[1:]
        place = names.index("attention_mask")
        if not made:
            given = args[place] if place < len(args) else kwargs.get("attention_mask")
            segments = args[0].new_ones(args[0].shape[:2], dtype=torch.int32) if given is None else given.int()
            made.append(Edges(segments, kernel_for(segments)))
        if place < len(args):
            return (*args[:place], made[0], *args[place + 1 :]), kwargs
        return args, kwargs | {"attention_mask": made[0]}

    return hook


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: Edges | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    mask, count = cu_seq_lens_q or attention_mask, len(query)
    sequences, length = mask.segments.shape
    if count != sequences:  # they come end to end
        query, key, value = (t[0].unflatten(1, (sequences, length)).transpose(0, 1) for t in (query, key, value))
    rule = Rule(scaling or query.shape[-1] ** -0.5, mask.window, None, dropout, max(1, (mask.window or length) - 1))
    output = mask.kernel(query, key, value, mask.segments, rule)
    return output.reshape(count, -1, *output.shape[2:]), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, lambda attention_mask=None, **_: attention_mask)
