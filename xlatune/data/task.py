"""What a classifier, a regressor or a reward model gives, and from what input. Its result holds this as a file."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True, kw_only=True)
class Task:
    problem_type: str
    labels: list[str]  # the classes, or the targets' names
    pad_token_id: int | None = None  # a head reads the last token that is no padding
    # The input. A reward model has no columns, and reads a prompt with its answer.
    text_columns: list[str] = field(default_factory=list)
    input_template: str | None = None  # None for a conversation
    max_length: int | None = None
    truncation_side: str = "right"
    is_reward: bool = False
    # The labels, as the data gives them.
    label_columns: list[str] = field(default_factory=list)
    is_soft: bool = False  # one class of several, given as probabilities
    is_numbered: bool = False  # a class may be given by its place in `labels`
    splits_at_spaces: bool = False  # a record's several labels
    means: list[float] = field(default_factory=list)  # of the training targets
    # Where the output layer takes the place of a head.
    answers: list[list[int]] = field(default_factory=list)  # each class's tokens, with a stop token
    uses_chat_template: bool = False

    @property
    def has_head(self) -> bool:
        return not self.answers

    @property
    def is_hard(self) -> bool:
        """Whether a target is a class's number, and not a vector."""
        return self.problem_type == SINGLE and not self.is_soft

    def __str__(self) -> str:
        count, names = len(self.labels), ", ".join(self.labels[:8]) + ", ..." * (len(self.labels) > 8)
        kinds = {SINGLE: f"one of {count:,} classes", MULTI: f"any of {count:,} labels", REGRESSION: "a number for"}
        return f"{self.problem_type}{' with soft labels' * self.is_soft}, {kinds[self.problem_type]}: {names}"

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Task":
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> "Task | None":
        stored = record.get("reading", {}).get("task")
        return cls.read(stored) if stored else None

    @classmethod
    def of_head(cls, record: Mapping[str, Any]) -> "Task | None":
        """That of a run which trained one."""
        return task if (task := cls.of_run(record)) and task.has_head else None

    def as_file(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()


REWARD = Task(problem_type=REGRESSION, labels=["reward"], is_reward=True)


def renamed(template: str, names: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: f"{{{names.get(found[1], found[1])}}}", template)


def branches(answers: Sequence[Sequence[int]]) -> dict[tuple[int, ...], list[int]]:
    """The beginnings of answers after which there is a choice, each with the tokens that may follow."""
    following: dict[tuple[int, ...], set[int]] = {}
    for answer in answers:
        for place, token in enumerate(answer):
            following.setdefault(tuple(answer[:place]), set()).add(token)
    return {start: sorted(tokens) for start, tokens in following.items() if len(tokens) > 1}
