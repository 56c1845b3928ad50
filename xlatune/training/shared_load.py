"""What several runs in a row share, so that the model is loaded and compiled once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xlatune.config import RunConfig
    from xlatune.memory.fitting import Fit
    from xlatune.training.engine import Engine
    from xlatune.training.setup import Setup


@dataclass
class SharedLoad:
    """The runs have one model, one objective and the same shapes."""

    differing: Sequence[str]  # the settings in which they may differ
    before_training: Callable[[], None] = lambda: None  # once a run is sure to start
    setups: list[Setup] = field(default_factory=list)  # of the runs so far
    engine: Engine | None = None  # once one of them has loaded it
    fit: Fit | None = None

    def fit_for(self, config: RunConfig) -> Fit | None:
        changes = {name: getattr(config, name) for name in self.differing}
        return self.fit and replace(self.fit, config=replace(self.fit.config, **changes))
