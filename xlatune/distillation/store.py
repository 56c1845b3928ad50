"""The teacher's states of the data's answers, kept in the run's folder until the run has finished."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from upath import UPath

from xlatune.errors import RunError
from xlatune.utils import storage
from xlatune.utils.filenames import TEACHER_STATES

_OWN = re.compile(r"\.?[0-9a-f]{16}\.(bin|json)(\..*)?")


class _Place(NamedTuple):
    part: str
    dtype: str
    start: int
    size: int
    checksum: int


class StoredStates(Mapping[int, np.ndarray]):
    """By an example's key, so they serve any order of the data and any hardware.

    A part is a file of states in the compute type, and an index that is written after it.
    """

    def __init__(self, output: UPath, teacher: str, width: int) -> None:
        """`teacher` is its fingerprint."""
        self.folder, self._teacher, self._width = output / TEACHER_STATES, teacher, width
        self._places: dict[int, _Place] = {}
        self._read: set[str] = set()

    def refresh(self) -> None:
        """Take in the parts that any process has finished."""
        names = {path.name for path in storage.children(self.folder)}
        for name in sorted(name for name in names - self._read if name.endswith(".json")):
            with suppress(OSError, ValueError, KeyError, TypeError):
                index, part = json.loads((self.folder / name).read_bytes()), name.removesuffix(".json") + ".bin"
                if index["teacher"] == self._teacher and part in names:
                    self._places |= {key: _Place(part, index["dtype"], *rest) for key, *rest in index["examples"]}
                    self._read.add(name)

    def add(self, states: Mapping[int, np.ndarray], dtype: torch.dtype) -> None:
        """They were computed in that type, so it loses nothing."""
        if not states:
            return
        blocks = [
            torch.from_numpy(own).to(dtype).flatten().view(torch.uint8).numpy().tobytes() for own in states.values()
        ]
        starts = np.cumsum([0, *map(len, blocks)]).tolist()
        examples = [
            [key, at, len(own), xxhash.xxh3_64_intdigest(own)]
            for key, at, own in zip(states, starts, blocks, strict=False)
        ]
        index = json.dumps({"teacher": self._teacher, "dtype": str(dtype).removeprefix("torch."), "examples": examples})
        name = xxhash.xxh3_64_hexdigest(index.encode())
        with storage.writing_to(self.folder):
            storage.write(self.folder / f"{name}.bin", blocks)
            storage.replace(self.folder / f"{name}.json", index.encode())

    def __getitem__(self, key: int) -> np.ndarray:
        part, dtype, start, size, checksum = self._places[key]
        with storage.reading_from(self.folder):
            content = self.folder.fs.cat_file((self.folder / part).path, start=start, end=start + size)
        if xxhash.xxh3_64_intdigest(content) != checksum:
            storage.remove(self.folder / part)
            raise RunError(f"{self.folder / part} was damaged, and is removed. The same command computes it again.")
        return torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).view(-1, self._width).float().numpy()

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def remove(self, only_unused: bool = False) -> None:
        """Unused are those of another teacher, and what a killed run has half written."""
        kept = {*self._read, *(place.part for place in self._places.values())} if only_unused else set()
        with storage.writing_to(self.folder):
            for path in storage.children(self.folder):
                if _OWN.fullmatch(path.name) and path.name not in kept:
                    storage.remove(path)
            storage.remove_if_empty(self.folder)
