"""The package as users get it, away from the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.platforms.conftest import run
from tests.support import oracle, runs
from tests.support.children import QUICK_COMPILER

ROOT = Path(__file__).parents[2]
INSTALL = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
@pytest.mark.slow(but=["wheel"])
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
        (site / name).exists()
        for name in ("xlatune/py.typed", "gpu_backend/py.typed", "xlatune/data/chat_template/chatml.jinja")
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
