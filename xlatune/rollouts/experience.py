"""The answers that were sampled together, as the steps that train on them need them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xlatune.data.types import Example, ImageSpan
from xlatune.grading.rollout import Rollout

LOG_PROBS = ("sampled", "old", "of_reference")


@dataclass
class Experience:
    number: int  # of the batch, from 0
    step: int  # at whose start it was sampled
    arrays: dict[str, np.ndarray]  # by answer: lengths and advantages. The others go by token, end to end
    images: Sequence[Sequence[ImageSpan]]
    figures: dict[str, float]

    @classmethod
    def of(cls, number: int, step: int, rollouts: Sequence[Rollout], masks_truncated: bool) -> "Experience":
        tokens, mask, sampled = list[int](), list[bool](), list[float]()
        for one in rollouts:
            is_masked = masks_truncated and not one.has_stopped
            tokens += one.prompt + one.answer
            mask += [False] * len(one.prompt) + [is_drawn and not is_masked for is_drawn in one.drawn]
            sampled += [0.0] * len(one.prompt) + [log_prob or 0.0 for log_prob in one.answer.log_probs]
        arrays = {name: np.zeros(len(tokens), np.float32) for name in LOG_PROBS}
        arrays["sampled"][:] = sampled
        arrays |= {"tokens": np.array(tokens, np.int32), "loss_mask": np.array(mask)}
        arrays["lengths"] = np.array([len(one.prompt) + len(one.answer) for one in rollouts])
        return cls(number, step, arrays, [one.prompt.images for one in rollouts], {})

    def __len__(self) -> int:
        return len(self.arrays["lengths"])

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.arrays["lengths"]) - self.arrays["lengths"]

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Over each answer's trained tokens."""
        return np.add.reduceat(np.where(self.arrays["loss_mask"], values, 0), self._starts)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.summed(np.ones(1, int))

    def example(self, answer: int) -> Example:
        """Its arrays are views."""
        own = slice(self._starts[answer], self._starts[answer] + self.arrays["lengths"][answer])
        arrays = {name: self.arrays[name][own] for name in LOG_PROBS}
        return Example(self.arrays["tokens"][own], self.arrays["loss_mask"][own], arrays, images=self.images[answer])

    @cached_property
    def stored(self) -> dict[str, Any]:
        """As JSON, and without the images, which the data has."""
        np.savez_compressed(content := io.BytesIO(), **self.arrays)  # type: ignore[arg-type]
        arrays = base64.b64encode(content.getvalue()).decode()
        return {"number": self.number, "step": self.step, "arrays": arrays, "figures": self.figures}

    @classmethod
    def restored(cls, stored: dict[str, Any], images: Sequence[Sequence[ImageSpan]]) -> "Experience":
        with np.load(io.BytesIO(base64.b64decode(stored["arrays"])), allow_pickle=False) as file:
            return cls(stored["number"], stored["step"], dict(file), images, stored["figures"])
