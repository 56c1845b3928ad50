"""A run that began before version 0.5 keeps its records. What was misread is corrected, and says so."""

import json

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.data.test_folders import fill, read
from tests.data.test_formats import A, Q
from xlatune import DPOConfig
from xlatune.checkpoint.migrations import RULES
from xlatune.data.formats.preference import to_members
from xlatune.data.formats.schema import Schema
from xlatune.data.formats.sft import to_content
from xlatune.data.images.loading import decoded, load
from xlatune.data.notes import reading_by
from xlatune.data.sources.in_memory import from_memory
from xlatune.data.types import Text


def by_rules(convert):
    """The corrected result, version 0.4's, and whether the first is noted as a correction."""
    notes = []
    with reading_by(RULES["earlier"]):
        corrected = convert(notes.append)
    with reading_by(RULES["uncorrected"]):
        return corrected, convert(lambda _: None), not RULES["uncorrected"].waived.isdisjoint(notes)


def test_a_repr_of_turns(config):
    record = {"prompt": repr([Q]), "completion": repr([A])}
    corrected, before, is_noted = by_rules(lambda note: to_content(record, config(), note))
    whole = record["prompt"] + record["completion"]
    assert (corrected.messages, before.text, is_noted) == ([Q, A], whole, True) and isinstance(before, Text)
    record = {"prompt": json.dumps([Q]), "completion": json.dumps([A])}
    assert by_rules(lambda note: to_content(record, config(), note)) == (corrected, corrected, False)


@pytest.mark.parametrize(
    ("column", "names", "wanted"),
    [
        ("label", ["good", "bad"], (False, True, True)),
        ("label", ["bad", "good"], (True, True, False)),
        ("label", ["a", "b"], (True, True, False)),
        ("thumbs_down", ["no", "yes"], (True, True, False)),
    ],
)
def test_labels(column, names, wanted):
    data = datasets.Dataset.from_list([{"messages": [Q, A], column: 1}])
    config = DPOConfig("unused", loss_type="kto", dataset_label_field=column)
    data = data.cast_column(column, datasets.ClassLabel(names=names))
    (item,) = from_memory("data", data, "train", Schema(config)).items()
    assert by_rules(lambda note: to_members(item.record, config, note)[0][1]) == wanted


def test_an_image_in_a_tools_result(config):
    parts = [{"type": "image", "image": "a.png"}]
    record = {"messages": [Q, A, {"role": "tool", "content": parts}, A]}
    corrected, before, is_noted = by_rules(lambda note: to_content(record, config(), note, None))
    assert (corrected.images, before.messages[2]["content"], is_noted) == (["a.png"], json.dumps(parts), True)
    assert by_rules(lambda note: to_content(record, config(), note, "it is blind")) == (before, before, False)


def test_a_picture_in_a_column_of_another_name_stays_unshown(config):
    record = {"messages": [Q, A], "photo": "a.png"}
    corrected, before, is_noted = by_rules(lambda note: to_content(record, config(), note, None))
    assert not (corrected.images or before.images or is_noted)


@pytest.mark.parametrize(("value", "wanted"), [(0.5, (127, 0, True)), (90.0, (90, 90, False))])
def test_a_float_image(value, wanted):
    image = Image.fromarray(np.full((2, 2), value, np.float32))
    assert by_rules(lambda note: decoded(load(image, None, False, note).content).getpixel((0, 0))[0]) == wanted


def test_a_folders_choice_of_files(tmp_path):
    with reading_by(RULES["earlier"]):
        assert read(fill(tmp_path, "train-times.txt", "fares.txt"))[0] == ["train-times.txt"]
