"""How an answer's next token is chosen, and when the answer ends."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from xlatune.errors import UserError
from xlatune.utils.seeds import derive_seed


@dataclass(frozen=True)
class Sampling:
    """The names and meanings are those of transformers' `generate`."""

    max_new_tokens: int = 200
    stop_tokens: tuple[int, ...] | None = None  # None: the model's own
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature must be at least 0": self.temperature >= 0,
            "top_k must be at least 0": self.top_k >= 0,
            "top_p must be above 0, and at most 1": 0 < self.top_p <= 1,
            "repetition_penalty must be above 0": self.repetition_penalty > 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError(f"{'; '.join(broken)}.")

    @property
    def is_greedy(self) -> bool:
        return not self.temperature and self.repetition_penalty == 1

    def choose(self, logits: Tensor, so_far: Sequence[int], prompt_number: int) -> int:
        """The draw follows from the seed, the prompt's number and the place, and so not from batch or device."""
        tokens, scores = torch.tensor([so_far]), logits[None].float()
        changes = [RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))]
        if self.temperature:
            changes += [TemperatureLogitsWarper(float(self.temperature))]
            changes += [TopKLogitsWarper(self.top_k)] if self.top_k else []
            changes += [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        for change in changes:
            scores = change(tokens, scores)
        if not self.temperature:
            return int(scores.argmax())
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "answer", prompt_number, len(so_far)))
        return int(torch.multinomial(scores[0].softmax(-1), 1, generator=generator))
