"""Which platform tests CI runs for a change."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLATFORMS = runpy.run_path(str(ROOT / ".ci/platforms.py"))


def names(changed):
    return {Path(test).stem.removeprefix("test_") for test in PLATFORMS["called_for"](changed)}


def test_a_change_calls_for_its_platforms_and_the_audit():
    assert names(["docs/data.md"]) == {"audit"}
    assert names(["xlatune/export/gguf/card.py", "tests/platforms/test_gcp.py"]) == {"audit", "gguf", "gcp"}


def test_an_unknown_change_calls_for_every_platform():
    assert PLATFORMS["changed_since"]("no-such-commit") is None
    assert {ROOT / test for test in PLATFORMS["called_for"](None)} == set(ROOT.glob("tests/platforms/test_*.py"))


def test_no_platforms_file_has_moved():
    patterns = " ".join([*PLATFORMS["FILES"].values(), PLATFORMS["SHARED"]]).split()
    assert [pattern for pattern in patterns if not any(ROOT.glob(pattern))] == []


@pytest.mark.slow
def test_a_changed_notebook_is_run_although_that_is_slow():
    tests = PLATFORMS["called_for"](list(PLATFORMS["NOTEBOOKS"]))
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "--tier=quick", *tests]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert {f"tests/platforms/{test}" for test in PLATFORMS["NOTEBOOKS"].values()} <= set(listed)
    assert not any("test_images_give_the_cpu_backends_curve" in line for line in listed)
