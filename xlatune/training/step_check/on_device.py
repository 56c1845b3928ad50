"""One step of the small model on the run's backend, and a few greedy tokens."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from xlatune.backends.contract import Backend, Job, Update
from xlatune.config import RunConfig
from xlatune.data import collate
from xlatune.generation.on_device import DeviceGenerator
from xlatune.generation.sampling import Sampling
from xlatune.model.checks.kv_cache import Caching
from xlatune.model.meta_model import MetaModel
from xlatune.optim import AdamW
from xlatune.training.step_check.case import BothLosses, Case, TrainedValues
from xlatune.training.step_check.results import Results, sketch

_NEW_TOKENS = 4
_MOST_STEPS = 13  # in fp16, a step that overflows is skipped and the loss scale halved


@contextmanager
def loaded(backend: Backend, config: RunConfig, run: Job, small: MetaModel, case: Case) -> Iterator[Job]:
    """With the kernels that the run's own job gets. This optimizer's first moment is the last gradient."""
    dtype: Any = str(backend.dtype).removeprefix("torch.")  # noise says nothing of whether the model fits float16
    config = replace(config, max_grad_norm=0.0, dtype=dtype)
    job = Job(config, small, BothLosses(), case.shape, saved=TrainedValues(small), whole_base=run.whole_base)
    try:
        backend.choose_attention(replace(run, config=config))
        backend.load(replace(job, other_optimizer=AdamW(0.0, 0.0, 1.0, 0.0)))
        yield job
    finally:
        backend.unload()


def results(backend: Backend, job: Job, case: Case) -> Results:
    mesh, is_packed = backend.mesh, not job.meta_model.why_unpacked
    count = min(2, job.config.gradient_accumulation_steps)
    places = sorted({place for device in backend.devices for place in mesh.sequences(device, 1)})
    micro_batches = []
    for turn in range(count):
        sequences = [sequence for place in places for sequence in case.sequences(place + turn, is_packed)]
        unpadded = collate.unpadded(sequences, case.shape, backend.padding)
        micro_batches.append(job.objective.micro_batch(*unpadded, [0] * len(sequences)))
    update = Update(1, 0.0, case.trained_tokens * mesh.batch_shards * count)
    for _ in range(_MOST_STEPS):
        (metrics,) = backend.read([backend.train_step(job.objective, [*map(backend.put, micro_batches)], update)])
        if math.isfinite(metrics.grad_norm) or metrics.first_bad_step:
            break
    own = [
        (shard.name.removesuffix("/exp_avg"), sketch(shard.shape, shard.region, shard.data).tolist())
        for shard in backend.moment_shards()
        if shard.name.endswith("/exp_avg")
    ]
    gradients: dict[str, torch.Tensor] = {}
    for name, part in (entry for entries in backend.process_group.gather(own) for entry in entries):
        gradients[name] = gradients.get(name, 0) + torch.tensor(part)
    return Results(metrics.loss, {name: total.tolist() for name, total in gradients.items()})


def answers(backend: Backend, case: Case, caching: Caching) -> list[list[int]]:
    return [*DeviceGenerator(backend, caching, ()).generate(case.prompts, Sampling(_NEW_TOKENS))]
