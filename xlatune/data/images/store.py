"""A corpus's images. Their files lie beside its tokens, each once, and are read only as a step needs them."""

import json
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from upath import UPath

from xlatune.data.images.budget import VisionConfig
from xlatune.data.images.loading import Loaded, stamp_of
from xlatune.data.types import ImageSpan

# `start` counts from the corpus's first token. All of it is part of the data's fingerprint.
_ENTRY = np.dtype([*((k, np.int64) for k in ("start", "length", "patches", "width", "height")), ("key", np.uint64)])
TABLE, _PLACES, _CONTENT, _STAMPS = "images", "image_places", "image_content", "image_stamps"


class Found(NamedTuple):
    """An image of a record that has just been tokenised."""

    start: int
    length: int
    patches: int
    loaded: Loaded


class Writer:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {k: stack.enter_context((folder / k).open("wb")) for k in (TABLE, _PLACES, _CONTENT, _STAMPS)}
        self._offsets: dict[int, int] = {}

    def add(self, images: Iterable[Found], tokens_before: int) -> None:
        files = self._files
        for start, length, patches, (content, key, size, stamps) in images:
            if key not in self._offsets:
                self._offsets[key] = files[_CONTENT].tell()
                files[_CONTENT].write(len(content).to_bytes(8, "little") + content)
            files[TABLE].write(np.array([(tokens_before + start, length, patches, *size, key)], _ENTRY).tobytes())
            files[_PLACES].write(np.int64(self._offsets[key]).tobytes())
            files[_STAMPS].write("".join(f"{json.dumps(stamp)}\n" for stamp in stamps).encode())


def context_of(folder: Path, vision_config: VisionConfig | None, origin: str) -> str | None:
    """What a corpus's images depend on beside its records. None if it has none.

    `origin` stands for where relative paths start.
    """
    if not (vision_config and (folder / TABLE).stat().st_size):
        return None
    sizes = [(folder / name).stat().st_size for name in (_PLACES, _CONTENT, _STAMPS)]
    parts = vision_config.processing.files, sizes, origin * bool(sizes[-1])
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def is_stale(folder: Path) -> bool:
    """Whether a file that an image was read from has changed or gone, or another now comes before it."""
    try:
        with (folder / _STAMPS).open() as lines:
            return any(list(stamp_of(UPath(stamp[0]))) != stamp for stamp in map(json.loads, lines))
    except (OSError, ValueError):
        return True


class Store:
    def __init__(self, folder: Path, vision_config: VisionConfig) -> None:
        self.vision_config, self.table = vision_config, np.fromfile(folder / TABLE, _ENTRY)
        self.starts, self._places = self.table["start"].copy(), np.fromfile(folder / _PLACES, np.int64)
        self._file = os.open(folder / _CONTENT, os.O_RDONLY)  # it outlives its name. Mapped, it would stay in memory
        weakref.finalize(self, os.close, self._file)

    def numbers(self, start: int, length: int) -> range:
        """Of the images that begin in a stretch of tokens."""
        return range(*np.searchsorted(self.starts, [start, start + length]))

    def within(self, start: int, length: int) -> list[ImageSpan]:
        shown = []
        for number in self.numbers(start, length):
            at, tokens, patches, width, height, _ = self.table[number].item()
            shown.append(ImageSpan(at - start, tokens, patches, width, height, partial(self._content, number)))
        return shown

    def _content(self, number: int) -> bytes:
        offset = int(self._places[number])
        return os.pread(self._file, int.from_bytes(os.pread(self._file, 8, offset), "little"), offset + 8)

    def summed(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`values`, one for each image, summed over each of these stretches."""
        sums = np.concatenate([[0], np.cumsum(values)])
        return sums[np.searchsorted(self.starts, starts + lengths)] - sums[np.searchsorted(self.starts, starts)]

    def outside(self, ends: np.ndarray) -> np.ndarray:
        """Each place, or the start of the image that a cut there would go through."""
        last = self.table[np.maximum(np.searchsorted(self.starts, ends) - 1, 0)]
        return np.where((last["start"] < ends) & (ends < last["start"] + last["length"]), last["start"], ends)
