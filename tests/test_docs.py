"""The commands and the code in the docs, run with a tiny model in place of the real one."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from xlatune.cli import main

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("page", "count"), [("README.md", 3), ("docs/data.md", 1), ("docs/settings.md", 2)])
def test_the_examples_run(page, count, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    Path("examples/lora.yaml").write_text(Path("examples/lora.yaml").read_text().replace(MODEL, tiny_model))
    text = (ROOT / page).read_text().replace(MODEL, tiny_model).replace("\\\n", "")
    commands = re.findall(r"^(?:python -m xlatune\.|xlatune )((?:sft|inspect|export) .*)", text, re.M)
    programs = re.findall(r"```python\n(.*?)```", text, re.S)
    assert len(commands) + len(programs) == count
    for command in commands:
        assert main(shlex.split(command, comments=True)) == 0
    for program in programs:
        exec(program, {})


def test_the_tests_that_the_docs_name_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/backends.md").read_text()))
    written = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    assert named and named <= written


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_each_platforms_settings_train(path, tiny_model, tmp_path):
    small = f"--model_name_or_path {tiny_model} --dataset_name {ROOT}/examples/pirate.jsonl --output_dir {tmp_path}"
    assert main(["sft", str(path), *small.split(), "--max_steps=1", "--max_length=256"]) == 0
    assert (tmp_path / "adapter_model.safetensors").exists()
