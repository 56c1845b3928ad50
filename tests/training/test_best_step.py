"""The best step and early stopping, by a metric whose curve is known."""

import random
from pathlib import Path

import pytest
from transformers import EarlyStoppingCallback, TrainerControl, TrainerState, TrainingArguments

from tests.checkpoint.test_resume import result_bytes
from tests.classification import job as labelled
from tests.classification.conftest import classify  # noqa: F401
from tests.grading.conftest import graded  # noqa: F401
from tests.support import preferences, runs, tiny
from tests.support.children import train, train_until
from xlatune import SFTConfig, UserError
from xlatune.training.best_step import BestStep

SCRIPTED = {"metric_for_best_model": "scripted", "eval_steps": 1, "max_steps": 7, "eval_num_answers": 1}


@pytest.mark.parametrize(
    ("changes", "last", "exported"),
    [
        ({"eval_on_start": True, "max_steps": 6}, 6, 3),
        ({"load_best_model_at_end": True, "greater_is_better": False}, 7, 6),
        ({"early_stopping_patience": 2}, 5, 3),
        ({"early_stopping_patience": 2, "early_stopping_threshold": 0.05}, 4, 3),
    ],
)
def test_the_result_is_the_best_step(changes, last, exported, graded):  # noqa: F811
    result = train(graded("scripted", **SCRIPTED | changes))
    assert (result.finished, result.step, runs.facts(result.output_dir)["exported_step"]) == (True, last, exported)


def test_an_early_end_logs_the_steps_since_the_last_line(graded):  # noqa: F811
    often, once = (train(graded("scripted", **SCRIPTED, early_stopping_patience=1, logging_steps=n)) for n in (1, 50))
    assert runs.column(once.output_dir) == pytest.approx([sum(runs.column(often.output_dir)) / 4])


def test_with_trls_default_a_metric_keeps_the_best_checkpoint_and_the_last_result(graded, capsys):  # noqa: F811
    own = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": False}
    output = train(graded("scripted", **SCRIPTED | own)).output_dir
    assert sorted(path.name for path in Path(output).glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]
    assert runs.facts(output)["exported_step"] == 6 and "step 2 has the highest" in capsys.readouterr().err


@pytest.mark.slow(but=["4"])
@pytest.mark.parametrize("step", [4, 5])
def test_the_best_step_and_the_patience_survive_a_resume(step, graded):  # noqa: F811
    whole, stopped = (graded("scripted", **SCRIPTED, early_stopping_patience=2) for _ in range(2))
    train_until(stopped, step)
    with pytest.raises(UserError, match="the measure of the best step was 'the highest evaluation scripted'"):
        train(stopped | {"greater_is_better": False})
    assert train(stopped).step == train(whole).step == 5
    assert result_bytes(stopped["output_dir"]) == result_bytes(whole["output_dir"])


def test_patience_ends_where_transformers_callback_does():
    rng, args = random.Random(0), object.__new__(TrainingArguments)
    for _ in range(200):
        patience, threshold, is_greater = rng.randint(1, 3), rng.choice([0, 0.15]), rng.random() < 0.5
        choice = {"metric_for_best_model": "eval_own", "greater_is_better": is_greater}
        vars(args).update(choice)
        own = {"early_stopping_patience": patience, "early_stopping_threshold": threshold}
        best, callback = BestStep(SFTConfig("unused", eval_steps=1, **choice | own)), EarlyStoppingCallback(**own)
        state, control, history = TrainerState(), TrainerControl(), []
        while not control.should_training_stop:
            history.append(line := {"step": len(history) + 1, "eval_loss": 1, "eval_own": rng.randint(0, 9) / 10})
            callback.on_evaluate(args, state, control, line)
            state.best_metric = (max if is_greater else min)(one["eval_own"] for one in history)
            assert best.is_out_of_patience(history) == control.should_training_stop


@pytest.mark.slow(but=["dpo", "regression"])
@pytest.mark.parametrize("case", ["sft", "dpo", "classify", "regression"])
def test_every_objective_takes_its_own_figures(case, settings, classify, cpu, tmp_path):  # noqa: F811
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(60))
    own = {"eval_fraction": 0.3, "eval_steps": 1, "max_steps": 4, "learning_rate": 2e-2, "save_steps": 1}
    given, name, best = {
        "sft": (settings(**own), "eval_mean_token_accuracy", max),
        "dpo": (settings(objective="dpo", dataset_name=pairs, **own), "rewards/margins", max),
        "classify": (classify(**own), "macro_f1", max),
        "regression": (classify(labelled.records(60, "regression"), **own), "mae", min),
    }[case]
    with pytest.raises(UserError, match=f"no evaluation of this run logs that.* {name.removeprefix('eval_')}"):
        cpu(1).train(given | {"metric_for_best_model": "bleu"})
    output = cpu(1).train(given | {"metric_for_best_model": name, "load_best_model_at_end": True})
    logged = runs.column(output, f"eval_{name.removeprefix('eval_')}")
    assert len({*logged}) > 1 and runs.facts(output)["exported_step"] == 1 + logged.index(best(logged))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"greater_is_better": True}, "the highest evaluation loss the best"),
        ({"early_stopping_patience": 2}, "evaluates only at its end"),
        ({"early_stopping_threshold": 0.1}, "early_stopping_patience is not set"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        SFTConfig("unused", **changes)
