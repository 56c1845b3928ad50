"""Records that say themselves what carries loss: labelled segments, and tokens."""

from collections.abc import Mapping
from typing import Any

from xlatune.data.formats.columns import Columns
from xlatune.data.formats.messages import cell_text
from xlatune.data.readers.reprs import stored
from xlatune.data.types import BadRecord, Text, Tokens

MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def segments(cell: Any) -> Text:
    parts = stored(cell, "segments")
    if not isinstance(parts, list) or not all(isinstance(p, Mapping) and {"text", "label"} <= p.keys() for p in parts):
        raise BadRecord("each of its segments needs a text and a label.")
    text, spans = "", []
    for part in parts:
        start, text = len(text), text + cell_text(part["text"], "a segment")
        spans += [(start, len(text))] if part["label"] else []
    return Text(text, spans, opens=False, closes=False)  # the format spells its own special tokens


def tokens(columns: Columns) -> Tokens | None:
    def numbers(name: str) -> list[int]:
        values = stored(columns.take(name), name)
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise BadRecord(f"{name} must be a list of whole numbers.")
        if name != "input_ids" and len(values) != len(ids):
            raise BadRecord(f"{name} has {len(values)} entries, and input_ids {len(ids)}.")
        return values

    ids = numbers("input_ids")
    if columns.among(["seq_lengths"]) or any(0 in numbers(name)[1:] for name in columns.among(["position_ids"])):
        raise BadRecord("it is already packed. Give one example a record; xlatune packs them.")
    masks = [numbers(name) for name in columns.among(MASKS)]
    for name in columns.among(["labels"]):
        labels = numbers(name)
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise BadRecord("labels must be input_ids, not shifted, with -100 where there is no loss.")
        masks.append([label != -100 for label in labels])
    real = next(map(numbers, columns.among(["attention_mask"])), [1] * len(ids))
    kept = [index for index in range(len(ids)) if real[index]]
    return Tokens([ids[at] for at in kept], [all(mask[at] for mask in masks) for at in kept]) if kept else None
