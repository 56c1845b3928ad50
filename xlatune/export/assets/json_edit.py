"""Change some keys of a JSON file, and keep the text of all the others. json.dumps would respell 1e-5."""

import json
import re
from collections.abc import Mapping
from typing import Any

_KEY = re.compile(r'(\s*)("(?:[^"\\]|\\.)*")\s*:\s*')
_COMMA = re.compile(r"\s*,")
_DECODER = json.JSONDecoder()


def read(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def edited(content: bytes | None, wanted: Mapping[str, Any]) -> bytes:
    """A file that holds `wanted`. It is `content` itself if that does."""
    if content is None:
        return (_text(wanted, "\n") + "\n").encode()
    return _object(content.decode(), wanted).encode()


def updated(content: bytes | None, changes: Mapping[str, Any]) -> bytes:
    return edited(content, json.loads(content or b"{}") | dict(changes))


def _object(text: str, wanted: Mapping[str, Any]) -> str:
    start = end = at = text.index("{") + 1
    members, space = {}, ""
    while match := _KEY.match(text, at):
        space, key = match[1], json.loads(match[2])
        value, end = _DECODER.raw_decode(text, match.end())
        if key in wanted:
            own = text[match.end() : end]
            if value != wanted[key]:
                is_nested = value and isinstance(value, dict) and isinstance(wanted[key], dict)
                own = _object(own, wanted[key]) if is_nested else _text(wanted[key], space)
            members[key] = match[0] + own
        at = comma.end() if (comma := _COMMA.match(text, end)) else end
    added = (f"{space}{_text(key, '')}: {_text(wanted[key], space)}" for key in wanted if key not in members)
    return text[:start] + ",".join([*members.values(), *added]) + text[end:]


def _text(value: Any, space: str) -> str:
    """`space` is what stands before the value's key."""
    return json.dumps(value, indent=2 if "\n" in space else None, ensure_ascii=False).replace("\n", space)
