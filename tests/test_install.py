"""The package as users get it, away from the checkout."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import oracle, runs
from tests.support.children import QUICK_COMPILER

ROOT = Path(__file__).parents[1]
INSTALL = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_the_main_job_runs_when_installed(settings, chat_files, tiny_model, tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    if route != "git":
        run(sys.executable, "-m", "build", f"--{route}", "--no-isolation", source)
        (package,) = source.glob("dist/*")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *words, cwd=source)
        package = f"git+file://{source}"
    run(*INSTALL, "--target", site, package)
    assert all(
        (site / name).exists() for name in ("xlatune/py.typed", "gpu_backend/py.typed", "xlatune/data/chatml.jinja")
    )

    path, held_out = chat_files["held_out"]
    given = settings(
        2, use_peft=True, backend="cpu" if route == "sdist" else "xla", num_devices=2, eval_dataset_name=path
    )
    command = [sys.executable, "-m", "xlatune.sft"] if route == "wheel" else [site / "bin/xlatune", "sft"]
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "XLA_FLAGS": QUICK_COMPILER}}
    assert run(sys.executable, "-c", "import xlatune; print(xlatune.__file__)", **outside).startswith(str(site))
    run(*command, *(f"--{name}={value}" for name, value in given.items()), **outside)
    reported = runs.column(given["output_dir"], "eval_loss")
    assert reported == pytest.approx([oracle.saved_loss(given["output_dir"], tiny_model, held_out)], abs=1e-4)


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
        ("xlatune.sft", "train run_given run_as SFTConfig TrainResult"),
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
