"""Runs that a release stopped, as released/make.py wrote them. Each release adds a folder there."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import days, oracle, runs, tiny
from tests.support.children import train, train_until
from xlatune import SFTConfig, UserError
from xlatune.checkpoint import migrations
from xlatune.checkpoint.format import Checkpoint
from xlatune.data.packing import Stage
from xlatune.distributed.mesh import Mesh
from xlatune.export.export import export
from xlatune.training.inputs import RunInputs
from xlatune.training.setup import Placement, set_up
from xlatune.utils import storage

RELEASED = Path(__file__).with_name("released")
MISREAD = ["0.1/labelled", "0.1/pair-after-history", "0.4/control-tokens", "0.4/turns-as-python"]
HELD_OUT = {
    "0.4/control-tokens": [0, 16, 17, 18, 20, 22],
    "0.4/turns-as-python": [2, 5, 8, 10, 16, 22],
}  # the records that version 0.4 held out, counted from 0
SOUND = sorted({str(path.parent.relative_to(RELEASED)) for path in RELEASED.glob("*/*/run")} - set(MISREAD))


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Goes into a copy of a case, and returns its settings and its unbroken curves."""

    def enter(name):
        monkeypatch.chdir(shutil.copytree(RELEASED / name, tmp_path / "copy", copy_function=shutil.copyfile))
        return [json.loads(Path(file).read_text()) for file in ("settings.json", "expected.json")]

    return enter


@pytest.mark.parametrize("name", SOUND)
def test_a_stopped_run_resumes_along_its_own_curve_with_its_own_layers(stopped, name, capsys):
    settings, expected = stopped(name)
    trained = set(Checkpoint(storage.locate("run/checkpoint-2")).names("weights"))
    with days.later(9):
        train_until(settings, 4)
    with days.later(10):
        assert train(settings).finished
    assert {name: runs.column("run", name) for name in expected} == {
        name: pytest.approx(curve, abs=1e-5) for name, curve in expected.items()
    }
    assert "corrected data" not in capsys.readouterr().err
    if settings.get("use_peft") and not settings.get("load_in_4bit"):
        assert load_file("run/adapter_model.safetensors").keys() == trained
        export("run", "merged", merge=True, model_name_or_path="base")
        tokens = torch.tensor([[0, 5, 6, 7, 1]])
        adapted = PeftModel.from_pretrained(oracle.load("base"), "run").eval()
        torch.testing.assert_close(oracle.load("merged")(tokens).logits, adapted(tokens).logits, atol=1e-5, rtol=0)


def test_misread_data_goes_on_corrected_with_a_warning_and_keeps_its_length(stopped, capsys):
    settings, expected = stopped("0.1/labelled")
    train_until(settings, 4)
    said = capsys.readouterr().err
    assert "Training data: 4 examples" in said
    assert "warning: Version 0.1 began this run" in said and "from step 2 with the corrected data" in said
    assert train(settings).step == len(expected["loss"])
    assert "Version 0.1" not in capsys.readouterr().err
    assert runs.column("run")[:2] == expected["loss"][:2]
    assert runs.column("run")[2:] != pytest.approx(expected["loss"][2:], abs=1e-3)


@pytest.mark.parametrize("name", ["0.4/control-tokens", "0.4/turns-as-python"])
def test_data_that_was_misread_goes_on_corrected_with_the_same_records_held_out(stopped, name, capsys):
    settings, expected = stopped(name)
    unchanged = Path("data.jsonl").read_text()
    Path("data.jsonl").write_text(unchanged.replace("owl 3", "dog 3"))
    with pytest.raises(UserError, match="training data differs"):
        train(settings)
    Path("data.jsonl").write_text(unchanged)
    train_until(settings, 4)
    assert "misread its data" in (said := capsys.readouterr().err) and "from step 2 with the corrected data" in said
    assert train(settings).step == len(expected["loss"]) and "corrected data" not in capsys.readouterr().err
    assert runs.column("run")[:2] == expected["loss"][:2] and runs.column("run")[2:] != expected["loss"][2:]
    data = set_up(SFTConfig(**settings), Placement(Mesh(1, 1)), RunInputs(), runs.facts("run") | {"layers": None}).data
    assert data.eval.fingerprint == runs.facts("run")["fingerprints"]["eval_data"]
    assert data.eval.examples.of_records("rows").tolist() == HELD_OUT[name]


@pytest.mark.parametrize("name", ["0.1/lora", "0.1/dated"])
def test_changed_data_is_not_taken_for_a_correction(stopped, name, monkeypatch):
    settings, _ = stopped(name)
    monkeypatch.setattr(migrations, "_SEARCH_DAYS", 3)
    tiny.write_jsonl(Path("data.jsonl"), tiny.chats(12, seed=5))
    with pytest.raises(UserError, match="training data differs(.|\n)*throws away the 2 steps"):
        train(settings)


def test_other_files_are_not_taken_for_misread_ones(stopped):
    settings, _ = stopped("0.1/labelled")
    with pytest.raises(UserError, match="training data differs"):
        train(settings | {"dataset_name": shutil.copy("data.jsonl", "other.jsonl")})


def test_a_date_is_found_when_no_file_tells_it(stopped, capsys):
    settings, expected = stopped("0.1/dated")
    for path in Path("run").rglob("*"):
        os.utime(path, (time.time() + 20 * 86400,) * 2)
    with days.later(20):
        train(settings)
    assert "Looking for the day" in capsys.readouterr().err
    assert runs.facts("run")["reading"]["date"] == "2026-12-26"
    assert runs.column("run") == pytest.approx(expected["loss"], abs=1e-5)


def test_a_stream_is_made_longer(stopped):
    settings, _ = stopped("0.1/stream")
    assert train(settings | {"max_steps": 34, "resume_from_checkpoint": True}).step == 34
    assert len(runs.facts("run")["fingerprints"]["stream"]) == 1


def test_qlora_from_several_gpus_is_warned_of(stopped, capsys):
    settings, _ = stopped("0.1/qlora")
    run = runs.facts("run") | {"backend": "cuda", "num_devices": 2}
    migrations.warn_of_faults(
        migrations.Corrections(), run | {"dtype": "float16"}, run, [Stage(1, run["fingerprints"]["data"])]
    )
    assert "corrupted 4-bit weights" in capsys.readouterr().err
    migrations.warn_of_faults(migrations.Corrections(), run, run, [Stage(1, run["fingerprints"]["data"])])
    assert not capsys.readouterr().err


def test_data_that_is_now_refused_goes_on_with_its_cure_or_once_it_is_mended(stopped, capsys):
    settings, _ = stopped("0.1/pair-after-history")
    with pytest.raises(UserError, match="dataset_completion_field"):
        train(settings)
    train_until(settings | {"dataset_completion_field": "chosen", "output_dir": shutil.copytree("run", "cured")}, 3)
    assert "now refused without dataset_completion_field" in capsys.readouterr().err
    tiny.write_jsonl(Path("data.jsonl"), tiny.chats(12))
    with pytest.raises(UserError, match="name the checkpoint in resume_from_checkpoint"):
        train(settings)
    assert train(settings | {"resume_from_checkpoint": "run/checkpoint-2"}).step == 5
    assert "goes on from step 2" in capsys.readouterr().err


def test_another_column_of_sound_data_is_another_run(stopped):
    settings, _ = stopped("0.1/lora")
    with pytest.raises(UserError, match="allow_dropped_content was False"):
        train(settings | {"allow_dropped_content": True})
