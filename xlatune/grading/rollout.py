"""One answer to one record."""

from dataclasses import dataclass, field
from typing import Any

from xlatune.data.prompt_records import PromptRecord
from xlatune.data.types import Message, Prompt
from xlatune.generation.generator import Answer

_QUOTED = 80  # characters


@dataclass
class Rollout:
    place: str
    record: PromptRecord
    prompt: Prompt
    answer: Answer = field(default_factory=Answer)
    has_stopped: bool = False
    # The rest are known in the first process alone.
    completion: str | list[Message] = field(default_factory=list)  # as a reward gets it
    environment: Any = None
    parsed: int = 0  # of the answer's tokens, those that `completion` stands for
    tool_calls: int = 0
    tool_failures: int = 0

    @property
    def drawn(self) -> list[bool]:
        """For each token of the answer, whether the model chose it."""
        return [log_prob is not None for log_prob in self.answer.log_probs]

    def __str__(self) -> str:
        """For a message."""
        texts = [self.completion] if isinstance(self.completion, str) else [t["content"] for t in self.completion]
        return self.place + "".join(f", whose answer ends in {text[-_QUOTED:]!r}" for text in texts[-1:])
