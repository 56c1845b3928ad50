"""The arithmetic that a token needs, for model FLOPs utilisation (MFU)."""

import math

from torch import nn

from xlatune.model.blueprint import Blueprint


class Flops:
    """Counts useful work only: no padding, no recomputation, no logits for tokens without a loss."""

    def __init__(self, blueprint: Blueprint) -> None:
        head = set(blueprint.base.get_output_embeddings().modules())
        self._per_token = self._per_target = 0
        for weight in blueprint.weights:
            # Forward and the input's gradient cost 2 FLOP a weight each, its own gradient 2 more.
            layer, attribute = weight.slots[0]
            count = weight.nbytes * 2 * (attribute == "codes") if weight.is_packed else math.prod(weight.shape)
            cost = (6 if weight.trained else 4) * count
            if any(module in head for module, _ in weight.slots):
                self._per_target += cost
            elif not isinstance(layer, nn.Embedding):
                self._per_token += cost
        # Of a model that keeps its own attention, only the matmuls with weights are counted.
        self._per_pair = sum(
            6 * heads.queries * (heads.width + heads.value_width) for heads in blueprint.capabilities.heads
        )

    def of(self, tokens: int, trained_tokens: int, attended_pairs: int) -> int:
        return tokens * self._per_token + trained_tokens * self._per_target + attended_pairs * self._per_pair
