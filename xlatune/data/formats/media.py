"""Whether a column of any name holds a picture, a sound or a film."""

import re
from collections.abc import Mapping
from typing import Any

from xlatune.config.filters import number_in
from xlatune.data.formats.labels import truth_of

PICTURE, SOUND_OR_FILM = "a picture", "a sound or a film"
_PICTURES = "(?:image|img|picture|pic|photo|screenshot|figure|diagram)s?"
_FORM = r"(?:_?(?:\d+|urls?|paths?|files?|bytes|data|base64))?"
_NAMES = {
    PICTURE: re.compile(rf"(^|_)({_PICTURES}|pixel_values?){_FORM}$"),
    SOUND_OR_FILM: re.compile(rf"(^|_)(audio|video)s?{_FORM}$"),
}
_TEXTS = {
    PICTURE: re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|gif|webp|bmp|tiff?|p[bgp]m)\Z", re.I),
    SOUND_OR_FILM: re.compile(r"data:(audio|video)/|[^\n]{1,300}\.(wav|mp3|flac|mp4)\Z", re.I),
}
# Not such as output_image or thumbnail, which the question need not be about.
_OF_THE_QUESTION = re.compile(
    rf"((input|query|question|decoded)_)?{_PICTURES}{_FORM}|jpe?g|png|webp|(image_|img_)?(file(_?name|_?path)?|path)"
)
_DECORATION = re.compile("avatar|favicon|profile_?(pic|image|photo)", re.I)  # of the user who asked, or of a site
_PICTURE_FILE = re.compile(rb"\xff\xd8|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*", re.S)


def _first(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) else cell


def kind_in(name: str, cell: Any, by_suffix: bool = True) -> str | None:
    """By its name or by its content. Without `by_suffix`, a file's name under a name such as `url` is none."""
    cell = _first(cell)
    if _DECORATION.search(name) or (isinstance(cell, str) and not (by_suffix or _by_name(name))):
        return None
    if isinstance(cell, int | float | None) or (isinstance(cell, str) and says_nothing(cell)):
        return None
    if kind := _by_content(cell) or _by_name(name):
        return kind
    inner = (kind_in(str(key), part, by_suffix) for key, part in cell.items()) if isinstance(cell, Mapping) else ()
    return next(filter(None, inner), None)


def _by_name(name: str) -> str | None:
    return next((kind for kind, names in _NAMES.items() if names.search(name)), None)


def says_nothing(text: str) -> bool:
    """As a CSV writes a gap, a count or has_image."""
    return text.strip() in ("", "[]", "{}") or truth_of(text) is not None or number_in(text) is not None


def _by_content(cell: Any) -> str | None:
    if isinstance(cell, str):
        return next((kind for kind, texts in _TEXTS.items() if texts.match(cell)), None)
    if isinstance(cell, bytes):
        return PICTURE if _PICTURE_FILE.match(cell) else SOUND_OR_FILM if cell.startswith(b"RIFF") else None
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "sampling_rate"}:
        return SOUND_OR_FILM if "sampling_rate" in cell else _by_content(cell["bytes"] or cell.get("path"))
    module = type(cell).__module__
    if module.startswith("PIL."):
        return PICTURE
    return SOUND_OR_FILM if module.startswith(("torchcodec.", "datasets.features.")) else None


def is_the_questions_picture(name: str, cell: Any) -> bool:
    return bool(_OF_THE_QUESTION.fullmatch(name)) and _by_content(_first(cell)) == PICTURE


def may_name_the_shown(name: str, cell: Any) -> bool:
    """Beside an image, many sets say where it came from."""
    cell = _first(cell)
    if isinstance(cell, Mapping):
        return all(may_name_the_shown(str(key), part) for key, part in cell.items() if kind_in(str(key), part))
    return isinstance(cell, str) and not cell.startswith("data:") and not name[-1:].isdigit()


def has_image_parts(cell: Any) -> bool:
    """Of a conversation."""
    if isinstance(cell, Mapping):
        return cell.get("type") in ("image", "image_url", "input_image") or has_image_parts(cell.get("content"))
    return isinstance(cell, list) and isinstance(_first(cell), Mapping) and any(map(has_image_parts, cell))
