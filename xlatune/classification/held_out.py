"""Examples beside what a model made of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlatune.classification import metrics
from xlatune.classification.scoring import inputs_of, predicted
from xlatune.data.classification.targets import dense
from xlatune.data.examples import Examples
from xlatune.data.task import Task

_SHOWN = 1200  # characters of a text


def targets_of(examples: Examples, task: Task) -> np.ndarray:
    return np.ones((len(examples), 1)) if task.is_reward else dense(examples.of_values("label"), task)


def predictions_of(outputs: np.ndarray, task: Task) -> np.ndarray:
    """Of a pair, the chosen answer's lead."""
    return (outputs[::2] - outputs[1::2]).astype(float) if task.is_reward else predicted(outputs, task)


def texts_of(examples: Examples, task: Task, tokenizer: Any) -> list[str]:
    """As the model is given them, and for a pair of both sides."""
    return tokenizer.batch_decode([tokens.tolist() for tokens in inputs_of(examples, task)], skip_special_tokens=True)


@dataclass(frozen=True)
class Predicted:
    task: Task
    examples: Examples
    predictions: np.ndarray

    def where(self, chosen: np.ndarray) -> "Predicted":
        return Predicted(self.task, self.examples.where(chosen), self.predictions[chosen])

    def figures(self) -> dict[str, float]:
        return metrics.figures(self.task, targets_of(self.examples, self.task), self.predictions)

    def diagnosis(self, tokenizer: Any) -> dict[str, Any]:
        return metrics.diagnosis(
            self.task, targets_of(self.examples, self.task), self.predictions, self._about(tokenizer)
        )

    def _about(self, tokenizer: Any) -> Callable[[int], dict[str, str]]:
        def about(number: int) -> dict[str, str]:
            one = self.examples.where(np.array([number]))
            texts = [_shortened(text) for text in texts_of(one, self.task, tokenizer)]
            source, row = next(iter(one)).place or ("", 0)
            return {"place": f"{source}, record {row + 1}"} | dict(zip(("text", "rejected"), texts, strict=False))

        return about


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} […] {text[-_SHOWN // 2 :]}"
