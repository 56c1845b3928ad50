"""`xlatune compare`, against `eval` of each model and against scipy's paired test."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.classification import job as labelled
from tests.classification.conftest import classify, finished  # noqa: F401
from tests.evaluation.conftest import as_pairs, evaluated, printed, refusal
from tests.grading import job
from tests.grading.conftest import graded  # noqa: F401
from tests.support import runs, tiny
from tests.support.children import train


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compared(*words):
    return json.loads(printed("compare", *words, "--json"))


def figures(side):
    return {name: value for name, value in side.items() if isinstance(value, float)}


@pytest.fixture(scope="module")
def two(graded):  # noqa: F811
    return [
        train(graded("length", learning_rate=rate, eval_num_answers=6, max_steps=6)).output_dir for rate in (1e-3, 4e-2)
    ]


@pytest.fixture(scope="module")
def drawn(settings, tmp_path_factory):
    """Makes a run that holds out half of 40 records."""
    data = tiny.write_jsonl(tmp_path_factory.mktemp("drawn") / "data.jsonl", job.records(0, 40))
    return lambda **changes: (
        train(settings(**{"dataset_name": data, "eval_fraction": 0.5, "backend": "cpu"} | changes)).output_dir
    )


def test_a_run_does_not_differ_from_itself(two):
    first, second = compared(two[1], two[1])["models"]
    assert second["difference"].keys() == figures(first).keys() >= {"loss", "exact_match", "length"}
    assert all(one["value"] == 0 and one["low"] <= 0 <= one["high"] for one in second["difference"].values())


def test_two_runs_have_the_figures_that_eval_gives_each(two):
    result, lengths = compared(*two), []
    for output, own in zip(two, result["models"], strict=True):
        assert figures(own) == figures(evaluated(output)["tuned"])
        lengths.append(
            [json.loads(line)["tuned"]["length"] for line in Path(output, "answers.jsonl").read_text().splitlines()]
        )
    difference = result["models"][1]["difference"]["length"]
    assert [difference["low"], difference["high"]] == pytest.approx(
        stats.ttest_rel(*lengths[::-1]).confidence_interval()
    )
    assert result["settings"] == {"learning_rate": [1e-3, 4e-2]}
    assert json.loads(Path("comparison/comparison.json").read_text()) == result
    for text in (printed("compare", *two), Path("comparison/comparison.html").read_text()):
        assert "flattered" in text and "learning_rate" in text and "better" in text


def test_only_what_none_has_seen_counts(drawn, tiny_model, capsys):
    one, other = drawn(seed=1, use_peft=True), drawn(seed=2)
    printed("export", one, "--merge", "--output_dir", "merged")
    everything = runs.facts(one)["settings"]["dataset_name"]
    result = compared(one, other, "merged", tiny_model)
    assert 0 < result["examples"] < 20 == result["examples"] + result["seen_in_training"]
    losses = [own["loss"] for own in result["models"]]
    assert losses[2] == pytest.approx(losses[0], abs=1e-4) and len({*losses}) == 4
    assert [own["loss"] for own in compared(one, other, "--eval_dataset_name", everything)["models"]] == pytest.approx(
        losses[:2]
    )
    assert sum(tiny_model in note for note in result["notes"]) == 1
    base = compared(tiny_model, one)["models"][0]
    assert base["loss"] == pytest.approx(evaluated(one)["base"]["loss"])
    assert "none is held out from all" in refusal(capsys, "compare", one, drawn(eval_fraction=None))


def test_losses_over_other_tokens_get_no_verdict(drawn):
    result = compared(drawn(), drawn(assistant_only_loss=False), "--generate", "--max_new_tokens", 4)
    assert result["models"][1]["difference"].keys() == {"exact_match", "stopped"}
    assert "no difference in loss and mean_token_accuracy" in result["notes"][0]


@pytest.mark.slow
def test_runs_on_preferences_are_compared_where_their_scales_agree(drawn, tiny_model):
    data = tiny.write_jsonl(Path("pairs.jsonl").absolute(), as_pairs(job.records(0, 30)))
    one, other = (drawn(objective="dpo", dataset_name=data, beta=beta) for beta in (0.1, 0.5))
    second = compared(one, other)["models"][1]
    assert figures(second) == figures(evaluated(other)["tuned"])
    assert second["difference"].keys() == {"rewards/accuracies", "chosen_is_likelier", "mean_token_accuracy"}
    plain, base = figures(compared(one, tiny_model)["models"][1]), evaluated(one)["base"]
    assert plain == pytest.approx({name: base[name] for name in ("chosen_is_likelier", "mean_token_accuracy")})


@pytest.mark.slow
def test_grpo_is_compared_with_the_sft_that_it_followed_on_its_rewards(drawn):
    start = drawn(use_peft=True)
    own = {"reward_funcs": [f"{job.HERE}:length"], "num_generations": 4, "max_completion_length": 6}
    output = drawn(objective="grpo", use_peft=True, adapter_name_or_path=start, **own)
    result, wanted = compared(output, start), evaluated(output)
    assert [own["reward"] for own in result["models"]] == pytest.approx(
        [wanted[k]["reward"] for k in ("tuned", "base")]
    )
    assert compared(start, output)["models"][1]["loss"] == pytest.approx(runs.column(start, "eval_loss")[-1], rel=0.2)
    page = Path("comparison/comparison.html").read_text()
    assert "eval_loss of sft" in page and page.count("eval_loss") == page.count("eval_loss of ")


def test_classifiers_are_compared_on_their_predictions(finished, classify, two, capsys):  # noqa: F811
    weak = train(
        classify(labelled.records(90), backend="cpu", use_peft=True, max_steps=1, eval_fraction=0.2)
    ).output_dir
    models = compared(weak, finished())["models"]
    for output, own in zip((weak, finished()), models, strict=True):
        assert figures(own) == pytest.approx(figures(evaluated(output)["tuned"]))
    lead = models[1]["difference"]["log_loss"]
    assert lead["value"] == pytest.approx(np.diff([own["log_loss"] for own in models])[0]) and lead["high"] < 0
    assert "cannot be compared" in refusal(capsys, "compare", weak, two[0])


def test_it_replaces_no_file_of_the_users(two, capsys):
    Path("comparison").mkdir()
    Path("comparison/comparison.json").write_text("mine")
    assert "comparison.json" in refusal(capsys, "compare", *two)
    assert "For one, use `xlatune eval`" in refusal(capsys, "compare", two[0])
