"""Run a chat template, so that its text depends on the conversation alone."""

import datetime
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from xlatune.data.types import SLOT, BadRecord, Message, Span
from xlatune.errors import UserError, first_line

Tools = list[dict[str, Any]] | None
Rewrite = Callable[[list[Message]], list[Message]]
_COMMENT = re.compile(r"\{#.*?#\}", re.S)


def reads_the_clock(template: str) -> bool:
    return "strftime_now" in _COMMENT.sub("", template)


def clock_macro(template: str, strftime: Callable[[str], str]) -> str:
    """One line of Jinja that redefines strftime_now. transformers hands a template plain data, and no function."""
    codes = sorted(set(re.findall(r"%[-_^]?[A-Za-z]", template)))
    filled = "".join(f"|map('replace', '{code}', {json.dumps(strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format.split('%%')" + filled + "|join('%') }}{% endmacro %}\n"


@contextmanager
def _same_draws() -> Iterator[None]:
    """Jinja draws from Python's own generator."""
    state = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(state)


def _has_slot(content: str | list[Message]) -> bool:
    return SLOT in content if isinstance(content, str) else any(SLOT in part.get("text", "") for part in content)


def with_image_parts(messages: Sequence[Message]) -> list[Message]:
    """A turn that has slots becomes a list of parts, as templates take images."""

    def parts(content: str | list[Message]) -> list[Message]:
        text = content if isinstance(content, str) else "".join(part["text"] for part in content)
        pieces = filter(None, re.split(f"({SLOT})", text))
        return [{"type": "image"} if piece == SLOT else {"type": "text", "text": piece} for piece in pieces]

    return [m | {"content": parts(m["content"])} if _has_slot(m.get("content", "")) else m for m in messages]


@dataclass(frozen=True)
class Renderer:
    """A template, with all that it is given beside the conversation."""

    text: str
    variables: dict[str, Any]
    date: datetime.date | None = None
    rewrites: tuple[Rewrite, ...] = ()  # into the form that the template takes
    no_tools: Tools = None  # what stands for none

    @cached_property
    def draws(self) -> bool:
        return bool(re.search(r"\|\s*random\b|\blipsum\(", self.text))

    @cached_property
    def _prelude(self) -> str:
        return clock_macro(self.text, self.date.strftime) if self.date else ""

    def __call__(self, messages: list[Message], tools: Tools, prompting: bool = False) -> str:
        return self.with_spans(messages, tools, False, prompting)[0]

    def with_spans(
        self, messages: list[Message], tools: Tools, has_markers: bool, prompting: bool = False
    ) -> tuple[str, list[Span]]:
        """The text, and what the template's generation markers enclose."""
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        messages = with_image_parts(messages)
        # Templates know reasoning by two names.
        messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        try:
            with _same_draws() if self.draws else nullcontext():
                texts, spans = render_jinja_template(
                    [messages],
                    tools or self.no_tools,
                    chat_template=self._prelude + self.text,
                    return_assistant_tokens_mask=has_markers,
                    add_generation_prompt=prompting,
                    **self.variables,
                )
        except TemplateSyntaxError as error:
            line = error.lineno - self._prelude.count("\n")
            raise UserError(f"The chat template is not valid Jinja, at its line {line}: {error.message}") from None
        except Exception as error:  # a template can raise anything
            raise BadRecord(
                f"the chat template refuses it: {first_line(error)}\nFix the record, or choose another template "
                "with chat_template_path (`chatml` is built in, and takes system turns and tools)."
            ) from None
        return texts[0], spans[0] if has_markers else []
