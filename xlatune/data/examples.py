"""A set of examples, as a table of stretches of one or more corpora. None is longer than a sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xlatune.data.cache import Corpus
from xlatune.data.images.budget import VisionConfig
from xlatune.data.types import DOCUMENT, Example

ENTRY = np.dtype([("corpus", np.int32), ("start", np.int64), ("length", np.int64), ("trained", np.int64)])


@dataclass(frozen=True)
class Examples:
    """A row is a group, which stays in one sequence. Here that is one example; an objective may have others."""

    corpora: Sequence[Corpus]
    table: np.ndarray  # of ENTRY

    @staticmethod
    def of(examples: Sequence[Example]) -> "Examples":
        rows = [(0, at, len(one.tokens), np.count_nonzero(one.loss_mask[1:])) for at, one in enumerate(examples)]
        return _Listed((), np.array(rows, ENTRY), examples)

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        corpora: list[Corpus] = []
        tables = [part.table.copy() for part in parts]
        for part, table in zip(parts, tables, strict=True):
            table["corpus"] += len(corpora)
            corpora += part.corpora
        return type(parts[0])(corpora, np.concatenate(tables))

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Example]:
        members = self.members()
        return map(members.__getitem__, range(len(members)))

    def where(self, chosen: np.ndarray) -> "Examples":
        return replace(self, table=self.table[chosen])

    def members(self) -> "Examples":
        """With a row for each example. Every group has as many."""
        return self

    def member_lengths(self) -> np.ndarray:
        """[groups, members]"""
        return self.members().table["length"].reshape(len(self), -1 if len(self) else 1)

    def records(self) -> np.ndarray:
        """For each example, the number in its corpus of the record in which it begins."""
        found = np.zeros(len(self), np.int64)
        for number, corpus in enumerate(self.corpora):
            own = self.table["corpus"] == number
            found[own] = corpus.number_at(self.table["start"][own])
        return found

    def of_records(self, name: str) -> np.ndarray:
        """For each example, that record's entry in one of the corpus's arrays."""
        return self._by_record([getattr(corpus, name) for corpus in self.corpora])

    def record_keys(self) -> np.ndarray:
        """Each one's source and its row there, as one number."""
        return self.table["corpus"].astype(np.int64) << 40 | self.of_records("rows")

    def of_values(self, name: str) -> np.ndarray:
        return self._by_record([corpus.values[name] for corpus in self.corpora])

    def _by_record(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays)[np.cumsum([0, *map(len, arrays)])[self.table["corpus"]] + self.records()]

    def with_loss(self) -> "Examples":
        return self.where(self.table["trained"] > 0)

    def __getitem__(self, index: int) -> Example:
        number, start, length, *_ = self.table[index].item()
        corpus, own = self.corpora[number], slice(start, start + length)
        mask, record = corpus.loss_mask[own].copy(), corpus.number_at(start)
        mask[0] = False
        arrays = {name: array[own] for name, array in corpus.arrays.items()}
        values = {name: array[record].tolist() for name, array in corpus.values.items()}
        images = corpus.images.within(start, length) if corpus.images else ()
        return Example(corpus.tokens[own], mask, arrays, values, images, (corpus.name, int(corpus.rows[record])))

    @property
    def vision_config(self) -> VisionConfig | None:
        """The model's, if their corpora have images."""
        return next((corpus.images.vision_config for corpus in self.corpora if corpus.images), None)

    def over_images(self, column: str | None) -> np.ndarray:
        """For each example, the sum of a column of its images' table, or their count."""
        sums = np.zeros(len(self), np.int64)
        for number, images in enumerate(corpus.images for corpus in self.corpora):
            if images:
                own = self.table["corpus"] == number
                values = images.table[column] if column else np.ones(len(images.table), np.int64)
                sums[own] = images.summed(values, self.table["start"][own], self.table["length"][own])
        return sums


@dataclass(frozen=True)
class _Listed(Examples):
    listed: Sequence[Example]

    def __getitem__(self, index: int) -> Example:
        return self.listed[self.table["start"][index]]


@dataclass(frozen=True)
class Fitting:
    """What fitting a corpus to the sequence length did."""

    records: int
    longest: int
    cut: int
    cut_tokens: int
    dropped: int
    split: int
    untrained: int  # with no token that carries loss


def fit(corpus: Corpus, max_length: int, drop: bool = False, splits: bool = True) -> tuple[Examples, Fitting]:
    lengths = corpus.lengths
    long = lengths > max_length
    split = long & (corpus.kinds == DOCUMENT) & splits
    overlong = long & ~split
    # Pieces of a document overlap by one token, so that every token but its first is predicted once.
    stride = max_length - 1
    pieces = np.where(split, -((1 - lengths) // stride), np.where(overlong & drop, 0, 1))
    record = np.repeat(np.arange(len(lengths)), pieces)
    offset = (np.arange(len(record)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * stride
    table = np.zeros(len(record), ENTRY)
    table["start"] = (corpus.ends - lengths)[record] + offset
    table["length"] = np.minimum(lengths[record] - offset, max_length)
    if corpus.images:
        table["length"] = np.maximum(corpus.images.outside(table["start"] + table["length"]) - table["start"], 1)
    stretches = zip(table["start"].tolist(), table["length"].tolist(), strict=True)
    table["trained"] = [np.count_nonzero(corpus.loss_mask[start + 1 : start + length]) for start, length in stretches]
    cut = overlong & (not drop)
    fitting = Fitting(
        records=len(lengths),
        longest=int(lengths.max()),
        cut=int(cut.sum()),
        cut_tokens=int((lengths[record] - table["length"])[cut[record]].sum()),
        dropped=int((overlong & drop).sum()),
        split=int(split.sum()),
        untrained=int((table["trained"] == 0).sum()),
    )
    return Examples([corpus], table), fitting
