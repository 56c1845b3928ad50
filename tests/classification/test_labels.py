"""What is read from a labelled file, and what is refused before any weight is loaded."""

import json
import random
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from datasets import ClassLabel, Dataset

from tests.classification import job
from tests.classification.job import MULTI, REGRESSION, SINGLE
from tests.evaluation.conftest import printed
from tests.support import tiny
from tests.support.children import config_of, train
from xlatune import UserError
from xlatune.data.build import DataRequest
from xlatune.data.classification.build import build_labelled
from xlatune.data.classification.targets import dense
from xlatune.data.tokenize import ModelLimits

WORDS = tiny.tokenizer()


def read(settings, **objects):
    return build_labelled(DataRequest(config_of(settings), WORDS, ModelLimits(None, None, len(WORDS)), 1, **objects))


def texts(data):
    return [WORDS.decode(tokens) for tokens, _ in data.as_read]


def with_labels(*cells):
    columns = (cell if isinstance(cell, dict) else {"label": cell} for cell in cells)
    return [{"text": f"number {number}"} | own for number, own in enumerate(columns)]


A_B = {"dataset_label_field": ["a", "b"]}
KINDS = {
    "names": (["b", "a", "b"], {}, SINGLE, ["a", "b"], [[0, 1], [1, 0], [0, 1]]),
    "numbered classes": ([2, 0, 1], {}, SINGLE, ["0", "1", "2"], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
    "as pandas writes them": ([1.0, 0.0], {}, SINGLE, ["0", "1"], [[0, 1], [1, 0]]),
    "in the order of numbers": ([10, -1, 9], {"problem_type": SINGLE}, SINGLE, ["-1", "9", "10"], np.eye(3)[[2, 0, 1]]),
    "truth": ([True, False], {}, SINGLE, ["False", "True"], [[0, 1], [1, 0]]),
    "named numbers": ([1, 0], {"label_names": ["spam", "ham"]}, SINGLE, ["spam", "ham"], [[0, 1], [1, 0]]),
    "a class called None": (["None", "low"], {}, SINGLE, ["None", "low"], [[1, 0], [0, 1]]),
    "lists": ([["x", "y"], [], ["y"]], {}, MULTI, ["x", "y"], [[1, 1], [0, 0], [0, 1]]),
    "separated": (["x|y", "y"], {"problem_type": MULTI}, MULTI, ["x", "y"], [[1, 1], [0, 1]]),
    "by spaces": (["x y", "y"], {"problem_type": MULTI}, MULTI, ["x", "y"], [[1, 1], [0, 1]]),
    "columns of flags": ([{"a": 1, "b": 1}, {"a": 0, "b": 1}], A_B, MULTI, ["a", "b"], [[1, 1], [0, 1]]),
    "one-hot columns": ([{"a": 0, "b": 1}, {"a": 1, "b": 0}], A_B, SINGLE, ["a", "b"], [[0, 1], [1, 0]]),
    "probabilities": ([{"a": 0.25, "b": 0.75}, {"a": 1, "b": 0}], A_B, SINGLE, ["a", "b"], [[0.25, 0.75], [1, 0]]),
    "amounts": ([1.5, -2, 3], {}, REGRESSION, ["label"], [[1.5], [-2], [3]]),
    "several amounts": ([{"a": 2, "b": 0.5}, {"a": 1, "b": 4}], A_B, REGRESSION, ["a", "b"], [[2, 0.5], [1, 4]]),
    "stars": ([5, 1, 3], {"problem_type": REGRESSION}, REGRESSION, ["label"], [[5], [1], [3]]),
    "decimal commas": (["1,5", "2"], {"problem_type": REGRESSION}, REGRESSION, ["label"], [[1.5], [2]]),
}


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize("case", KINDS)
def test_the_kind_follows_from_the_labels(case, form, classify, tmp_path, capsys):
    cells, changes, kind, labels, targets = KINDS[case]
    rows = with_labels(*cells)
    data = read(classify(job.write_csv(tmp_path / "data.csv", rows) if form == "csv" else rows, **changes))
    task = data.reading.task
    assert (task.problem_type, task.labels) == (kind, labels) and kind in capsys.readouterr().err
    np.testing.assert_array_equal(dense(data.as_read.of_values("label"), task), targets)


def test_a_dataset_names_its_classes_and_their_order(classify):
    given = Dataset.from_list(with_labels(1, 0, 1)).cast_column("label", ClassLabel(names=["pos", "neg", "mixed"]))
    data = read(classify(dataset_name=None), train_dataset=given)
    assert data.reading.task.labels == ["pos", "neg", "mixed"] and data.as_read.of_values("label").tolist() == [1, 0, 1]


FAULTS = {
    "stars": ([1, 3, 5], {}, "whole numbers from 1 to 5, which can mean two things"),
    "shares": ([0.1, 0.8], {}, "fractions between 0 and 1.*\n.*--problem_type regression"),
    "joined": (["x|y", "x", "y"], {}, r"such as 'x\|y', which can mean two things"),
    "missing": (["a", None, "b", " "], {}, "The label is missing: .*line 2; .*line 4"),
    "not a number": ([1.5, "n/a", 2.5], {}, "The label is missing: .*line 2"),
    "a faulty cell": (["#DIV/0!", 1.5, 2, 3], {}, "'#DIV/0!' is no number: .*line 1"),
    "accents": (["caf\u00e9", "cafe\u0301", "tea"], {}, "(?s)line 1\n.*line 2.*look alike"),
    "no text": ([{"text": "", "label": name} for name in "ab"], {}, "has no text in text"),
    "case": (["Spam", "ham", "spam"], {}, "(?s)'Spam': .*line 1\n.*'spam': .*line 3.*differ only in case or spaces"),
    "spaces": (["a b", "c", "a b "], {}, "(?s)'a b': .*line 1\n.*'a b ': .*line 3"),
    "not listed": (["cat", "dgo"], {"label_names": ["cat", "dog"]}, "'dgo' is none of the model's classes.*line 2"),
    "rare": ([*"aaabbbc"], {"folds": 3}, "The class 'c' has 1 record.*line 7"),
    "one class": (["a", "a"], {}, "nothing to tell apart"),
    "ids": ([f"u{number}" for number in range(60)], {}, "60 different values in 60 records"),
    "no such column": (["a", "b"], {"dataset_label_field": "lable"}, "no column lable.*Did you mean label"),
    "the label as text": (["a", "b"], {"input_template": "{text} {label}", "dataset_label_field": "label"}, "copy it"),
    "which label": ([{"a": 1, "b": 0}], {}, "or one for each class, as in: --dataset_label_field a b"),
    "unscored": ([{"a": -1, "b": -1}, {"a": 1, "b": 0}], A_B, "-1, 0 and 1, which can mean two things"),
    "counted from 1": ([1, 2], {"label_names": ["no", "yes"]}, "they count from 0 to 1"),
    "weight": ([{"label": "a", "sample_weight": -1}, "b"], {}, "line 1.*a weight is a number of 0 or more"),
    "class weights": (["cat", "dog"], {"class_weights": {"dgo": 2}}, "'dgo', which is none of the classes"),
    "tokens of several": ([["x"], ["y"]], {"head": "label_tokens"}, "gives one class of several"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_named_with_its_rows_before_any_weight_is_loaded(case, classify):
    cells, changes, message = FAULTS[case]
    settings = classify(with_labels(*cells), backend="cpu", **changes)
    with patch("xlatune.model.loading.files.ModelFiles.tensors") as load, pytest.raises(UserError, match=message):
        train(settings)
    assert not load.called and not Path(settings["output_dir"], "run.json").exists()


def test_the_remedy_for_missing_labels_works_and_a_lone_class_is_pointed_out(classify, tmp_path, capsys):
    path = job.write_csv(tmp_path / "data.csv", with_labels(1, "N/A", 0, "", 1))
    with pytest.raises(UserError, match="is missing") as refused:
        read(classify(path))
    filters = shlex.split(str(refused.value).partition("--dataset_filter")[2])
    assert read(classify(path, dataset_filter=filters)).as_read.of_values("label").tolist() == [1, 0, 1]
    assert "a single record, and may be mistakes, such as '0'" in capsys.readouterr().err


def test_a_label_that_only_the_evaluation_data_has_is_refused(classify, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", with_labels("cat", "fox"))
    with pytest.raises(UserError, match="'fox' is none of the model's classes.*other.jsonl, line 2"):
        read(classify(eval_dataset_name=other))


CHAT = [{"role": "user", "content": "red {cat}"}, {"role": "assistant", "content": "owl"}]
ROW = {"id": 7, "q": "red {a}", "a": "owl", "label": "x"}
INPUTS = {
    "joined": (ROW, {"dataset_text_field": ["q", "a"]}, "q: red {a}\na: owl"),
    "a template": (ROW, {"input_template": 'Q {q}\\n{"A": 1} {a}?'}, 'Q red {a}\n{"A": 1} owl?'),
    "a known pair": ({"premise": "p", "hypothesis": "h", "label": "x"}, {}, "premise: p\nhypothesis: h"),
    "the wordy column": ({"id": 1, "post": "a b c d e", "lang": "en", "label": "x"}, {}, "a b c d e"),
    "a conversation": ({"messages": CHAT, "label": "x"}, {}, WORDS.apply_chat_template(CHAT, tokenize=False)),
}


@pytest.mark.parametrize("case", INPUTS)
def test_the_input_is_a_text_a_template_or_a_conversation(case, classify):
    row, changes, wanted = INPUTS[case]
    assert texts(read(classify([row, row | {"label": "y"}], **changes)))[0] == wanted


def test_two_columns_that_could_be_the_text_are_asked_about(classify):
    rows = [{"title": "a b c d", "body": "e f g h", "label": label} for label in "xy"]
    with pytest.raises(UserError, match="--dataset_text_field title body"):
        read(classify(rows))


@pytest.mark.parametrize("side", ["right", "left", "middle"])
def test_a_limit_cuts_where_it_is_asked_to_and_says_so(side, classify, capsys):
    rows = [{"q": "31415926535897932384626", "a": "1", "label": label} for label in "xy"]
    whole = read(classify(rows, input_template="<{q}>{a}?"))
    assert texts(whole)[0] == f"<{rows[0]['q']}>1?" and "is cut" not in capsys.readouterr().err
    data = read(classify(rows, input_template="[ {q}\n{a}\nWhy", max_length=14, truncation_side=side))
    (tokens, _), room = next(iter(data.as_read)), 14 - len(WORDS("[ \n1\nWhy").input_ids)
    digits, first = rows[0]["q"], {"right": room, "left": 0, "middle": (room + 1) // 2}[side]
    assert WORDS.decode(tokens) == f"[ {digits[:first]}{digits[len(digits) - room + first :]}\n1\nWhy"
    assert "is cut" in capsys.readouterr().err


def test_a_conversation_that_is_cut_keeps_its_templates_ends(classify):
    rng = random.Random(0)
    for side in ("right", "left", "middle"):
        chats = tiny.chats(12, seed=rng.randrange(99))
        rows = [chat | {"label": "xy"[number % 2]} for number, chat in enumerate(chats)]
        data = read(classify(rows, max_length=(most := rng.randint(18, 30)), truncation_side=side))
        assert len(data.as_read) == 12 and data.as_read.table["length"].max() == most
        opening = f"{tiny.START}system\nbrief{tiny.END}\n{tiny.START}user\n"
        assert all(text.startswith(opening) and text.endswith(f"{tiny.END}\n") for text in texts(data))


def test_a_held_out_part_has_each_class_in_its_share_and_no_group_or_text_of_the_rest(classify):
    for seed in range(4):
        rng = random.Random(seed)
        labels = rng.choices("abc", (12, 6, 2), k=400)
        rows = [one | {"group": f"g{rng.randrange(200 + 400 * seed)}"} for one in with_labels(*labels)]
        rows += [row | {"text": row["text"].upper(), "group": "copies"} for row in rows[:5]]
        parts = [read(classify(rows, eval_fraction=0.25, seed=seed))]
        parts += [read(classify(rows, folds=4, fold=fold, seed=seed)) for fold in (1, 2, 3, 4)]
        held_out = [data.eval.examples.of_records("rows").tolist() for data in parts]
        assert sorted(sum(held_out[1:], [])) == list(range(len(rows)))
        for data, numbers in zip(parts, held_out, strict=True):
            sides = [[rows[n] for n in own] for own in (numbers, data.train.examples.of_records("rows").tolist())]
            assert sum(map(len, sides)) == len(rows)
            for column in ("group", "text"):
                assert {one[column].lower() for one in sides[0]}.isdisjoint(one[column].lower() for one in sides[1])
            for name in "abc":
                own, whole = (sum(one["label"] == name for one in some) for some in (sides[0], rows))
                assert abs(own - whole / 4) <= 3


def test_inspect_shows_each_input_with_its_label(classify, tiny_model):
    settings = classify(with_labels("cat", "dog"))
    flags = ("--objective", "classify", "--model_name_or_path", tiny_model, "--dataset_name", settings["dataset_name"])
    assert "number [[1]]\nLabel: dog" in printed("inspect", *flags).replace("number[[ 1]]", "number [[1]]")
    assert [json.loads(line)["label"] for line in printed("inspect", *flags, "--json").splitlines()] == ["cat", "dog"]
