"""Data whose meaning is not clear stops the run, and each flag that the refusal names works as it is printed."""

import csv
import json
import random
import re
import shlex

import datasets
import openpyxl
import pandas as pd
import pytest

from tests.data.test_preferences import BAD, GOOD, HISTORY, said, user
from tests.data.test_scripts_datasets import HOLDERS
from tests.support import tiny
from xlatune import DPOConfig, SFTConfig, SFTTrainer, UserError
from xlatune.cli import main
from xlatune.data.build import DataRequest
from xlatune.data.tokenize import ModelLimits
from xlatune.training.setup import objective_of
from xlatune.trl_compat.datasets import formatted

DPO, KTO = "--objective dpo", "--objective dpo --loss_type kto"


@pytest.fixture
def run(tiny_model, tmp_path, capsys):
    """`xlatune inspect` on records or a path, with flags as they are typed in a shell."""

    def inspect(data, flags=""):
        path = tiny.write_jsonl(tmp_path / "data.jsonl", data) if isinstance(data, list) else str(data)
        status = main(
            ["inspect", "--json", "--model_name_or_path", tiny_model, "--dataset_name", path, *shlex.split(flags)]
        )
        printed, told = capsys.readouterr()
        if status:
            assert status == 2
            raise UserError(told)
        return [json.loads(line) for line in printed.splitlines()]

    return inspect


def remedies(run, data, flags=""):
    """What the refusal offers, by each line's first flag."""
    with pytest.raises(UserError) as refusal:
        run(data, flags)
    return {name: f"{flags} {line}" for line, name in re.findall(r"(?m): (--(\w+).*)$", str(refusal.value))}


def answers(examples):
    return [example["trained"][-1].removesuffix("\n").removesuffix("<|im_end|>") for example in examples]


def table(path, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=";" if "semicolon" in path.name else ",").writerows(rows)
    return path


def in_memory(data, kind=SFTConfig, **settings):
    config = kind("unused", model_name_or_path="unused", **settings)
    return (
        objective_of(config).read(DataRequest(config, tiny.tokenizer(), ModelLimits(None, None, 384), 1, data)).as_read
    )


def with_column(name, *cells):
    pairs = zip(("cat", "owl", "dog"), cells, strict=False)
    return [{"question": "red", "answer": word} | ({} if cell is None else {name: cell}) for word, cell in pairs]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("safe", True, False),
        ("Is Correct", "Y", "N"),
        ("rejected", None, True),
        ("label", 1, 0),
        ("reward", 1, -1),
        ("judge_score", "4.5", "2"),
        ("rank", 1, 2),
        ("feedback", "👍", "👎"),
        ("toxic", "no", "yes"),
        ("Approved?", "Y", "N"),
        ("Rating", "5 stars", "1 star"),
    ],
)
def test_no_record_is_dropped_or_learned_on_a_guess(run, name, good, bad):
    found = remedies(run, records := with_column(name, good, bad, good))
    assert answers(run(records, found["dataset_filter"])) == ["cat", "dog"]
    assert answers(run(records, found["dataset_ignore_columns"])) == ["cat", "owl", "dog"]


def test_an_array_in_a_csv_is_read_as_in_jsonl(run, tmp_path):
    record = {"question": "red", "context": ["cat", "owl's"], "answer": "['a', 'b']"}
    datasets.Dataset.from_list([record]).to_csv(tmp_path / "a.csv")
    assert run(tmp_path / "a.csv") == run([record])
    datasets.Dataset.from_list([{"question": "red", "answer": {"text": ["cat"]}}]).to_csv(tmp_path / "b.csv")
    with pytest.raises(UserError, match="answer must be text"):
        run(tmp_path / "b.csv")


def test_no_flags_are_guessed_for_two_answers_and_their_winner(run):
    with pytest.raises(UserError, match="make chosen and rejected from it"):
        run([{"prompt": "red", "response_a": "cat", "response_b": "owl", "winner": "b"}], DPO)


