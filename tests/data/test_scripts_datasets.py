"""What SFTTrainer makes of the objects that a script passes."""

import itertools
import pickle

import datasets
import pandas as pd
import pytest

from tests.support.notes import CORRECTED, spelt
from xlatune import UserError
from xlatune.config import SFTConfig
from xlatune.data.formats.schema import Schema
from xlatune.data.formats.sft import to_content
from xlatune.data.sources.in_memory import from_memory
from xlatune.data.sources.iterators import replayable
from xlatune.data.types import Text, Tokens
from xlatune.trl_compat.datasets import formatted, text_field

RECORDS = [{"question": "q", "answer": letter, "text": "t"} for letter in "abc"]
HOLDERS = {
    "list": list,
    "iterator": lambda records: replayable(iter(records)),
    "DataFrame": pd.DataFrame,
    "Dataset": datasets.Dataset.from_list,
    "IterableDataset": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(),
}


@pytest.fixture
def read(config):
    def run(data, most=None):
        source = from_memory("data", data, "train", Schema(SFTConfig(output_dir="unused")))
        items = list(itertools.islice(source.items(), most))
        run.is_stream = source.fingerprint is None
        run.is_corrected = any(spelt(remark).startswith(CORRECTED) for item in items for remark in item.remarks)
        return [to_content(item.record, config(dataset_text_field="text"), lambda remark: None) for item in items]

    return run


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_look_at_the_first_record_loses_nothing(read, holder):
    data = HOLDERS[holder](RECORDS)
    assert text_field(data, "text") == text_field(data, "text") == "text"
    assert read(data) == [Text("t")] * 3
    assert read.is_corrected == (holder in ("iterator", "DataFrame"))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "format", [lambda record: "q" + record["answer"], lambda batch: ["q" + answer for answer in batch["answer"]]]
)
def test_formatting(read, holder, format):
    data = formatted(HOLDERS[holder](RECORDS), format)
    assert read(data) == read(data) == [Text("qa"), Text("qb"), Text("qc")]
    assert read.is_stream == (holder in ("iterator", "IterableDataset"))
    assert read.is_corrected == (holder == "DataFrame")


@pytest.mark.parametrize("holder", HOLDERS)
def test_tokenised_records_are_not_formatted(read, capsys, holder):
    data = formatted(HOLDERS[holder]([{"input_ids": [4, 5], "text": "t"}]), lambda record: record["text"])
    assert read(data) == [Tokens([4, 5], [True, True])] and read.is_corrected
    assert "formatting_func is not used" in capsys.readouterr().err


def test_a_list_reaches_the_function_as_it_is(read):
    records = [{"n": 1, "unit": "m"}, {"n": 2.5, "note": "!"}]
    data = formatted(records, lambda record: f"{record['n']}{record['unit'] or ''}{record.get('note', '')}")
    assert read(data) == [Text("1m"), Text("2.5!")] and read.is_corrected
    with pytest.raises(UserError, match="must return a record's text"):
        formatted(records, lambda record: record["unit"] or 3)


def test_an_endless_generator_is_formatted_lazily(read):
    data = formatted(({"n": number} for number in itertools.count()), lambda record: str(record["n"]))
    assert read(data, 2) == read(data, 2) == [Text("0"), Text("1")]


def test_an_iterator_that_was_looked_at_reaches_other_processes_whole(read):
    text_field(data := replayable(iter(RECORDS)), "text")
    assert list(pickle.loads(pickle.dumps(data))) == RECORDS
