"""Open a data file whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, Protocol

import pyarrow
from upath import UPath

from xlatune.config import RunConfig
from xlatune.errors import UserError, first_line

IMAGE_SUFFIX = r"\.(?:png|jpe?g|gif|webp|bmp|tiff?)"
IMAGE_FILE = re.compile(rf"{IMAGE_SUFFIX}\Z", re.I)
MAX_RECORD = 2**24  # characters; a book of a thousand pages has an eighth of that
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# By content. fsspec and xopen trust the name, and fail on a .gz that a browser has already unpacked.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda raw: io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd")),
}


def kind_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix


def too_large(place: str) -> UserError:
    return UserError(f"{place}: a record may hold {MAX_RECORD:,} characters. Split this one, or close an open quote.")


@dataclass(frozen=True)
class DataFile:
    path: UPath
    member: str | None = None  # inside a zip archive
    encoding: str | None = None
    sheet: str | None = None  # of a workbook

    @property
    def name(self) -> str:
        file = f"{self.path}/{self.member}" if self.member else str(self.path)
        return file if self.sheet is None else f"{file}, sheet {self.sheet}"

    @property
    def folder(self) -> UPath:
        if self.member:
            return UPath(f"zip://{PurePosixPath('/', self.member).parent}", fo=str(self.path))
        return self.path.parent

    @property
    def suffix(self) -> str:
        return kind_of(self.member or self.path.name)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(self.path.open("rb"))
            if self.member:
                raw = stack.enter_context(stack.enter_context(zipfile.ZipFile(raw)).open(self.member))
            start = raw.read(8)
            raw.seek(0)
            unpack = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
            yield stack.enter_context(unpack(raw)) if unpack else raw

    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(4096)

    def _find_encoding(self) -> str:
        start = self.head()
        if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte order mark
            return marked
        if self.encoding:
            return self.encoding
        # With no mark, json takes Russian in UTF-16 for UTF-8, and charset-normalizer does so with colour codes.
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 50 + 4 * min(even, odd):  # the high bytes of spaces and punctuation
            return "utf-16-le" if odd > even else "utf-16-be"
        return "utf-8"

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Every line end reads as \\n."""
        encoding = self._find_encoding()
        with self.binary() as stream:
            yield io.TextIOWrapper(stream, encoding)

    def sample(self, size: int = 2**16) -> str:
        with self.text() as stream:
            return stream.read(size)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise UserError(
                f"{self.name}, line {self._undecodable_line()}: this is not {self._find_encoding().upper()} text. "
                "Save the file as UTF-8, or name its encoding with dataset_encoding "
                "(cp1252 for Excel's plain CSV in Western Europe)."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pyarrow.ArrowException) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(f"Cannot read {self.name}: {cause}. If damaged or cut short, copy it again.") from None

    def _undecodable_line(self) -> int:
        line = 1
        with self.binary() as stream:
            lenient = io.TextIOWrapper(stream, self._find_encoding(), errors="replace")
            while block := lenient.read(2**20):
                before, found, _ = block.partition("\ufffd")
                line += before.count("\n")
                if found:
                    break
        return line


class Expected(Protocol):
    """What a run looks for in its files. A reader knows no format, and asks this to find a header or the records."""

    config: RunConfig
    asked: list[str]  # the columns that the settings name
    example_columns: tuple[str, str]  # names for those of a table that has no header
    keeps_empty_rows: bool  # of a table: the output is matched to them by position
    is_for_prompts: bool  # the records are to be answered and written out again, and not learned

    def has_format(self, columns: Iterable[str], by_settings: bool = True) -> bool: ...

    def names_an_exchange(self, columns: Sequence[str]) -> bool: ...

    def suggested_flags(self, record: Mapping[str, object]) -> str: ...

    def opens_a_conversation(self, first: Any) -> bool: ...

    def is_a_record(self, content: Mapping[str, Any]) -> bool: ...

    def inherited(self, outer: Mapping[str, Any]) -> dict[str, Any]:
        """The cells that records get from the mapping in whose list they stand."""
