"""A source's examples: made once, then kept on disk and memory-mapped."""

import itertools
import json
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import numpy as np
import xxhash
from upath import UPath

from xlatune.data.images import store
from xlatune.data.images.budget import VisionConfig
from xlatune.data.notes import Kind, Notes, Remark, add_note
from xlatune.data.tokenize import Tokenized
from xlatune.data.types import Item
from xlatune.errors import UserError
from xlatune.utils import storage
from xlatune.utils.console import can_redraw, progress, say
from xlatune.utils.flock import flocked
from xlatune.utils.paths import cache_folder

_CONTENT = {"tokens": np.int32, "loss_mask": np.bool_, "lengths": np.int64, "kinds": np.int8}
# These say where each example came from. They are no part of the digest, and so of no run's identity.
_ORIGINS = {"rows": np.int64, "openings": np.uint64, "prompts": np.uint64}
_RECORDS = {"records": np.uint8, "record_sizes": np.int64}  # if the examples keep them. No part of it either
_NAMED = 3  # of the longest examples of each kind


class Long(NamedTuple):
    tokens: int
    kind: int
    place: str


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: np.ndarray  # of all examples, end to end
    loss_mask: np.ndarray
    lengths: np.ndarray  # of each example
    kinds: np.ndarray
    rows: np.ndarray  # each one's record, by its number in the source
    openings: np.ndarray  # each one's PromptKeys
    prompts: np.ndarray
    digest: str
    notes: Notes
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # by token
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # by example
    images: store.Store | None = None
    longest: Sequence[Long] = ()
    records: Any = None
    record_sizes: Any = None
    originals: Any = None  # a `data.originals.Originals`

    @cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @cached_property
    def _record_ends(self) -> np.ndarray:
        return np.cumsum(self.record_sizes)

    def record(self, number: int) -> Any:
        """A new copy of the record that this example keeps."""
        end = self._record_ends[number]
        return pickle.loads(self.records[end - self.record_sizes[number] : end])

    def number_at(self, positions: Any) -> Any:
        """Of the example that holds each token."""
        return np.searchsorted(self.ends, positions, "right")


class Chunk(NamedTuple):
    """The examples of some records, as they are stored. An objective's own columns are named arrays/… and values/…."""

    columns: dict[str, np.ndarray]
    notes: Notes
    images: list[store.Found]
    longest: list[Long]
    rows: int  # that were read, whatever became of them

    @classmethod
    def of(
        cls, examples: Sequence[Tokenized], notes: Notes, items: Sequence[Item], types: Mapping[str, type]
    ) -> "Chunk":
        columns: dict[str, list[Any]] = {name: [] for name in _CONTENT | _ORIGINS}
        for one in examples:
            own = [one.tokens, one.loss_mask, [len(one.tokens)], [one.kind], [one.item], *([key] for key in one.keys)]
            added: dict[str, Any] = {f"arrays/{name}": array for name, array in one.arrays.items()}
            added |= {f"values/{name}": [value] for name, value in one.values.items()}
            if one.record:
                added |= {"records": np.frombuffer(one.record, np.uint8), "record_sizes": [len(one.record)]}
            if added:
                one.check(items[one.item].place)
            for name, part in (dict(zip(_CONTENT | _ORIGINS, own, strict=True)) | added).items():
                columns.setdefault(name, []).append(part)
        known = _CONTENT | _ORIGINS | _RECORDS
        kinds = {k: known.get(k) or types.get(k.partition("/")[2], np.float32) for k in columns}
        joined = {name: _joined(parts, kinds[name]) for name, parts in columns.items()}
        starts = itertools.accumulate(joined["lengths"].tolist(), initial=0)
        pairs = zip(examples, starts, strict=False)
        found = [image._replace(start=at + image.start) for one, at in pairs for image in one.found]
        longest = _longest(Long(len(one.tokens), one.kind, items[one.item].place) for one in examples)
        return cls(joined, notes, found, longest, len(items))


def _joined(parts: list[Any], kind: type) -> np.ndarray:
    return np.concatenate([np.asarray(part, kind) for part in parts or [[]]])


class Origin(NamedTuple):
    name: str
    folders: str  # where the relative paths of images start
    vision_config: VisionConfig | None
    originals: Any = None


Chunks = Callable[[], Generator[Chunk, None, None]]


def corpora(origin: Origin, chunks: Chunks, key: str | None, first_tokens: int | None) -> Generator[Corpus, None, None]:
    """A source that has a `key` is one stage, and is cached.

    A stream is read only as its stages are asked for: `first_tokens`, as many again, then twice as many each time.
    """
    home = cache_folder("tokens")
    try:
        home.mkdir(parents=True, exist_ok=True)
        if key:
            yield _cached(home / xxhash.xxh3_128_hexdigest(key.encode()), origin, chunks)
            return
        with closing(chunks()) as made:
            for stage in itertools.count():
                tokens = first_tokens and first_tokens << max(0, stage - 1)
                with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as name:  # its maps outlive it
                    corpus = _write(Path(name), origin, made, tokens, may_be_empty=stage > 0)
                if corpus is None:
                    return
                yield corpus
    except OSError as error:
        raise UserError(
            f"Cannot tokenise {origin.name} into {home}: {error.strerror or error}. "
            "Free space there, or set XLATUNE_CACHE."
        ) from None


