"""Several named evaluation sets."""

import json

import datasets
import pytest

import xlatune
from tests.support import oracle, runs, tiny
from xlatune import UserError
from xlatune.config.parsing import SettingsParser, build_config
from xlatune.data.build import DataRequest, build_data
from xlatune.data.tokenize import ModelLimits

FIRST, SECOND = tiny.chats(29, seed=3), tiny.chats(3, seed=4)


@pytest.fixture
def prepared(config):
    words, limits = tiny.tokenizer(), ModelLimits(None, None, 384)
    return lambda evaluation, **settings: build_data(
        DataRequest(config(max_length=128, **settings), words, limits, 1, tiny.chats(2), evaluation)
    )


def assert_losses(output, base):
    line = runs.lines(output)[-1]
    for key, records in {"eval_one_loss": FIRST, "eval_two_loss": SECOND, "eval_loss": FIRST + SECOND}.items():
        assert line[key] == pytest.approx(oracle.saved_loss(output, base, records), abs=1e-4)


def test_each_set_of_objects_has_its_own_loss(settings, tiny_model):
    config = xlatune.SFTConfig(**settings(backend="cpu", max_steps=1))
    xlatune.train(config, eval_dataset={"one": datasets.Dataset.from_list(FIRST), "two": iter(SECOND)})
    assert_losses(config.output_dir, tiny_model)


def test_each_set_of_files_has_its_own_loss_on_sharded_xla(xla, settings, tiny_model, tmp_path):
    parts = {"a": FIRST[:9], "b": FIRST[9:], "c": SECOND}
    a, b, c = (tiny.write_jsonl(tmp_path / f"{name}.jsonl", records) for name, records in parts.items())
    given = settings(4, max_steps=1, max_length=None, eval_dataset_name={"one": [a, b], "two": c})
    assert_losses(xla(4).train(given), tiny_model)


def test_a_flag_and_a_file_name_sets_alike(tmp_path):
    def parse(*words):
        return build_config(SettingsParser("", "").read([*words, "--model_name_or_path=m", "--output_dir=o"]))

    sets = {"one": ["a", "b"], "2024": "c"}
    (tmp_path / "run.yaml").write_text("eval_dataset_name:\n  one: [a, b]\n  2024: c\n")
    assert parse(str(tmp_path / "run.yaml")).eval_dataset_name == sets
    assert parse("--eval_dataset_name", json.dumps(sets)).eval_dataset_name == sets
    assert parse("--eval_dataset_name", "{a,b}.csv").eval_dataset_name == "{a,b}.csv"


def test_the_sets_share_no_sequence_and_all_count_in_the_fingerprint(prepared):
    data = prepared({"one": FIRST, "two": SECOND})
    assert [len(data.eval.examples_in(numbers)) for numbers in data.eval_sets.values()] == [29, 3]
    assert [*data.eval_sets["one"], *data.eval_sets["two"]] == list(range(len(data.eval)))
    others = [{"one": FIRST, "two": SECOND[1:]}, {"one": FIRST, "2": SECOND}, {"one": SECOND, "two": FIRST}]
    assert len({data.eval.fingerprint, *(prepared(other).eval.fingerprint for other in others)}) == 4


def test_a_mapping_with_the_test_split_stands_for_that_split(prepared, capsys):
    splits = {"train": FIRST, "test": SECOND, "extra": FIRST}
    data = prepared(datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}))
    assert data.eval_sets == {} and data.eval.fingerprint == prepared(SECOND).eval.fingerprint
    assert "not on extra." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": ["a"], "completion": ["b"]}, "Dataset.from_dict"),
        ({"": FIRST}, "empty name"),
        ({"one": FIRST, "two": []}, "evaluation data two holds no example"),
    ],
)
def test_a_mapping_that_names_no_sets_is_refused(prepared, given, message):
    with pytest.raises(UserError, match=message):
        prepared(given)
