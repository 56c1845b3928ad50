"""What a run reports besides metrics.jsonl."""

import json
import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.metrics.test_plot import drawn
from tests.support import runs
from tests.support.children import train, train_until
from tests.support.commands import Command


def test_tensorboard_and_the_plot_hold_each_step_once_after_a_resume(settings, chat_files):
    given = settings(backend="cpu", report_to="tensorboard", max_steps=5, eval_dataset_name=chat_files["held_out"][0])
    output = Path(train_until(given, 2))
    train(given)
    events = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(runs.column(output))
    assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(runs.column(output, "eval_loss"))
    curve, evaluated = drawn((output / "loss.svg").read_text())
    assert [step for step, _ in (*curve, *evaluated)] == pytest.approx([1, 2, 3, 4, 5, 5], abs=1e-3)
    assert [loss for _, loss in curve] == pytest.approx(runs.column(output), abs=1e-3)


def test_weights_and_biases_gets_the_losses(settings, tmp_path):
    given, offline = settings(report_to="wandb"), {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    folders = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    command = Command(given, **offline, **folders)
    assert command.finish() == 0, command.output
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode() in log.read_bytes() for loss in runs.column(given["output_dir"]))


def test_the_chosen_steps_are_profiled(cpu, xla, settings):
    counts = []
    for steps in ([2], [2, 3]):
        (trace,) = Path(cpu(1).train(settings(profile_steps=steps, max_steps=4)), "profile").iterdir()
        counts.append(sum(event["name"] == "aten::embedding" for event in json.loads(trace.read_text())["traceEvents"]))
    assert counts == [1, 2]
    (trace,) = Path(xla(1).train(settings(profile_steps=[2])), "profile").rglob("*.xplane.pb")
    assert b"dot" in trace.read_bytes() and os.path.getsize(trace) > 1000
