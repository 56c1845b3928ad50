"""`compute_metrics`, on the most likely token at each place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction

from xlatune.data.packing import PackedSequences
from xlatune.errors import UserError, first_line
from xlatune.metrics.hooks import Hook
from xlatune.training.engine import Engine
from xlatune.training.scoring import Prediction
from xlatune.trl_compat.logits import Logits, NeedsLogits

_TRIAL_TOKENS = np.arange(3, 11)


class ComputedMetrics(Hook):
    def __init__(self, compute: Callable[..., Any], preprocess: Callable[..., Any] | None, args: Any) -> None:
        self._compute, self._preprocess = compute, preprocess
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
        predictions = self._engine.scorer.predictions(data)
        if not data.sets:
            return self._metrics(predictions, "eval")
        metrics: dict[str, float] = {}
        for name, sequences in data.sets.items():
            members = sorted(member for number in sequences for member in data.members(number))
            metrics |= self._metrics([predictions[member] for member in members], f"eval_{name}")
        return metrics

    def _metrics(self, predictions: Sequence[Prediction], prefix: str) -> dict[str, float]:
        tokenizer, width = self._engine.tokenizer, max(len(one.tokens) for one in predictions)
        pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
        labels = _padded([np.where(one.loss_mask, one.tokens, -100) for one in predictions], width, -100)
        given: Any = Logits(_padded([one.argmax for one in predictions], width, pad), len(tokenizer))
        try:
            given = self._preprocess(given, labels) if self._preprocess else given
            found = self._call(given, labels, _padded([one.tokens for one in predictions], width, pad))
        except NeedsLogits as error:
            raise self._refusal(str(error)) from None
        try:
            return {f"{prefix}_{name.removeprefix('eval_')}": float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"compute_metrics must return a dict of numbers, and returned {found!r}.") from None

    def _call(self, predictions: Any, labels: torch.Tensor, inputs: torch.Tensor) -> Any:
        given = {"predictions": predictions, "label_ids": labels}
        given |= {"inputs": inputs} if "inputs" in self._included else {}
        if self._is_batched:  # transformers then gives tensors, and says which batch is the last
            return self._compute(EvalPrediction(**given), compute_result=True)
        return self._compute(EvalPrediction(**_as_arrays(given)))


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
