"""Several hosts, as processes on loopback that are started one by one, each knowing only its number."""

import random
import signal
import time
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.commands import Command
from tests.support.servers import free_port

SLOW = """
import os, time
from xlatune.checkpoint import format
from xlatune.training import run
def late(function):
    return lambda *args: time.sleep(3) or function(*args)
if os.environ["RANK"] == "1":
    run.set_up, format.write_shards = late(run.set_up), late(format.write_shards)
"""
RAISES_IN_A_SAVE = """
import os, time
from xlatune.checkpoint import format
from xlatune.training.schedule import Schedule
if os.environ["RANK"] == "0":
    Schedule.learning_rate = lambda self, step: 1e-3 if step < 2 else 1 / 0
else:
    format.write_shards = lambda *_: time.sleep(600)
"""
# XLA's CPU runtime forms no slice, so each host computes the whole batch on a device of its own.
AS_A_SLICE = """
import os, sys
if "xlatune.distributed.worker" in sys.orig_argv:
    from xlatune.backends.xla.runtime import environment
    environment.prepare(None, 1)
    import torch_xla.runtime as xr
    xr.process_count, xr.process_index = lambda: 2, lambda: int(os.environ["HOST"])
    xr.get_master_ip = lambda: "127.0.0.1"
"""


def hosts(settings, count, started=None, **variables):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    return [Command(settings, RANK=str(index), **shared, **variables) for index in started or range(count)]


def beside(folder, script):
    (folder / "sitecustomize.py").write_text(script)
    return {"PYTHONPATH": str(folder)}


def statuses(commands, timeout=120):
    deadline = time.monotonic() + timeout
    return [command.finish(deadline - time.monotonic()) for command in commands]


@pytest.mark.slow
def test_whichever_of_four_is_killed_the_rest_end_and_the_run_resumes_to_the_same_bits(cpu, settings):
    shared = {"use_peft": True, "lora_dropout": 0.1, "max_steps": 14, "save_steps": 2}
    given, rng = settings(4, **shared), random.Random(0)
    for victim, step in zip(rng.sample(range(4), 4), (1, 4, 7, 10), strict=True):
        commands = hosts(given, 4)
        commands[0].wait_for(f"step {step}/")
        time.sleep(rng.uniform(0, 0.2))
        commands.pop(victim).process.kill()
        assert all(statuses(commands))
        assert all(f"Process {victim} ended without a word" in command.output for command in commands)
    assert statuses(hosts(given, 4)) == [0] * 4
    unbroken = settings(4, **shared)
    assert statuses(hosts(unbroken, 4)) == [0] * 4

    found, expected = (runs.final_state(run["output_dir"]) for run in (given, unbroken))
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in expected)
    assert runs.column(given["output_dir"]) == runs.column(unbroken["output_dir"])
    assert runs.pieces(given["output_dir"], "lora_") == {4}
    without_dropout = runs.column(cpu(1).train(settings(use_peft=True, max_steps=1)))  # which a new adapter hides
    assert runs.column(given["output_dir"])[:1] == pytest.approx(without_dropout, abs=1e-5)


@pytest.mark.slow
def test_a_slow_host_does_no_harm(cpu, settings, tmp_path):
    given = settings(2, save_steps=2)
    commands = hosts(given, 2, **beside(tmp_path, SLOW))
    commands[0].wait_for("step 1/")
    (slow,) = commands[1].family()
    slow.suspend()
    time.sleep(4)
    slow.resume()
    assert statuses(commands) == [0, 0]
    assert runs.column(given["output_dir"]) == pytest.approx(runs.column(cpu(1).train(settings())), abs=1e-4)


def test_a_timed_save_and_one_hosts_signal_act_on_all_at_one_step(settings):
    given = settings(4, max_steps=10**6, save_minutes=0.01, use_peft=True)
    commands = hosts(given, 4)
    commands[0].wait_for("Saved ")
    commands[2].process.terminate()
    assert statuses(commands) == [128 + signal.SIGTERM] * 4
    assert len(list(Path(given["output_dir"]).glob("checkpoint-*"))) >= 2
    assert runs.pieces(given["output_dir"], "lora_") == {4}


def test_a_host_that_raises_ends_although_its_save_waits_for_another(settings, tmp_path):
    commands = hosts(settings(2, save_steps=1), 2, **beside(tmp_path, RAISES_IN_A_SAVE))
    assert all(statuses(commands))
    assert "Traceback" in commands[0].output
    assert "xlatune: error: Process 0 failed: ZeroDivisionError" in commands[1].output


def test_a_mistake_on_one_host_is_named_on_the_other(settings):
    given, port = settings(2), str(free_port())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    commands = [
        Command(given, RANK="0", **shared),
        Command(given | {"dataset_name": "absent.jsonl"}, RANK="1", **shared),
    ]
    assert statuses(commands) == [2, 2]
    assert all("absent.jsonl" in command.output and "Traceback" not in command.output for command in commands)


@pytest.mark.parametrize("alone", [0, 1])
def test_a_host_that_never_starts_is_not_waited_for(settings, alone):
    (command,) = hosts(settings(2), 2, [alone], XLATUNE_JOIN_SECONDS="2")
    assert command.finish(60) == 1
    assert "Not all hosts of this run had started after 2 s" in command.output


def test_xlas_hosts_end_together_too(settings, tmp_path):
    given = settings(backend="xla", max_steps=10**6, save_strategy="no", use_peft=True)
    shared = {"MASTER_PORT": str(free_port()), **beside(tmp_path, AS_A_SLICE)}
    commands = [Command(given, HOST=str(index), **shared) for index in range(2)]
    commands[0].wait_for("step 2/")
    commands[1].family()[-1].kill()
    assert statuses(commands) == [1, 1]
    assert "Process 1 ended without a word" in commands[0].output
    assert "fsdpv2" not in commands[0].output
