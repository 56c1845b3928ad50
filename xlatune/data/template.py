"""Render a conversation with a chat template, and find the characters that carry loss."""

import datetime
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from xlatune.config import SFTConfig
from xlatune.data.example import BadRecord, Chat, Message, Note, Span
from xlatune.data.marking import Marked
from xlatune.errors import UserError, first_line

_RESERVED = {
    "chat_template",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}


class Template:
    def __init__(self, tokenizer: Any, config: SFTConfig, date: datetime.date | None = None) -> None:
        self._config, self._tokens = config, tokenizer.special_tokens_map
        if date:
            self._tokens = self._tokens | {"strftime_now": date.strftime}
        own = tokenizer.chat_template
        self._text: Any
        self._text = own.get("default") or next(iter(own.values())) if isinstance(own, dict) else own
        with suppress(ValueError):  # trl does not know it
            self._text = get_training_chat_template(tokenizer) or self._text
        self._text_for_tools = own.get("tool_use", self._text) if isinstance(own, dict) else self._text
        self._dropped: dict[Hashable, list[tuple[int, str]]] = {}

    def render(self, chat: Chat, note: Note) -> tuple[str, list[Span]]:
        config, text = self._config, self._text_for_tools if chat.tools else self._text
        has_markers = has_generation_markers(text)

        def render(messages: list[Message], tools: Any, prompting: bool) -> str:
            return self._render(text, messages, tools, chat.template_options, prompting)[0]

        whole, spans = self._render(text, chat.messages, chat.tools, chat.template_options, marks=has_markers)
        self._check_nothing_is_dropped(chat, render, note)
        prompt_turns = chat.prompt_turns if config.completion_only_loss else 0
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        unlearned = chat.unlearned | {index for index in answers if index < prompt_turns}
        if not config.assistant_only_loss:
            turns = Marked(chat, render).spans(whole) if unlearned or prompt_turns else {}
            start = (
                min((low for turn, (low, _) in turns.items() if turn >= prompt_turns), default=0) if prompt_turns else 0
            )
            return whole, _without([(start, len(whole))], (turns[turn] for turn in unlearned & turns.keys()))
        if has_markers and not unlearned:
            return whole, spans
        turns = (
            dict(zip(answers, spans, strict=True))
            if has_markers and len(spans) == len(answers)
            else Marked(chat, render).spans(whole)
        )
        return whole, [span for turn, span in turns.items() if turn not in unlearned]

    def _check_nothing_is_dropped(self, chat: Chat, render: Any, note: Note) -> None:
        """What a template drops depends on a conversation's outline, so each outline is tried once."""
        outline = (
            bool(chat.tools),
            repr(chat.template_options),
            *(
                (m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ())), "reasoning_content" in m)
                for m in chat.messages
            ),
        )
        if outline not in self._dropped:
            self._dropped[outline] = Marked(chat, render).dropped()
        last_question = max(
            (index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=-1
        )
        lost = set()
        for turn, what in self._dropped[outline]:
            if what == "reasoning" and turn < last_question:
                note("the chat template leaves out the reasoning of earlier answers, as it does at inference")
            else:
                lost.add(what)
        if lost and not self._config.allow_dropped_content:
            raise BadRecord(
                f"the chat template would drop {' and '.join(sorted(lost))}. Choose one that renders it with "
                "chat_template_path (`chatml` is built in), or set allow_dropped_content=true."
            )
        for what in lost:
            note(f"warning: the chat template drops {what}")

    def _render(
        self,
        text: str,
        messages: list[Message],
        tools: Any,
        options: dict[str, Any],
        prompting: bool = False,
        marks: bool = False,
    ) -> tuple[str, list[Span]]:
        if reserved := _RESERVED & options.keys():  # a data file must not bring a template of its own
            raise BadRecord(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}.")
        # Templates know reasoning by two names.
        messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        try:
            texts, spans = render_jinja_template(
                [messages],
                tools,
                chat_template=text,
                return_assistant_tokens_mask=marks,
                add_generation_prompt=prompting,
                **self._tokens | options,
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # a template can raise anything
            raise BadRecord(
                f"the chat template refuses it: {first_line(error)}\nMend the record, or choose another template "
                "with chat_template_path (`chatml` is built in, and takes system turns and tools)."
            ) from None
        return texts[0], spans[0] if marks else []


def _without(spans: list[Span], holes: Iterable[Span]) -> list[Span]:
    for start, end in holes:
        parts = (part for low, high in spans for part in ((low, min(high, start)), (max(low, end), high)))
        spans = [(low, high) for low, high in parts if low < high]
    return spans
