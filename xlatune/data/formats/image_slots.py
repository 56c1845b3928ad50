"""Which images a record has, and where each stands in its conversation."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.formats import media
from xlatune.data.formats.columns import IMAGES, OUTER_IMAGES, Columns, asked_for
from xlatune.data.notes import Note, Rule, applies, is_lenient, warning
from xlatune.data.readers.opening import IMAGE_FILE, IMAGE_SUFFIX
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import column_name
from xlatune.data.types import SLOT, BadRecord, Chat, Message

# Under which the APIs and Arrow hold an image, or another mapping that does.
SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "url", "path", "source", "inline_data", "inlinedata")
IN_PARTS, ATTACHED = "images", "attached"  # keys of a turn: one source for each slot, and those that have no place
AS_JSON = "as_json"  # and what a lenient run may make of a tool's result that has an image
# LLaVA's mark, and those that files prepared for one model carry.
_MARK = re.compile(
    r"(?:<\|vision_start\|>|<img>)?(?:<image>|<IMG_CONTEXT>|<start_of_image>|<\|image(?:_pad|_\d+)?\|>|\[IMG\])"
    r"(?:<\|vision_end\|>|</img>)?"
)
_WITH_LINE_END = re.compile(rf"{_MARK.pattern}\n?|\n{_MARK.pattern}\s*\Z")
_ON_ITS_OWN_LINE = re.compile(rf"\A\s*{_MARK.pattern}\n|\n{_MARK.pattern}\s*\Z")
_INLINE = re.compile(rf"<img>([^<>\n]+{IMAGE_SUFFIX})</img>\n?", re.I)  # as for Qwen-VL
TO_GO_WITHOUT = "To train on the text alone, set ignore_images=true."


def from_columns(columns: Columns, config: RunConfig, why_no_vision: str | None) -> list[Any] | None:
    """The images of a record's own columns. None if it has no such column, or if that is not shown."""
    asked = config.dataset_image_field
    free = [name for name in columns.all if name not in asked_for(config)]
    names = [column_name(asked)] if asked else [name for name in IMAGES if name in free]
    if not (names or why_no_vision):
        is_of_a_folder = IMAGE_FILE.search(str(columns.cells.get("file_name")))  # as in an image folder's metadata
        names = ["file_name"] if is_of_a_folder else columns.among([OUTER_IMAGES])
    if not (names or why_no_vision or is_lenient()):
        pictures = [name for name in columns.among(free) if media.is_the_questions_picture(name, columns.cells[name])]
        names = pictures if len(pictures) == 1 else []
    if not names or (asked and names[0] not in columns.all):  # in JSON, a record of text alone may lack it
        return None
    sources = [source for name in names for source in listed(columns.cells.get(name), name)]
    # For a lenient run, naming the text's columns is enough to go without what cannot be shown.
    is_out_of_reach = why_no_vision or (any(map(is_address, sources)) and not config.fetch_image_urls)
    if is_out_of_reach and asked_for(config) and not asked and not config.ignore_images and is_lenient():
        return None
    columns.used += names
    return sources


