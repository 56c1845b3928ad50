"""torch_xla 2.8 with Kaggle's libtpu, and the notebook for a GPU."""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas
import pytest
from nbclient.exceptions import CellExecutionError

from tests.classification import job as labelled
from tests.rollouts import job
from tests.support import images, notebooks, oracle, runs

SMALL = {"max_length": 128, "learning_rate": 1e-3, "max_steps": 4}


@pytest.mark.slow
def test_the_notebook_finishes_across_two_attempts(kaggle, cpu, settings, chat_files, tiny_model, tmp_path):
    path, held_out = chat_files["held_out"]
    output, adapter = tmp_path / "working/run", tmp_path / "working/adapter"
    places = {"OUTPUT": str(output), "EXPORT": str(adapter), "INPUTS": str(tmp_path / "input")}
    shared = {"SOURCE": str(kaggle.source), "MODEL": tiny_model, "DATA": chat_files["many"][0], "BACKEND": "xla"}
    epoch = SMALL | {"max_steps": -1, "num_train_epochs": 1}
    small = epoch | {"eval_dataset_name": path}
    opened = "kaggle-tpu", kaggle.python, kaggle.variables | {"CPU_NUM_DEVICES": "8"}, tmp_path

    with notebooks.attempt(*opened, SETTINGS=small | {"max_minutes": 1e-6}, **shared, **places) as first:
        first.run_all()
        assert "Stopped after step 1" in notebooks.text(first.cells[-3].outputs)
    shutil.move(tmp_path / "working", tmp_path / "input/first-sitting")
    with notebooks.attempt(*opened, SETTINGS=small, **shared, **places) as second:
        second.run_all(skip=["doctor"])
        assert "Resuming from" in second.said("train")
        assert "16 answers" in second.said("evaluate") and "Backend xla" in second.said("evaluate")
    assert "It fits on 8 × CPU" in first.said("plan")
    assert (runs.facts(output)["num_devices"], runs.facts(output)["step"]) == (8, first.announced_steps())

    assert kaggle.versions() == kaggle.pins
    assert runs.facts(output)["versions"]["torch_xla"] == "2.8.0"
    unbroken = cpu(1).train(settings(use_peft=True, **epoch))
    assert runs.column(output) == pytest.approx(runs.column(unbroken), abs=1e-3)
    assert runs.column(output, "eval_loss") == pytest.approx(
        [oracle.saved_loss(adapter, tiny_model, held_out)], abs=1e-4
    )


@pytest.mark.slow
def test_sft_then_grpo_across_two_attempts(kaggle, tiny_model, tmp_path):
    output, adapter = tmp_path / "working/gsm8k", tmp_path / "working/adapter"
    given = {"OUTPUT": str(output), "EXPORT": str(adapter), "INPUTS": str(tmp_path / "input"), "BACKEND": "xla"}
    given |= job.for_a_notebook(tiny_model, tmp_path) | {"SOURCE": str(kaggle.source)}
    opened = "kaggle-grpo", kaggle.python, kaggle.variables | {"CPU_NUM_DEVICES": "8"}, tmp_path

    with notebooks.attempt(*opened, **given) as first:
        first.run_all(stop=first.index("train"), skip=["doctor"])
        first.run("deadline = 0")
        first.run_all(start=first.index("train"))
        assert "grpo stopped after step 1" in first.said("evaluate") and "take a cache of" in first.said("plan")
    shutil.move(tmp_path / "working", tmp_path / "input/first-sitting")
    with notebooks.attempt(*opened, **given) as second:
        second.run_all(skip=["doctor", "inspect", "plan"])
        assert "already holds this run" in second.said("sft") and "Resuming from" in second.said("train")
    job.assert_learned_in_a_notebook(output, adapter, "xla")


@pytest.mark.slow
def test_from_train_csv_to_a_submission_across_two_attempts(kaggle, tiny_model, tmp_path):
    (data := tmp_path / "input/contest").mkdir(parents=True)
    rows = [{"id": f"0{n}", "text": one["text"], "target": one["label"]} for n, one in enumerate(labelled.records(72))]
    for name, part, columns in (("train", rows[:60], []), ("test", rows[60:], ["target"])):
        pandas.DataFrame(part).drop(columns=columns).to_csv(data / f"{name}.csv", index=False)
    (data / "sample_submission.csv").write_text("id,target\n060,cat\n")
    output, submission = tmp_path / "working/folds", tmp_path / "working/submission.csv"
    given = {"SOURCE": str(kaggle.source), "MODEL": tiny_model, "DATA": str(data), "INPUTS": str(data.parent)}
    given |= {"OUTPUT": str(output), "SUBMISSION": str(submission), "BACKEND": "xla"}
    small = {"folds": 2, "max_steps": 12, "learning_rate": 1e-2}
    opened = "kaggle-classify", kaggle.python, kaggle.variables | {"CPU_NUM_DEVICES": "8"}, tmp_path

    with notebooks.attempt(*opened, SETTINGS=small | {"max_minutes": 1e-6}, **given) as first:
        first.run_all(skip=["doctor"])
        assert "stopped before its last fold" in first.said("evaluate") and "It fits" in first.said("plan")
    shutil.move(tmp_path / "working", tmp_path / "input/first-sitting")
    with notebooks.attempt(*opened, SETTINGS=small, **given) as second:
        second.run_all(skip=["doctor", "plan"])
        assert "Resuming from" in second.said("train") and "TF-IDF" in second.said("evaluate")
    assert submission.read_text().split() == ["id,target", *(f"{row['id']},{row['target']}" for row in rows[60:])]


