"""Environments with a platform's own versions, which the tests drive from outside."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.children import QUICK_COMPILER

ROOT = Path(__file__).parents[2]


class Platform:
    def __init__(self, name, folder):
        self.home = Path(run(ROOT / ".ci/environment", name).strip())
        self.python, self.folder = self.home / "bin/python", folder
        self.variables = os.environ | {"XLA_FLAGS": QUICK_COMPILER, "PYTHONPATH": str(folder / "site")}
        (folder / "site").mkdir()
        # pip builds inside the source, and the other platform's tests may be doing so too.
        self.source = folder / "source"
        shutil.copytree(ROOT, self.source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
        lines = (ROOT / f"tests/platforms/{name}.txt").read_text().splitlines()
        self.pins = dict(line.replace("-", "_").split("==") for line in lines if "==" in line)
        if not any(self.home.glob("lib/*/site-packages/libtpu")):
            del self.pins["libtpu"]
        self.run("-m", "pip", "install", "--quiet", self.source)

    def run(self, *words):
        return run(self.python, *words, cwd=self.folder, env=self.variables)

    def versions(self):
        listed = json.loads(self.run("-m", "pip", "list", "--format=json"))
        found = {entry["name"].replace("-", "_"): entry["version"] for entry in listed}
        return {name: found[name] for name in self.pins}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def kaggle(tmp_path_factory):
    platform = Platform("kaggle", tmp_path_factory.mktemp("kaggle"))
    platform.variables |= {"TPU_PROCESS_ADDRESSES": "local"}
    return platform


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    platform = Platform("colab", tmp_path_factory.mktemp("colab"))
    (plugin,) = platform.home.glob("lib/*/site-packages/xla_plugins/xla_cpu_pjrt")
    site, here = platform.folder / "site", Path(__file__).parent
    original = f'-DORIGINAL="{plugin}/xla_cpu_pjrt.so"'
    run("gcc", "-shared", "-fPIC", f"-I{plugin}/include", original, here / "plugin.c", "-o", site / "plugin.so")
    shutil.copy(here / "stand_in.py", site / "sitecustomize.py")
    platform.variables |= {"XLA_FLAGS": ""}
    return platform
