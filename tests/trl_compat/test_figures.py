"""What a script logs, chooses its best step by, and gets from `predict`."""

import numpy as np
import pytest
import torch
import trl
from transformers import AutoTokenizer, EarlyStoppingCallback, TrainerCallback

import xlatune
from tests.classification import job as labelled
from tests.grading.job import SCRIPTED
from tests.support import oracle, preferences, runs, tiny

OWN = {"backend": "cpu", "max_length": 128, "logging_steps": 1, "learning_rate": 1e-2, "max_steps": 6, "eval_steps": 1}
CHATS, PAIRS = tiny.chats(8), preferences.pairs(6)


def trainer_for(model, folder, callbacks=(), **changes):
    args = xlatune.SFTConfig(str(folder), **OWN)
    return xlatune.SFTTrainer(model, args, None, CHATS, CHATS[:3], callbacks=list(callbacks), **changes)


@pytest.mark.slow(but=["log", "compute_metrics"])
@pytest.mark.parametrize("how", ["log", "metrics", "logs", "compute_metrics"])
def test_a_scripts_own_figure_chooses_the_best_step_and_stops_early(how, tiny_model, tmp_path):
    class Scoring(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            if how == "log":
                trainer.log(metrics | {"eval_own": torch.tensor(SCRIPTED[state.global_step])})
            elif how == "metrics":
                metrics["eval_own"] = SCRIPTED[state.global_step]

        def on_log(self, args, state, control, logs, **_):
            if how == "logs" and "eval_loss" in logs:
                logs["eval_own"] = SCRIPTED[state.global_step]

    own = {"metric_for_best_model": "own", "load_best_model_at_end": True}
    own |= {"compute_metrics": lambda _: {"own": SCRIPTED[steps[-1]]}} if how == "compute_metrics" else {}

    class Counting(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    steps = [0]
    trainer = trainer_for(tiny_model, tmp_path, [Counting, Scoring, EarlyStoppingCallback(2)], **own)
    assert trainer.train().global_step == 5
    assert runs.column(tmp_path, "eval_own") == pytest.approx([SCRIPTED[step] for step in range(1, 6)])
    assert len(runs.column(tmp_path, "eval_loss")) == 5 and runs.facts(tmp_path)["exported_step"] == 3
    assert trainer.state.best_metric == pytest.approx(0.72) and trainer.state.best_model_checkpoint.endswith("-3")
    assert trainer.evaluate()["eval_own"] == pytest.approx(SCRIPTED[5])


def test_a_name_that_no_callback_logs_is_refused_before_the_first_step(tiny_model, tmp_path):
    class Scoring(TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            trainer.log({"bleu": 0.5})

    trainer = trainer_for(tiny_model, tmp_path, [Scoring], metric_for_best_model="blue")
    with pytest.raises(xlatune.UserError, match="Did you mean bleu"):
        trainer.train()
    assert runs.lines(tmp_path) == []


def test_log_works_at_any_time(tiny_model, tmp_path, capsys):
    class Logging(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.log({"twice": 2 * state.global_step, "text": "no number", "loss": 0, "nothing": float("nan")})

        def on_train_end(self, args, state, control, **_):
            trainer.log({"last": 1})

    (trainer := trainer_for(tiny_model, tmp_path, [Logging], max_steps=2)).train()
    trainer.log({"after": "any value"})
    added = [line for line in runs.lines(tmp_path) if not line.keys() & {"loss", "eval_loss"}]
    assert added == [{"step": 1, "twice": 2}, {"step": 2, "twice": 4}, {"step": 2, "last": 1}]
    assert trainer.state.log_history[-1]["after"] == "any value" and 0 not in runs.column(tmp_path)
    assert capsys.readouterr().err.count("A callback's text is not logged") == 1


def assert_rows_are(predictions, model, rows):
    for found, tokens in zip(np.argmax(predictions, -1), rows, strict=True):
        assert found[: len(tokens) - 1].tolist() == model(torch.tensor([tokens])).logits[0, :-1].argmax(-1).tolist()


def test_predict_gives_each_examples_tokens_and_the_metrics(tiny_model, tmp_path):
    (trainer := trainer_for(tiny_model, tmp_path, max_steps=2)).train()
    predictions, labels, metrics = trainer.predict(CHATS[3:])
    rows = [
        AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(one["messages"])["input_ids"] for one in CHATS[3:]
    ]
    assert_rows_are(predictions, oracle.load(str(tmp_path)), rows)
    hits = (np.argmax(predictions, -1)[:, :-1] == labels[:, 1:])[labels[:, 1:] != -100]
    assert metrics["test_mean_token_accuracy"] == pytest.approx(hits.mean())
    assert metrics["test_loss"] == pytest.approx(oracle.saved_loss(str(tmp_path), tiny_model, CHATS[3:]), abs=1e-4)


def test_dpos_compute_metrics_gets_the_chosen_answers_and_then_the_rejected(tiny_model, tmp_path):
    given, words = [], AutoTokenizer.from_pretrained(tiny_model)
    args = xlatune.DPOConfig(str(tmp_path), **OWN | {"max_steps": 1})
    xlatune.DPOTrainer(
        tiny_model,
        None,
        args,
        None,
        PAIRS,
        PAIRS,
        compute_metrics=lambda one: given.append(one) or {"rows": len(one.label_ids)},
    ).train()
    rows = [
        words.apply_chat_template(one["prompt"] + one[side])["input_ids"]
        for side in ("chosen", "rejected")
        for one in PAIRS
    ]
    assert [row[row != -100].tolist() for row in given[-1].label_ids] == rows
    assert_rows_are(given[-1].predictions, oracle.load(str(tmp_path)), rows)
    assert runs.column(tmp_path, "eval_rows") == [12]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reward_model_predicts_both_scores(tiny_model, tmp_path):
    args, words = (
        xlatune.RewardConfig(str(tmp_path), **OWN | {"max_steps": 2}),
        AutoTokenizer.from_pretrained(tiny_model),
    )
    right = {"compute_metrics": lambda one: {"right": (one.predictions.argmax(1) == one.label_ids).mean()}}
    (trainer := xlatune.RewardTrainer(tiny_model, args, None, PAIRS, PAIRS, **right)).train()
    model = labelled.load_result(tmp_path, tiny_model)
    wanted = [
        [
            model(**words.apply_chat_template(one["prompt"] + one[side], return_tensors="pt")).logits.item()
            for side in ("chosen", "rejected")
        ]
        for one in PAIRS
    ]
    np.testing.assert_allclose(trainer.predict(PAIRS).predictions, wanted, atol=1e-4)
    assert runs.column(tmp_path, "eval_right") == pytest.approx(runs.column(tmp_path, "eval_accuracy"))


@pytest.mark.parametrize("kind", [trl.KTOConfig, xlatune.KTOConfig])
def test_kto_has_a_trainer(kind, tiny_model, tmp_path):
    shared = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "undesirable_weight": 2.0, "bf16": False}
    shared |= {"max_length": 128, "per_device_train_batch_size": 6, "use_cpu": True, "weight_decay": 0}
    xlatune.KTOTrainer(
        tiny_model, args=kind(str(tmp_path / "one"), **shared), train_dataset=preferences.labelled(6)
    ).train()
    config = xlatune.DPOConfig(str(tmp_path / "other"), model_name_or_path=tiny_model, loss_type="kto", **shared)
    xlatune.train(config, preferences.labelled(6))
    assert runs.column(tmp_path / "one") == pytest.approx(runs.column(tmp_path / "other"), abs=1e-5)
    with pytest.raises(xlatune.UserError, match="KTO's loss_type"):
        xlatune.KTOTrainer(tiny_model, args=xlatune.DPOConfig("unused"), train_dataset=PAIRS)
