"""A source of records, and its slices."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from PIL.Image import Image
from upath import UPath

from xlatune.data.notes import Rule
from xlatune.data.readers.opening import DataFile
from xlatune.data.sources import splits
from xlatune.data.types import Item
from xlatune.errors import UserError


@dataclass(frozen=True)
class Source:
    name: str
    fingerprint: str | None  # None for a stream, which cannot be known without reading it
    items: Callable[[], Iterator[Item]]
    paths: tuple[UPath, ...] = ()  # the files that it reads
    files: tuple[DataFile, ...] = ()  # the same, down to an archive's members and a workbook's sheets
    eval_set: str | None = None  # the named evaluation set that it is part of

    def of_set(self, label: str | None) -> "Source":
        return replace(self, eval_set=label)


def first_share(source: Source, fraction: float) -> Source:
    """Rounded down, as the alignment handbook's dataset_mixer does."""
    if fraction == 1:
        return source

    def items() -> Iterator[Item]:
        count = sum(1 for _ in source.items())
        if count and not int(fraction * count):
            raise UserError(
                f"dataset_fractions takes {fraction:g} of the {count:,} record(s) of {source.name}, which is none. "
                "Raise it. A plain text file is one record."
            )
        remark = f"taken by dataset_fractions, as the first {fraction:g} of {count:,}"
        for item in itertools.islice(source.items(), int(fraction * count)):
            yield item._replace(remarks=(*item.remarks, remark))

    return replace(source, fingerprint=source.fingerprint and digest_of([source.fingerprint, fraction]), items=items)


def digest_of(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, default=_as_list).encode())


def _as_list(value: Any) -> Any:
    if isinstance(value, Image):
        pixels = xxhash.xxh3_128_hexdigest(value.tobytes())
        return [value.mode, value.size, value.getpalette(), repr(value.info), pixels]
    if isinstance(value, bytes):
        return ["bytes", xxhash.xxh3_128_hexdigest(value)]
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def of_one_set(parts: list[splits.Part]) -> list[splits.Part]:
    """Where there is only one set, the names of splits do not tell parts apart."""
    return list({(part.start, part.stop): part for part in parts}.values())


def joined_sources(parts: Sequence[tuple[splits.Part, Source]]) -> Source:
    first = parts[0][1]
    if len(parts) == 1 and not parts[0][0].is_sliced:
        return first

    def items() -> Iterator[Item]:
        for part, source in parts:
            for item in part.of(source.items, source.name):
                yield item._replace(remarks=(*item.remarks, Rule.SLICE))

    prints = [(part.start, part.stop, source.fingerprint) for part, source in parts]
    return replace(
        first,
        fingerprint=digest_of(prints) if all(source.fingerprint for _, source in parts) else None,
        items=items,
        paths=tuple(dict.fromkeys(path for _, source in parts for path in source.paths)),
        files=tuple(file for _, source in parts for file in source.files),
    )
