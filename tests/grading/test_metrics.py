"""The user's metrics of generated answers, in a run and in `eval`, against plain transformers' answers."""

from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.evaluation.conftest import as_pairs, evaluated, printed
from tests.grading import job
from tests.rollouts.conftest import grpo, policy  # noqa: F401
from tests.support import oracle, runs, tiny
from tests.support.children import train
from xlatune import UserError

HELD_OUT = job.records(100, 109)


def letters_of(output, base):
    words = AutoTokenizer.from_pretrained(output)
    prompts = [
        words.apply_chat_template(one["messages"][:1], add_generation_prompt=True)["input_ids"] for one in HELD_OUT
    ]
    answers = oracle.greedy(oracle.load_output(output, base), prompts, 8, [words.eos_token_id])
    completions = [[{"content": words.decode(answer, skip_special_tokens=True)}] for answer in answers]
    columns = [one["messages"][1]["content"] for one in HELD_OUT], [one["number"] for one in HELD_OUT]
    return np.mean([share for share in job.letters(completions, *columns) if share is not None])


@pytest.mark.slow(but=["cpu"])
@pytest.mark.parametrize("case", ["cpu", "two processes", "xla"])
def test_the_result_scores_what_the_log_said(case, graded, tiny_model, cpu, xla):
    devices = {"cpu": 1, "two processes": 2, "xla": 4}[case]
    choice = {"metric_for_best_model": "letters", "load_best_model_at_end": True, "eval_steps": 2, "max_steps": 6}
    output = (xla if case == "xla" else cpu)(devices).train(graded("letters", devices, **choice))
    logged = runs.column(output, "eval_letters")
    assert len({*logged}) > 1 and runs.facts(output)["exported_step"] == 2 + 2 * np.argmax(logged)
    assert max(logged) == pytest.approx(letters_of(output, tiny_model))
    result = evaluated(output, "--backend", "cpu")
    assert result["tuned"]["letters"] == pytest.approx(max(logged))
    difference = result["tuned"]["difference"]["letters"]
    assert difference["low"] < result["tuned"]["letters"] - result["base"]["letters"] < difference["high"]
    assert "<td>letters</td>" in Path(output, "report.html").read_text()
    assert "letters" not in evaluated(output, "--backend", "cpu", "--generate", "false")["tuned"]


@pytest.mark.slow(but=["whole conversations", "pairs", "question"])
@pytest.mark.parametrize("case", ["turns", "whole conversations", "ignored column", "pairs", "texts", "question"])
def test_a_metric_gets_what_a_reward_would(case, graded, tmp_path):
    texts = [[turn["content"] for turn in one["messages"]] for one in HELD_OUT]
    records, changes = {
        "whole conversations": (HELD_OUT, {"assistant_only_loss": False}),
        "ignored column": (HELD_OUT, {"dataset_ignore_columns": ["number"]}),
        "pairs": (as_pairs(HELD_OUT), {"objective": "dpo"}),
        "texts": ([{"prompt": f"{q}:", "completion": f" {a}"} for q, a in texts], {"completion_only_loss": False}),
        "question": ([{"question": q, "answer": a} for q, a in texts], {}),
    }.get(case, (HELD_OUT, {}))
    name = tiny.write_jsonl(tmp_path / "data.jsonl", [one | {"number": at} for at, one in enumerate(records)])
    train(graded(None, metric_funcs=[job.noting], dataset_name=name, eval_dataset_name=name, max_steps=1, **changes))
    given, is_text = job.calls.pop(), case == "texts"
    assert given["number"] == list(range(9)) and given["trainer_state"].global_step == 1
    assert given["reference"] == [" " * is_text + answer for _, answer in texts]
    assert given["prompts"] == [f"{q}:" if is_text else [{"role": "user", "content": q}] for q, _ in texts]
    assert all(isinstance(one, str) if is_text else one[0]["role"] == "assistant" for one in given["completions"])
    assert given.get("answer") == (given["reference"] if case == "question" else None)


def test_a_pattern_and_tool_calls_are_marked_in_each_named_set(graded, tmp_path):
    call = {"role": "assistant", "content": '{"name": "add", "arguments": {"a": 1}}'}
    calling = [{"messages": [one["messages"][0], call]} for one in job.records(200, 203)]
    sets = {name: tiny.write_jsonl(tmp_path / f"{name}.jsonl", own) for name, own in [("a", HELD_OUT), ("b", calling)]}
    output = train(graded(None, eval_dataset_name=sets, answer_pattern="[eo]", max_steps=12)).output_dir
    line, tuned = runs.lines(output)[-1], evaluated(output)["tuned"]
    assert 0 < line["eval_exact_match"] == line["eval_a_exact_match"] == tuned["exact_match"] < 1
    assert line["eval_b_tool_calls_parsed"] == tuned["sets"]["b"]["tool_calls_parsed"] == 0
    assert "eval_b_exact_match" not in line and line["eval_stopped"] == tuned["stopped"]


def test_a_metric_that_fails_names_its_record_and_loses_no_step(graded):
    settings = graded("failing", eval_steps=1)
    with pytest.raises(UserError, match=r"metric failing raised ZeroDivisionError.*line 4,.*\nStep 2 is saved"):
        train(settings)
    output = train(settings | {"metric_funcs": [f"{job.HERE}:length"]}).output_dir
    assert [line["step"] for line in runs.lines(output) if "eval_loss" in line] == [1, 2, 3]


@pytest.mark.parametrize(
    ("metric", "changes", "message"),
    [
        ("asking", {}, "takes solutions, and the data has no such column.*reference"),
        ("loss", {}, "a use of its own for the name loss"),
        ("letters", {"metric_for_best_model": "leters"}, "Did you mean letters"),
        (None, {"metric_for_best_model": "tool_calls_matched"}, "no evaluation of this run logs that"),
        (None, {"answer_pattern": "####"}, "matches no reference"),
        ("letters", {"eval_dataset_name": None}, "there is no data for it"),
        (None, {}, "eval_max_new_tokens would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_loaded(metric, changes, message, graded, monkeypatch):
    monkeypatch.setattr("xlatune.training.engine.Engine.load", None)
    with pytest.raises(UserError, match=message):
        train(graded(metric, **changes))


def test_after_grpo_a_metric_is_logged_and_is_no_reward(grpo, cpu):  # noqa: F811
    own = {"eval_fraction": 0.1, "eval_steps": 1, "metric_for_best_model": "length", "greater_is_better": False}
    output = cpu(1).train(grpo(metric_funcs=[f"{job.HERE}:length"], load_best_model_at_end=True, **own))
    logged = runs.column(output, "eval_length")
    assert logged == pytest.approx(runs.column(output, "eval_completions/mean_length"))
    assert runs.column(output, "reward") == runs.column(cpu(1).train(grpo(eval_fraction=0.1)), "reward")
    assert evaluated(output)["tuned"]["length"] == pytest.approx(min(logged))
    assert "length" in printed("eval", output)