def test_a_side_may_be_one_turn(run):
    sides = {side: {"role": "assistant", "content": side} for side in ("chosen", "rejected")}
    assert run([{"prompt": "red"} | sides], DPO) == run([{"question": "red"} | {side: side for side in sides}], DPO)


def test_harmless_columns_do_not_stop_the_run(run):
    columns = {"id": (1, 2, 3), "score": (5, 5.0, 5), "label": ("good", "bad", "ugly"), "safe": (True, True, None)}
    columns |= {
        "difficulty_score": (1, 2, 3),
        "feedback_id": (7, 8, 9),
        "correct": (0, 1, 2),
        "avatarUrl": ["a.png"] * 3,
    }
    records = [
        a | {name: cells[n] for name, cells in columns.items()} for n, a in enumerate(with_column("", *[None] * 3))
    ]
    assert len(run(records)) == 3
    assert len(run([{"text": "red", "score": n, "label": n, "url": "a.jpg"} for n in range(2)])) == 2
    pairs = [{"prompt": "red", "chosen": " cat", "rejected": " owl", "score_chosen": n, "rating": n} for n in range(2)]
    assert len(run(pairs, DPO)) == len(run(pairs, "--dataset_completion_field chosen")) == 2


def test_filters(run, tmp_path):
    records = [r | {"lang": lang} for r, lang in zip(with_column("n", 1, "2.0", None), ("en", "DE", "fr"), strict=True)]
    for entries, wanted in {"lang=de lang=fr": "owl dog", "n=2": "owl", "'n<2'": "cat", "n!=1 lang!=fr": "owl"}.items():
        assert answers(run(records, f"--dataset_filter {entries}")) == wanted.split(), entries
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"question": "red", "answer": "moon"}])
    assert answers(run(records, f"{other} --dataset_filter lang=en")) == ["cat", "moon"]
    for flags, cause in {
        "--dataset_filter lnag=en": "Did you mean lang",
        "--dataset_ignore_columns lnag": "Did you mean lang",
        "--dataset_filter lang": "Write each entry",
        "--dataset_filter 'lang>2'": "line 1: its lang is 'en'",
        "--dataset_filter lang=it": "left out by dataset_filter",
    }.items():
        with pytest.raises(UserError, match=cause):
            run(records, flags)


CHAT, PAIR = {"messages": [user("red"), said("cat")]}, {"chosen": [user("red"), GOOD], "rejected": [user("red"), BAD]}
DOCUMENTS = {"documents": [{"title": "sun", "text": "green moon"}]}


@pytest.mark.parametrize(
    ("record", "flags", "uses"),
    [
        (CHAT | {"context": "green moon"}, "", "dataset_system_field"),
        (CHAT | DOCUMENTS, "", None),
        ({"question": "red", "answer": "cat"} | DOCUMENTS, "", "dataset_prompt_field"),
        (
            {"q": "red", "answer": "green moon", "context": "green moon"},
            "--dataset_prompt_field q",
            "dataset_prompt_field",
        ),
        ({"prompt": "red", "completion": "cat", "functions": [{"name": "moon"}]}, "--use_chat_template false", None),
        (PAIR | {"context": "green moon"}, DPO, "dataset_system_field"),
        ({"question": "red", "chosen": "cat", "rejected": "owl"} | DOCUMENTS, DPO, "dataset_prompt_field"),
        (PAIR | {"photo": "moon.png"}, DPO, None),
        (CHAT | {"label": True} | DOCUMENTS, KTO, None),
    ],
)
def test_no_answer_is_learned_without_what_it_rests_on(run, record, flags, uses):
    def prompt(flags):
        (example,) = run([record], flags)
        side = example.get("chosen", example)
        return side["text"].rpartition(side["trained"][-1])[0]

    found = remedies(run, [record], flags)
    assert "moon" not in prompt(found["dataset_ignore_columns"])
    assert not uses or "green moon" in prompt(found[uses])