def test_the_step_compiles_for_a_v5e_8(kaggle, tiny_model):
    """With Kaggle's libtpu if it is there, and else with the CPU's compiler."""
    words = f"-m xlatune plan --model_name_or_path {tiny_model} --tpu v5e-8 --use_peft --json"
    found = json.loads(kaggle.run(*words.split()))
    assert (found["fits"], found["kernel_calls"]) == (True, 2 * 3)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_the_kernels_for_experts_hybrids_and_sinks_compile_with_kaggles_libtpu(kaggle, miniature, name):
    if "libtpu" not in kaggle.pins:
        pytest.skip("needs libtpu, the TPU's compiler")
    words = f"-m xlatune plan --model_name_or_path {miniature(name)} --tpu v5e-4 --mesh expert=4 --max_length 256"
    found = json.loads(kaggle.run(*words.split(), "--use_peft", "--json"))
    assert (found["fits"], found["attention_kernel"], found["experts_kernel"]) == (True, "splash", "megablox")


@pytest.mark.slow
def test_images_give_the_cpu_backends_curve(kaggle, cpu, settings, miniature, tmp_path):
    images.assert_trains_as_here(
        kaggle,
        cpu,
        settings,
        miniature,
        tmp_path,
        ["smolvlm", "qwen3-vl"],
        backend="xla",
    )


@pytest.mark.slow
def test_a_hybrid_mixture_gives_the_cpu_backends_curve_through_the_kernels(kaggle, cpu, settings, miniature, tmp_path):
    shared = {"model_name_or_path": miniature("qwen3.5-moe"), "data": "long", "max_length": 272, "use_peft": True}
    given = settings(per_device_train_batch_size=2, backend="xla", num_devices=2, mesh="expert=2", **shared)
    (tmp_path / "run.json").write_text(json.dumps(given | {"attention_kernel": "splash", "experts_kernel": "megablox"}))
    kaggle.run("-m", "xlatune.sft", tmp_path / "run.json")
    expected = cpu(1).train(settings(per_device_train_batch_size=4, **shared))

    facts = runs.facts(given["output_dir"])
    assert (facts["attention_kernel"], facts["experts_kernel"]) == ("splash", "megablox")
    for column in ("loss", "grad_norm"):
        assert runs.column(given["output_dir"], column) == pytest.approx(runs.column(expected, column), rel=1e-3)


@pytest.mark.slow
def test_the_gpu_notebook_survives_an_interrupt_and_a_second_run(chat_files, tiny_model, tmp_path):
    """In the pinned environment, where pip only pretends: it would replace the checkout's own install."""
    output, merged = tmp_path / "run", tmp_path / "export"
    variables = os.environ | {"PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    given = {"SOURCE": str(Path(__file__).parents[2]), "MODEL": tiny_model, "DATA": chat_files["many"][0]}
    given["SETTINGS"] = SMALL | {"max_steps": 150, "per_device_train_batch_size": 1}
    with notebooks.attempt("gpu", sys.executable, variables, tmp_path, **given) as attempt:
        train = attempt.index("train")
        attempt.run_all(stop=train)
        assert "problem" not in (report := attempt.said("doctor"))
        assert "Ran on 1 CPU device(s)" in report

        attempt.interrupt_when(output / "metrics.jsonl")
        assert attempt.run(attempt.cells[train])[-1]["ename"] == "KeyboardInterrupt"
        stopped = runs.facts(output)["step"]
        assert 0 < stopped < 150 and (output / f"checkpoint-{stopped}").exists()
        assert notebooks.text(attempt.run("import psutil; print(psutil.Process().children())")) == "[]\n"

        attempt.run_all(start=train)
        plot = next(shown for shown in attempt.cells[train].outputs if "data" in shown)["data"]["image/svg+xml"]
        assert f"loss {runs.column(output)[-1]:.4f}" in plot
        assert notebooks.text(attempt.cells[train + 2].outputs).strip()
        assert "already holds this run" in notebooks.text(attempt.run(attempt.cells[train]))
        assert notebooks.text(attempt.run("print('torch' in sys.modules)")) == "False\n"
    assert [line["step"] for line in runs.lines(output) if "loss" in line] == list(range(1, 151))
    assert oracle.saved_loss(merged, None, chat_files["held_out"][1]) < runs.column(output)[0] - 1


@pytest.mark.parametrize("name", ["colab-tpu", "kaggle-tpu", "gpu"])
def test_a_failed_install_shows_what_pip_said(name, tmp_path):
    given = {"SOURCE": str(tmp_path / "absent"), "OUTPUT": str(tmp_path), "SETTINGS": {}}
    with (
        pytest.raises(CellExecutionError, match="(?s)Is SOURCE filled in.*ERROR: Invalid requirement"),
        notebooks.attempt(name, sys.executable, os.environ, tmp_path, **given) as attempt,
    ):
        attempt.run_all()
