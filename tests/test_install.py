"""The demo, and the import paths that were released."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.children import QUICK_COMPILER

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_demo_runs(tiny_model, tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--model", tiny_model, "--output", tmp_path]
    shown = run(*command, env=os.environ | {"XLA_FLAGS": QUICK_COMPILER})
    before, after = (shown.partition(word)[2].splitlines()[0].strip() for word in ("Before:", "After:"))
    assert before != after
    assert runs.column(tmp_path)[-1] < runs.column(tmp_path)[0]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("xlatune", "RunError SFTConfig SFTTrainer UserError train __version__"),
        ("xlatune.sft", "train SFTConfig TrainResult"),
        ("xlatune.notebook", "doctor inspect train ask export"),
        ("xlatune.cli", "main"),
        ("xlatune.config", "SFTConfig"),
        ("xlatune.errors", "UserError RunError OutOfMemory"),
        ("xlatune.result", "TrainResult"),
        ("xlatune.backends.hardware", "find_tpu"),
        ("gpu_backend.backend", "FsdpBackend"),
    ],
)
def test_released_import_paths_are_kept(module, names):
    assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []
