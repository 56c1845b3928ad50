"""The arithmetic that a token needs, for model FLOPs utilisation (MFU)."""

import math

from torch import nn

from xlatune.model.meta_model import MetaModel
from xlatune.model.quantization.four_bit import FourBitStack
from xlatune.patches.peft_private import ParamWrapper


class Flops:
    """Counts useful work only: no padding, no recomputation, no logits for tokens without a loss.

    A weight counts as far as a token passes through it: not in a tower, and for an expert by its share of them.
    """

    def __init__(self, meta_model: MetaModel) -> None:
        head, shares = set(meta_model.base.get_output_embeddings().modules()), _shares(meta_model)
        self._per_token = self._per_target = 0
        for weight in meta_model.weights:
            # Forward and the input's gradient cost 2 FLOP a weight each, its own gradient 2 more.
            layer, attribute = weight.slots[0]
            count = weight.nbytes * 2 * (attribute == "codes") if weight.is_packed else math.prod(weight.shape)
            cost = round((6 if weight.trained else 4) * count * shares.get(layer, 1))
            if layer is meta_model.teacher_head:
                self._per_target += cost // 2
            elif any(module in head for module, _ in weight.slots):
                self._per_target += cost
            elif not isinstance(layer, nn.Embedding):
                self._per_token += cost
        # Of a model that keeps its own attention, only the matmuls with weights are counted.
        self._per_pair = sum(6 * own.queries * (own.width + own.value_width) for own in meta_model.capabilities.heads)

    def of(self, tokens: int, trained_tokens: int, attended_pairs: int) -> int:
        return tokens * self._per_token + trained_tokens * self._per_target + attended_pairs * self._per_pair


def _shares(meta_model: MetaModel) -> dict[nn.Module, float]:
    """Of the tokens that reach each module, where that is not all."""
    model, mixtures = meta_model.base, meta_model.capabilities.mixtures
    chosen = mixtures[0].chosen if mixtures else getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    shares: dict[nn.Module, float] = {}
    for module in model.modules() if chosen else ():
        own = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        counts = [len(weight) for weight in own.parameters() if weight.dim() > 1]
        is_stacked = all(isinstance(part, FourBitStack) for part in own.children() if list(part.parameters()))
        if "Experts" in type(own).__name__ and counts and is_stacked:
            shares |= dict.fromkeys(module.modules(), chosen / counts[0])  # type: ignore[operator]
    return shares | {module: 0 for path in meta_model.towers for module in model.get_submodule(path).modules()}
