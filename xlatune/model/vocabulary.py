"""Tokens that a run adds to a model, for a chat template that needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor
from torch.nn import functional as F

from xlatune.config import SFTConfig
from xlatune.model.given_adapter import GivenAdapter
from xlatune.model.hub import ModelFiles
from xlatune.seeds import derive_seed


@dataclass(frozen=True)
class NewTokens:
    ids: Sequence[int] = ()

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "NewTokens":
        return cls(tuple(facts["new_tokens"]))

    def facts(self) -> dict[str, Any]:
        return {"new_tokens": list(self.ids)}

    def grow(self, stored: Tensor, rows: int, seed: int, name: str) -> Tensor:
        """An embedding, output layer or bias with `rows` rows. A new token starts near the mean of the others,
        where it disturbs the model's predictions least."""
        grown = stored.new_zeros(rows, *stored.shape[1:])
        grown[: len(stored)] = stored
        mean = sum(part.float().sum(0) for part in stored.split(4096)) / len(stored)
        noise = torch.randn(
            len(self.ids), *stored.shape[1:], generator=torch.Generator().manual_seed(derive_seed(seed, name))
        )
        grown[list(self.ids)] = (mean + 0.1 * stored[:4096].float().std(0) * noise).to(stored.dtype)
        return grown


def tokens_to_train(
    config: SFTConfig, files: ModelFiles, new: Sequence[int], used: Sequence[int], adapter: GivenAdapter | None
) -> NewTokens:
    """`new` are the tokens that the template adds, and `used` the added tokens that the training data holds."""
    return NewTokens(tuple(new))


class LeanTokens(TrainableTokensLayer):
    """peft's trainable tokens without a copy of the whole embedding, and a gradient of its size, in every pass."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        base, rows = self.base_layer, self.trainable_tokens_delta["default"]
        output = base(x)
        for token, row in zip(self.token_indices["default"], rows.unbind(), strict=True):
            if isinstance(base, torch.nn.Embedding):
                scale = getattr(base, "embed_scale", 1.0)
                output = torch.where((x == token).unsqueeze(-1), (row * scale).to(output.dtype), output)
            else:
                logit = F.linear(x, row[None], None if base.bias is None else base.bias[token : token + 1])
                output = torch.where(torch.arange(output.shape[-1], device=x.device) == token, logit, output)
        return output
