"""Examples that begin alike, as a pair's two sides do, with what they share computed once.

A token's hidden states follow from it and the tokens before it. So the model runs on the distinct ones alone, and
only attention sees the whole packed sequence. Their count changes from batch to batch, so no compiled step can do it.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from xlatune.data.collate import Arrays
from xlatune.model.attention.packed import Kernel, Rule


class SharedPrefixes:
    """Those of a micro-batch of one sequence. They are found in its arrays on the host, when first asked for."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self._arrays, self._device = arrays, device

    @cached_property
    def _indices(self) -> list[Tensor]:
        """Where each distinct token first comes, and for each token, which of those it is."""
        (tokens,), (positions,) = (self._arrays[name].tolist() for name in ("tokens", "positions"))
        trie: dict[tuple[int, int], int] = {}
        nodes: list[int] = []
        for token, position in zip(tokens, positions, strict=True):
            nodes.append(trie.setdefault((nodes[-1] if position else -1, token), len(trie)))
        firsts = np.unique(nodes, return_index=True)[1]
        return [torch.as_tensor(index).to(self._device, non_blocking=True) for index in (firsts, nodes)]

    def distinct(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: batch[name].index_select(1, self._indices[0]) for name in ("tokens", "positions", "segments")}

    def spread(self, values: Tensor) -> Tensor:
        """From [1, distinct tokens, ...] to [1, length, ...]."""
        return values.index_select(1, self._indices[1])  # on a CPU, the gradient of `[]` is summed in no fixed order

    def around(self, kernel: Kernel, whole: Tensor) -> Kernel:
        """A kernel for the distinct tokens. `whole` is the segments of all."""

        def attend(
            query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: Rule, sinks: Tensor | None = None
        ) -> Tensor:
            query, key, value = (self.spread(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
            return kernel(query, key, value, whole, rule, sinks).index_select(1, self._indices[0])

        return attend


def is_random(model: nn.Module) -> bool:
    """Whether dropout or a router's jitter is on, which each copy of a token draws for itself."""
    for module in model.modules():
        named = (rate for name, rate in vars(module).items() if "drop" in name or "jitter" in name)
        if any(isinstance(rate, float) and rate for rate in ([module.p] if isinstance(module, nn.Dropout) else named)):
            return True
    return False
