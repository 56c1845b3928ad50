"""Preference data in each form that people have it, through `xlatune inspect --objective dpo`."""

import csv
import json
import re
from pathlib import Path

import pytest

from tests.data.test_build import PUBLIC
from tests.evaluation.conftest import printed
from tests.support import tiny
from xlatune.cli import main

REAL = PUBLIC / "preference"
END = "<|im_end|>\n"


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


HISTORY = [{"role": "system", "content": "moon"}, user("red"), said("green"), user("blue")]
GOOD, BAD = said("cat runs"), said("cat sleeps")
TRANSCRIPT = "\n\nHuman: red\n\nAssistant: green\n\nHuman: blue\n\nAssistant: "
WITH_HISTORY = {
    "explicit": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "repeated": {
        "prompt": "blue",
        "chosen": [*HISTORY, GOOD],
        "rejected": [*HISTORY, BAD],
        "messages": [*HISTORY, GOOD],
    },
    "strings after turns": {"prompt": HISTORY, "chosen": "cat runs", "rejected": "cat sleeps"},
    "sharegpt": {
        "conversations": [{"from": r, "value": t} for r, t in (("human", "red"), ("gpt", "green"), ("human", "blue"))],
        "chosen": {"from": "gpt", "value": "cat runs"},
        "rejected": {"from": "gpt", "value": "cat sleeps"},
        "system": "moon",
    },
    "openai": {"input": {"messages": HISTORY}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "anthropic": {"chosen": TRANSCRIPT + "cat runs", "rejected": TRANSCRIPT + "cat sleeps", "system": "moon"},
    "alpaca": {
        **{"system": "moon", "history": [["red", "green"]], "instruction": "blue", "input": "", "output": "owl"},
        **{"Chosen": "cat runs", "Rejected": "cat sleeps", "is_safe": False},
    },
    "json text": {"prompt": json.dumps(HISTORY), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
}


@pytest.fixture
def shown(tiny_model, tmp_path):
    def show(records, *flags, name="data.jsonl"):
        path = records if isinstance(records, Path) else tiny.write_jsonl(tmp_path / name, records)
        words = ["inspect", "--objective=dpo", f"--model_name_or_path={tiny_model}", f"--dataset_name={path}", "--json"]
        return [json.loads(line) for line in printed(*words, *flags).splitlines()]

    return show


def rendered(turns):
    return "".join(f"<|im_start|>{turn['role']}\n{turn['content']}{END}" for turn in turns)


def side(turns):
    return {"text": rendered(turns), "trained": [turns[-1]["content"] + END]}


@pytest.mark.parametrize("form", WITH_HISTORY)
def test_each_form_gives_the_same_two_sides_with_only_the_last_answer_counted(shown, form):
    assert shown([WITH_HISTORY[form]]) == [{"chosen": side([*HISTORY, GOOD]), "rejected": side([*HISTORY, BAD])}]


def test_a_table_with_columns_of_its_own(shown, tmp_path):
    with (path := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["Ask", "System", "A", "B"], ["blue", "moon", "cat runs", "cat sleeps"], ["red", "", "owl", ""]]
        )
    flags = "--dataset_prompt_field=ask", "--dataset_chosen_field=A", "--dataset_rejected_field=B"
    prompt = [HISTORY[0], HISTORY[3]]
    assert shown(path, *flags) == [{"chosen": side([*prompt, GOOD]), "rejected": side([*prompt, BAD])}]


@pytest.mark.parametrize("prompt", ["red cat", None])
def test_strings_are_text_to_continue_as_in_trl(shown, prompt):
    record = {"chosen": " runs", "rejected": " owl"}
    record = record | {"prompt": prompt} if prompt else {name: "red cat" + text for name, text in record.items()}
    wanted = {name: {"text": f"red cat {word}<|im_end|>", "trained": [f" {word}<|im_end|>"]} for name, word in
              (("chosen", "runs"), ("rejected", "owl"))}  # fmt: skip
    assert shown([record]) == [wanted]


def test_sides_that_part_early_count_every_later_answer_and_no_question(shown):
    (pair,) = shown([{"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY[:2], BAD]}])
    assert (pair["chosen"]["trained"], pair["rejected"]["trained"]) == (
        [f"green{END}", f"cat runs{END}"],
        [f"cat sleeps{END}"],
    )


def test_an_empty_question_is_counted_once_for_its_pair(shown, capsys):
    shown([{"question": "", "chosen": "cat", "rejected": "owl"}])
    assert re.search(r"warning: 1 record.*a question is empty", capsys.readouterr().err)


def test_labelled_answers_and_pairs_taken_apart(shown):
    records = [
        {"messages": [*HISTORY, GOOD], "label": True},
        {"prompt": HISTORY, "completion": [BAD], "label": 0},
        {"conversations": [*HISTORY, BAD], "kto_tag": "False"},
        WITH_HISTORY["explicit"],
    ]
    good, bad = {"chosen": side([*HISTORY, GOOD])}, {"rejected": side([*HISTORY, BAD])}
    assert shown(records, "--loss_type=kto") == [good, bad, bad, good, bad]


def test_pairs_are_cut_dropped_and_left_out_whole_and_counted(shown, capsys):
    def pair(prompt, good, bad):
        return {"prompt": "red" + " dog" * (prompt - 1), "chosen": good, "rejected": bad}

    records = [
        pair(10, " cat" * 5, " owl" * 5),  # together they are longer than max_length
        pair(10, " cat", " owl" * 9),
        pair(2, " cat", " cat"),
        pair(16, " cat", " owl"),
        pair(10, " cat" * 7, " cat" * 6 + " owl"),
    ]
    first, second, *ignored = shown(records, "--max_length=16")
    assert first["rejected"]["trained"] == [" owl" * 5 + "<|im_end|>"] and second["rejected"]["trained"] == [" owl" * 6]
    told = capsys.readouterr().err
    assert "1 record(s), the first at" in told and "left out, as its two sides are equal" in told
    assert "3 of 4 pairs" in told and "2 of 4 pairs" in told and "no two different answers within max_length=16" in told
    assert "Training data: 2 pairs in 2 sequences of 32" in told
    assert shown(records, "--max_length=16", "--overlong_examples=drop") == [first]
    assert "3 of 4 pairs" in capsys.readouterr().err
    assert len(shown(records, "--max_length=none")) == 4 and "sequences of 256" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"messages": [*HISTORY, GOOD], "label": True}, [], "For labelled answers, set loss_type=kto"),
        ({"messages": [*HISTORY, GOOD]}, [], "hold no preference. Name them with dataset_chosen_field"),
        ({"messages": [*HISTORY, GOOD], "label": 3}, ["--loss_type=kto"], "its label is 3"),
        ({"ask": "red", "chosen": "cat", "rejected": "owl"}, [], "Name one with dataset_prompt_field"),
        ({"chosen": [user("red"), GOOD], "rejected": [user("blue"), BAD]}, [], "they answer no one prompt"),
        (WITH_HISTORY["explicit"], ["--dataset_chosen_field=choosen"], "Did you mean chosen"),
        (WITH_HISTORY["explicit"], ["--loss_type", "kto", "sft"], "stands alone"),
        (
            WITH_HISTORY["explicit"],
            ["--loss_type=ipo", "--label_smoothing=0.1"],
            "label_smoothing would have no effect",
        ),
        (WITH_HISTORY["explicit"], ["--sync_ref_model", "--ld_alpha=0.5"], "sync_ref_model"),
    ],
)
def test_a_mistake_is_named(tiny_model, tmp_path, capsys, record, flags, cause):
    path = tiny.write_jsonl(tmp_path / "data.jsonl", [record])
    assert (
        main(["inspect", "--objective", "dpo", "--model_name_or_path", tiny_model, "--dataset_name", path, *flags]) == 2
    )
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("form", ["explicit", "implicit", "sharegpt", "openai"])
def test_sft_names_dpo_and_the_flag_for_the_chosen_answers(tiny_model, tmp_path, capsys, form):
    words = ["inspect", f"--model_name_or_path={tiny_model}", "--json"]
    words.append(f"--dataset_name={tiny.write_jsonl(tmp_path / 'data.jsonl', [WITH_HISTORY[form]])}")
    assert main(words) == 2 and "`xlatune dpo`" in (told := capsys.readouterr().err)
    assert "cat runs" in json.loads(printed(*words, "--" + told.split()[-1].rstrip(".")))["trained"][-1]


