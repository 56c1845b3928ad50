"""What the command writes, and how it goes on after a stop."""

import csv
import datetime
import random
import time

import pyarrow.parquet
import pytest

from tests.evaluation.conftest import printed, refusal
from tests.inference.conftest import lines_of
from tests.support import tiny
from tests.support.commands import Command
from xlatune.data.writers import Csv, Jsonl, Parquet

DRAWN = {"temperature": 1.5, "max_new_tokens": 20, "logprobs": True, "backend": "cpu"}


def prompts(folder, count):
    rng = random.Random(0)
    return tiny.write_jsonl(
        folder / "prompts.jsonl", [{"id": n, "prompt": tiny.sentence(rng, 30)} for n in range(count)]
    )


def words(model, settings):
    return ["generate", model, *(f"--{name}={value}" for name, value in settings.items())]


@pytest.mark.slow
def test_a_killed_job_of_1000_prompts_ends_with_the_same_file_as_an_unbroken_one(tiny_model, tmp_path):
    given, path = DRAWN | {"dataset_name": prompts(tmp_path, 1000)}, tmp_path / "killed.jsonl"
    module, size = ("xlatune", "generate", tiny_model), 0
    assert Command(given | {"output_file": tmp_path / "whole.jsonl"}, module).finish() == 0
    for _ in range(2):
        command = Command(given | {"output_file": path}, module)
        while command.process.is_alive() and not (path.exists() and path.stat().st_size > size + 1000):
            time.sleep(0.001)
        time.sleep(0.05)
        command.process.kill()
        assert command.finish() == -9
        size = path.stat().st_size
        with path.open("ab") as file:
            file.write(b'{"id": 7, "half a li')
    assert (last := Command(given | {"output_file": path}, module)).finish() == 0
    assert "Going on after" in last.output and path.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert [line["id"] for line in lines_of(path)] == list(range(1000))


@pytest.mark.slow(but=["parquet"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_max_minutes_leaves_a_readable_file_and_the_same_command_completes_it(tiny_model, tmp_path, suffix, capsys):
    given = DRAWN | {"dataset_name": prompts(tmp_path, 140), "num_generations": 2, "max_new_tokens": 3}
    whole, stopped, form = (
        tmp_path / f"whole.{suffix}",
        tmp_path / f"stopped.{suffix}",
        Csv if suffix == "csv" else Parquet,
    )
    printed(*words(tiny_model, given | {"output_file": whole}))
    again = words(tiny_model, given | {"output_file": stopped, "max_minutes": 1e-6})
    printed(*again)
    assert form.read(stopped) == form.read(whole)[:128] and "stopped for max_minutes" in capsys.readouterr().err
    for said in ("140 of 140", "already"):
        printed(*again)
        assert stopped.read_bytes() == whole.read_bytes() and said in capsys.readouterr().err


def test_nothing_is_replaced_or_mixed_unasked(tiny_model, tmp_path, capsys):
    data, output = prompts(tmp_path, 300), tmp_path / "out.jsonl"
    given = DRAWN | {"dataset_name": data, "output_file": output, "max_new_tokens": 1, "max_minutes": 1e-6}

    def refused(model=tiny_model, **changes):
        before = output.read_bytes()
        said = refusal(capsys, *words(model, given | changes))
        assert output.read_bytes() == before
        return said

    output.write_text("mine")
    assert "is there already" in refused()
    assert "read as input" in refused(output_file=data, overwrite=True)
    printed(*words(tiny_model, given | {"overwrite": True}))
    assert "other values of: seed." in refused(seed=1)
    assert "other values of: the data, its template or system prompt." in refused(system_prompt="moon")
    assert "other values of: the model." in refused(tiny.model(tmp_path / "other", initializer_range=0.2))
    output.write_text(output.read_text().replace('"id": 3,', '"id": 4,'))
    assert "has been changed" in refused()
    printed(*words(tiny_model, given | {"overwrite": True, "max_minutes": 9}))
    output.write_text("")
    assert "was finished, and has been changed" in refused()


RECORDS = [
    {
        "answers": "=1+1",
        "n": -5,
        "mixed": 1,
        "day": datetime.date(2020, 1, 2),
        "raw": b"\xff",
        "text": 'a\u2028"b",\r\n\ud83d',
    },
    {"n": None, "mixed": "two", "late": [{"k": 1}]},
]


def written(form, path, made):
    for record in RECORDS:
        form.note([record])
    (lines := path.with_suffix(".lines")).write_bytes(form.head() + form.lines(RECORDS, made))
    return lines


def test_json_keeps_every_column(tmp_path):
    first, second = lines_of(written(Jsonl(["answers"]), tmp_path / "a", [{"answers": []}] * 2))
    assert first == RECORDS[0] | {"input_answers": "=1+1", "answers": [], "day": "2020-01-02", "raw": "/w=="}
    assert second == RECORDS[1] | {"answers": []}


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    made = [{"generated_text": text} for text in ("=cmd|' /C calc'!A0", " @SUM(A1)")]
    with written(Csv(["generated_text"]), tmp_path / "a", made).open(newline="", encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert [first["generated_text"], second["generated_text"]] == ["'=cmd|' /C calc'!A0", "' @SUM(A1)"]
    assert (first["answers"], first["n"], first["late"], second["late"]) == ("'=1+1", "-5", "", '[{"k": 1}]')


def test_parquet_keeps_each_columns_type(tmp_path):
    made = [{"answers": []}, {"answers": [{"text": "x"}]}]
    form = Parquet(made[1])
    form.assemble(iter(RECORDS), written(form, tmp_path / "a", made), tmp_path / "a.parquet")
    found = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    assert (found["n"], found["mixed"], found["late"]) == ([-5, None], ["1", "two"], [None, [{"k": 1}]])
    assert (found["day"][0], found["raw"][0], found["input_answers"][0]) == (RECORDS[0]["day"], b"\xff", "=1+1")
    assert found["answers"] == [[], [{"text": "x"}]]
