"""Which step is the best so far, and when to stop waiting for a better one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from xlatune.checkpoint import retention
from xlatune.checkpoint.format import Damaged
from xlatune.checkpoint.resume import sound
from xlatune.config import RunConfig
from xlatune.distributed.process_group import ProcessGroup
from xlatune.metrics.hooks import Hook
from xlatune.training.batch_source import BatchSource
from xlatune.utils.console import say, warn


def is_sure_to_be_logged(config: RunConfig, source: BatchSource, hooks: Sequence[Hook]) -> bool:
    """Refuses a criterion that will never be. Where the user's code may log it, only an evaluation can tell."""
    if (criterion := config.criterion).is_usual and not config.metric_for_best_model:
        return True
    known = [*source.eval_names(), *(name for hook in hooks for name in hook.logs)]
    if not (criterion.key_in(known) or source.may_log_more or any(hook.may_log_more for hook in hooks)):
        raise criterion.refusal(known)
    if not criterion.is_usual and config.greater_is_better is None:
        say(f"The best step is the one with {criterion.words}. For the opposite, set greater_is_better.")
    return bool(criterion.key_in(known))


@dataclass
class BestStep:
    config: RunConfig
    kept: tuple[float, int] | None = None  # the best figure that was saved, times its sign, and its step

    @classmethod
    def resumed(cls, config: RunConfig, output: UPath, saved: Mapping[str, Any], group: ProcessGroup) -> "BestStep":
        if not saved.get("best"):
            return cls(config)
        figure, step = saved["best"]
        try:
            sound(retention.folder_of(output, step), group)
        except Damaged as error:
            warn(f"The best checkpoint so far is lost, so the best of the remaining steps will be kept. {error}")
            return cls(config)
        return cls(config, (figure, step))

    @property
    def step(self) -> int | None:
        return self.kept[1] if self.kept else None

    def takes(self, step: int, figures: Mapping[str, float], is_saved_anyway: bool) -> bool:
        """Whether this step must be kept. As in transformers, a metric by itself chooses among the saved steps."""
        config, criterion = self.config, self.config.criterion
        competes = config.load_best_model_at_end or config.save_strategy == "best"
        competes = competes or bool(config.metric_for_best_model and is_saved_anyway)
        if not (competes and step) or (figure := criterion.figure_in(figures)) is None:
            return False
        if self.kept and self.kept[0] <= criterion.sign * figure:
            return False
        self.kept = criterion.sign * figure, step
        return True

    def is_out_of_patience(self, history: Sequence[Mapping[str, Any]]) -> bool:
        """It follows from the log, so a resumed run counts on."""
        config, criterion, best, waited = self.config, self.config.criterion, None, 0
        if not config.early_stopping_patience:
            return False
        for figure in (figure for step, figure in criterion.curve(history).items() if step):
            gain = -1 if figure is None else float("inf") if best is None else criterion.sign * (best - figure)
            best, waited = figure if gain > 0 else best, 0 if gain > config.early_stopping_threshold else waited + 1
        if waited >= config.early_stopping_patience:
            say(f"Ending early: the last {waited} evaluation(s) had no better {criterion.name}.")
        return waited >= config.early_stopping_patience