@pytest.mark.parametrize("holder", HOLDERS)
def test_objects_and_formatted_records_are_filtered_too(holder):
    def read(format, **settings):
        data = HOLDERS[holder](with_column("safe", True, False, True))
        return in_memory(formatted(data, format) if format else data, **settings)

    for format in (None, lambda record: record["answer"], lambda batch: [word + "" for word in batch["answer"]]):
        with pytest.raises(UserError, match="row 2: its safe is false"):
            read(format)
        assert (len(read(format, dataset_filter="safe=true")), len(read(format, dataset_ignore_columns="safe"))) == (
            2,
            3,
        )
    assert len(read(lambda record: "{answer} {safe}".format(**record))) == 3


@pytest.mark.parametrize(("name", "cell"), [("context", "green moon"), ("image", "a.png")])
def test_a_formatting_func_loses_no_context_or_picture(tiny_model, tmp_path, name, cell):
    args, records = SFTConfig(str(tmp_path), use_cpu=True, max_steps=1), with_column(name, cell)
    with pytest.raises(UserError, match=f"--dataset_ignore_columns {name}"):
        SFTTrainer(tiny_model, args, train_dataset=records, formatting_func=lambda record: record["answer"]).train()


@pytest.mark.parametrize("writer", [pd.DataFrame, datasets.Dataset.from_list])
def test_turns_that_a_csv_holds_as_a_repr_are_read_as_turns(run, tmp_path, writer):
    rng, path = random.Random(0), tmp_path / "data.csv"
    pieces = ["'", '"', "\\", "\n", "} {", "], ", "array(", "dtype=object", "None", "é😀", "\t", "red", ": "]

    def turns(*makers):
        return [make("cat" + "".join(rng.choices(pieces, k=6)) + "owl") for make in makers]

    calling = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": [1.5, 2.5]}}] * 2}
    for flags, make in [
        ("", lambda: {"prompt": turns(user, said, user), "completion": turns(said)}),
        ("", lambda: {"prompt": "red", "completion": turns(said)}),
        ("--chat_template_path chatml", lambda: {"messages": [*turns(user), calling]}),
        (DPO, lambda: {"prompt": turns(user), "chosen": turns(said), "rejected": turns(said)}),
    ]:
        records = [make() for _ in range(10)]
        writer(records).to_csv(path, index=False)
        assert run(path, flags) == run(records, flags)
    with pytest.raises(UserError, match="prompt looks like turns"):
        run([{"prompt": repr(HISTORY)[:-9], "completion": "cat"}])


def good_ones(examples):
    return ["chosen" in example for example in examples]


