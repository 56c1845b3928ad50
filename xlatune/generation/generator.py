"""What all ways to generate have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xlatune.data.types import Prompt, images_of
from xlatune.errors import UserError
from xlatune.generation.sampling import Sampling

OnToken = Callable[[int, int], None]  # takes the prompt's number and its new token


class Generator(ABC):
    def __init__(self, stop_tokens: Sequence[int], positions: int | None) -> None:
        """`positions` is the most tokens that a prompt and its answer may have."""
        self.stop_tokens, self.positions = tuple(stop_tokens), positions

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, on_token: OnToken = lambda number, token: None
    ) -> list[list[int]]:
        """Each prompt's new tokens, with the stop token if one came."""
        given: list[list[int]] = [Prompt(prompt, images_of(prompt)) for prompt in prompts]
        if not all(given):
            raise UserError("A prompt is empty, so there is nothing to go on from.")
        if self.positions and (longest := max(map(len, given), default=0)) > self.positions:
            raise UserError(f"A prompt has {longest:,} tokens, and this model can go on from {self.positions:,}.")
        if sampling.stop_tokens is None:
            sampling = replace(sampling, stop_tokens=self.stop_tokens)
        return self._generate(given, sampling, on_token) if given else []

    @abstractmethod
    def _generate(self, prompts: list[list[int]], sampling: Sampling, on_token: OnToken) -> list[list[int]]: ...

    def _ends(self, prompt: list[int], answer: list[int], sampling: Sampling) -> bool:
        is_full = bool(self.positions and len(prompt) + len(answer) > self.positions)
        return is_full or len(answer) == sampling.max_new_tokens or answer[-1] in (sampling.stop_tokens or ())

    def text(self, tokenizer: Any, answer: Sequence[int]) -> str:
        """Without its stop token. Other special tokens stay, since one may be the whole answer."""
        return tokenizer.decode(list(answer[:-1] if self.has_stopped(answer) else answer))

    def has_stopped(self, answer: Sequence[int]) -> bool:
        return bool(len(answer)) and answer[-1] in self.stop_tokens
