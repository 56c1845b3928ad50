"""safetensors files as streams. The library writes only whole dictionaries, and reads only local files."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from upath import UPath

from xlatune.errors import UserError

T = TypeVar("T")
CODES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
CODES |= {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.uint8: "U8", torch.bool: "BOOL"}
CODES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}
DTYPES = {code: dtype for dtype, code in CODES.items()}


class Promise(NamedTuple):
    """A tensor that is made only when its bytes are due."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def promised(tensor: Tensor) -> Promise:
    return Promise(tuple(tensor.shape), tensor.dtype, lambda: tensor)


def serialise(tensors: Mapping[str, Promise]) -> Iterator[bytes | memoryview]:
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        if tensors[name].nbytes:
            yield tensors[name].make().to(tensors[name].dtype).contiguous().view(-1).view(torch.uint8).numpy().data


def in_files(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Groups of at most `limit` bytes, but for a single item that is larger. huggingface_hub reorders those."""
    group: list[T] = []
    size = 0
    for item in items:
        if group and size + size_of(item) > limit:
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    if group:
        yield group


class TensorFile:
    def __init__(self, path: UPath) -> None:
        self._path = path
        size = path.stat().st_size
        self._start = min(size, 8 + int.from_bytes(self._bytes(0, 8), "little"))
        try:
            self._header = json.loads(self._bytes(8, self._start))
            end = max(entry["data_offsets"][1] for key, entry in self._header.items() if key != "__metadata__")
        except (ValueError, KeyError):
            end = -1
        if self._start + end != size:
            raise UserError(f"{path} is damaged or cut short. Export from one of the run's checkpoints.")

    def _bytes(self, start: int, end: int) -> bytes:
        return self._path.fs.cat_file(self._path.path, start=start, end=end)

    def promises(self) -> dict[str, Promise]:
        entries = {key: entry for key, entry in self._header.items() if key != "__metadata__"}
        return {
            key: Promise(tuple(entry["shape"]), DTYPES[entry["dtype"]], partial(self.read, key))
            for key, entry in entries.items()
        }

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """The tensor, or only a range of its first dimension."""
        entry = self._header[key]
        dtype, shape = DTYPES[entry["dtype"]], list(entry["shape"])
        start = self._start + entry["data_offsets"][0]
        if rows is not None:
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape[0] = rows.stop - rows.start
        tensor = torch.empty(shape, dtype=dtype)
        target = tensor.view(-1).view(torch.uint8).numpy().data
        for at in range(0, len(target), 2**26):
            end = min(len(target), at + 2**26)
            target[at:end] = self._bytes(start + at, start + end)
        return tensor
