"""Tokens whose rows an adapter must train: those that a run adds, and those that the model never learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlatune.config import RunConfig
from xlatune.model.loading.files import ModelFiles
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.model.lora.untrained_tokens import untrained_tokens
from xlatune.patches.peft_private import TrainableTokensLayer
from xlatune.utils.console import say
from xlatune.utils.seeds import derive_seed

_KEYS = ("new_tokens", "resized_tokens", "untrained_tokens")
_MOST_NAMED = 12


@dataclass(frozen=True)
class NewTokens:
    ids: Sequence[int] = ()  # their rows are drawn anew
    added: Sequence[int] = ()  # by the script, to its loaded model. No file has their rows
    untrained: Sequence[int] = ()  # their rows start as they are stored

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "NewTokens":
        return cls(*(tuple(facts.get(key, ())) for key in _KEYS))

    def facts(self) -> dict[str, Any]:
        return {key: list(ids) for key, ids in zip(_KEYS, (self.ids, self.added, self.untrained), strict=True)}

    @property
    def trained(self) -> list[int]:
        return sorted({*self.ids, *self.added, *self.untrained})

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
    config: RunConfig, files: ModelFiles, new: Sequence[int], used: Sequence[int], adapter: InitialAdapter | None
) -> NewTokens:
    """`new` are the tokens that the template adds, and `used` the added tokens that the training data holds."""
    resized, renamed = files.added_tokens()
    if not config.use_peft:  # every row is trained and saved
        return NewTokens(tuple(new))
    added = sorted(set(resized) - set(new))
    others = sorted(set(used) - {*new, *added, files.config().image_token_id if files.has_vision else None})
    untrained = set(others) & set(renamed)
    if others and not files.config_only:
        untrained.update(untrained_tokens(files, others))
    _announce("Training the tokens that were added to the model too", added, files)
    _announce("Training these tokens too, which the data uses and the model never learned", sorted(untrained), files)
    return NewTokens(tuple(new), tuple(added), tuple(sorted(untrained)))


def _announce(what: str, tokens: list[int], files: ModelFiles) -> None:
    if tokens:
        more = f" and {len(tokens) - _MOST_NAMED:,} more" if len(tokens) > _MOST_NAMED else ""
        say(f"{what}: {' '.join(files.tokenizer().convert_ids_to_tokens(tokens[:_MOST_NAMED]))}{more}")


class LeanTokens(TrainableTokensLayer):
    """peft's trainable tokens without a copy of the whole embedding, and a gradient of its size, in every micro-batch.

    Added tokens have consecutive ids, so a thousand of them cost one matmul, and no gather or scatter.
    """

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        base, spans = self.base_layer, _spans(self.token_indices["default"])
        output = base(x)
        parts = self.trainable_tokens_delta["default"].split([stop - start for start, stop in spans])
        for (start, stop), rows in zip(spans, parts, strict=True):
            if isinstance(base, torch.nn.Embedding):
                chosen = x.unsqueeze(-1) == torch.arange(start, stop, device=x.device)
                rows = (rows * getattr(base, "embed_scale", 1.0)).to(output.dtype)
                output = torch.where(chosen.any(-1, keepdim=True), F.linear(chosen.to(rows.dtype), rows.T), output)
            else:
                logits = F.linear(x, rows, None if base.bias is None else base.bias[start:stop])
                tokens = torch.arange(output.shape[-1], device=x.device)
                output = torch.where(
                    (tokens >= start) & (tokens < stop), F.pad(logits, (start, len(tokens) - stop)), output
                )
        return output


def _spans(tokens: Sequence[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for token in tokens:
        spans.append((spans.pop()[0] if spans and spans[-1][1] == token else token, token + 1))
    return spans
