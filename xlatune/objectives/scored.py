"""What the objectives that score a whole text share."""

from collections.abc import Sequence

import numpy as np

from xlatune.data.collate import Sequences
from xlatune.data.task import Task
from xlatune.objectives.contract import Objective


class Scored(Objective):
    task: Task  # a stand-in until the data is read

    @property
    def head(self) -> Task | None:
        return self.task if self.task.has_head else None


def ends_of(sequences: Sequences, slots: int, back: Sequence[Sequence[int]] | None = None) -> np.ndarray:
    """[sequences, slots]: the place of each example's last token, or of one that far `back` from it, and then -1."""
    ends = np.full((len(sequences), max(slots, *map(len, sequences))), -1, np.int32)
    for row, examples in enumerate(sequences):
        ends[row, : len(examples)] = np.cumsum([len(one.tokens) for one in examples]) - 1
        ends[row, : len(examples)] -= np.array(back[row] if back else 0, np.int32)
    return ends
