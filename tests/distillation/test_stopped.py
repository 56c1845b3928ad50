"""A run that is stopped in the teacher's pass, or later, goes on to the bits of an unbroken one."""

import itertools
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.checkpoint.test_resume import result_bytes
from tests.distillation import job
from tests.support import oracle, runs, tiny
from tests.support.children import WARM, train, train_until
from xlatune import RunError, UserError
from xlatune.distillation.teacher import Teacher
from xlatune.objectives.distillation import Distillation
from xlatune.utils.filenames import TEACHER_STATES
from xlatune.utils.resources import size_text

RECORDS = tiny.chats(64, seed=6)
OWN = {"backend": "cpu", "max_steps": 8, "save_steps": 2, "gradient_accumulation_steps": 4, "auto_fit": False}


def _killed(settings, owner, name, at):
    real, calls = getattr(owner, name), itertools.count()

    def counted(*args):
        return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == at else real(*args)

    with patch.object(owner, name, counted):
        train(settings)


def kill(*args):
    (process := WARM.Process(target=_killed, args=args)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def parts(settings):
    return {path.name: path.stat().st_mtime_ns for path in Path(settings["output_dir"], TEACHER_STATES).glob("*.bin")}


def assert_as_unbroken(settings):
    outputs = train(settings).output_dir, train(settings | {"output_dir": settings["output_dir"] + "-whole"}).output_dir
    assert result_bytes(outputs[0]) == result_bytes(outputs[1]) and runs.column(outputs[0]) == runs.column(outputs[1])
    assert not Path(outputs[0], TEACHER_STATES).exists()


def test_killed_in_the_teachers_pass_and_then_in_training(distill):
    kill(settings := distill(RECORDS, **OWN), Teacher, "states", 2)
    assert len(early := parts(settings)) == 2
    kill(settings, Distillation, "sums", 12)
    assert early.items() < parts(settings).items() and 2 <= len(runs.column(settings["output_dir"])) < 8
    with patch.object(Teacher, "states", side_effect=AssertionError("the teacher ran again")):
        train(settings)
    assert_as_unbroken(settings)


@pytest.mark.slow(but=["1"])
@pytest.mark.parametrize("lmbda", [0.5, 1])
def test_killed_while_the_teacher_reads_the_students_answers(distill, lmbda):
    kill(settings := distill(RECORDS, lmbda=lmbda, **OWN), Teacher, "states", 5)
    assert_as_unbroken(settings)


@pytest.mark.slow
def test_damaged_states_are_computed_again(distill):
    train_until(settings := distill(RECORDS, **OWN), 2)
    (path := Path(settings["output_dir"], TEACHER_STATES, min(parts(settings)))).write_bytes(bytes(path.stat().st_size))
    with pytest.raises(RunError, match="was damaged"):
        train(settings)
    assert_as_unbroken(settings)


def test_another_teacher_is_another_run(distill, tmp_path):
    train_until(settings := distill(RECORDS, **OWN), 2)
    with pytest.raises(UserError, match="teacher"):
        train(settings | {"teacher_model_name_or_path": job.teacher(tmp_path, hidden_size=64)})


def test_the_disk_must_hold_the_states_beside_the_checkpoints_before_the_teacher_is_loaded(distill):
    states = (
        4
        * 192
        * sum((labels != -100).sum().item() for _, labels in oracle.labelled(distill()["model_name_or_path"], RECORDS))
    )
    with (
        patch("shutil.disk_usage", return_value=shutil.disk_usage(".")._replace(free=states + 10_000)),
        patch.object(Teacher, "loaded", side_effect=AssertionError),
        pytest.raises(UserError, match=f"The teacher's states take {size_text(states)}"),
    ):
        train(distill(RECORDS, use_peft=True, lora_r=1, **OWN))
