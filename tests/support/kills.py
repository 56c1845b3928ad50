"""Kill a run with SIGKILL at seeded moments, and start it again each time."""

import random
import time
from pathlib import Path

from tests.support.children import WARM, train


def _last_step(output):
    try:
        return Path(output, "metrics.jsonl").read_text().count("\n")
    except FileNotFoundError:
        return 0


def wait(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.0005)


def kill_and_resume(settings, kills, seed):
    """The run must log every step. Returns, for each kill, whether it left a save half-written."""
    rng, output = random.Random(seed), Path(settings["output_dir"])
    inside_a_save = []
    for number, step in enumerate([*sorted(rng.sample(range(1, settings["max_steps"] - 4), kills)), None]):
        started = time.time_ns()
        process = WARM.Process(target=train, args=(settings,))
        process.start()
        if step is None:
            process.join()
            assert process.exitcode == 0
            return inside_a_save
        run = output / "run.json"
        wait(lambda: run.exists() and run.stat().st_mtime_ns > started and _last_step(output) >= step, process)  # noqa: B023
        if number % 2:
            wait(lambda: any(output.glob(".checkpoint-*.partial/*")), process)
        else:
            time.sleep(rng.uniform(0, 0.08))
        process.kill()
        process.join()
        assert process.exitcode == -9
        inside_a_save.append(any(output.glob(".checkpoint-*.partial")))
