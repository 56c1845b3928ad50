"""What `compute_metrics` and `predict` get: the most likely token at each place, or a reward model's scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import EvalPrediction

from xlatune.classification.scoring import TextScorer, inputs_of
from xlatune.data.packing import PackedSequences
from xlatune.errors import UserError, first_line
from xlatune.metrics.hooks import Hook
from xlatune.objectives.scored import Scored
from xlatune.training.engine import Engine
from xlatune.trl_compat.logits import Logits, NeedsLogits

_TRIAL_TOKENS = np.arange(3, 11)


class Predictions(Hook):
    """A row for each example, with the labels of its trained tokens."""

    kept: tuple[Any, Any]  # the last evaluation's predictions and labels

    def __init__(
        self, compute: Callable[..., Any] | None, preprocess: Callable[..., Any] | None, args: Any, keeps: bool
    ) -> None:
        self._compute, self._preprocess, self._keeps, self.may_log_more = compute, preprocess, keeps, bool(compute)
        self._is_batched = getattr(args, "batch_eval_metrics", False)
        self._included = getattr(args, "include_for_metrics", None) or ()

    def check(self) -> None:
        """On a made-up example, so that a need for the logits does not show only at the first evaluation."""
        if "loss" in self._included:
            raise UserError("xlatune cannot honour loss in include_for_metrics. The line has eval_loss.")
        tokens = torch.tensor(_TRIAL_TOKENS)[None]

        def attempt(logits: Any) -> None:
            if self._preprocess:
                logits = self._preprocess(logits, tokens.clone())
                if not _holds_logits(logits):  # then compute_metrics gets real arrays, whatever it does with them
                    return
            self._call(logits, tokens.clone(), tokens)

        vocabulary = int(tokens.max()) + 1
        try:
            attempt(Logits(tokens, vocabulary))
        except NeedsLogits as error:
            raise self._refusal(str(error)) from None
        except Exception as error:
            try:
                attempt(torch.eye(vocabulary)[tokens])
            except Exception:  # it is the example that the function does not take
                return
            raise self._refusal(first_line(error)) from None

    def _refusal(self, need: str) -> UserError:
        names = "compute_metrics" + " or preprocess_logits_for_metrics" * bool(self._preprocess)
        return UserError(
            f"xlatune cannot honour {names}: it needs the logits ({need}), which an evaluation never holds. "
            "Take argmax(-1) of them first, or compute this metric on trainer.model afterwards."
        )

    def setup(self, engine: Engine) -> None:
        self._engine = engine

    def evaluated(self, step: int, data: PackedSequences) -> dict[str, float]:
        rows, names, metrics = self._rows(data), data.set_names(), dict[str, float]()
        try:
            if self._keeps:
                self.kept = _as_arrays(self._given(rows)[:2])
            for name in (data.sets or [None]) if self._compute else ():
                own = [row for row, its in zip(rows, names, strict=True) if its == name]
                metrics |= self._named(self._call(*self._given(own)), f"eval_{name}" if name else "eval")
        except NeedsLogits as error:
            raise self._refusal(str(error)) from None
        return metrics

    def _rows(self, data: PackedSequences) -> Sequence[Any]:
        """One for each example, or pair."""
        return self._engine.scorer.predictions(data)

    def _given(self, rows: Sequence[Any]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """The predictions, the labels and the inputs."""
        tokenizer, width = self._engine.tokenizer, max(len(one.tokens) for one in rows)
        pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
        labels = _padded([np.where(one.loss_mask, one.tokens, -100) for one in rows], width, -100)
        given: Any = Logits(_padded([one.argmax for one in rows], width, pad), len(tokenizer))
        given = self._preprocess(given, labels) if self._preprocess else given
        return given, labels, _padded([one.tokens for one in rows], width, pad)

    @staticmethod
    def _named(found: Any, prefix: str) -> dict[str, float]:
        try:
            return {f"{prefix}_{name.removeprefix('eval_')}": float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"compute_metrics must return a dict of numbers, and returned {found!r}.") from None

    def _call(self, predictions: Any, labels: torch.Tensor, inputs: torch.Tensor) -> Any:
        if not self._compute:
            return {}
        given = {"predictions": predictions, "label_ids": labels}
        given |= {"inputs": inputs} if "inputs" in self._included else {}
        if self._is_batched:  # transformers then gives tensors, and says which batch is the last
            return self._compute(EvalPrediction(**given), compute_result=True)
        return self._compute(EvalPrediction(**_as_arrays(given)))


class PreferencePredictions(Predictions):
    """As in TRL, the chosen answers come before the rejected ones, and every token is a label."""

    def _rows(self, data: PackedSequences) -> Sequence[Any]:
        scorer, size = self._engine.scorer, self._engine.config.group_size
        found = scorer.predictions(scorer.packed(data.examples.members()))
        found = [one._replace(loss_mask=np.full(len(one.tokens), True)) for one in found]
        return [found[start : start + size] for start in range(0, len(found), size)]

    def _given(self, rows: Sequence[Any]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        return super()._given([one for side in zip(*rows, strict=True) for one in side])


class RewardPredictions(Predictions):
    """A row has a pair's two scores, and the label 0, which is the chosen one's place."""

    def check(self) -> None:
        if self._included:
            raise UserError("xlatune cannot honour include_for_metrics for a reward model.")

    def _rows(self, data: PackedSequences) -> Sequence[Any]:
        engine, task = self._engine, cast(Scored, self._engine.objective).task
        shape = engine.job.eval_shape or engine.job.train_shape
        return TextScorer(engine, task, shape).outputs(inputs_of(data.examples, task)).reshape(-1, 2).tolist()

    def _given(self, rows: Sequence[Any]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        scores, labels = torch.tensor(rows), torch.zeros(len(rows), dtype=torch.long)
        return self._preprocess(scores, labels) if self._preprocess else scores, labels, labels


def _padded(rows: Sequence[np.ndarray], width: int, pad: int) -> torch.Tensor:
    return torch.tensor(np.array([np.pad(row, (0, width - len(row)), constant_values=pad) for row in rows])).long()


def _holds_logits(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else None
    return any(map(_holds_logits, parts)) if parts else getattr(value, "ndim", 0) == 3


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_arrays(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(_as_arrays, value))
    return value.numpy() if isinstance(value, torch.Tensor | Logits) else value
