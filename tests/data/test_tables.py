"""Workbooks, and TSV files whose quotes can be read in two ways."""

import datetime

import openpyxl
import pytest

from tests.data.sources import named_source
from tests.support.notes import CORRECTED, spelt
from xlatune import UserError
from xlatune.checkpoint.migrations import RULES
from xlatune.data import notes
from xlatune.data.formats.sft import to_content
from xlatune.data.types import BadRecord

HEADER = ["Question", "Answer"]


@pytest.fixture
def pairs(config):
    def read(path, split="train", **settings):
        read.notes, found = [], []
        for item in named_source(str(path), split, config(**settings)).items():
            read.notes += map(spelt, item.remarks)
            if chat := to_content(item.record, config(**settings), lambda one: read.notes.append(spelt(one))):
                found.append(tuple(turn["content"] for turn in chat.messages))
        read.warnings = " ".join(note for note in read.notes if note.startswith("warning"))
        return found

    return read


def save(path, **sheets):
    """A cell is a value, or a value and its format."""
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, given in enumerate(row, 1):
                value, shown_as = given if isinstance(given, tuple) else (given, None)
                cell = sheet.cell(number, column, value)
                cell.number_format = shown_as or cell.number_format
    book.save(path)
    return path


def test_a_workbooks_cells_are_read_as_they_show(pairs, tmp_path):
    shown = {
        "two\nlines": "two_x000D_\nlines",
        "size_x1080_y": "size_x1080_y",
        "4": 4,
        "0.3": 0.1 + 0.2,
        "8.50": (8.5, "0.00"),
        "13%": (0.125, "0%"),
        "-1,234.5": (-1234.5, "#,##0.0"),
        "007": (7, "000"),
        "$1,200.50": (1200.5, '"$"#,##0.00'),
        "-$3.00": (-3, "$0.00"),
        "$(1,234.57)": (-1234.567, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'),
        "(12)": (-12, "#,##0_);[Red](#,##0)"),
        "none": (0, '0;-0;"none"'),
        "9.90 €": (9.9, r"#,##0.00\ [$€-407]"),
        "2.5 kg; dry": (2.5, 'General" kg; dry"'),
        ".5": (0.5, "#.##"),
        "1.23E+05": (123456, "0.00E+00"),
        "1.2E-03": (0.00123, "0.0E+00"),
        "2024-03-01": datetime.date(2024, 3, 1),
        "2024-03-01 09:30:00": datetime.datetime(2024, 3, 1, 9, 30),
        "TRUE": True,
    }
    rows = [["Text"], [], [None, *HEADER, "Cost"], *([None, "q", cell, "#N/A"] for cell in shown.values()), []]
    assert pairs(save(tmp_path / "a.xlsx", Sheet1=rows)) == [("q", text) for text in shown]
    assert not pairs.warnings


def test_cells_that_cannot_be_read_as_they_show_get_a_warning(pairs, tmp_path):
    rows = [HEADER, ["a", "=1+1"], ["b", "#DIV/0!"], ["c", 3], ["d"]]
    assert pairs(save(tmp_path / "a.xlsx", Sheet1=rows)) == [("c", "3")]
    assert all(words in pairs.warnings for words in ("no stored result", "#DIV/0!"))


@pytest.mark.parametrize("number_format", ["# ?/?", "(000) 000-0000", "0.0,,", "[>9]0;0.0"])
def test_a_number_that_would_be_learned_otherwise_than_it_shows_is_refused(pairs, tmp_path, number_format):
    cell = (1.5, number_format)
    assert pairs(save(tmp_path / "a.xlsx", Sheet1=[[*HEADER, "Cost"], ["q", "a", cell]])) == [("q", "a")]
    with pytest.raises(BadRecord, match="Store it as text"):
        pairs(save(tmp_path / "b.xlsx", Sheet1=[HEADER, ["q", cell]]))


def test_sheets_are_chosen_as_a_folders_files_are(pairs, tmp_path, capsys):
    sheets = {name: [HEADER, ["q", name]] for name in ("May", "June", "Test", "hidden")}
    path = save(tmp_path / "a.xlsx", Notes=[["Ask Ann."]], **sheets)
    assert pairs(path) == [("q", "May"), ("q", "June")]
    assert "not reading Notes, hidden" in capsys.readouterr().err
    assert pairs(path, "test") == pairs(save(tmp_path / "b.xlsx", Test=sheets["Test"])) == [("q", "Test")]
    with pytest.raises(UserError, match="--dataset_columns"):
        pairs(save(path, Sheet1=[["q", "a"]]))
    assert pairs(path, dataset_columns=HEADER) == [("q", "a")]


def test_questions_and_answers_of_other_names_are_not_passed_over(pairs, tmp_path):
    known, other = [HEADER, ["q", "a"]], [["Customer Question", "Agent Reply"], ["q", "b"]]
    with pytest.raises(UserError, match="the sheet June seems"):
        pairs(save(tmp_path / "a.xlsx", May=known, June=other))
    save(tmp_path / "a.xlsx", May=known, hidden=other)
    save(tmp_path / "b.xlsx", June=other)
    with pytest.raises(UserError, match="b.xlsx has the columns Customer Question"):
        pairs(tmp_path)
    with notes.reading_by(RULES["earlier"]):
        assert pairs(tmp_path) == [("q", "a")]


def test_a_workbook_beside_other_files_is_read_unless_it_is_a_copy_or_notes(pairs, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,answer\nq,a\n")
    save(tmp_path / "a.xlsx", Sheet1=[HEADER, ["q", "a"]])
    save(tmp_path / "budget.xlsx", Sheet1=[["Chips", 8]])
    assert pairs(tmp_path) == [("q", "a")] and not any(note.startswith(CORRECTED) for note in pairs.notes)
    said = capsys.readouterr().err
    assert "not reading a.xlsx, as a.csv" in said and "not reading budget.xlsx" in said
    save(tmp_path / "b.xlsx", Sheet1=[HEADER, ["q", "b"]])
    assert pairs(tmp_path) == [("q", "a"), ("q", "b")] and any(note.startswith(CORRECTED) for note in pairs.notes)


@pytest.mark.parametrize(
    ("rows", "expected", "warning"),
    [
        ('a\t"def f():\n\treturn 1"\n', [("a", "def f():\n\treturn 1")], ""),
        ('a\t"Prices:\ntea\t2\nno more"\n', [("a", "Prices:\ntea\t2\nno more")], "one cell of several lines"),
        ('a\t"""A""\ntea\t2"\n', [("a", '"A"\ntea\t2')], "one cell of several lines"),
    ],
)
def test_two_quotes_do_not_join_a_tsvs_rows_in_silence(pairs, tmp_path, rows, expected, warning):
    (tmp_path / "a.tsv").write_text("question\tanswer\n" + rows)
    assert pairs(tmp_path / "a.tsv") == expected
    assert warning in pairs.warnings and bool(warning) == bool(pairs.warnings)
    assert not any(note.startswith(CORRECTED) for note in pairs.notes)


def test_a_tsv_that_can_be_read_in_two_ways_stops_a_new_run(pairs, tmp_path):
    (path := tmp_path / "a.tsv").write_text('question\tanswer\na\t"One\nb\ttwo\nc\t3"\n')
    with pytest.raises(UserError, match="line 2.*two ways"):
        pairs(path)
    by_line = [("a", '"One'), ("b", "two"), ("c", '3"')]
    assert pairs(path, dataset_quoted_cells=False) == by_line
    assert pairs(path, dataset_quoted_cells=True) == [("a", "One\nb\ttwo\nc\t3")] and not pairs.warnings
    with notes.reading_by(RULES["earlier"]):
        assert pairs(path) == by_line and any(note.startswith(CORRECTED) for note in pairs.notes)
