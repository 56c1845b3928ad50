"""Plain text: a file is one document."""

from collections.abc import Iterator
from typing import IO

from xlatune.data.readers.opening import DataFile
from xlatune.data.types import Item, Text
from xlatune.errors import UserError

_PIECE = 2**18  # characters; a tokenizer takes a few hundred bytes for each


def read(file: DataFile) -> Iterator[Item]:
    with file.text() as stream:
        line, context, piece = 1, None, _next_piece(stream)
        while piece:
            following = _next_piece(stream)
            if following.strip():  # so that no run of whitespace, which would be one token, is split
                piece, following = piece + following[: -len(following.lstrip())], following.lstrip()
            if "\0" in piece:
                raise UserError(f"{file.name} holds NUL bytes, so it is not plain text. Save it as UTF-8 text.")
            text = Text((context or "") + piece, opens=context is None, closes=not following)
            yield Item(f"{file.name}, line {line}", text, len(piece))
            # Nothing predicts a piece's first token, so the next piece repeats this one's last line break.
            line, context, piece = line + piece.count("\n"), "\n", following


def _next_piece(stream: IO[str]) -> str:
    return stream.read(_PIECE) + stream.readline(_PIECE)
