"""A run's data in figures, as run.json records it."""

from typing import Any

import numpy as np

from xlatune.data.build import Data
from xlatune.data.notes import Kind
from xlatune.data.packing import PackedSequences

_MOST_REMARKS = 12


def summary_of(data: Data) -> dict[str, Any]:
    return {
        "sequence_length": data.train.length,
        "train": _counts(data.train, range(len(data.train))),
        "eval": _counts(data.eval, range(len(data.eval))) if data.eval else None,
        "eval_sets": {name: _counts(data.eval, numbers) for name, numbers in data.eval_sets.items() if data.eval},
        "sources": _sources(data),
    } | ({"is_packed_by_step": True} if data.reading.task else {})


def _counts(sequences: PackedSequences, numbers: range) -> dict[str, int]:
    members = sequences.member_list[sequences.edges[numbers.start] : sequences.edges[numbers.stop]]
    table = sequences.examples.table[members]
    return {
        "examples": len(table),
        "sequences": len(numbers),
        "tokens": int(table["length"].sum()),
        "trained_tokens": int(table["trained"].sum()),
        "median_length": round(np.median(table["length"])),
        "longest": int(table["length"].max()),
    } | ({"images": images} if (images := int(sequences.examples.over_images(None)[members].sum())) else {})


def _sources(data: Data) -> list[dict[str, Any]]:
    """How each training source was read. A stream has a corpus for each stage, and a mixture may repeat one."""
    sources: dict[str, dict[str, Any]] = {}
    for corpus in {(corpus.name, corpus.digest): corpus for corpus in data.as_read.corpora}.values():
        source = sources.setdefault(corpus.name, {"name": corpus.name, "records": 0, "remarks": {}})
        source["records"] += len(corpus.lengths) // data.as_read.member_lengths().shape[1]
        shown = [remark for remark in corpus.notes if remark.kind == Kind.INFO]
        for remark in shown[:_MOST_REMARKS]:
            source["remarks"][remark.text] = source["remarks"].get(remark.text, 0) + corpus.notes[remark][0]
    return list(sources.values())