@pytest.mark.skipif(not REAL.exists(), reason="needs the public files")
@pytest.mark.parametrize("name", ["alpaca-pairs.json", "sharegpt-pairs.json", "openai-pairs.jsonl", "labelled.json"])
@pytest.mark.slow(but=["*openai*"])
def test_a_real_file_is_read_whole(shown, name):
    text = (REAL / name).read_text()
    records = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.split("\n") if line]
    sides = {
        "alpaca-pairs.json": lambda r: {"chosen": r["chosen"], "rejected": r["rejected"]},
        "sharegpt-pairs.json": lambda r: {side: r[side]["value"] for side in ("chosen", "rejected")},
        "openai-pairs.jsonl": lambda r: {
            "chosen": r["preferred_output"][0]["content"],
            "rejected": r["non_preferred_output"][0]["content"],
        },
        "labelled.json": lambda r: {"chosen" if r["label"] else "rejected": r["messages"][-1]["content"]},
    }
    wanted = [own for own in map(sides[name], records) if len(set(own.values())) == len(own)]
    found = shown(REAL / name, "--max_length=100000", *["--loss_type=kto"] * (name == "labelled.json"))
    assert [{key: own[key]["trained"] for key in own} for own in found] == [
        {k: [t + END] for k, t in own.items()} for own in wanted
    ]
