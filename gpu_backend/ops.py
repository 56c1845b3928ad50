"""The forward pass's device operations, as they suit eager torch."""

from typing import NamedTuple

import numpy as np
import torch

from xlatune.data.batches import NO_TARGET, Batch
from xlatune.model.language_model import DeviceOps, Inputs


class Pass(NamedTuple):
    inputs: Inputs
    ops: DeviceOps
    seed: int


def as_inputs(batch: Batch, as_one_row: bool) -> Inputs:
    """Eager torch takes any shape, so it is spared what it can be of the padding."""
    tokens, positions, segments, order, targets, shares = batch[: len(Inputs._fields)]
    if as_one_row and segments.any():
        real, counted = segments > 0, targets != NO_TARGET
        place = np.cumsum(real).reshape(real.shape) - 1  # in the new row
        order = np.take_along_axis(place, order[:, : targets.shape[1]], axis=1)[counted][None]
        tokens, positions, targets = tokens[real][None], positions[real][None], targets[counted][None]
        shares = shares[real][None]
        segments = np.cumsum(positions == 0, axis=1, dtype=np.int32)
    elif as_one_row:  # a device with no example still has to take part in every collective
        tokens, positions, segments, order, targets, shares = (array[:1, :1] for array in batch[: len(Inputs._fields)])
    targets = targets[:, : max(1, (targets != NO_TARGET).sum(1).max())]
    return Inputs(
        *(torch.from_numpy(np.ascontiguousarray(a)) for a in (tokens, positions, segments, order, targets, shares))
    )
