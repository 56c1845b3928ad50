"""The same three records, saved in every way."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.data.sources import named_source
from xlatune import UserError
from xlatune.config.parsing import read_yaml
from xlatune.data.formats.sft import to_content
from xlatune.data.readers.opening import MAX_RECORD

PAIRS = [('Say "hi", twice; café', "hi,\thi\nสวัสดี"), ("4 + 4.5?", "8.50"), ("007", "NA")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator=",", header=("question", "answer"), above=(), **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows(
        [*above, *([header] if header else []), *PAIRS]
    )
    return text.getvalue()


@pytest.fixture
def pairs(config):
    def read(name, split="train", **settings):
        items = named_source(str(name), split, config(**settings)).items()
        chats = (to_content(item.record, config(**settings), lambda remark: None) for item in items)
        return [tuple(turn["content"] for turn in chat.messages) for chat in chats if chat]

    return read


TEXTS = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "pipes.csv": table("|"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": table(header=(" Question", "ANSWER "), above=[["Text", ""], ["Exported today"], []]),
    "blank rows.csv": "\n" + table().replace("8.50\n", "8.50\n,\n\n") + ",\n",
    "joined.csv": table().replace("8.50\n", "8.50\n\ufeffquestion,answer\n"),
    "plain.tsv": table("\t"),
    "unicode text.txt": table("\t"),
    "plain.jsonl": JSONL,
    "blank rows.jsonl": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "number.jsonl": JSONL.replace('"8.50"', "8.50"),
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "nan.jsonl": JSONL.replace("}\n", ', "score": NaN}\n'),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.jsonl": json.dumps(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": json.dumps({key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}),
    "CASE.JSON": json.dumps(RECORDS).replace('"answer"', '"Answer"'),
}
SAVINGS = [
    ("utf-8", "\n"),
    ("utf-8-sig", "\r\n"),
    ("utf-16", "\r\n"),
    ("utf-16-le", "\n"),
    ("utf-16-be", "\r"),
    ("utf-32", "\n"),
]


@pytest.mark.parametrize("name", TEXTS)
def test_text_files_in_any_encoding_and_with_any_line_ends(pairs, tmp_path, name):
    for encoding, line_end in SAVINGS:
        (tmp_path / name).write_bytes(TEXTS[name].replace("\n", line_end).encode(encoding))
        assert pairs(tmp_path / name) == PAIRS, encoding


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["Привет, мир\n", "text \x1b[31mred\x1b[0m\n"])
def test_utf_16_with_no_mark_whatever_it_begins_with(config, tmp_path, line, encoding):
    (tmp_path / "a.txt").write_bytes((line * 20).encode(encoding))
    (item,) = named_source(str(tmp_path / "a.txt"), "train", config()).items()
    assert item.record.text == line * 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_outranks_the_named_encoding(pairs, tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(f"\ufeff{table()}".encode(encoding))
    assert pairs(tmp_path / "a.csv", dataset_encoding="cp1252") == PAIRS


def test_a_json_number_keeps_its_spelling(pairs, tmp_path):
    numbers = ["1e3", "8.50", "1.0E-7", "9" * 30]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"question": "q", "answer": {number}}}\n' for number in numbers))
    assert pairs(tmp_path / "a.jsonl") == [("q", number) for number in numbers]


def zipped(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("set/data.jsonl", content)
        archive.writestr("__MACOSX/set/._data.jsonl", "junk")


WRITERS = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSONL.encode(), mtime=0)),
    "a.csv.bz2": lambda path: path.write_bytes(bz2.compress(table().encode(), 5)),
    "a.tsv.xz": lambda path: path.write_bytes(lzma.compress(table("\t").encode("utf-16"))),
    "a.jsonl.zst": lambda path: path.write_bytes(pa.compress(JSONL.encode(), "zstd", asbytes=True)),
    "unpacked.jsonl.gz": lambda path: path.write_bytes(JSONL.encode()),
    "packed.jsonl": lambda path: path.write_bytes(gzip.compress(JSONL.encode(), mtime=0)),
    "like bzip2.csv": lambda path: path.write_bytes(table(above=[["BZh9 export"]]).encode()),
    "a.zip": lambda path: zipped(path, JSONL),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), path),
    "a.arrow": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), str(path)),
    "saved": lambda path: datasets.DatasetDict(
        train=datasets.Dataset.from_list(RECORDS), test=datasets.Dataset.from_list(RECORDS[:1])
    ).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_containers(pairs, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert pairs(tmp_path / name) == PAIRS


def test_folders_and_globs_keep_held_out_files_out(pairs, tmp_path, capsys):
    lines = JSONL.splitlines(keepends=True)
    for name, content in {
        "a.jsonl": lines[0],
        "b/c.jsonl": lines[1],
        "my_test.jsonl": lines[2],
        "README.md": "Hi",
        "notes.txt": "Hi",
    }.items():
        (tmp_path / "set" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "set" / name).write_text(content)
    assert pairs(tmp_path / "set") == PAIRS[:2]
    assert "not my_test.jsonl, notes.txt" in capsys.readouterr().err
    assert pairs(tmp_path / "set", "test") == PAIRS[2:]
    assert pairs(tmp_path / "set/**/*.jsonl") == PAIRS
    with pytest.raises(UserError, match="no data files for the split validation"):
        pairs(tmp_path / "set", "validation")


def test_tables_that_need_a_flag(pairs, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(table(";", header=None))
    assert pairs(path, dataset_columns=["question", "answer"]) == PAIRS
    path.write_text(table(header=("Frage", "Meine Antwort"), above=[["Title"]]))
    assert pairs(path, dataset_prompt_field="frage", dataset_completion_field="Meine Antwort") == PAIRS
    path.write_bytes("question,answer\ncafé,€\n".encode("cp1252"))
    assert pairs(path, dataset_encoding="cp1252") == [("café", "€")]


def test_a_quote_in_a_scripts_tsv_is_a_character(pairs, tmp_path):
    (tmp_path / "a.tsv").write_text('question\tanswer\n"Hi" she said\t"yes\nand\t5" nails\n')
    assert pairs(tmp_path / "a.tsv") == [('"Hi" she said', '"yes'), ("and", '5" nails')]


def test_records_that_straddle_the_readers_buffer(pairs, tmp_path):
    records = [{"question": "q" * (1 + number * 7919 % 3001), "answer": number / 8} for number in range(2500)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert pairs(tmp_path / "a.json") == [(record["question"], str(record["answer"])) for record in records]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "a"\n' + JSONL, "a.jsonl, line 4: this record is not JSON"),
        ("a.jsonl", JSONL + "{'question': 'a'}", "line 4: .*double quotes"),
        ("a.jsonl", '{"answer": "a", "answer": "b"}', "line 1: the key 'answer' stands twice"),
        ("a.json", json.dumps(RECORDS)[:-1], "cut short"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), r"several lists \(train, test\)"),
        ("a.jsonl", '{"text": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
        ("a.jsonl", '{"text": ' + "[" * 10**6, "nested more than 64"),
        ("a.jsonl", '{"text": "' + "a" * 2 * MAX_RECORD, "a record may hold"),
        ("a.csv", "text\n" + "a" * 2 * MAX_RECORD, "line 2: a record may hold"),
        ("a.csv", table() + "one,two,three\n", "line 6: it has 3 cell"),
        ("a.csv", table() + "Total\n", "line 6: it has 1 cell"),
        ("a.csv", table() + '"open,b\nc,d\n', "line 6: a quoted cell does not end"),
        ("a.csv", table(header=None), "--dataset_columns"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "two columns are named answer"),
        ("a.csv", "question,answer\na,b\ncafé,c\n".encode("cp1252"), "line 3: this is not UTF-8.*dataset_encoding"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged or cut short"),
        ("a.parquet", b"PAR1 and no more", "damaged or cut short"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pkl", b"\x80\x04.", "no known kind"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_is_refused_with_its_line_and_the_cure(pairs, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        pairs(tmp_path / name)


def test_a_misspelt_file_gets_its_neighbours_name(pairs, tmp_path):
    (tmp_path / "train.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match="Did you mean train.jsonl"):
        pairs(tmp_path / "trian.jsonl")


@pytest.mark.parametrize(("encoding", "line_end"), SAVINGS[:3])
def test_settings_files_as_windows_saves_them(tmp_path, encoding, line_end):
    (tmp_path / "a.yaml").write_bytes(f"# café{line_end}seed: 3{line_end}{line_end}output-dir: é".encode(encoding))
    assert read_yaml(str(tmp_path / "a.yaml")) == {"seed": 3, "output_dir": "é"}
