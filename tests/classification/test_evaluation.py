"""The figures of a run and of `eval`, against scikit-learn on plain peft's predictions."""

import html
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from tests.classification import job
from tests.evaluation.conftest import evaluated, printed
from tests.support import runs, tiny
from xlatune.evaluation import intervals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noisy(kind):
    """Every fourth has another record's label."""
    rows = job.records(30, kind, seed=7)
    return [one | {"label": rows[number - (number % 4 == 0)]["label"]} for number, one in enumerate(rows)]


def by_scikit_learn(kind, logits, rows):
    true = np.array([job.target_of(one["label"]) for one in rows])
    if kind == "regression":
        true, given = true[:, 0], logits[:, 0].numpy()
        found = {"rmse": metrics.root_mean_squared_error(true, given), "pearson": stats.pearsonr(true, given)[0]}
        return found | {"spearman": stats.spearmanr(true, given)[0]}
    shares = (logits.double().sigmoid() if kind == "multi" else logits.double().softmax(-1)).numpy()
    given = shares > 0.5 if kind == "multi" else shares.argmax(1)
    return {
        "accuracy": metrics.accuracy_score(true, given),
        "macro_f1": metrics.f1_score(true, given, average="macro"),
        "log_loss": metrics.log_loss(true.ravel(), shares.ravel() if kind == "multi" else shares),
        "auc": metrics.roc_auc_score(true, shares, multi_class="ovr"),
    }


@pytest.mark.slow(but=["single"])
@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
def test_the_figures_are_scikit_learns_beside_two_baselines(kind, finished, tiny_model, tmp_path):
    output, rows = shutil.copytree(finished(kind), tmp_path / "run"), noisy(kind)
    own = evaluated(output)
    name = "rmse" if kind == "regression" else "log_loss"
    assert own["tuned"][name] == pytest.approx(runs.column(output, f"eval_{name}")[-1], abs=1e-5)
    assert (own["tuned"]["examples"], own["tuned"]["seen_in_training"]) == (18, 0)
    assert own["baselines"]["tfidf"][name] < own["baselines"]["majority"][name] > own["tuned"][name]

    other = tiny.write_jsonl(tmp_path / "other.jsonl", rows)
    found = evaluated(output, "--eval_dataset_name", other)
    wanted = by_scikit_learn(kind, job.logits_of(output, tiny_model, [one["text"] for one in rows]), rows)
    assert {name: found["tuned"][name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
    for name, interval in found["tuned"]["intervals"].items():
        assert interval["low"] <= found["tuned"][name] <= interval["high"] != interval["low"]
        for baseline in found["baselines"].values():
            if name in baseline:
                assert baseline["difference"][name]["value"] == pytest.approx(found["tuned"][name] - baseline[name])


def test_what_was_trained_on_is_left_out(finished, tmp_path):
    output = shutil.copytree(finished(), tmp_path / "run")
    mixed = tiny.write_jsonl(tmp_path / "mixed.jsonl", [*job.records(90), *noisy("single")])
    tuned = evaluated(output, "--eval_dataset_name", mixed)["tuned"]
    assert (tuned["examples"], tuned["seen_in_training"]) == (18 + 30, 72)


def test_a_group_that_was_trained_on_is_left_out(classify, cpu, tmp_path):
    rows = [one | {"author": "ab"[number < 3]} for number, one in enumerate(job.records(24))]
    output = cpu(1).train(classify(rows, dataset_group_field="author"))
    new = [one | {"author": "abc"[number % 3]} for number, one in enumerate(job.records(12, seed=3))]
    for records, counts in [(new, (4, 8)), (job.records(12, seed=3), (12, 0))]:
        tuned = evaluated(output, "--eval_dataset_name", tiny.write_jsonl(tmp_path / "new.jsonl", records))["tuned"]
        assert (tuned["examples"], tuned["seen_in_training"]) == counts


@pytest.mark.slow
def test_the_report_has_the_confusion_the_calibration_and_the_worst_mistakes(classify, cpu, tmp_path):
    rows = [one | {"label": f"<i>{one['label']}", "text": f"<b>{one['text']}"} for one in noisy("single")]
    known = [one | {"label": f"<i>{one['label']}"} for one in job.records(60)]
    output = cpu(1).train(classify(known, eval_dataset_name=tiny.write_jsonl(tmp_path / "e.jsonl", rows), max_steps=12))
    matrix = runs.facts(output)["diagnosis"]["confusion"]["counts"]
    wanted = metrics.confusion_matrix([one["label"] for one in rows], [f"<i>{one['text'][-3:]}" for one in rows])
    assert matrix == wanted.tolist() and "Confusion matrix" in Path(output, "report.html").read_text()
    assert all(word in printed("eval", output) for word in ("majority", "TF-IDF", "better", "macro_f1"))
    page = Path(output, "report.html").read_text()
    assert all(word in page for word in ("Confusion matrix", "Calibration", "TF-IDF", html.escape(rows[4]["text"])))
    assert "<i>cat" not in page and "<b>7." not in page and html.escape(rows[1]["text"]) not in page


def test_the_best_step_is_the_one_that_is_saved_and_diagnosed(classify, cpu, tmp_path):
    rows = job.records(30, seed=7)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [one | {"label": "cat"} for one in rows])
    own = {"eval_steps": 2, "save_steps": 2, "max_steps": 12, "load_best_model_at_end": True}
    output = cpu(1).train(classify(eval_dataset_name=other, **own))
    facts, losses = runs.facts(output), runs.column(output, "eval_loss")
    assert facts["exported_step"] < 12
    found = evaluated(output)
    assert found["tuned"]["log_loss"] == pytest.approx(min(losses), abs=1e-5)
    assert found["diagnosis"]["confusion"] == facts["diagnosis"]["confusion"]


def test_intervals_hold_the_truth_about_19_times_in_20_also_with_groups():
    rng, hits = np.random.default_rng(0), np.zeros(2)
    for _ in range(300):
        groups = np.repeat(np.arange(60), 3)
        values, blocks = (rng.random(60) < 0.8).astype(float)[groups], intervals.blocks_of(groups)
        without_each = np.array([values[blocks != block].mean() for block in np.unique(blocks)])
        found = intervals.of_accuracy(values, None, groups), intervals.by_jackknife(values.mean(), without_each, None)
        hits += [one["low"] <= 0.8 <= one["high"] for one in found]
    assert hits / 300 == pytest.approx([0.95, 0.95], abs=0.035)
