"""Examples laid out in sequences of one length."""

import copy
import json
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import xxhash

from xlatune.data.examples import Examples
from xlatune.data.images.shown import Budget
from xlatune.data.packing import pack, pack_groups, pack_with_images


class Stage(NamedTuple):
    sequences: int
    fingerprint: str


class PackedSequences:
    def __init__(
        self, examples: Examples, length: int, packed: bool, order: np.ndarray, groups: np.ndarray | None = None
    ) -> None:
        """`order` is the one in which examples are offered for packing, unless they go by `groups`."""
        self.length = length
        self.sets: dict[str, range] = {}  # the sequences of each named set, if it was made of some
        if packed:
            lengths, patches = examples.table["length"], examples.over_images("patches")
            if patches.any():
                sequences = pack_with_images(lengths, patches, length, order)
            else:
                sequences = pack(lengths, length, order) if groups is None else pack_groups(lengths, length, groups)
            members = np.fromiter(chain.from_iterable(sequences), np.int64, len(examples))
            self._lay_out(examples, members, np.cumsum([0, *map(len, sequences)]))
        else:
            self._lay_out(examples, np.arange(len(examples)), np.arange(len(examples) + 1))
        digest = xxhash.xxh3_128(" ".join(corpus.digest for corpus in examples.corpora).encode())
        for array in (examples.table, self.member_list, self.edges):
            digest.update(array.tobytes())
        self.stages = [Stage(len(self), digest.hexdigest())]

    @staticmethod
    def of_sets(sets: Mapping[str, "PackedSequences"]) -> "PackedSequences":
        """One after another, so that no sequence holds examples of two."""
        first, *others = sets.values()
        whole = copy.copy(first)
        for other in others:
            whole.extend(other)
        ends = accumulate(map(len, sets.values()))
        whole.sets = {name: range(end - len(part), end) for (name, part), end in zip(sets.items(), ends, strict=True)}
        prints = json.dumps({name: part.fingerprint for name, part in sets.items()}, sort_keys=True)
        whole.stages = [Stage(len(whole), xxhash.xxh3_128_hexdigest(prints.encode()))]
        return whole

    def extend(self, stage: "PackedSequences") -> None:
        """A stream's stages are packed and shuffled apart, so that reading on changes no earlier step."""
        count = len(self.examples)
        self._lay_out(
            Examples.joined([self.examples, stage.examples]),
            np.concatenate([self.member_list, stage.member_list + count]),
            np.concatenate([self.edges, stage.edges[1:] + count]),
        )
        self.stages = [*self.stages, *stage.stages]

    def _lay_out(self, examples: Examples, members: np.ndarray, edges: np.ndarray) -> None:
        self.examples, self.member_list, self.edges = examples, members, edges
        lengths = examples.side_lengths()
        self.tokens = self._per_sequence(lengths.sum(1))
        self.trained_tokens = self._per_sequence(examples.table["trained"])
        self.attended_pairs = self._per_sequence((lengths * (lengths + 1) // 2).sum(1))

    def _per_sequence(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self.member_list], self.edges[:-1])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def members(self, sequence: int) -> np.ndarray:
        return self.member_list[self.edges[sequence] : self.edges[sequence + 1]]

    def members_of(self, numbers: Iterable[int]) -> np.ndarray:
        """Those of these sequences. A negative number stands for an empty one."""
        return np.concatenate([np.empty(0, np.int64), *(self.members(number) for number in numbers if number >= 0)])

    def examples_in(self, numbers: Iterable[int]) -> Examples:
        return self.examples.where(self.members_of(numbers))

    @property
    def image_budget(self) -> Budget | None:
        if not (sight := self.examples.sight):
            return None
        most = int(self._per_sequence(self.examples.over_images("patches")).max())
        largest = max(int(corpus.images.table["patches"].max()) for corpus in self.examples.corpora if corpus.images)
        return Budget(most, min(most, largest), sight)

    @property
    def fullness(self) -> float:
        return float(self.tokens.sum() / (len(self) * self.length))

    @property
    def fingerprint(self) -> str:
        """Of the first stage, which is all that there is unless a stream was read on."""
        return self.stages[0].fingerprint