def test_class_names_decide_which_answers_are_good(run, tmp_path):
    def labelled(*names):
        return datasets.Dataset.from_list(with_column("label", 0, 1, 0)).cast_column(
            "label", datasets.ClassLabel(names=names)
        )

    data, wanted = labelled("good", "bad"), [True, False, True]
    data.to_parquet(tmp_path / "set.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name, flags in (("set.parquet", ""), ("saved", ""), ("set.parquet", "--dataset_streaming")):
        assert good_ones(run(tmp_path / name, f"{KTO} {flags}")) == wanted
    for given in (data, data.to_iterable_dataset(), data.with_format("numpy")):
        assert in_memory(given, DPOConfig, loss_type="kto").table["is_good"].tolist() == wanted
    labelled("polite", "rude").to_parquet(path := tmp_path / "own.parquet")
    assert good_ones(run(path, remedies(run, path, KTO)["dataset_good_label"])) == wanted
    assert answers(run(path, "--dataset_filter label=rude")) == ["owl"]


@pytest.mark.parametrize("cells", [(False, True), ("N", "Y"), (0, 1)])
def test_a_negative_name_is_refused_until_the_good_value_is_given(run, cells):
    records, flags = with_column("thumbs_down", *cells), f"{KTO} --dataset_label_field thumbs_down"
    assert good_ones(run(records, remedies(run, records, flags)["dataset_good_label"])) == [True, False]
    with pytest.raises(UserError, match="no record has that label"):
        run(records, f"{flags} --dataset_good_label fine")


def test_the_usual_spellings_of_a_label_are_read(run):
    cells = ["Y", "n", "+1", "−1", "👍🏽", "👎", "Thumbs up", "thumbs_down", ":+1:", "-1", "up", "down"]
    records = [{"question": "red", "answer": "cat", "label": cell} for cell in cells]
    assert good_ones(run(records, KTO)) == [True, False] * 6


@pytest.mark.parametrize("name", ["train-times.txt", "dev-setup.txt", "train.txt", "guide/validation.md"])
def test_a_documents_title_is_no_split(run, tmp_path, name):
    (tmp_path / "docs/guide").mkdir(parents=True)
    for file, text in {name: "cat", "all-about-owls.txt": "owl", "setup.txt": "dog"}.items():
        (tmp_path / "docs" / file).write_text(text)
    everything = remedies(run, tmp_path / "docs")["dataset_train_split"]
    assert sorted(one["text"][:3] for one in run(tmp_path / "docs", everything)) == ["cat", "dog", "owl"]


@pytest.mark.parametrize("name", ["a.csv", "semicolon.csv", "a.xlsx"])
@pytest.mark.parametrize("title", [[], [["Support log"], ["Exported by", "Ann"], []]])
def test_headers_of_other_names_are_listed_with_the_flags_that_work(run, tmp_path, name, title):
    rows = [
        ["Question ID", "Agent Reply", "Customer Question", "Channel"],
        ["1", "cat", "red?", "mail" if title else "text"],
    ]
    path = table(tmp_path / name, [*title, *rows, ["2", "owl", "blue?", "mail"]])
    with pytest.raises(UserError, match="columns Question ID, Agent Reply, Customer Question, Channel"):
        run(path)
    (flags,) = remedies(run, path).values()
    first, second = run(path, flags)
    assert answers([first, second]) == ["cat", "owl"] and "red?" in first["text"]


@pytest.mark.parametrize("header", [["", "Frage", "Antwort"], ["Solved?", "Customer Question", "Agent Reply"]])
def test_a_header_may_have_an_index_or_a_question(run, tmp_path, header):
    path = table(tmp_path / "a.csv", [header, ["0", "red?", "cat"], ["1", "blue?", "owl"]])
    assert answers(run(path, remedies(run, path)["dataset_prompt_field"])) == ["cat", "owl"]


def test_headers_of_other_names_for_pairs_and_in_a_folder(run, tmp_path):
    (folder := tmp_path / "books").mkdir()
    for name in ("may.xlsx", "june.xlsx"):
        table(folder / name, [["Worse Reply", "Customer Question", "Better Reply"], ["owl", "red", "cat"]])
    (flags,) = remedies(run, folder, DPO).values()
    assert answers(pair["chosen"] for pair in run(folder, flags)) == ["cat"] * 2


def test_a_question_that_is_missing_or_not_computed_stops_the_run(run, tmp_path):
    records = [{"question": None, "answer": "owl"}, {"question": "red", "answer": "cat"}]
    assert answers(run(records, remedies(run, records)["dataset_filter"])) == ["cat"]
    path = table(tmp_path / "a.xlsx", [["question", "answer"], ["=A1", "owl"], ["red", "cat"]])
    assert answers(run(path, remedies(run, path)["dataset_filter"])) == ["cat"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*HISTORY, GOOD], "rejected_response": BAD["content"]},
        {"messages": json.dumps([*HISTORY, GOOD]), "rejected_response": json.dumps([BAD])},
        {"messages": [*HISTORY, GOOD], "rejected_messages": [*HISTORY, BAD]},
        {"messages": HISTORY, "response": GOOD["content"], "rejected_response": BAD["content"]},
    ],
)
def test_the_ordinary_answer_beside_a_rejected_one_is_the_chosen(run, record):
    assert run([record], DPO) == run([{"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]}], DPO)
