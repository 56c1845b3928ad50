"""What all ways to generate have in common."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from xlatune.data.types import Prompt, images_of
from xlatune.errors import Diverged, UserError
from xlatune.generation.sampling import Sampling
from xlatune.utils.seeds import derive_seed


class Answer(list[int]):
    """A prompt's new tokens, with the stop token if one came."""

    def __init__(self, tokens: Iterable[int] = (), log_probs: Iterable[float | None] = ()) -> None:
        super().__init__(tokens)
        self.log_probs = list(log_probs)  # the model's own. None for a token that `follow_ups` gave
        self.entropies: list[float] = []  # of a policy, for each token that it drew


class Events(NamedTuple):
    """A number is a prompt's place in the call. Every process gets them all."""

    token: Callable[[int, int], None] | None = None  # the number and its new token, soon after it is made
    # Those that have just come to a stop token, with their numbers. Tokens that it returns for one join it, if they
    # leave room, and that answer goes on.
    follow_ups: Callable[[list[tuple[int, Answer]]], Sequence[Sequence[int] | None]] | None = None
    progress: Callable[[int, int], None] = lambda answers, tokens: None  # that were ended and made since the last


@dataclass(eq=False)
class Request:
    """One answer in the making."""

    number: int
    prompt: Prompt
    key: tuple[int, int]  # two int32, from which its draws follow
    most: int  # tokens that the answer may have
    answer: Answer = field(default_factory=Answer)

    @property
    def left(self) -> int:
        return self.most - len(self.answer)

    def add(self, tokens: Sequence[int], log_probs: Sequence[float], events: Events) -> None:
        if not all(map(math.isfinite, log_probs)):
            raise Diverged("The model's logits are not finite. Use a wider dtype, or check the model's weights.")
        self.answer.extend(tokens)
        self.answer.log_probs.extend(log_probs)
        for token in tokens if events.token else ():
            events.token(self.number, token)  # type: ignore[misc]


def going_on(requests: Sequence[Request], sampling: Sampling, events: Events) -> set[Request]:
    """Of those that have just been added to. One that has stopped needs a follow-up."""
    stopped = [request for request in requests if request.answer[-1] in (sampling.stop_tokens or ())]
    going = {request for request in requests if request.left > 0}.difference(stopped)
    if events.follow_ups and (stopped := [request for request in stopped if request.left > 1]):
        for request, given in zip(stopped, events.follow_ups([(r.number, r.answer) for r in stopped]), strict=True):
            if given and len(given) < request.left:
                request.answer.extend(map(int, given))
                request.answer.log_probs.extend([None] * len(given))
                going.add(request)
    return going


class Generator(ABC):
    def __init__(self, stop_tokens: Sequence[int], positions: int | None) -> None:
        """`positions` is the most tokens that the model can go on from."""
        self.stop_tokens, self.positions = tuple(stop_tokens), positions

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        events: Events | None = None,
        step: int = 0,
        samples: Sequence[int] | None = None,
    ) -> list[Answer]:
        """A draw follows from the seed, the prompt's content, its number in `samples`, the step and the position.

        Without `samples`, the copies of one prompt are numbered in turn.
        """
        given = [Prompt(prompt, images_of(prompt)) for prompt in prompts]
        if not all(given):
            raise UserError("A prompt is empty, so there is nothing to go on from.")
        if self.positions and (longest := max(map(len, given), default=0)) > self.positions:
            raise UserError(f"A prompt has {longest:,} tokens, and this model can go on from {self.positions:,}.")
        if sampling.stop_tokens is None:
            sampling = replace(sampling, stop_tokens=self.stop_tokens)
        requests, groups, counts = [], dict[str, list[Request]](), Counter[str]()
        for number, prompt in enumerate(given):
            content = _content(prompt)
            sample, counts[content] = counts[content] if samples is None else samples[number], counts[content] + 1
            high, low = divmod(derive_seed(sampling.seed, "answer", content, sample, step), 2**32)
            room = self.positions + 1 - len(prompt) if self.positions else sampling.max_new_tokens
            requests.append(Request(number, prompt, (high, low - 2**31), min(room, sampling.max_new_tokens)))
            groups.setdefault(content, []).append(requests[-1])
        if groups:
            self._generate(list(groups.values()), sampling, events or Events())
        return [request.answer for request in requests]

    @abstractmethod
    def _generate(self, groups: list[list[Request]], sampling: Sampling, events: Events) -> None:
        """Complete each request's answer. Those of a group have one prompt."""

    def text(self, tokenizer: Any, answer: Sequence[int]) -> str:
        """Without its stop token. Other special tokens stay, since one may be the whole answer."""
        return tokenizer.decode(list(answer[:-1] if self.has_stopped(answer) else answer))

    def has_stopped(self, answer: Sequence[int]) -> bool:
        return bool(len(answer)) and answer[-1] in self.stop_tokens


def _content(prompt: Prompt) -> str:
    digest = xxhash.xxh3_128(np.array(prompt, "<i4").tobytes())
    for image in prompt.images:
        digest.update(image.content())
    return digest.hexdigest()
