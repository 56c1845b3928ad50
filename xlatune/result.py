"""What `train` returns."""

import json
from dataclasses import dataclass
from typing import Any

METRICS = "metrics.jsonl"
DROPPED = "sweep_prune"  # what a trial has stopped for, if it was clearly behind


@dataclass(frozen=True)
class TrainResult:
    output_dir: str
    step: int
    stopped_for: str | None  # such as "max_minutes", if the run saved a checkpoint and stopped early
    log_history: list[dict[str, Any]]  # the lines of metrics.jsonl
    winner: str | None = None  # of a sweep that has finished: that trial's folder. `step` and `log_history` are its

    @property
    def finished(self) -> bool:
        return self.stopped_for is None

    @property
    def eval_loss(self) -> float | None:
        """The latest evaluation loss, if the run had evaluation data."""
        losses = [line["eval_loss"] for line in self.log_history if "eval_loss" in line]
        return losses[-1] if losses else None


def read_history(output: Any) -> list[dict[str, Any]]:
    """`output` is a run's folder, as a path."""
    path = output / METRICS
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
