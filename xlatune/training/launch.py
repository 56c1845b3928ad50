"""Choose a backend, start its processes, and start over if memory, float16 or XLA's tuned step gives out.

The imports inside functions are on purpose: `--help` loads no torch, and a backend must set its
variables before transformers is imported.
"""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from xlatune.backends.choose import Choice, choose, look_around, start
from xlatune.backends.hardware import keep_off_metadata_server
from xlatune.config import RunConfig
from xlatune.config.registry import OBJECTIVES
from xlatune.distributed.signals import pass_on
from xlatune.errors import OutOfMemory, Overflow, TunedStepFailed, UserError, first_line
from xlatune.result import TrainResult
from xlatune.training import fallback
from xlatune.training.inputs import RunInputs
from xlatune.utils.console import heartbeat, quieten_libraries, say, speaking, starting, warn

if TYPE_CHECKING:
    from xlatune.backends.contract import Backend
    from xlatune.distributed.rank import Rank
    from xlatune.objectives.contract import Objective
    from xlatune.training.batch_source import BatchSource

T = TypeVar("T")


def train(
    config: RunConfig,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    adapter: Any = None,
    objective: Objective | None = None,
    batch_source: BatchSource | None = None,
) -> TrainResult:
    """Run the fine-tune that `config` describes and save it to `config.output_dir`.

    `train_dataset` and `eval_dataset` take a `datasets.Dataset` or a list of records, in place of
    the settings `dataset_name` and `eval_dataset_name`. `adapter` takes a `PeftModel`, or a model that
    was given `add_adapter`: the run starts from a copy of its adapter, on the base model of the settings.
    `objective` stands in for the next-token loss, and `batch_source` for the data set's own steps.
    """
    keep_off_metadata_server()
    if adapter is not None:
        from xlatune.model.lora.initial_adapter import InitialAdapter, adapter_of

        if config.adapter_name_or_path:
            raise UserError("The adapter is given twice: as an object and as adapter_name_or_path. Keep one.")
        with InitialAdapter(*adapter_of(adapter)).as_folder() as folder:  # for any process to load
            config = replace(config, use_peft=True, adapter_name_or_path=folder)
            return train(config, train_dataset, eval_dataset, objective=objective, batch_source=batch_source)
    from xlatune.data.sources.iterators import replayable

    return launch(config, RunInputs(replayable(train_dataset), replayable(eval_dataset), objective, batch_source))


def run_task(config: RunConfig, task: Callable[[Backend, RunConfig], T], reads_input: bool = False) -> T:
    """What `task` gives in the first process of the backend that `config` chooses. It is pickled for workers.

    A worker has no standard input, so a task that reads it gets one process.
    """
    keep_off_metadata_server()
    if reads_input:
        from xlatune.distributed.rank import launcher_variables

        fallback.owns_process.set(False)
        if not launcher_variables(os.environ) and (choice := choose(config, look_around())).processes > 1:
            if config.num_devices or config.mesh or choice.name != "cuda":
                raise UserError("This command runs in one process. Remove num_devices, mesh and xla_strategy.")
            config = replace(config, num_devices=1)
    return launch(config, RunInputs(task=task)).log_history[0]["result"]


def launch(config: RunConfig, given: RunInputs) -> TrainResult:
    from xlatune.distributed.rank import launcher_variables

    started = time.time()
    while True:
        try:
            with starting(os.environ.get("RANK", "0") == "0"):
                result = _attempt(config, started, given)
        except OutOfMemory as error:
            if error.retry_gib is None or int((launcher_variables(os.environ) or {}).get("WORLD_SIZE", 1)) > 1:
                raise  # another launcher's processes cannot be made to start over together
            warn(f"{first_line(error)} Starting over with less on the device at a time.")
            config = replace(config, device_memory_gib=error.retry_gib)
        except TunedStepFailed as error:
            fallback.forget_the_trace(error)
            config = fallback.instead_of_tuned(config, error)
            given = replace(given, verdicts=error.verdicts or given.verdicts)
        except Overflow as error:
            say(f"{error} Starting over in float32.")
            config = replace(config, dtype="float32")
        else:
            pass_on(result.stopped_for)
            return result
        gc.collect()


def _attempt(config: RunConfig, started: float, given: RunInputs) -> TrainResult:
    config = replace(config).with_model()  # checks again what was assigned after it was built
    from xlatune.distributed import external, supervisor
    from xlatune.distributed.rank import Rank, launcher_variables

    machine = look_around()
    choice = choose(config, machine)
    variables = launcher_variables(os.environ)
    if given.files and not variables:
        choice = _in_this_process(choice, config)
    job = partial(_in_this_rank, config=config, choice=choice, started=started, given=given)
    if variables and choice.name in ("cuda", "cpu"):
        if config.num_devices not in (None, int(variables["WORLD_SIZE"])):
            raise UserError(f"num_devices is {config.num_devices}, but the launcher started {variables['WORLD_SIZE']}.")
        with external.joined(variables) as rank:
            return job(rank)
    if variables and int(variables["LOCAL_WORLD_SIZE"]) > 1:
        raise UserError(f"The {choice.name} backend takes one process a host. Start it with python, not a launcher.")
    if choice.name == "cuda" and choice.processes > machine.gpus:
        raise UserError(f"{choice.processes} devices were asked for, but torch sees {machine.gpus} GPU(s).")
    is_guarded = choice.name == "xla" and config.xla_strategy == "spmd" and fallback.owns_process.get()
    if choice.processes == 1 and not is_guarded:
        return job(Rank())
    say(f"Starting {choice.processes} worker process(es).")
    heartbeat.stop()  # the first worker has its own
    if is_guarded:
        return fallback.in_a_worker(job, given)
    return supervisor.supervise(choice.processes, job)


def _in_this_process(choice: Choice, config: RunConfig) -> Choice:
    if choice.tpu or choice.name in ("xla", "torchtpu"):
        say("The trainer runs in this process, which keeps the TPU until it ends.")
    if choice.processes == 1:
        return choice
    if config.num_devices or config.mesh or choice.name != "cuda":
        raise UserError("A trainer starts no processes. Start the script with torchrun, or use xlatune.train.")
    return replace(choice, processes=1, reason=f"{choice.reason}; one is used, unless torchrun starts the script")


def _in_this_rank(rank: Rank, config: RunConfig, choice: Choice, started: float, given: RunInputs) -> TrainResult:
    quieten_libraries()
    speaking.set(rank.index == 0)
    if rank.index:
        heartbeat.stop()
    say(f"Backend {choice.name}: {choice.reason}.")
    backend = start(config, choice, rank)
    from xlatune.distributed.watchdog import watched
    from xlatune.training.trained import evaluate

    try:
        with watched(backend.host):
            config = config if config.sweep else backend.settings_for(config)
            if config.sweep:
                result = resolve_name("xlatune.sweep.running:run_sweep")(backend, config, started, given)
            elif given.task:
                result = TrainResult(config.output_dir, 0, None, [{"result": given.task(backend, config)}])
            elif given.only_evaluates:
                result = evaluate(backend, config, given)
            else:
                result = resolve_name(OBJECTIVES[config.objective].run)(backend, config, started, given)
    except BaseException:
        if rank.count == 1:  # FSDP2's orderly close could wait for ever
            backend.close()
        raise
    backend.close()
    return result
