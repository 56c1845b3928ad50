"""A record's `documents`, for a chat template that has a place for them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xlatune.data.notes import Note
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import as_meant
from xlatune.data.types import BadRecord, Chat

Render = Callable[[Chat], str]
_MARK = "zqdoc7vx"


def with_documents(chat: Chat, cell: Any, render: Render, note: Note) -> Chat | None:
    """None if the template would not show the text of each."""
    with suppress(BadRecord):
        cell = stored(cell, "documents") if isinstance(cell, str) and cell.startswith("[") else cell
    entries = cell if isinstance(cell, list) else [cell]
    documents = [{"text": entry} if isinstance(entry, str) else as_meant(entry, note) for entry in entries]
    if "documents" in chat.template_options or not all(isinstance(one, Mapping) and one for one in documents):
        return None
    # Templates differ in the keys that they read. A document's text is its longest value.
    forms = {(tuple(one), max(one, key=lambda key: len(str(one[key])))) for one in documents}
    for keys, longest in forms:
        if _MARK not in render(_given(chat, [dict.fromkeys(keys, "0") | {longest: _MARK}])):
            return None
    return _given(chat, documents)


def _given(chat: Chat, documents: list[Any]) -> Chat:
    return replace(chat, template_options=chat.template_options | {"documents": documents})
