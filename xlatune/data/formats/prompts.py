"""A record as a prompt: any format that training reads, with its answer left out, or a question alone."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.formats import columns as known
from xlatune.data.formats import image_slots, preference, pretokenized, sft, tools, unused_columns
from xlatune.data.formats.columns import Columns, asked_for
from xlatune.data.formats.documents import Render
from xlatune.data.formats.messages import conversation, is_turn
from xlatune.data.formats.schema import Schema
from xlatune.data.notes import Note, warning
from xlatune.data.readers.values import Struct, column_name, copy_of, from_arrow
from xlatune.data.types import BadRecord, Chat, Content, Message, Text, Tokens

_ASKING = (*known.PROMPTS, *known.SECOND_PROMPTS, *known.TEXTS)


class PromptSchema(Schema):
    def has_format(self, columns: Any, by_settings: bool = True) -> bool:
        names = list(columns)
        is_named = by_settings and self.asked
        asks = not is_named and not {*map(column_name, names)}.isdisjoint((*_ASKING, *known.IMAGES))
        return asks or super().has_format(names, by_settings)

    def suggested_flags(self, record: Mapping[str, object]) -> str:
        return _suggested(record)


def as_record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, list | str):
        return {"messages" if isinstance(record, list) else "prompt": record}
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be a text, a list of turns or a mapping of columns, not {record!r}.")
    return record


def to_prompt(
    record: Mapping[str, Any], config: RunConfig, note: Note, why_no_vision: str | None, render: Render, header: str
) -> Content | None:
    """None, with a note, if it asks nothing. `header` opens an answer in a text that has been through the template.

    `config.use_chat_template` says whether a question becomes a turn.
    """
    if not isinstance(record, Struct) and any(tools.is_filled(record.get(name)) for name in known.TOOLS):
        record = from_arrow(record)
    ignored = set(map(column_name, config.dataset_ignore_columns or ()))
    record = copy_of(record, {name: cell for name, cell in record.items() if column_name(str(name)) not in ignored})
    columns = Columns(record, note)
    columns.verb = "give"
    images = image_slots.from_columns(columns, config, why_no_vision)
    prompt = _content(columns, record, config, bool(images) and not config.ignore_images, header)
    if isinstance(prompt, Chat):
        prompt = image_slots.placed(prompt, images, config, why_no_vision, note)
        prompt = replace(prompt, messages=[*prompt.messages, sft.SOME_ANSWER])
    if isinstance(prompt, Chat | Text):
        (prompt,) = unused_columns.check_inputs(columns, [prompt], config, why_no_vision, render)
    if prompt is None:
        note(warning("its prompt is empty, so it gets no answer"))
    else:
        kind = "a conversation" if isinstance(prompt, Chat) else "text to continue"
        note(f"read as {kind}, from {', '.join(dict.fromkeys(columns.used))}")
    return prompt


def _content(
    columns: Columns, record: Mapping[str, Any], config: RunConfig, has_images: bool, header: str
) -> Content | None:
    asked = [column_name(name) for name in config.dataset_prompt_field or filter(None, [config.dataset_text_field])]
    if not asked and not config.dataset_messages_field:
        if columns.among(["input_ids"]):
            return _before_last_span(pretokenized.tokens(columns))
        if columns.among(["segments"]):
            return _before_answer(pretokenized.segments(columns.take("segments")))
    if not asked:
        name = columns.one_of(known.CONVERSATIONS, config.dataset_messages_field, "dataset_messages_field")
        cell = columns.cells.get(name or "")
        if name and (config.dataset_messages_field or not isinstance(cell, str) or cell.lstrip()[:1] == "["):
            return _chat(columns, config, conversation(columns.take(name) or [], name, columns.note))
        asked = _guessed(columns, config, has_images)
    if not asked and columns.among(known.CHOSEN):
        return _of_preference(columns, record, config)
    if not asked and not has_images and not columns.is_blank and {*columns.all}.isdisjoint(_ASKING):
        flags = _suggested(columns.cells)
        raise BadRecord(
            f"none of its columns ({', '.join(columns.all)}) is known to hold a prompt. Name that one."
            + f"\n  For example: {flags}" * bool(flags)
        )
    if asked and (sft.parse_turns(columns, asked[0]) or sft.is_turns(columns.cells.get(asked[0]))):
        return _chat(columns, config, sft.as_turns(columns, asked[0], "user"))
    text = sft.joined(columns, asked)
    if header and header in text and asked[0] in known.TEXTS:
        return _open(text[: text.rindex(header)] + header + text.rpartition(header)[2].partition("\n")[1])
    is_turn_of_chat = config.use_chat_template or has_images or columns.among((*known.SYSTEMS, "tools", "history"))
    if not (text.strip() or has_images):
        return None
    return _chat(columns, config, [{"role": "user", "content": text}]) if is_turn_of_chat else _open(text)


def _guessed(columns: Columns, config: RunConfig, has_images: bool) -> list[str]:
    """The columns that are joined into the question. Beside an image, a text alone is its caption."""
    answer = asked_for(config)
    free = [name for name in (*_ASKING, *known.CONVERSATIONS) if name not in answer]
    free = [name for name in free if not (has_images and name in known.TEXTS)]
    prompt = columns.one_of([name for name in known.PROMPTS if name in free], None, "dataset_prompt_field")
    prompt = prompt or next(iter(columns.among(free)), None)
    if (
        not prompt
        and len(columns.all) == 1
        and not has_images
        and columns.all[0] not in (*known.ANSWERS, *known.CHOSEN)
    ):
        prompt = columns.all[0]
    contexts = (name for name in columns.among(known.CONTEXTS) if name != prompt and name not in answer)
    return [prompt, *contexts] if prompt else []


def _chat(columns: Columns, config: RunConfig, turns: list[Message]) -> Chat | None:
    while turns and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    if all(turn["role"] == "system" for turn in turns):
        return None
    columns.used += columns.among(known.REASONING)  # it belongs to the answer
    chat = sft.chat_of(columns, config, turns, [dict(sft.SOME_ANSWER)])
    return chat and replace(chat, messages=chat.messages[:-1], unlearned=frozenset(), prompt_turns=0)


def _of_preference(columns: Columns, record: Mapping[str, Any], config: RunConfig) -> Content | None:
    """The two sides begin with the prompt."""
    side = next((side for side, _ in preference.to_members(record, config, lambda _: None)), None)
    columns.used += columns.among((*known.CHOSEN, *known.REJECTED, *known.SYSTEMS, *known.TOOLS))
    if isinstance(side, Chat):
        return replace(side, messages=side.messages[: side.prompt_turns], unlearned=frozenset(), prompt_turns=0)
    return side and _before_answer(side)


def _open(text: str) -> Text:
    return Text(text, [], closes=False)


def _before_answer(text: Text) -> Text | None:
    start = text.spans[-1][0] if text.spans else 0
    return replace(text, text=text.text[: start or None], spans=[], closes=False) if text.text.strip() else None


def _before_last_span(tokens: Tokens | None) -> Tokens | None:
    """All of them, if no mask tells an answer."""
    if not tokens:
        return None
    mask = tokens.loss_mask
    start = max((place for place in range(1, len(mask)) if mask[place] and not mask[place - 1]), default=len(mask))
    return Tokens(tokens.ids[:start], [False] * start)


def _suggested(record: Mapping[str, object]) -> str:
    texts = [name for name, cell in record.items() if isinstance(cell, str) or is_turn(cell)]
    longest = max(texts, key=lambda name: len(str(record[name])), default=None)
    return f"--dataset_prompt_field {shlex.quote(column_name(longest))}" if longest else ""
