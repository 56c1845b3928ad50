"""Parse JSON so that nothing is lost: a number keeps its spelling, and a repeated key is an error."""

import json
from collections.abc import Mapping
from typing import Any

from xlatune.data.types import BadRecord

MAX_DEPTH = 64  # a tool's schema inside a record reaches about 10
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, which no training data is. Flatten it."


class Number(float):
    """Prints as it was typed, so that an answer of 8.50 is not learned as 8.5."""

    typed: str

    def __str__(self) -> str:
        return self.typed


def _as_typed(typed: str) -> Number:
    number = Number(typed)
    number.typed = typed
    return number


def _whole_number(typed: str) -> int | Number:
    return int(typed) if len(typed) < 1000 else _as_typed(typed)  # Python refuses very long ones


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRecord(f"the key {next(key for key in mapping if keys.count(key) > 1)!r} stands twice. Keep one.")
    return mapping


DECODER = json.JSONDecoder(
    object_pairs_hook=_mapping, parse_float=_as_typed, parse_int=_whole_number, parse_constant=lambda _: None
)


def check_depth(value: Any, source: str) -> Any:
    if source.count("[") + source.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inside = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
            level = [child for children in inside for child in children if isinstance(child, dict | list)]
        if level:
            raise BadRecord(TOO_DEEP)
    return value


def parsed(value: Any, what: str) -> Any:
    """Tables, and several tools, store lists and mappings as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return check_depth(DECODER.decode(value), value)
    except json.JSONDecodeError as error:
        raise BadRecord(f"{what} is text that is not JSON ({error.msg}). Write it with json.dumps, not str.") from None
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None


def given(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """In lower case, and without the nulls that Arrow puts for the keys that only others have."""
    return {str(key).strip().lower(): value for key, value in mapping.items() if value is not None}


def first_of(mapping: Mapping[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)
