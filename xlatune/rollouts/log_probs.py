"""Lay answers out in micro-batches, and score them with no gradient: by the policy as it is, or by the reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences, pack_in_order
from xlatune.data.sampler import evenly
from xlatune.data.types import Example
from xlatune.errors import RunError
from xlatune.training.engine import Engine


def packed(examples: Sequence[Example], engine: Engine, may_pack: bool = True) -> PackedSequences:
    """Where there is no padding to save, a group stays together, since its prompt is then computed once."""
    shape, listed = engine.job.train_shape, Examples.of(examples)
    packs = (
        may_pack and bool(examples) and engine.config.packing and not (engine.meta_model.why_unpacked or shape.images)
    )
    data = PackedSequences(listed, shape.length, packs and engine.backend.padding != "none")
    if packs and engine.backend.padding == "none":
        data.lay_out(listed, np.arange(len(listed)), pack_in_order(listed.table["length"], shape.length))
    return data


def fill_in(
    name: str, examples: Sequence[Example], engine: Engine, temperature: float, meanwhile: Callable[[], None]
) -> None:
    """Write each trained token's log-probability into the examples' arrays of that name."""
    if not examples:
        return
    data, shape = packed(examples, engine), engine.job.train_shape
    steps = evenly(len(data), shape.sequences_per_device, engine.backend.mesh.batch_shards)
    found = replace(engine.scorer, temperature=temperature, meanwhile=meanwhile).token_log_probs(
        data, list(steps), shape
    )
    for example, log_probs in zip(examples, found, strict=True):
        if not np.isfinite(log_probs).all():
            raise RunError("The log-probabilities of an answer are not finite. Use a wider dtype.")
        example.arrays[name][example.loss_mask] = log_probs
