"""JSON and JSON Lines, streamed: an array of records, or records one after another however they are laid out."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from xlatune.data.notes import Rule
from xlatune.data.readers.json_values import DECODER, TOO_DEEP, check_depth
from xlatune.data.readers.opening import MAX_RECORD, DataFile, Expected, too_large
from xlatune.data.types import BadRecord, Item
from xlatune.errors import UserError

# Between records: also the marks left by joining files, and DOS's end of file.
_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_PARENTS = {"parent_id", "parent"}
_THREADS = {"conversation_id", "thread_id", "session_id", "chat_id", "message_tree_id"}
_PLAIN_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:')


def looks_like_json(file: DataFile) -> bool:
    start = file.head().replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # ASCII's part of any Unicode encoding
    return bool(re.match(rb'\s*(\[\s*)?\{\s*"', start))


class _Scanner:
    """Feeds json's decoder. ijson refuses NaN and a comma between records, respells 1e3, and names no line."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _read_more(self) -> bool:
        more = self._stream.read(max(2**20, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def upcoming(self) -> str:
        """The start of what follows the gap; empty at the end."""
        while True:
            self.advance(_GAP.match(self._text, self._at).end() - self._at)  # type: ignore[union-attr]
            if len(self._text) - self._at >= 64 or not self._read_more():
                return self._text[self._at : self._at + 64]

    def value(self) -> Item:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if end - self._at > MAX_RECORD:
                    raise too_large(self.place)
                item = Item(self.place, check_depth(value, self._text[self._at : end]), end - self._at)
                self.advance(item.size)
                return item
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._text) - self._at > MAX_RECORD:
                    raise too_large(self.place) from None
                if not (may_be_cut and self._read_more()):
                    where = f" on line {line}" if line != self._line else ""
                    raise UserError(
                        f"{self.place}: this record is not JSON ({error.msg.removesuffix(' at')}{where}). "
                        "Fix or remove it. JSON has double quotes, no comments and no comma before a closing bracket."
                    ) from None
            except RecursionError:
                raise UserError(f"{self.place}: {TOO_DEEP}") from None
            except BadRecord as problem:
                raise UserError(f"{self.place}: {problem}") from None


def read(file: DataFile, expected: Expected) -> Iterator[Item]:
    with file.text() as stream:
        scanner = _Scanner(stream, file.name)
        while upcoming := scanner.upcoming():
            if upcoming[0] != "[":
                yield from _unwrapped(scanner.value(), expected)
                continue
            place, elements = scanner.place, _elements(scanner)
            start = list(itertools.islice(elements, 2))  # the first may be a faulty turn
            if not any(expected.opens_a_conversation(element.record) for element in start):
                yield from itertools.chain(start, elements)
                continue
            turns = [*start, *elements]
            if _is_one_thread([turn.record for turn in turns]):
                remarks = () if _PLAIN_TURNS.match(upcoming) else (Rule.LIST_OF_TURNS,)
                if (size := sum(turn.size for turn in turns)) > MAX_RECORD:
                    raise too_large(place)
                yield Item(place, [turn.record for turn in turns], size, remarks)
            else:
                yield from turns


def _elements(scanner: _Scanner) -> Iterator[Item]:
    scanner.advance(1)
    while (upcoming := scanner.upcoming())[:1] != "]":
        if not upcoming:
            raise UserError(f"{scanner.place}: the file ends inside its list, so it was cut short. Copy it again.")
        yield scanner.value()
    scanner.advance(1)


def _is_one_thread(turns: list[Any]) -> bool:
    """A chat's export may list the turns of many conversations, or of a tree with branches."""
    turns = [turn for turn in turns if isinstance(turn, dict)]
    parents = [str(turn[key]) for turn in turns for key in _PARENTS & turn.keys()]
    threads = {(key, str(turn[key])) for turn in turns for key in _THREADS & turn.keys()}
    return len(set(parents)) == len(parents) and len(threads) == len(dict(threads))


def _unwrapped(item: Item, expected: Expected) -> Iterator[Item]:
    """Opens {"data": [records]}, and pandas' default of {"column": {"0": cell}}."""
    content: Any = item.record
    records = None
    if not (isinstance(content, dict) and content):
        yield item
        return
    if all(isinstance(cells, dict) and "0" in cells for cells in content.values()):
        rows = next(iter(content.values()))
        records = [{column: cells.get(row) for column, cells in content.items()} for row in rows]
    elif not expected.is_a_record(content):
        lists = {key: own for key, own in content.items() if isinstance(own, list) and own and isinstance(own[0], dict)}
        if any(expected.opens_a_conversation(value[0]) for value in lists.values()):
            lists = {}  # it is a record, with a conversation under a name of its own
        if len(lists) > 1:
            raise UserError(f"{item.place}: it holds several lists ({', '.join(lists)}). Save each as its own file.")
        records = next(iter(lists.values()), None)
        if outer := expected.inherited({key: value for key, value in content.items() if key not in lists}):
            records = records and [one | outer if isinstance(one, dict) else one for one in records]
    if records is None:
        yield item
    for number, record in enumerate(records or (), 1):
        yield Item(f"{item.place}, record {number}", record)
