import itertools
import json
import os
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pytest

from tests.support import tiny
from xlatune import UserError
from xlatune.cli import main
from xlatune.data.build import DataRequest, build_data
from xlatune.data.encoder import Encoder
from xlatune.data.tokenize import ModelLimits

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Public files that are not part of this repository. The tests that read them skip without them.
PUBLIC = Path(os.environ.get("XLATUNE_PUBLIC_DATA") or Path(__file__).parents[3] / "shared/data")
needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="set XLATUNE_PUBLIC_DATA")


@pytest.fixture
def prepared(config):
    return lambda *given, **settings: build_data(
        DataRequest(config(**settings), tiny.tokenizer(), ModelLimits(None, None, 384), 1, *given)
    )


def contents(rows):
    return [tuple(rows.examples[index].tokens.tolist()) for index in range(len(rows.examples))]


@needs_public
@pytest.mark.parametrize(
    ("name", "count", "first_answer", "settings"),
    [
        ("alpaca.json", 1100, "The spelling of", {}),
        ("dolly.json", 12, "Virgin Australia", {}),
        ("gsm8k-messages.jsonl", 449, " Natalia sold", {}),
        ("gsm8k-train.jsonl", 2500, "Natalia sold", {}),
        ("svamp.csv", 1000, "8.0<|im_end|>", {}),
        ("mgsm-thai.tsv", 250, "18<|im_end|>", {"dataset_columns": ["question", "answer"]}),
        ("sharegpt-tools.json", 300, "Of course!", {"chat_template_path": "chatml"}),
        (
            "openai-tools.jsonl",
            86,
            '<tool_call>{"name": "get_last_nday_stock_price", "arguments": {"symbol": "BAC"',
            {"chat_template_path": "chatml"},
        ),
    ],
)
@pytest.mark.slow(but=["dolly*", "svamp*", "openai*"])
def test_public_files_are_read_whole(inspect, name, count, first_answer, settings):
    examples = inspect(PUBLIC / name, model=SMOL, **settings | {"max_length": 8192})
    assert len(examples) == count
    assert examples[0]["trained"][0].startswith(first_answer)
    assert all(example["trained"] for example in examples)
    if settings:
        with pytest.raises(UserError, match=next(iter(settings))):
            inspect(PUBLIC / name, model=SMOL)


@needs_public
def test_a_long_text_is_one_document_and_loses_nothing(inspect):
    trained = "".join(
        span for example in inspect(PUBLIC / "shakespeare.txt", model=SMOL) for span in example["trained"]
    )
    text = (PUBLIC / "shakespeare.txt").read_text()
    assert trained == text.removeprefix("First") + "<|im_end|>"


def test_inspect_shows_what_is_learned_and_escapes_control_characters(tiny_model, tmp_path, capsys, monkeypatch):
    records = [{"question": "cat\x1b[2J\u202e", "answer": "dog"}, {"question": "owl", "answer": "moon " * 99}] * 5
    command = [
        "inspect",
        "--model_name_or_path",
        tiny_model,
        "--dataset_name",
        tiny.write_jsonl(tmp_path / "a.jsonl", records),
    ]
    with patch("xlatune.model.loading.files.ModelFiles.weights", side_effect=AssertionError):
        assert main([*command, "--max_length", "120", "--packing", "false", "--num_devices", "2"]) == 0
    shown, said = capsys.readouterr()
    assert "cat\\x1b[2J\\u202e<|im_end|>\n<|im_start|>assistant\n[[dog<|im_end|>\n]]" in shown
    assert "\x1b" not in shown
    assert "over 120 5 ####" in " ".join(shown.split())
    assert "2 steps an epoch, 6 in all" in shown
    assert "5 of 10 examples" in said
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(command) == 0
    assert "\x1b[1;32mdog" in capsys.readouterr().out


def test_long_examples_are_cut_dropped_or_refused(inspect, chat_files):
    path, records = chat_files["many"]
    assert len(inspect(path, max_length=50)) == len(records)
    cut = int(inspect.said.partition("warning: ")[2].split()[0])
    assert 0 < cut < len(records)
    assert len(inspect(path, max_length=50, overlong_examples="drop")) == len(records) - cut
    with pytest.raises(UserError, match="No token .* max_length=8"):
        inspect(path, max_length=8)