def _cached(folder: Path, origin: Origin, chunks: Chunks) -> Corpus:
    """One process of a host works while the others wait. With no locks each works, and the first to end is kept."""
    with flocked(folder.with_suffix(".lock")) as is_alone:
        is_there = folder.exists()
        if corpus := _open(folder, origin):
            return corpus
        for stale in [folder] * is_there + [*folder.parent.glob(f"{folder.name}-*")] * is_alone:
            shutil.rmtree(stale, ignore_errors=True)
        with (
            tempfile.TemporaryDirectory(
                dir=folder.parent, prefix=f"{folder.name}-", ignore_cleanup_errors=True
            ) as draft,
            closing(chunks()) as made,
        ):
            corpus = _write(Path(draft, "corpus"), origin, made)
            with suppress(OSError):  # another process was first
                Path(draft, "corpus").rename(folder)
    assert corpus
    return corpus


def _write(
    folder: Path, origin: Origin, chunks: Iterator[Chunk], enough_tokens: int | None = None, may_be_empty: bool = False
) -> Corpus | None:
    folder.mkdir(exist_ok=True)
    notes: Notes = {}
    longest: list[Long] = []
    files: dict[str, IO[bytes]] = {}
    types: dict[str, str] = {}
    name, told, examples, tokens, rows = origin.name, time.monotonic(), 0, 0, 0
    with ExitStack() as stack:
        bar = stack.enter_context(progress(f"Tokenising {name}", None, unit=" examples"))
        images = store.Writer(folder, stack)
        for columns, remarks, found, long, read in chunks:
            columns["rows"] += rows
            rows, longest = rows + read, _longest([*longest, *long])
            images.add(found, tokens)
            for key, column in columns.items():
                if key not in files:
                    files[key], types[key] = stack.enter_context(_path(folder, key).open("wb")), column.dtype.name
                files[key].write(column.data)
            for remark, (count, place) in remarks.items():
                add_note(notes, place, remark, count)
            examples, tokens = examples + len(columns["lengths"]), tokens + len(columns["tokens"])
            bar.update(len(columns["lengths"]))
            if not can_redraw() and time.monotonic() - told > 30:
                told = time.monotonic()
                say(f"Tokenising {name}: {examples:,} examples so far.")
            if enough_tokens and tokens >= enough_tokens:
                say(f"{name}: read {examples:,} examples from the stream.")
                break
    if not tokens and may_be_empty:
        return None
    if not tokens:
        why = "".join(f" {place}: {remark.text}." for remark, (_, place) in notes.items() if remark.is_shown)
        raise UserError(f"{name} holds no example to learn from.{why}")
    done = {"types": types, "checks": _checks(folder, origin, types), "notes": list(notes.items()), "longest": longest}
    corpus = _mapped(folder, origin, done)
    for own, count in ((corpus.arrays, tokens), (corpus.values, examples)):
        if partial := [key for key in own if len(own[key]) != count]:
            raise UserError(f"Only some examples of {name} have {partial[0]}. The encoder must give it to all.")
    (folder / "done.json").write_text(json.dumps(done))
    return corpus


def _open(folder: Path, origin: Origin) -> Corpus | None:
    try:
        done = json.loads((folder / "done.json").read_text())
        if done["checks"] != _checks(folder, origin, done["types"]):
            return None
    except (FileNotFoundError, ValueError, KeyError):
        return None
    return None if store.is_stale(folder) else _mapped(folder, origin, done)


def _path(folder: Path, column: str) -> Path:
    return folder / quote(column, safe="")


def _checks(folder: Path, origin: Origin, columns: Iterable[str]) -> dict[str, str | None]:
    def digest(names: Iterable[str]) -> str:
        found = xxhash.xxh3_128()
        for block in (block for name in names for block in storage.blocks(UPath(_path(folder, name)))):
            found.update(block)
        return found.hexdigest()

    content = [*_CONTENT, *sorted(name for name in columns if "/" in name), store.TABLE]
    images = store.context_of(folder, origin.vision_config, origin.folders)
    origins = [*_ORIGINS, *(name for name in _RECORDS if name in columns)]
    return {"digest": digest(content), "origins": digest(origins), "images": images}


def _mapped(folder: Path, origin: Origin, done: dict[str, Any]) -> Corpus:
    parts: dict[str, Any] = {"arrays": {}, "values": {}}
    for key, dtype in done["types"].items():
        kind, slash, name = key.partition("/")
        array = np.asarray(np.memmap(_path(folder, key), dtype, "r"))
        (parts[kind] if slash else parts)[name if slash else key] = array
    images = store.Store(folder, origin.vision_config) if origin.vision_config and done["checks"]["images"] else None
    notes = {Remark(Kind(kind), text): (count, place) for (kind, text), (count, place) in done["notes"]}
    longest = [Long(*entry) for entry in done["longest"]]
    parts["originals"] = origin.originals
    return Corpus(origin.name, digest=done["checks"]["digest"], notes=notes, images=images, longest=longest, **parts)


def _longest(examples: Iterable[Long]) -> list[Long]:
    ordered = sorted(dict.fromkeys(examples), key=lambda one: (one.kind, -one.tokens))
    return [one for _, own in itertools.groupby(ordered, lambda one: one.kind) for one in itertools.islice(own, _NAMED)]
