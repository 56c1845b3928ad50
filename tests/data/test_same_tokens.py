"""A record gives the same tokens whatever holds it, or the run says why it may not."""

import datetime
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import trl
from transformers import AutoTokenizer

from tests.data.sources import named_source
from tests.support.notes import CORRECTED, spelt
from xlatune import SFTConfig
from xlatune.data.encoder import Encoder
from xlatune.data.formats.schema import Schema
from xlatune.data.sources.in_memory import from_memory
from xlatune.trl_compat.datasets import formatted

CONFIG = SFTConfig(model_name_or_path="unused", output_dir="unused")
WORDS = ["tide", "ferry", "café", "8.50", "007", "NA", "null", "a/b", '"so"', "two\nlines", "สวัสดี"]
DAY = datetime.date(2024, 3, 1)
# An argument's type in a schema, and how to draw it.
ARGUMENTS = {
    "port": ("string", lambda draw: draw.choice(WORDS)),
    "seats": ("integer", lambda draw: draw.randrange(-3, 10**6)),
    "price": ("number", lambda draw: draw.random() * 10 ** draw.randrange(-8, 8)),
    "day": ("string", lambda draw: DAY + datetime.timedelta(draw.randrange(999))),
    "cabin": ("boolean", lambda draw: draw.random() < 0.5),
    "stops": ("array", lambda draw: [draw.randrange(9) for _ in range(draw.randrange(3))]),
    "car": ("object", lambda draw: {draw.choice(["length", "width", "height"]): draw.randrange(9)}),
}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3_training.jinja").read_text()
    return tokenizer


def encoded(tokenizer, data):
    """Each example's tokens and mask, and the remarks."""
    named = isinstance(data, Path)
    source = (
        named_source(str(data), "train", CONFIG)
        if named
        else from_memory("data", data, "train", Schema(SFTConfig(output_dir="unused")))
    )
    examples, notes = Encoder(tokenizer, CONFIG, len(tokenizer)).encode(list(source.items()))
    return [(example.tokens.tolist(), example.loss_mask.tolist()) for example in examples], " | ".join(
        map(spelt, notes)
    )


def as_jsonl(records, folder):
    (folder / "a.jsonl").write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
    return folder / "a.jsonl"


def holders(records, folder):
    names = dict.fromkeys(name for record in records for name in record)
    table = pa.table({name: [record.get(name) for record in records] for name in names})
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    dataset = datasets.Dataset(table)
    return {
        "list": records,
        "generator": (record for record in records),
        "Parquet": folder / "a.parquet",
        "Dataset": dataset,
        "IterableDataset": dataset.to_iterable_dataset(),
        "DataFrame": pd.DataFrame(records),
        "DataFrame from Arrow": table.to_pandas(date_as_object=False),
        "DataFrame on Arrow": table.to_pandas(types_mapper=pd.ArrowDtype),
    }


def tool(keys):
    properties = {key: {"type": ARGUMENTS[key][0]} | ({"minimum": 0} if key == "seats" else {}) for key in keys}
    return {
        "type": "function",
        "function": {"name": "book", "parameters": {"type": "object", "properties": properties}},
    }


def call(arguments):
    function = {"name": "book", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def conversation(draw, keys):
    def some(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=3))}

    messages = [some("user")]
    if keys:
        given = [key for key in keys if len(keys) == len(ARGUMENTS) or draw.random() < 0.7]
        messages += [call({key: ARGUMENTS[key][1](draw) for key in given}), some("tool")]
    messages.append(some("assistant") | ({"reasoning_content": "hm"} if draw.random() < 0.5 else {}))
    return {"messages": messages} | ({"tools": [tool(keys)]} if keys else {})


@pytest.mark.parametrize("seed", range(8))
def test_conversations(tokenizer, tmp_path, seed):
    draw = random.Random(seed)
    # Arrow keeps one order of keys for all, the first that it meets, so the first record shows them all.
    subsets = [list(ARGUMENTS), *([key for key in ARGUMENTS if draw.random() < share] for share in (0, 0.3, 0.5, 0.8))]
    records = [conversation(draw, keys) for keys in subsets]
    expected, notes = encoded(tokenizer, as_jsonl(records, tmp_path))
    assert "warning" not in notes and CORRECTED not in notes
    for (tokens, _), record in zip(expected, json.loads(json.dumps(records, default=str)), strict=True):
        text = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        assert tokens == tokenizer(text, add_special_tokens=False)["input_ids"]
    for name, data in holders(records, tmp_path).items():
        assert encoded(tokenizer, data)[0] == expected, name


ANSWERS = [
    *(ARGUMENTS[key][1] for key in ("port", "seats", "price", "day", "cabin")),
    lambda draw: datetime.datetime(2024, 3, 1, draw.randrange(1, 24), draw.randrange(60)),
]


