"""Which files and records a folder, a glob and a split stand for. Each record's text is its file's name."""

import json
import zipfile

import datasets
import pytest

from tests.support.notes import CORRECTED, spelt
from xlatune import SFTConfig, UserError
from xlatune.data.formats.schema import Schema
from xlatune.data.sources.resolve import find_sources
from xlatune.utils.storage import locate


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))
    return folder


def read(data, train_dataset=None, **settings):
    """The texts that are trained on, and those that are evaluated."""
    settings = {"model_name_or_path": "unused", "output_dir": "unused", "dataset_name": data and str(data)} | settings
    train, evaluation = find_sources(config := SFTConfig(**settings), Schema(config), train_dataset, None)
    read.is_corrected = any(spelt(r).startswith(CORRECTED) for s in train for item in s.items() for r in item.remarks)
    return [[item.record["text"] for source in role for item in source.items()] for role in (train, evaluation)]


@pytest.mark.parametrize(
    ("trained", "evaluated", "neither"),
    [
        (["data.jsonl"], ["validation.jsonl"], []),
        (["a.jsonl", "b/c.jsonl"], ["dev/c.jsonl"], []),
        (["train.jsonl"], ["val.jsonl"], ["extra.jsonl"]),
        (["train-1.jsonl", "train2.jsonl"], ["test.jsonl"], ["validation.jsonl"]),
        (["staff_evaluation.jsonl"], ["holdout.jsonl"], []),
        (["training.jsonl"], ["testing.jsonl"], []),
        (["train_test_split/train.jsonl"], ["train_test_split/test.jsonl"], []),
        (["train_test.jsonl"], ["dev.jsonl"], []),
    ],
)
def test_evaluation_reads_the_held_out_files_alone(tmp_path, trained, evaluated, neither):
    folder = fill(tmp_path / "set", *trained, *evaluated, *neither)
    assert read(folder, eval_steps=1) == read(folder, eval_dataset_name=str(folder)) == [trained, evaluated]
    with zipfile.ZipFile(fill(tmp_path / "outer", "README.md") / "set.zip", "w") as archive:
        for name in trained + evaluated + neither:
            archive.write(folder / name, name)
    for name in ("outer", "outer/set.zip"):
        assert read(tmp_path / name, eval_steps=1) == [trained, evaluated]


@pytest.mark.parametrize("settings", [{}, {"dataset_streaming": True, "max_steps": 1}])
def test_a_folder_with_nothing_held_out_is_not_evaluated(tmp_path, settings):
    fill(tmp_path, "a.jsonl", "b.jsonl")
    for asking in ({"eval_steps": 1}, {"eval_dataset_name": str(tmp_path)}):
        with pytest.raises(UserError, match="no data for evaluation that is not trained on.*eval_fraction"):
            read(tmp_path, **asking, **settings)
    assert read(tmp_path, eval_steps=1, eval_fraction=0.5, **settings) == [["a.jsonl", "b.jsonl"], []]
    assert not read.is_corrected


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("fold1", ["fold1.jsonl", "fold_01/part2.jsonl"]),
        ("fold2", ["fold2-part1.jsonl"]),
        ("2024", ["2024.jsonl"]),
        ("訓練", ["訓練.jsonl"]),
        ("fold10+2024", ["fold10.jsonl", "2024.jsonl"]),
    ],
)
def test_a_split_is_known_by_its_whole_name(tmp_path, split, expected):
    fill(
        tmp_path, "fold1.jsonl", "fold_01/part2.jsonl", "fold2-part1.jsonl", "fold10.jsonl", "2024.jsonl", "訓練.jsonl"
    )
    assert read(tmp_path, dataset_train_split=split)[0] == expected
    assert read.is_corrected


@pytest.mark.parametrize("split", ["[:10%]", "[25%:]", "[-15%:]", "[3:7]", "[:-4]", "[:1_000]", "[:2]+train[-2:]"])
def test_slices_are_those_of_datasets(tmp_path, split):
    records, split = [{"text": str(number)} for number in range(30)], f"train{split}"
    (tmp_path / "train.json").write_text(json.dumps(records))
    bounds = datasets.ReadInstruction.from_spec(split).to_absolute({"train": 30})
    expected = [str(number) for bound in bounds for number in range(bound.from_, bound.to)]
    for name in (tmp_path, tmp_path / "train.json", tmp_path / "*.json"):
        assert read(name, dataset_train_split=split)[0] == expected and read.is_corrected
    for given in (records, {"train": records}):
        assert read(None, given, dataset_train_split=split)[0] == expected


