"""Past its limit of variants for one function, torch.compile runs that function eagerly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from xlatune.patches import torch_private
from xlatune.utils.console import warn

_FOR_A_LAYER = 8  # all layers share their code, and each may differ; in training, in evaluation and in the checks


class LimitWatch(logging.Handler):
    is_reached = False

    def emit(self, record: logging.LogRecord) -> None:
        if "recompile_limit" in record.getMessage() and not self.is_reached:
            self.is_reached = True
            warn(
                "torch.compile has reached its limit of variants, so some layers now run eagerly, and attention "
                "may fall back to sdpa. The result is the same, but slower. Please report this."
            )


@contextmanager
def room_for(layers: int) -> Iterator[LimitWatch]:
    watch, logger = LimitWatch(logging.WARNING), logging.getLogger(torch_private.RECOMPILE_LOGGER)
    logger.addHandler(watch)
    try:
        with torch_private.recompile_limit(_FOR_A_LAYER * max(layers, 8)):
            yield watch
    finally:
        logger.removeHandler(watch)
