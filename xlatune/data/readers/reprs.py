"""Lists and mappings that a table holds as text: JSON, or the repr that pandas and Dataset.to_csv write."""

import ast
import itertools
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from xlatune.data.readers.json_values import parsed
from xlatune.data.readers.values import Repr, from_arrow
from xlatune.data.types import BadRecord

# numpy writes no comma between an array's items, so ast.literal_eval cannot take the whole.
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<call>(?:array|list|np\.\w+)\()"""
    r"""|(?P<gap>[\s,]+|dtype=(?:\w+|'[^']*'))|(?P<word>[-+\w.]+)|(?P<sign>.)""",
    re.S,
)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}
_PAIRS = {"[": "]", "{": "}", "(": ")"}


def stored(value: Any, what: str) -> Any:
    """The value itself, if it is no text. A repr comes from a table, so its nulls may be Arrow's."""
    try:
        return parsed(value, what)
    except BadRecord as refusal:
        try:
            return from_arrow(parsed(_as_json(value), what))
        except (ValueError, SyntaxError, IndexError):
            raise refusal from None


def marked(cell: str) -> str:
    """A table's cell. A list's repr may be what someone typed, but numpy's is what pandas made of a list."""
    if cell[:1] in ("[", "{"):
        tokens = [token for token in _TOKEN.finditer(cell) if token.lastgroup != "gap" or "," in token[0]]
        kinds = [token.lastgroup for token in tokens]
        if ("text", "text") in itertools.pairwise(kinds) or any(token[0] == "array(" for token in tokens):
            with suppress(BadRecord):
                return Repr.of(cell, stored(cell, "a cell"))
    return cell


def _as_json(source: str) -> str:
    pieces: list[str] = []
    open_signs: list[tuple[str, str]] = []  # what closes each, and what JSON has for that
    quotes, follows_a_value = set(), False
    for token in _TOKEN.finditer(source):
        kind, text = token.lastgroup, token[0]
        if kind == "gap":
            continue
        if text in ("]", "}", ")"):
            closer, piece = open_signs.pop()
            if closer != text:
                raise ValueError(text)
        elif text == ":":
            piece = text
        else:
            pieces += "," * follows_a_value
            if kind == "call":
                piece = ""
                open_signs.append((")", ""))
            elif text in _PAIRS:
                piece = text.replace("(", "[")
                open_signs.append((_PAIRS[text], _PAIRS[piece]))
            elif kind == "text":
                quotes.add(text[0])
                with warnings.catch_warnings(action="ignore"):  # about an unknown escape
                    piece = json.dumps(ast.literal_eval(text))
            else:
                piece = _WORDS.get(text) or re.sub(r"(?<=\d)\.(?!\d)", ".0", text)
        pieces.append(piece)
        follows_a_value = kind != "call" and text not in (*_PAIRS, ":")
    if quotes == {'"'} or source.lstrip()[:1] not in ("[", "{"):  # faulty JSON is not guessed at
        raise ValueError(source)
    return "".join(pieces)