def test_what_a_template_drops_is_refused_or_counted(inspect, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}, *tiny.chats(3)])
    with pytest.raises(UserError, match="a.jsonl, line 2: the chat template would drop a system turn"):
        inspect(path, chat_template_path=tmp_path / "t.jinja")
    assert len(inspect(path, chat_template_path=tmp_path / "t.jinja", allow_dropped_content="true")) == 4
    assert "3 record(s), the first at" in inspect.said


def test_half_a_character_and_a_foreign_token_are_refused(inspect, tmp_path):
    for record, message in [
        ({"text": "a\ud83d"}, "half of a character"),
        ({"input_ids": [1, 999]}, "outside the model's 384"),
    ]:
        with pytest.raises(UserError, match=f"line 1: .*{message}"):
            inspect(tiny.write_jsonl(tmp_path / "a.jsonl", [record]))


def test_every_kind_of_source_gives_the_same_sequences(prepared, chat_files):
    path, records = chat_files["many"]
    table = datasets.Dataset.from_list(records)
    want = prepared(dataset_name=path).train.fingerprint
    for given in (records, table, table.to_iterable_dataset(), datasets.DatasetDict(train=table), iter(records)):
        assert prepared(given).train.fingerprint == want


def test_a_hub_id_is_loaded_with_its_config_and_splits(prepared, chat_files):
    splits = {"train_sft": chat_files["many"][1], "test": chat_files["few"][1]}

    def load(name, subset, split, streaming):  # no hub serves data sets to the tests
        assert (name, subset, streaming) == ("team/chats", "small", False)
        return datasets.Dataset.from_list(splits[split])

    with patch("datasets.load_dataset", load):
        data = prepared(
            dataset_name="team/chats", dataset_config="small", dataset_train_split="train_sft", eval_steps=5
        )
    assert (len(data.train.examples), len(data.eval.examples)) == (110, 19)


def test_an_endless_stream_is_read_as_far_as_the_run_needs(prepared):
    data = prepared(itertools.cycle(tiny.chats(50)), max_steps=100, max_length=128, dataset_num_proc=2)
    assert 100 * 4 <= len(data.train) < 2 * 100 * 4


def test_workers_change_nothing_and_the_second_time_comes_from_the_cache(prepared, tmp_path, monkeypatch):
    path, prints = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(2200)), []
    for workers in (1, 2):
        monkeypatch.setenv("XLATUNE_CACHE", str(tmp_path / str(workers)))
        prints.append(prepared(dataset_name=path, dataset_num_proc=workers).train.fingerprint)
    with patch.object(Encoder, "encode", side_effect=AssertionError):
        cached = prepared(dataset_name=path).train
    assert prints == [cached.fingerprint] * 2
    assert isinstance(cached.examples.corpora[0].tokens.base, np.memmap)

    next(tmp_path.glob("2/tokens/*/tokens")).write_bytes(b"harmed")
    assert prepared(dataset_name=path).train.fingerprint == prints[0]
    assert prepared(dataset_name=path, assistant_only_loss=False).train.fingerprint != prints[0]
    with open(path, "a") as file:
        file.write(json.dumps({"foo": 1}))
    with pytest.raises(UserError, match="line 2201"):
        prepared(dataset_name=path, dataset_num_proc=2)


@pytest.mark.parametrize("seed", range(5))
def test_a_held_out_fraction_keeps_duplicates_on_one_side(prepared, seed):
    records = tiny.chats(60, seed) * 2 + tiny.chats(30, seed)
    data = prepared(records, eval_fraction=0.2, seed=seed)
    train, held_out = contents(data.train), contents(data.eval)
    assert not set(train) & set(held_out)
    assert len(train) + len(held_out) == 150
    assert abs(len(held_out) - 30) <= 2


def test_sets_mix_by_weight_and_none_is_cut(prepared, chat_files):
    names = [chat_files["many"][0], chat_files["few"][0]]
    table = prepared(dataset_name=names, dataset_weights=[2, 1]).train.examples.table
    assert np.bincount(table["corpus"]).tolist() == [110, 55]
    assert set(np.unique(table[table["corpus"] == 1]["start"], return_counts=True)[1]) == {2, 3}
    assert len(np.unique(table)) == 110 + 19


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_steps": 5}, "no data for it"),
        ({"dataset_weights": [1, 2]}, "2 entries for 1"),
        ({"eos_token": "<|im_edn|>"}, r"Did you mean <\|im_end"),
    ],
)
def test_settings_that_the_data_cannot_honour(prepared, chat_files, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(dataset_name=chat_files["few"][0], **settings)
