"""Where records come from: files, folders, globs, URLs, the hub, or an object in memory."""

import glob
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash
from upath import UPath

from xlatune.checkpoint import storage
from xlatune.config import SFTConfig
from xlatune.console import say
from xlatune.data import readers
from xlatune.data.example import Item
from xlatune.data.readers.opening import DataFile, kind_of
from xlatune.data.replay import replayable
from xlatune.errors import UserError, did_you_mean, first_line

_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX|~\$|(readme|licen[cs]e)(\.|$)|(dataset_infos?|dataset_dict|state)\.json$|cache-\w+\.arrow$)",
    re.I,
)
_HELD_OUT = {"test", "validation", "valid", "val", "dev", "eval"}
_PROSE = (".txt", ".text", ".md")


@dataclass(frozen=True)
class Source:
    name: str
    fingerprint: str | None  # None for a stream, which cannot be known without reading it
    items: Callable[[], Iterator[Item]]
    paths: tuple[UPath, ...] = ()  # the files that it reads


def from_memory(name: str, data: Any, split: str) -> Source:
    if isinstance(data, Mapping):  # a DatasetDict
        if split not in data:
            raise UserError(f"The {name} has no split {split}; it has {', '.join(map(str, data))}. Pass one of them.")
        data = data[split]
    data = replayable(data)
    if hasattr(data, "iterrows"):  # a DataFrame, which would iterate over its column names
        data = json.loads(data.to_json(orient="records", double_precision=15))
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise UserError(f"The {name} must be a Dataset or a list of records. Give a file's name as dataset_name.")
    fingerprint = getattr(data, "_fingerprint", None)
    if isinstance(data, list | tuple):
        fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(data, default=_as_list).encode())
    elif getattr(data, "format", {}).get("type") == "custom":  # a transform may give other rows each time
        fingerprint = None
    return Source(name, fingerprint, lambda: (Item(f"{name}, row {row}", record) for row, record in enumerate(data, 1)))


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def from_name(name: str, split: str, config: SFTConfig) -> Source:
    path = storage.locate(name)
    with storage.reading_from(path):
        paths = _paths(name, path, split)
        if paths is None:
            return _from_hub(name, split, config)
        if config.dataset_config:
            raise UserError(f"dataset_config would have no effect: {name} is not on the hub.")
        files = [file for path in paths for file in _members(path, split, config.dataset_encoding)]
        if config.dataset_columns and not any(file.suffix in (".csv", ".tsv", ".tab", ".txt") for file in files):
            raise UserError(f"dataset_columns would have no effect: {name} is no table.")
        digest = xxhash.xxh3_128(" ".join(file.name for file in files).encode())
        for block in itertools.chain.from_iterable(map(storage.blocks, [] if config.dataset_streaming else paths)):
            digest.update(block)
    fingerprint = None if config.dataset_streaming else digest.hexdigest()
    return Source(
        name, fingerprint, lambda: (item for file in files for item in readers.read(file, config)), tuple(paths)
    )


def has_splits(name: str) -> bool:
    path = storage.locate(name)
    return not path.is_file() and not glob.has_magic(name)


def _paths(name: str, path: UPath, split: str) -> list[UPath] | None:
    """None if `name` can only be a hub id."""
    if path.is_file():
        return [path]
    if path.is_dir():
        inside = {found.path.removeprefix(path.path).lstrip("/"): found for found in path.rglob("*") if found.is_file()}
        return [inside[key] for key in _of_split(name, sorted(inside), split)]
    if glob.has_magic(name):
        found = [
            path.with_segments(match) if storage.is_local(path) else storage.locate(path.fs.unstrip_protocol(match))
            for match in sorted(path.fs.glob(path.path))
        ]
        if not (found := [match for match in found if match.is_file()]):
            raise UserError(f"No file matches {name}.")
        return found
    if kind_of(name) in (*readers.SUFFIXES, ".zip") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        beside = [child.name for child in storage.children(path.parent)]
        raise UserError(f"There is no file or folder {name}.{did_you_mean(path.name, beside)}")
    return None


def _members(path: UPath, split: str, encoding: str | None) -> list[DataFile]:
    if path.suffix.lower() != ".zip":
        return [DataFile(path, None, encoding)]
    with DataFile(path).explained(), path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
        names = sorted(archive.namelist())
    return [DataFile(path, member, encoding) for member in _of_split(str(path), names, split)]


def _of_split(folder: str, names: list[str], split: str) -> list[str]:
    """The files with the split as a word of their path. If none has it, those that name no other split."""
    data = [name for name in names if kind_of(name) in (*readers.SUFFIXES, ".zip") and not _NOT_DATA.search(name)]
    tables = [name for name in data if kind_of(name) not in _PROSE] or data  # notes lie beside many a data set
    words = {name: set(re.split(r"[^a-z]+", name.lower())) for name in tables}
    chosen = [name for name in tables if set(re.findall(r"[a-z]+", split.lower())) <= words[name]]
    if not chosen and split in ("train", "test"):
        others = _HELD_OUT if split == "train" else {"train"}
        chosen = [name for name in tables if not words[name] & others]
    if not chosen:
        raise UserError(
            f"{folder} has no data files for the split {split}. "
            "Name a file, or set dataset_train_split or dataset_test_split."
        )
    if unread := [name for name in data if name not in chosen]:
        say(
            f"{folder}: reading {len(chosen)} file(s) as {split}, and not {', '.join(unread[:5])}. "
            "A glob chooses otherwise."
        )
    return chosen


def _from_hub(name: str, split: str, config: SFTConfig) -> Source:
    import datasets

    try:
        data = datasets.load_dataset(name, config.dataset_config, split=split, streaming=config.dataset_streaming)
    except Exception as error:  # it raises errors of many kinds, its HTTP library's among them
        raise UserError(
            f"{name} is no file or folder here, and the hub did not give it: {first_line(error)}\n"
            "Check the name, dataset_config and the split; for a private set, set HF_TOKEN."
        ) from None
    return from_memory(name, data, split)
