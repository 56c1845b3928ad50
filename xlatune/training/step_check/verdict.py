"""Find the fastest path that agrees with the host, and keep that verdict with the run."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import xxhash

from xlatune.backends.contract import Backend, Job
from xlatune.config import RunConfig
from xlatune.errors import RunError, TunedStepFailed
from xlatune.training.step_check.trial import CannotCheck, Trial
from xlatune.utils.console import say, silence, warn
from xlatune.utils.versions import installed

_OF_STEP = "attention_kernel experts_kernel scan_layers torch_compile xla_strategy matmul_precision remat"


class Verdict(TypedDict):
    """An entry of `step_checks` in run.json."""

    device: str
    versions: dict[str, str]
    step: str  # a digest of all else that the verdict holds for
    fault: str | None  # of the path that was asked for
    path: dict[str, Any] | None  # with a fault, the changed settings that agree, if any do
    errors: dict[str, float | None]  # of the last path that was tried
    seconds: float


def check_step(backend: Backend, job: Job, model: Any, verdicts: list[Verdict]) -> dict[str, Any]:
    """The settings to change for a right step. `model` identifies the model with its adapter.

    `verdicts` are those known so far, and get the new one.
    """
    config = job.config
    if not (backend.device_kind != "CPU" if config.check_step is None else config.check_step):
        return {}
    key = _key(backend, job, model)
    verdict = next((known for known in verdicts if key.items() <= known.items()), None)
    if verdict is None:
        say(f"Checking the step on this {backend.device_kind}, with a few layers of the model.")
        try:
            verdicts.append(verdict := _judged(backend, job, key))
        except CannotCheck as error:
            warn(f"The step is not checked. The run goes on, but the check's small copy of the model failed: {error}")
            return {}
        finally:
            with silence():
                backend.choose_attention(job)
    path, fault = verdict["path"], verdict["fault"]
    if not fault:
        say("The step's loss, gradients and greedy tokens agree with transformers on the host.")
        return {}
    lead = f"differs from transformers on the host: {fault}"
    if path and path in _plainer_paths(backend, job.config):
        changes = " and ".join(f"{name}={value}" for name, value in path.items())
        warn(f"On this {backend.device_kind}, the step {lead}. Going on with {changes}, which agrees.")
        return path
    if backend.name == "xla" and config.xla_strategy == "spmd":
        raise TunedStepFailed(f"it {lead}", verdicts)
    raise RunError(
        f"On this {backend.device_kind}, the step {lead}. No plainer path agrees, so nothing was trained. Try "
        "dtype=float32 or another device, and report this with the output of xlatune doctor. To train all the same, "
        "set check_step=false."
    )


def _plainer_paths(backend: Backend, config: RunConfig) -> list[dict[str, Any]]:
    """Without one fast path at a time, and then without any."""
    fast = backend.fast_paths(config)
    return [dict([one]) for one in fast] + [dict(fast)] * (len(fast) > 1)


def _key(backend: Backend, job: Job, model: Any) -> dict[str, Any]:
    config = job.config
    step = [backend.name, str(backend.mesh), str(backend.dtype), model, job.meta_model.files.has_vision, job.whole_base]
    step += [config.gradient_accumulation_steps > 1, *(getattr(config, name) for name in _OF_STEP.split())]
    digest = xxhash.xxh3_64_hexdigest(json.dumps(step, sort_keys=True).encode())
    return backend.process_group.first(lambda: {"device": backend.device_kind, "versions": installed(), "step": digest})


def _judged(backend: Backend, job: Job, key: dict[str, Any]) -> Verdict:
    started, paths = time.monotonic(), _plainer_paths(backend, job.config)
    trial, agreeing = Trial(backend, job), None
    first = last = trial.outcome(job.config)
    for path in paths if first.fault else ():
        try:
            last = trial.outcome(replace(job.config, **path))
        except CannotCheck:  # the fault stands
            continue
        if not last.fault:
            agreeing = path
            break
    errors = {name: error if math.isfinite(error) else None for name, error in last.errors._asdict().items()}
    seconds = round(time.monotonic() - started, 1)
    return Verdict(**key, fault=first.fault, path=agreeing, errors=errors, seconds=seconds)  # type: ignore[typeddict-item]


def known_verdicts(run: dict[str, Any] | None, carried: Sequence[Verdict]) -> list[Verdict]:
    """Those of run.json, and of a start that gave up on the tuned step."""
    stored = run.get("step_checks", []) if run else []
    return [*stored, *(verdict for verdict in carried if verdict not in stored)]
