"""From what a record says of an image to its file's bytes, and from those to pixels."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote
from urllib.request import urlopen

import numpy as np
import xxhash
from PIL import Image, ImageOps
from upath import UPath

from xlatune.data.formats.image_slots import is_address
from xlatune.data.notes import Note, Rule, applies
from xlatune.data.types import BadRecord
from xlatune.errors import first_line

_MOST_BYTES, _MOST_PIXELS = 2**28, 2**26
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=/9j/4|/9j/2|iVBORw|R0lGOD|UklGR)")  # JPEG, PNG, GIF and WebP begin so
Stamp = tuple[str, int, float]  # a file, with its size and its last change
ABSENT = -1  # the size of one that was looked for first, and would be taken if it were there


class Loaded(NamedTuple):
    content: bytes
    key: int  # of the content
    size: tuple[int, int]  # as it is seen, upright
    stamps: Sequence[Stamp]


def load(source: Any, folder: UPath | None, fetches: bool, note: Note = lambda _: None) -> Loaded:
    """A relative path starts at `folder`, or else at the working folder. The image is decoded, to find any fault."""
    is_named = isinstance(source, str) and not _BASE64.match(source)
    with _explained(f"the image {source[:200]}" if is_named else "its image"):
        if isinstance(source, Image.Image):  # its key must not depend on how this Pillow compresses
            image, file = _as_rgb(source, note), io.BytesIO()
            image.save(file, "PNG", compress_level=1)
            return Loaded(file.getvalue(), xxhash.xxh3_64_intdigest(image.tobytes()), image.size, ())
        content, stamps = _read(source.strip(), folder, fetches) if is_named else (_given(source), [])
        return Loaded(content, xxhash.xxh3_64_intdigest(content), decoded(content, note).size, stamps)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BadRecord as problem:
        raise BadRecord(f"{what} {problem}") from None
    except Image.DecompressionBombError:
        raise BadRecord(f"{what} has over {_MOST_PIXELS:,} pixels. Make it smaller.") from None
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{what} is in no format that Pillow reads. Save it as PNG or JPEG.") from None
    except Exception as error:  # each of Pillow's decoders and each kind of storage has errors of its own
        raise BadRecord(f"{what} cannot be read: {first_line(error)}") from None


def _given(source: Any) -> bytes:
    if isinstance(source, str):
        return base64.b64decode(_BASE64.sub("", source, 1) + "==")
    if not isinstance(source, bytes | bytearray | memoryview):
        raise BadRecord(f"is of the type {type(source).__name__}. Give a path, a file's bytes or a PIL image.")
    return bytes(source)


def _read(name: str, folder: UPath | None, fetches: bool) -> tuple[bytes, list[Stamp]]:
    if is_address(name) and not fetches:
        raise BadRecord(
            "is a web address. To download such images, set fetch_image_urls=true. To go without, set "
            "ignore_images=true."
        )
    *absent, path = [None] if re.match("https?:", name) else _find(name, folder)
    with path.open("rb") if path else urlopen(name, timeout=30) as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise BadRecord(f"has over {_MOST_BYTES:,} bytes. Make it smaller.")
    # A member of a zip file is part of the data's own fingerprint.
    return content, [stamp_of(place) for place in (*absent, path) if place and place.protocol != "zip"]


def _find(name: str, folder: UPath | None) -> Sequence[UPath]:
    """The places that it looks in, up to the one that has the file."""
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name.replace("\\", "/")
    own = UPath(name if is_address(name) else os.path.abspath(os.path.expanduser(name)))
    is_relative = not (is_address(name) or name.startswith(("/", "~")))
    places = [folder / os.path.normpath(name), own] if folder and is_relative else [own]
    for number, place in enumerate(places, 1):
        if place.is_file():
            return places[:number]
    raise BadRecord(f"is missing: there is no file {' or '.join(dict.fromkeys(map(str, places)))}.")


def stamp_of(path: UPath) -> Stamp:
    """A copy that keeps a file's date still changes its ctime."""
    if not path.is_file():
        return str(path), ABSENT, 0
    about = path.stat()
    return str(path), about.st_size, max(about.st_mtime, about.st_ctime)


def decoded(content: bytes, note: Note = lambda _: None) -> Image.Image:
    return _as_rgb(Image.open(io.BytesIO(content)), note)


def _as_rgb(image: Image.Image, note: Note) -> Image.Image:
    """As a viewer shows it: upright, and on white."""
    if image.width * image.height > _MOST_PIXELS:
        raise BadRecord(f"has {image.width:,} × {image.height:,} pixels, over {_MOST_PIXELS:,}. Make it smaller.")
    source, image = image, ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        scaled = _in_8_bits(np.asarray(image), source)
        is_same = scaled.tobytes() == image.convert("L").tobytes()
        if is_same or applies(Rule.DEEP_IMAGE, note):
            image = scaled
    if image.mode.startswith("I;16"):  # converting it would turn all but the darkest values white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(values: np.ndarray, source: Image.Image) -> Image.Image:
    """A PGM says its range. Other files do not: theirs is a usual one that the values fill, or else their own."""
    is_unsigned = source.mode == "I" and getattr(source, "tag_v2", {339: (2,)}).get(339, (1,)) == (1,)  # SampleFormat
    values = (values.view(np.uint32) if is_unsigned else values).astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    tops = (1, 255, 2**16 - 1) if source.mode == "F" else (255, 2**16 - 1, 2 ** (31 + is_unsigned) - 1)
    top = 2**16 - 1 if source.format == "PPM" and source.mode == "I" else next((t for t in tops if high <= t), None)
    is_usual = top is not None and low >= 0 and (high >= top / 8 or low == high or source.format == "PPM")
    start, span = (0, top) if is_usual else (low, high - low)
    levels = np.nan_to_num((values - start) * (255 / (span or 1))).clip(0, 255)
    return Image.fromarray((levels + 1e-3).astype(np.uint8))  # rounded down, as Pillow does, but for float32's error


def thumbnail(content: bytes, edge: int = 256) -> str:
    """As a data URL."""
    image, file = decoded(content), io.BytesIO()
    image.thumbnail((edge, edge))
    image.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def weight_of(value: Any) -> int:
    """About the bytes of the images in a record, or of those that it names."""
    if isinstance(value, dict):
        return sum(weight_of(cell) + 2**14 * bool(cell is not None and "image" in str(k)) for k, cell in value.items())
    if isinstance(value, list):
        return sum(map(weight_of, value)) if value and not isinstance(value[0], int) else 0
    return 3 * value.width * value.height if isinstance(value, Image.Image) else 0