def test_two_slices_of_one_file_and_faulty_slices(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": letter} for letter in "abcd"]))
    splits = {"dataset_train_split": "train[:75%]", "dataset_test_split": "train[75%:]", "eval_steps": 1}
    assert read(path, **splits) == read(tmp_path, **splits) == [list("abc"), ["d"]]
    for split, message in {
        "train[:1%]": "none of the 4",
        "train[:200%]": "not written",
        "train[1]": "not written",
    }.items():
        with pytest.raises(UserError, match=message):
            read(path, dataset_train_split=split)


def test_linked_folders_are_read_once_and_the_rest_is_named(tmp_path, capsys):
    folder, far = fill(tmp_path / "set", "a.jsonl", "sub/b.jsonl", "old.xls"), fill(tmp_path / "far", "c.jsonl")
    for name, target in {"linked": far, "again": folder / "sub", "sub/up": folder, "top": "/", "lost": "gone"}.items():
        (folder / name).symlink_to(target)
    assert read(folder)[0] == read(folder / "**/*.jsonl")[0] == ["a.jsonl", "c.jsonl", "sub/b.jsonl"]
    assert read.is_corrected
    said = capsys.readouterr().err
    assert "not reading old.xls" in said and "lost is a link to nothing" in said


def test_a_glob_that_takes_held_out_files_warns(tmp_path, capsys):
    assert len(read(fill(tmp_path, "train.jsonl", "test.jsonl") / "*.jsonl")[0]) == 2
    assert "also matches test.jsonl" in capsys.readouterr().err


RUN = json.dumps({"settings": {}, "fingerprints": {}, "model_files": ["extra.json"]})


@pytest.mark.parametrize("ending", ["", "/**/*.json*"])
@pytest.mark.parametrize("at_a_url", [False, True])
def test_runs_inside_the_data_folder_are_no_data(tmp_path, capsys, ending, at_a_url):
    folder = locate(f"memory://{tmp_path.name}") if at_a_url else tmp_path / "set"
    fill(folder, "a.jsonl", "mine/run.json", "out/metrics.jsonl", "old/metrics.jsonl", "new/tokenizer.json")
    fill(folder, "kept/model/config.json")
    (folder / "old/run.json").write_text(RUN)
    (folder / "new/.xlatune-files.json").write_text('{"files": {}}')
    (folder / "kept/checkpoint.json").write_text('{"format": "xlatune-checkpoint"}')
    output = folder / "out"
    if not at_a_url:
        (output := tmp_path / "link").symlink_to(folder / "out")
    assert read(f"{folder}{ending}", output_dir=str(output))[0] == ["a.jsonl", "mine/run.json"]
    assert "not reading kept/, new/, old/, out/" in capsys.readouterr().err
    assert not read.is_corrected


@pytest.mark.parametrize("ending", ["", "/*.json*"])
def test_the_data_folder_may_be_the_output_dir_or_lie_in_it(tmp_path, ending):
    folder = fill(tmp_path / "set", "a.jsonl", "samples.jsonl")
    assert read(f"{folder}{ending}", output_dir=str(tmp_path))[0] == ["a.jsonl", "samples.jsonl"]
    fill(folder, "metrics.jsonl", "tokenizer.json", "checkpoint-2/model/config.json", "extra.json")
    (folder / "run.json").write_text(RUN)
    for output in (folder, tmp_path / "another"):
        assert read(f"{folder}{ending}", output_dir=str(output))[0] == ["a.jsonl", "samples.jsonl"]
    (folder / ".xlatune-files.json").write_text('{"files": {"samples.jsonl": {}}}')
    assert read(f"{folder}{ending}", output_dir=str(folder))[0] == ["a.jsonl"]


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [
        (["train.txt"], ["test.txt"]),
        (["ptb.train.txt"], ["ptb.valid.txt"]),
        (["corpus.txt"], ["dev.txt"]),
        (["train/dev-setup.txt", "train/fares.txt"], ["test/train-times.txt"]),
        (["train_sft.jsonl"], ["test_gen.jsonl"]),
        (["questions.jsonl"], ["test_questions.jsonl"]),
    ],
)
def test_names_that_are_surely_splits(tmp_path, trained, evaluated):
    assert read(fill(tmp_path, *trained, *evaluated), eval_steps=1) == [trained, evaluated]


def test_a_tables_title_is_no_split_either(tmp_path):
    with pytest.raises(UserError, match="--dataset_train_split all"):
        read(fill(tmp_path, "train-times.jsonl", "fares.jsonl"))


def test_a_data_file_that_is_a_link_to_nothing_stops_the_run(tmp_path):
    (fill(tmp_path, "a.jsonl") / "b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match="b.jsonl"):
        read(tmp_path)
