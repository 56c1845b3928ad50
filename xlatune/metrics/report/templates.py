"""The pages' Jinja macros. All that they are given is escaped."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

from xlatune.checkpoint.ownership import REPORT_MARK
from xlatune.utils.console import printable

MOST_ANSWERS, _MOST_CHARACTERS = 36, 4000
_THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")


def images_in(line: Mapping[str, Any]) -> list[Markup]:
    """They are not shortened as a text is, so they may hold nothing that would need escaping."""
    return [Markup(image) for image in line.get("images", ()) if _THUMBNAIL.fullmatch(image)]


@cache
def macros(name: str = "page") -> Any:
    environment = Environment(autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"count": "{:,}".format, "share": "{:.0%}".format, "figure": "{:.4g}".format}
    text = Path(__file__).with_name(f"{name}.html.jinja").read_text("utf-8")
    style = Markup(Path(__file__).with_name("page.css").read_text("utf-8"))
    known = {"style": style, "mark": Markup(REPORT_MARK)} if name == "page" else {"parts": macros()}
    return environment.from_string(text, known).module


def _as_text(value: Any) -> Any:
    """Half a character cannot be encoded, and a mark that turns text backwards would disguise what follows it."""
    if isinstance(value, Markup):
        return value
    text = str(value).replace("\r\n", "\n")
    if (rest := len(text) - _MOST_CHARACTERS) > 0:  # a prompt's question and an answer's result are at the end
        text = f"{text[: _MOST_CHARACTERS // 2]} [… {rest:,} more characters …] {text[-_MOST_CHARACTERS // 2 :]}"
    return printable(text)
