"""The checkpoint format: the same for every backend, free of pickle and of the mesh.

docs/checkpoints.md describes it. A folder is a checkpoint once its index is there.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor
from upath import UPath

from xlatune.backends.contract import Shard
from xlatune.checkpoint.tensorfile import CODES, DTYPES, TensorFile, in_files, promised, serialise
from xlatune.distributed.mesh import Region
from xlatune.errors import UserError
from xlatune.utils import storage

VERSION = 1
INDEX = "checkpoint.json"
MODEL_FILES = "model"  # the folder of the config, the tokenizer and the like
FILE_BYTES = 2**30
Listing = dict[str, dict[str, Any]]  # "files" and "tensors", as they stand in the index


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


def write_shards(folder: UPath, group: str, process: int, shards: Iterable[Shard]) -> Listing:
    listing: Listing = {"files": {}, "tensors": {}}
    filled = (shard for shard in shards if shard.data.numel())
    for number, batch in enumerate(in_files(filled, lambda shard: shard.data.nbytes, FILE_BYTES)):
        file = f"{group}-{process:05}-{number:05}.safetensors"
        content = {}
        for shard in batch:
            start = [part.start for part in shard.region]
            key = shard.name if shard.data.shape == shard.shape else f"{shard.name}@{','.join(map(str, start))}"
            content[key] = promised(shard.data)
            about = {"group": group, "shape": shard.shape, "dtype": CODES[shard.data.dtype], "pieces": []}
            piece = {"file": file, "key": key, "start": start, "shape": list(shard.data.shape)}
            listing["tensors"].setdefault(shard.name, about)["pieces"].append(piece)
        listing["files"][file] = storage.write_verified(folder / file, serialise(content))
    return listing


def write_small_files(folder: UPath, of_model: Mapping[str, bytes], of_run: Mapping[str, bytes]) -> Listing:
    named = {f"{MODEL_FILES}/{name}": content for name, content in of_model.items()} | dict(of_run)
    return {"files": {name: storage.write_verified(folder / name, [own]) for name, own in named.items()}, "tensors": {}}


def write_index(folder: UPath, facts: dict[str, Any], listings: Iterable[Listing]) -> None:
    index: dict[str, Any] = {"format": "xlatune-checkpoint", "version": VERSION, **facts, "files": {}, "tensors": {}}
    for listing in listings:
        index["files"] |= listing["files"]
        for name, about in listing["tensors"].items():
            index["tensors"].setdefault(name, about | {"pieces": []})["pieces"] += about["pieces"]
    index = json.loads(json.dumps(index))
    storage.write_verified(folder / INDEX, [json.dumps(index | {"checksum": _checksum(index)}).encode()])


def _checksum(index: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(index, sort_keys=True, separators=(",", ":")).encode())


class Checkpoint(Mapping[str, "SavedTensor"]):
    def __init__(self, folder: UPath) -> None:
        self.folder = folder
        try:
            self.index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
            is_sound = self.index.pop("checksum") == _checksum(self.index)
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{folder} is not a whole checkpoint: it has no {INDEX}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            is_sound = False
        if not is_sound:
            raise Damaged(f"{folder} is damaged: {INDEX} fails its checksum.")
        if self.index["version"] > VERSION:
            raise UserError(f"{folder} has format version {self.index['version']}. Upgrade xlatune to open it.")
        if any(name.startswith("/") or ".." in name.split("/") for name in self.index["files"]):
            raise Damaged(f"{folder} is damaged: {INDEX} names a file outside it.")
        self._opened: dict[str, TensorFile] = {}

    @property
    def step(self) -> int:
        return self.index["step"]

    def fault(self, part: int = 0, parts: int = 1) -> str | None:
        """Read every `parts`-th file, and say what is wrong with the first that is not sound."""
        files = list(self.index["files"].items())[part::parts]
        problem = next(filter(None, (storage.fault(self.folder / name, expected) for name, expected in files)), None)
        return problem and f"{self.folder} is damaged: {problem}."

    def names(self, group: str) -> list[str]:
        return [name for name, about in self.index["tensors"].items() if about["group"] == group]

    def model_files(self) -> dict[str, bytes]:
        names = (name for name in self.index["files"] if name.startswith(f"{MODEL_FILES}/"))
        return {name.removeprefix(f"{MODEL_FILES}/"): (self.folder / name).read_bytes() for name in names}

    def file(self, name: str) -> TensorFile:
        if name not in self._opened:
            self._opened[name] = TensorFile(self.folder / name)
        return self._opened[name]

    def __getitem__(self, name: str) -> "SavedTensor":
        return SavedTensor(self, self.index["tensors"][name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.index["tensors"])

    def __len__(self) -> int:
        return len(self.index["tensors"])


class SavedTensor:
    """Any region of a tensor, put together from the pieces that overlap it."""

    def __init__(self, checkpoint: Checkpoint, about: dict[str, Any]) -> None:
        self._checkpoint, self._pieces = checkpoint, about["pieces"]
        self.shape: tuple[int, ...] = tuple(about["shape"])
        self.dtype = DTYPES[about["dtype"]]

    def whole(self) -> Tensor:
        return self[tuple(slice(0, size) for size in self.shape)]

    def __getitem__(self, region: Region) -> Tensor:
        result = torch.empty([part.stop - part.start for part in region], dtype=self.dtype)
        filled = 0
        for piece in self._pieces:
            shared = [
                (max(part.start, start), min(part.stop, start + size))
                for part, start, size in zip(region, piece["start"], piece["shape"], strict=True)
            ]
            if all(low < high for low, high in shared):
                inside = [slice(low - at, high - at) for (low, high), at in zip(shared, piece["start"], strict=True)]
                outside = [slice(low - at.start, end - at.start) for (low, end), at in zip(shared, region, strict=True)]
                data = self._checkpoint.file(piece["file"]).read(piece["key"], inside[0] if inside else None)
                data = data[(slice(None), *inside[1:])] if inside else data
                result[tuple(outside)] = data
                filled += data.numel()
        if filled != result.numel():
            raise Damaged(f"{self._checkpoint.folder} is damaged: its pieces do not cover {self._pieces[0]['key']}.")
        return result
