"""What `xlatune eval` and `xlatune compare` are asked, beside the settings of the run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xlatune.config.criterion import Criterion, is_an_error
from xlatune.config.functions import Function
from xlatune.errors import UserError


@dataclass(frozen=True)
class EvalOptions:
    changes: tuple[str, ...] = ()  # the flags that were given for the data, and for how it is read
    adapter: str | None = None  # where the one that preference tuning started from is now
    generate: bool = False
    answer_pattern: str | None = None
    metric_funcs: Sequence[Function] = ()
    criterion: Criterion | None = None  # the run's, which may say whether more of a metric is better
    has_own_reference: bool = True  # false for a model that is judged on the preferences of another's run
    num_answers: int | None = None
    output_dir: str | None = None
    folds: tuple[str, ...] = ()  # their folders, if the run has any
    sampling: dict[str, Any] = field(default_factory=dict)  # the fields of a `Sampling` that were given

    def __post_init__(self) -> None:
        given = [name for name in ("answer_pattern", "num_answers") if getattr(self, name) is not None]
        if not self.generate and (given := [*given, *self.sampling]):
            raise UserError(f"{', '.join(given)} would have no effect without --generate.")
        if self.num_answers is not None and self.num_answers < 1:
            raise UserError(f"num_answers must be at least 1, not {self.num_answers}.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise UserError(f"answer_pattern is no regular expression: {error}.") from None

    def is_own_metric(self, name: str) -> bool:
        return any(name in (one.name, one.name.removeprefix("get_")) for one in self.metric_funcs)

    def is_maximised(self, name: str) -> bool:
        return self.criterion.sign < 0 if self.criterion and self.criterion.name == name else not is_an_error(name)
