"""A notebook's kernel is restarted in the middle of a run."""

import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import runs


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_run_is_saved_and_its_process_ends(settings, tmp_path, is_killed):
    given = settings(backend="cpu", max_steps=100_000, per_device_train_batch_size=1, output_dir=str(tmp_path / "run"))
    metrics, children = tmp_path / "run/metrics.jsonl", []
    kernel, client = start_new_kernel(cwd=str(tmp_path))
    try:
        client.execute(f"from xlatune import notebook; notebook.train({given!r})")
        wait_for(lambda: metrics.exists() and metrics.read_text())
        (trainer,) = children = psutil.Process(kernel.provisioner.pid).children()
        kernel.restart_kernel(now=is_killed)
        wait_for(lambda: has_ended(trainer))
    finally:
        for child in children:
            if not has_ended(child):
                child.kill()
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    last = runs.column(given["output_dir"], "step")[-1]
    assert [path.name for path in metrics.parent.glob("checkpoint-*")] == [f"checkpoint-{last}"]
    assert (runs.facts(given["output_dir"])["step"], runs.facts(given["output_dir"])["finished"]) == (last, False)
