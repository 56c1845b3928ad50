"""The commands and the code in the docs, run with a tiny model in place of the real one."""

import json
import re
import runpy
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from tests.support.commands import Command
from xlatune.cli import main
from xlatune.config.help import MARK, with_index
from xlatune.config.registry import OBJECTIVES

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
OF_OTHER_JOBS = "preferences", "images", "grpo", "classify", "distill", "recipe"


@pytest.mark.parametrize(
    ("page", "count"),
    [
        ("README.md", 11),
        ("docs/choosing.md", 2),
        ("docs/distillation.md", 2),
        ("docs/generation.md", 2),
        ("docs/evaluation.md", 3),
        ("docs/preferences.md", 5),
        ("docs/grpo.md", 3),
        ("docs/classification.md", 5),
        ("docs/images.md", 5),
        ("docs/data.md", 1),
        ("docs/settings.md", 2),
        ("docs/trl.md", 1),
        ("docs/plan.md", 1),
    ],
)
@pytest.mark.slow(but=["README*", "docs/[!igcd]*", "docs/gen*", "docs/data*"])
def test_the_examples_run(page, count, tiny_model, miniature, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    real, small = MODEL, tiny_model
    if "images" in page:
        real, small = "HuggingFaceTB/SmolVLM-256M-Instruct", miniature("smolvlm")
        runpy.run_path("examples/shapes.py", run_name="__main__")
        for path in Path("shapes").glob("*.jsonl"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:30]))
    for path in Path("examples").glob("*.yaml"):
        path.write_text(path.read_text().replace(real, small).replace(LARGER, small))
    text = (ROOT / page).read_text().replace(real, small).replace("\\\n", "")
    names = "sft|inspect|export|plan|eval|chat|generate|dpo|grpo|classify|reward|predict|distill|compare"
    commands = re.findall(rf"^(?:python -m xlatune\.|xlatune )((?:{names}) .*)", text, re.M)
    programs = re.findall(r"```python\n(.*?)```", text, re.S)
    assert len(commands) + len(programs) == count
    for command in commands:
        words = shlex.split(command, comments=True)
        assert (Command({}, ("xlatune", *words)).finish() if words[0] == "plan" else main(words)) == 0
    for path in Path().glob("runs/*/evaluation.json"):
        assert json.loads(path.read_text())["tuned"]["examples"], "the example evaluates on what it has trained on"
    for program in programs:
        exec(program, {})


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("examples/*.yaml")) if path.stem not in OF_OTHER_JOBS],
    ids=lambda path: path.name,
)
def test_each_platforms_settings_train(path, tiny_model, tmp_path):
    small = f"--model_name_or_path {tiny_model} --dataset_name {ROOT}/examples/pirate.jsonl --output_dir {tmp_path}"
    assert main(["sft", str(path), *small.split(), "--max_steps=1", "--max_length=256"]) == 0
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_the_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.M)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)], page


def test_the_settings_reference_is_complete_and_current():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == with_index(page), "Run `make settings`."
    listed = re.findall(r"`(\w+)`[,.]", page.partition(MARK)[2])
    assert set(listed) == {entry.name for one in OBJECTIVES.values() for entry in fields(one.config)}


def test_the_paths_that_guide_a_contributor_exist():
    text = "".join((ROOT / page).read_text() for page in ("CONTRIBUTING.md", "docs/architecture.md"))
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", text))
    assert len(paths) > 30
    assert [path for path in paths if not any((ROOT / base / path).exists() for base in (".", "xlatune"))] == []
