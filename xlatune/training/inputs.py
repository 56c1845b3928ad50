"""What a caller hands a run as objects, beside its settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xlatune.backends.contract import Backend
    from xlatune.config import RunConfig
    from xlatune.metrics.hooks import Hook
    from xlatune.model.loading.files import ModelFiles
    from xlatune.model.lora.initial_adapter import InitialAdapter
    from xlatune.objectives.contract import Objective
    from xlatune.training.batch_source import BatchSource
    from xlatune.training.setup import Setup
    from xlatune.training.shared_load import SharedLoad
    from xlatune.training.step_check.verdict import Verdict


@dataclass(frozen=True)
class RunInputs:
    train_dataset: Any = None
    eval_dataset: Any = None
    objective: Objective | None = None  # that of the settings, if None
    batch_source: BatchSource | None = None  # the data set, if None
    task: Callable[[Backend, RunConfig], Any] | None = None  # what to do on the started backend, in place of a run
    verdicts: Sequence[Verdict] = ()  # of the step's check, from a start that was given up
    # These stay in the caller's process.
    files: ModelFiles | None = None
    reference_files: ModelFiles | None = None  # of a reference or a teacher that was passed loaded
    origin: dict[str, Any] | None = None  # of a loaded model: how it stands to its files
    adapter: InitialAdapter | None = None
    hooks: Sequence[Hook] = ()
    after_step: Callable[[], None] | None = None  # a hook that can be made before a backend has started
    reward_tokenizers: Sequence[Any] = ()  # one for each of reward_funcs, or None
    follows: str | None = None  # the folder of the run whose result this one starts from
    shared: SharedLoad | None = None  # with the runs before and after it
    before_training: Callable[[Setup], None] | None = None  # once the run is sure to start
    is_behind: Callable[[Sequence[dict[str, Any]], int], bool] | None = None  # see `Loop`
    only_evaluates: bool = False
    trained: str | None = None  # a run whose weights to evaluate
