"""Mappings among a layer's arguments, in which one layer leaves tensors for later ones, as Gemma's shared keys.

A layer is run twice, so it gets a copy of each. What it finds there are its inputs, and what it leaves are outputs.
The scan gives no such outputs, so it runs no layer whose entries are read, but it does run those that read them.
"""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Opened(NamedTuple):
    """A mapping that pytree would not look into."""

    shared: Any
    entries: dict[Any, Any]


def among(arguments: Arguments) -> list[MutableMapping[Any, Any]]:
    return [value for value in (*arguments[0], *arguments[1].values()) if isinstance(value, MutableMapping)]


def opened(arguments: Arguments) -> Arguments:
    def open_one(value: Any) -> Any:
        is_closed = isinstance(value, MutableMapping) and not isinstance(value, dict)
        return _Opened(copy.copy(value), dict(value)) if is_closed else value

    return _each(open_one, arguments)


def closed(arguments: Arguments) -> Arguments:
    def close_one(value: Any) -> Any:
        if not isinstance(value, _Opened):
            return value
        shared = copy.copy(value.shared)
        shared.update(value.entries)
        return shared

    return _each(close_one, arguments)


def watching(arguments: Arguments) -> Callable[[], list[dict[Any, Any]]]:
    """Returns a function that tells what has since been stored in each shared KV."""
    pairs = [(shared, dict(shared)) for shared in among(arguments)]
    return lambda: [{key: new for key, new in shared.items() if new is not old.get(key)} for shared, old in pairs]


def _each(change: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    return tuple(map(change, arguments[0])), {name: change(value) for name, value in arguments[1].items()}