def listed(cell: Any, name: str) -> list[Any]:
    cell = stored(cell, name) if isinstance(cell, str) and re.match(r"""\[[]"'{]|\{["']""", cell) else cell
    if isinstance(cell, Mapping) and isinstance(cell.get("bytes"), list):  # a list that is stored by column
        cell = [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return [source for one in (cell if isinstance(cell, list) else [cell]) if (source := source_in(one)) is not None]


def placed(chat: Chat, column: list[Any] | None, config: RunConfig, why_no_vision: str | None, note: Note) -> Chat:
    """With a slot for each image in its turns' texts, and the images in the same order."""
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        _settle_result(message, config, why_no_vision, note)
    for message in () if why_no_vision and is_lenient() else messages:
        if message["role"] == "user" and IN_PARTS not in message:
            message[IN_PARTS] = _INLINE.findall(message["content"])
            message["content"] = _INLINE.sub(SLOT, message["content"])
    attached, parts = ([message.pop(key, []) for message in messages] for key in (ATTACHED, IN_PARTS))
    sources = [source for own in parts for source in own]
    if any(message["content"].count(SLOT) != len(own) for message, own in zip(messages, parts, strict=True)):
        raise BadRecord(f"its text holds {SLOT!a}, which is no character. Remove it.")
    asking = [message for message in messages if message["role"] != "assistant"]
    is_marked = _has_mark_at_an_edge(asking, why_no_vision)
    if config.ignore_images and (column or sources or any(attached) or (is_marked and not is_lenient())):
        note("its images are left out, as ignore_images is set")
        for message in messages:
            message["content"] = without_marks(message["content"].replace(SLOT, ""))
        return replace(chat, messages=messages)
    if why_no_vision and (column or sources):
        raise BadRecord(f"it has an image, and {why_no_vision}. {TO_GO_WITHOUT}")
    if any(attached) and why_no_vision:
        refuse_unshown(f"a turn has images, and {why_no_vision}", note)
    elif any(attached) and (sources or column):
        if any(source not in [*sources, *(column or ())] for own in attached for source in own):
            refuse_unshown("a turn has images of its own, beside others in parts or a column. Give all one way", note)
    elif any(attached):
        sources = [source for own in attached for source in own]
        for message, own in zip(messages, attached, strict=True):
            message["content"] = SLOT * len(own) + message["content"]
    marks = sum(len(_MARK.findall(message["content"])) for message in asking)
    if not (column or sources):
        if is_marked and not config.ignore_images and not any(attached):
            remedy = (
                f"and {why_no_vision}"
                if why_no_vision
                else "and it has no image. If a column holds one, set dataset_image_field"
            )
            refuse_unshown(f"its text has an image's mark, {remedy}", note)
        return replace(chat, messages=messages)
    if any(SLOT in message["content"] for message in messages if message["role"] == "assistant"):
        raise BadRecord("an answer has an image, and a model can only be shown one. Move it to a question.")
    if sources and marks not in (0, len(sources)):
        raise _mismatch(len(sources), marks, "image mark(s) in its text")
    if sources and marks:
        note("a mark in the text beside an image's own part is removed")
    for message in asking if marks else ():
        message["content"] = _WITH_LINE_END.sub("" if sources else SLOT, message["content"])
    if not (sources or marks):  # as in TRL
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise BadRecord("it has an image, and no user turn to show it in.")
        first["content"], marks = SLOT * len(column or ()) + first["content"], len(column or ())
    return replace(chat, messages=messages, images=_filled(sources or [None] * marks, column or []))


def refuse_unshown(cause: str, note: Note) -> None:
    if not is_lenient():
        raise BadRecord(f"{cause}. {TO_GO_WITHOUT}")
    note(warning(f"{cause}. It is read as when this run began"))


def _settle_result(message: Message, config: RunConfig, why_no_vision: str | None, note: Note) -> None:
    """For a run that began with a tool's image as JSON text. It keeps that where the image cannot be shown."""
    if (text := message.pop(AS_JSON, None)) is None:
        return
    is_out_of_reach = why_no_vision or (any(map(is_address, message[IN_PARTS])) and not config.fetch_image_urls)
    if is_out_of_reach or not applies(Rule.IMAGE_IN_RESULT, note):
        message["content"], message[IN_PARTS] = text, []


def has_inline_image(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_INLINE.search(cell)) and not is_lenient()


def without_marks(text: str) -> str:
    return _WITH_LINE_END.sub("", text)


def _filled(sources: Sequence[Any], column: Sequence[Any]) -> list[Any]:
    """Parts that bring their own images may be repeated in a column."""
    open_places, rest = sum(source is None for source in sources), iter(column)
    if open_places != len(column) and (open_places or len(column) != len(sources)):
        raise _mismatch(len(column), open_places, "image mark(s) or empty part(s) to put them in")
    for own, other in () if open_places else zip(sources, column, strict=False):
        names = {PurePath(one).name for one in (own, other) if isinstance(one, str) and IMAGE_FILE.search(one)}
        if len(names) > 1:
            raise BadRecord(f"a part has the image {own}, and its column has {other}. Make the two agree.")
    return [next(rest) if source is None else source for source in sources]


def _mismatch(images: int, places: int, what: str) -> BadRecord:
    return BadRecord(f"it has {images} image(s), and {places} {what}. Make the two agree.")


def _has_mark_at_an_edge(asking: Sequence[Message], why_no_vision: str | None) -> bool:
    """In the middle of a text, a mark may be only a word, as in SVG. To a model of text, one in a line may be too."""
    texts = [message["content"].strip() for message in asking]
    if why_no_vision:
        return any(map(_ON_ITS_OWN_LINE.search, texts))
    return any(found.start() == 0 or found.end() == len(text) for text in texts for found in _MARK.finditer(text))


def source_in(value: Any) -> Any:
    """A path, an address, bytes or a PIL image. None for a part that only says where a column's image goes."""
    if not isinstance(value, Mapping):
        return os.fspath(value) if isinstance(value, os.PathLike) else None if value in ("", b"") else value
    cells = {str(key).lower(): cell for key, cell in value.items()}
    return next((found for key in SOURCE_KEYS if (found := source_in(cells.get(key))) is not None), None)


def is_address(source: Any) -> bool:
    return isinstance(source, str) and bool(re.match(r"\s*(?!file:)\w{2,}://", source))