@pytest.mark.parametrize("seed", range(2 * len(ANSWERS)))
def test_questions_and_answers(tokenizer, tmp_path, seed):
    draw = random.Random(seed)
    records = [
        {"question": draw.choice(WORDS), "answer": ANSWERS[seed // 2](draw)}
        | {name: draw.choice(WORDS) for name in ("context", "system", "reasoning") if draw.random() < 0.5}
        | ({"id": number} if number % 2 else {})
        for number in range(6)
    ]
    records[2] |= {"answer": None} if seed % 2 else {}
    expected = encoded(tokenizer, as_jsonl(records, tmp_path))[0]
    assert len(expected) == 6 - seed % 2
    for name, data in holders(records, tmp_path).items():
        assert encoded(tokenizer, data)[0] == expected, name


def answers(tokenizer, data):
    examples, notes = encoded(tokenizer, data)
    texts = (tokenizer.decode(tokens) for tokens, _ in examples)
    return [text.rpartition("</think>\n\n")[2].partition("<|im_end|>")[0] for text in texts], notes


@pytest.mark.parametrize(
    ("column", "expected", "remark"),
    [
        (pd.to_datetime(["2024-03-01", None]), ["2024-03-01"], CORRECTED),
        (pd.to_timedelta(["90min"]), ["1:30:00"], CORRECTED),
        (np.array([0.1], np.float32), ["0.1"], CORRECTED),
        (pd.array([4, None], "Int64"), ["4"], ""),
        ([4, None], ["4"], "2.0 is learned as 2"),
        ([4, 4.5], ["4.0", "4.5"], "not as 2"),
    ],
)
def test_a_dataframes_own_types(tokenizer, column, expected, remark):
    found, notes = answers(tokenizer, pd.DataFrame({"question": "q", "answer": column}))
    assert found == expected and remark in notes and (remark or CORRECTED not in notes)


def test_numpy_values_in_a_list(tokenizer):
    cells = [np.int64(4), np.datetime64("2024-03-01", "ns"), float("nan"), pd.NaT]
    found, notes = answers(tokenizer, [{"question": "q", "answer": cell} for cell in cells])
    assert found == ["4", "2024-03-01"] and CORRECTED in notes


def calling(*arguments, **others):
    return [{"messages": [{"role": "user", "content": "q"}, call(given)]} | others for given in arguments]


def test_what_arrow_cannot_keep_is_warned_of_and_json_keeps_it(tokenizer, tmp_path):
    arguments = [{"port": None, "seats": 2}, {"seats": 2.5, "day": "May", "port": "Brest"}]
    records = calling(*arguments)
    exact, notes = answers(tokenizer, as_jsonl(records, tmp_path))
    assert all(json.dumps(given) in text for given, text in zip(arguments, exact, strict=True))
    assert "warning" not in notes and CORRECTED not in notes
    notes = answers(tokenizer, datasets.Dataset.from_list(records))[1]
    assert "store arguments and tools as JSON text" in notes and "not as 2" in notes and CORRECTED in notes
    as_json = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    as_json.to_parquet(tmp_path / "json.parquet")
    as_text = datasets.Dataset.from_list(calling(*map(json.dumps, arguments)))
    for data in (records, pd.DataFrame(records), as_json, tmp_path / "json.parquet", as_text):
        found, notes = answers(tokenizer, data)
        assert found == exact and "warning" not in notes


def test_a_schema_tells_what_arrow_has_lost(tokenizer):
    schema = {"properties": {"seats": {"type": "integer"}, "port": {"type": ["string", "null"]}}, "required": ["port"]}
    tools = json.dumps([{"name": "book", "parameters": schema}])
    records = calling({"seats": 2, "port": None}, tools=tools) + calling({"seats": 2.5, "port": "Brest", "day": "May"})
    dataset = datasets.Dataset.from_list(records)
    assert answers(tokenizer, dataset)[0] == answers(tokenizer, records)[0]
    assert "day" not in str(answers(tokenizer, list(dataset))[0][0])


def test_arrows_nulls_are_left_out_of_a_datasets_copy_and_of_formatted_text(tokenizer):
    records = calling({"port": "Brest"}, tools=[tool(["port"])]) + calling({"day": "May"}, tools=[tool(["day"])])
    dataset = datasets.Dataset.from_list(records)
    assert encoded(tokenizer, list(dataset))[0] == encoded(tokenizer, records)[0]

    def as_text(record):
        return json.dumps([record["tools"], record["messages"][1]["tool_calls"]])

    expected = encoded(tokenizer, [{"text": as_text(record)} for record in records])[0]
    for data in (dataset, records):
        found, notes = encoded(tokenizer, formatted(data, as_text))
        assert found == expected and CORRECTED in notes
