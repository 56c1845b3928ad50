"""Several models on one load, their out-of-fold predictions, and their mean."""

import json
from pathlib import Path
from unittest.mock import patch

import pandas
import pytest
import torch
from sklearn.metrics import log_loss

import xlatune
from tests.classification import job
from tests.classification.test_results import TEXTS, shares_by
from tests.evaluation.conftest import evaluated, refusal
from tests.support import runs
from tests.support.children import config_of, train
from xlatune.backends.eager import EagerBackend
from xlatune.metrics.hooks import Hook
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import launch

ROWS = [{"id": f"r{number}"} | one for number, one in enumerate(job.records(45))]
OWN = {"folds": 3, "use_peft": True, "lora_dropout": 0.1, "max_steps": 4, "backend": "cpu"}


@pytest.fixture(scope="module")
def folds(classify):
    with patch.object(EagerBackend, "load", side_effect=EagerBackend.load, autospec=True) as load:
        result = train(classify(ROWS, **OWN))
    assert load.call_count == 1
    return result


def test_each_record_is_predicted_by_the_model_that_did_not_see_it(folds, tiny_model):
    table = pandas.read_csv(Path(folds.output_dir, "out_of_fold.csv"))
    shares = table[[f"probability_{name}" for name in job.ANIMALS]]
    assert table[["id", "text", "label"]].to_dict("records") == ROWS
    assert pandas.crosstab(table.fold, table.label).to_numpy().tolist() == [[5] * 3] * 3
    for number, own in table.groupby("fold"):
        wanted = job.logits_of(f"{folds.output_dir}/fold-{number}", tiny_model, own.text).softmax(-1)
        torch.testing.assert_close(torch.tensor(shares.loc[own.index].to_numpy()).float(), wanted)
    scores = [folds.log_history[-1]["eval_log_loss"], evaluated(folds.output_dir)["tuned"]["log_loss"]]
    assert scores == pytest.approx([log_loss(table.label, shares)] * 2, abs=1e-5)


def test_a_fold_has_the_bits_that_it_would_have_alone(folds, classify, cpu):
    alone = cpu(1).train(classify(ROWS, fold=3, **OWN))
    torch.testing.assert_close(runs.final_state(f"{folds.output_dir}/fold-3"), runs.final_state(alone), atol=0, rtol=0)
    assert runs.facts(alone)["data_summary"]["train"]["examples"] == 30


def test_predict_gives_their_mean(folds, tiny_model):
    each = [job.logits_of(f"{folds.output_dir}/fold-{n}", tiny_model, TEXTS).softmax(-1) for n in (1, 2, 3)]
    torch.testing.assert_close(shares_by(folds.output_dir), sum(each) / 3)


def test_they_go_on_in_the_middle_of_a_fold(folds, classify, tmp_path, capsys):
    settings, steps = classify(ROWS, save_steps=1, **OWN), []

    class Failing(Hook):
        def before_step(self, now):
            steps.append(now)
            if len(steps) == 7:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launch(config_of(settings), RunInputs(hooks=[Failing()]))
    flags = ("--dataset_name", settings["dataset_name"], "--output_file", tmp_path / "out.csv")
    assert "are not all trained" in refusal(capsys, "predict", settings["output_dir"], *flags)
    launch(config_of(settings), RunInputs(hooks=[Failing()]))
    assert steps == [1, 2, 3, 4, 1, 2, 3, 3, 4, 1, 2, 3, 4]
    for name in ("out_of_fold.csv", "folds.json", "fold-2/adapter_model.safetensors"):
        assert Path(settings["output_dir"], name).read_bytes() == Path(folds.output_dir, name).read_bytes()
    assert launch(config_of(settings), RunInputs(hooks=[Failing()])).finished and len(steps) == 13


def test_their_probabilities_are_soft_labels_as_they_are(folds, classify, cpu, tmp_path):
    xlatune.predict(folds.output_dir, TEXTS, str(tmp_path / "soft.jsonl"), backend="cpu")
    task = json.loads(Path(cpu(1).train(classify(tmp_path / "soft.jsonl")), "classifier.json").read_text())
    assert (task["labels"], task["is_soft"]) == (job.ANIMALS, True)


def test_a_folder_of_folds_is_not_taken_for_one_model_nor_a_runs_for_folds(folds, finished, classify, capsys):
    assert "Give one of them" in refusal(capsys, "export", folds.output_dir, "--output_dir", f"{folds.output_dir}-x")
    with pytest.raises(xlatune.UserError, match="Give the folds a folder of their own"):
        train(classify(output_dir=finished(), **OWN))
    with pytest.raises(xlatune.UserError, match="fold"):
        train(classify(ROWS, output_dir=folds.output_dir, backend="cpu"))


@pytest.mark.slow
def test_five_compile_no_more_than_one_and_sharded_ones_give_the_same(folds, classify, new_xla, cpu):
    own = OWN | {"folds": 5, "lora_dropout": 0.0, "max_steps": 2, "load_in_4bit": True}
    tables = [cpu(1).train(classify(ROWS, **own)), cpu(2).train(classify(ROWS, 2, **own))]
    tables.append(output := new_xla(4).train(classify(ROWS, 4, **own)))
    counts = [runs.facts(f"{output}/fold-{number}")["compilations"] for number in range(1, 6)]
    assert counts == [counts[0]] * 5 and counts[0] > 0
    wanted, *others = (pandas.read_csv(Path(folder, "out_of_fold.csv")).drop(columns="prediction") for folder in tables)
    for table in others:
        pandas.testing.assert_frame_equal(table, wanted, atol=1e-3)


@pytest.mark.parametrize("name", ["out_of_fold.csv", "new.csv", "new.jsonl", "new.parquet"])
def test_predicted_probabilities_are_soft_labels_as_they_are(folds, classify, cpu, tmp_path, name):
    path = Path(folds.output_dir, "out_of_fold.csv")
    if name != path.name:
        xlatune.predict(folds.output_dir, ROWS, output_file=str(path := tmp_path / name), backend="cpu")
    table = {".csv": pandas.read_csv, ".parquet": pandas.read_parquet}.get(path.suffix)
    table = table(path) if table else pandas.read_json(path, lines=True)
    flat = table.filter(like="probability_").rename(columns=lambda column: column.partition("_")[2])
    shares = table.probabilities if "probabilities" in table else flat.to_dict("records")
    plain = [{"text": text, "label": dict(label)} for text, label in zip(table.text, shares, strict=True)]
    outputs = [cpu(1).train(classify(data, max_steps=2)) for data in (path, plain)]
    assert runs.column(outputs[0]) == pytest.approx(runs.column(outputs[1]), abs=1e-6)
    assert json.loads(Path(outputs[0], "classifier.json").read_text())["labels"] == job.ANIMALS


def test_predicted_labels_keep_their_names_and_their_kind(classify, cpu, tmp_path):
    shares = [{"probability_Lost card": 0.1 + n / 100, "probability_URGENT": 0.4} for n in range(len(ROWS))]
    rows = [{"text": row["text"], "prediction": ""} | own for row, own in zip(ROWS, shares, strict=True)]
    output = cpu(1).train(classify(job.write_csv(tmp_path / "predicted.csv", rows), max_steps=1))
    task = json.loads(Path(output, "classifier.json").read_text())
    assert (task["labels"], task["problem_type"]) == (["Lost card", "URGENT"], job.MULTI)
