"""A record as a prompt: any format that training reads, with its answer left out, or a question alone."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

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

ASKING = (*known.PROMPTS, *known.SECOND_PROMPTS, *known.TEXTS)


class Texts(NamedTuple):
    """How a column of plain text is read."""

    header: str  # opens an answer in one that has been through the chat template
    are_documents: bool  # to go on from, and no questions


class PromptSchema(Schema):
    is_for_prompts = True

    def has_format(self, columns: Any, by_settings: bool = True) -> bool:
        names = list(columns)
        is_named = by_settings and self.asked
        asks = not is_named and not {*map(column_name, names)}.isdisjoint((*ASKING, *known.IMAGES))
        return asks or super().has_format(names, by_settings)

    def suggested_flags(self, record: Mapping[str, object]) -> str:
        return _suggested(record)


def only_column(record: Mapping[str, Any]) -> list[str] | None:
    """Of a data set's first record, if it has one text under a name that says nothing."""
    names = [column_name(str(name)) for name, cell in record.items() if isinstance(cell, str)]
    is_known = not {*names}.isdisjoint((*ASKING, *known.CONVERSATIONS, *known.ANSWERS, *known.CHOSEN, *known.IMAGES))
    return names if len(record) == len(names) == 1 and not is_known else None


def as_record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, list | str):
        return {"messages" if isinstance(record, list) else "prompt": record}
    if is_turn(record):
        raise BadRecord("it is a single turn of a conversation. Give each conversation's turns together, as one list.")
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be a text, a list of turns or a mapping of columns, not {record!r}.")
    return record


def to_prompt(
    record: Mapping[str, Any], config: RunConfig, note: Note, why_no_vision: str | None, render: Render, texts: Texts
) -> Content | None:
    """None, with a note, if it asks nothing. `config.use_chat_template` says whether a question becomes a turn."""
    if not isinstance(record, Struct) and any(tools.is_filled(record.get(name)) for name in known.TOOLS):
        record = from_arrow(record)
    ignored = set(map(column_name, config.dataset_ignore_columns or ()))
    record = copy_of(record, {name: cell for name, cell in record.items() if column_name(str(name)) not in ignored})
    columns = Columns(record, note)
    columns.verb = "give"
    images = image_slots.from_columns(columns, config, why_no_vision)
    prompt = _content(columns, record, config, bool(images) and not config.ignore_images, texts)
    if isinstance(prompt, Chat):
        prompt = image_slots.placed(prompt, images, config, why_no_vision, note)
        prompt = replace(prompt, messages=[*prompt.messages, sft.SOME_ANSWER])
    if isinstance(prompt, Chat | Text):
        (prompt,) = unused_columns.check_inputs(columns, [prompt], config, why_no_vision, render)
    if prompt is None:
        note(warning("its prompt is empty, so it gets no answer"))
    else:
        kind = "a conversation" if isinstance(prompt, Chat) else "text to continue"
        unused = f". Not shown to the model: {', '.join(columns.unused)}" if columns.unused else ""
        note(f"read as {kind}, from {', '.join(dict.fromkeys(columns.used))}{unused}")
    return prompt


def _content(
    columns: Columns, record: Mapping[str, Any], config: RunConfig, has_images: bool, texts: Texts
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
    if not asked and not has_images and not columns.is_blank and {*columns.all}.isdisjoint(ASKING):
        flags = _suggested(columns.cells)
        raise BadRecord(
            f"none of its columns ({', '.join(columns.all)}) is known to hold a prompt. "
            "Name it with dataset_prompt_field." + f"\n  For example: {flags}" * bool(flags)
        )
    if asked and (sft.parse_turns(columns, asked[0]) or sft.is_turns(columns.cells.get(asked[0]))):
        return _chat(columns, config, sft.as_turns(columns, asked[0], "user"))
    text, header = sft.joined(columns, asked), texts.header
    is_text = len(asked) == 1 and asked[0] in (*known.TEXTS, column_name(config.dataset_text_field or ""))
    if is_text and header and header in text:
        return _open(text[: text.rindex(header)] + header + "\n" * text.rpartition(header)[2].startswith("\n"))
    is_asked = config.use_chat_template and not (is_text and texts.are_documents)
    is_turn_of_chat = is_asked or has_images or columns.among((*known.SYSTEMS, "tools", "history"))
    if not (text.strip() or has_images):
        return None
    return _chat(columns, config, [{"role": "user", "content": text}]) if is_turn_of_chat else _open(text)


def _guessed(columns: Columns, config: RunConfig, has_images: bool) -> list[str]:
    """The columns that are joined into the question. Beside an image, a text alone is its caption."""
    answer = asked_for(config)
    free = [name for name in (*ASKING, *known.CONVERSATIONS) if name not in answer]
    free = [name for name in free if not (has_images and name in known.TEXTS)]
    prompt = columns.one_of([name for name in known.PROMPTS if name in free], None, "dataset_prompt_field")
    prompt = prompt or next(iter(columns.among(free)), None)
    contexts = (name for name in columns.among(known.CONTEXTS) if name != prompt and name not in answer)
    asked = [prompt, *contexts] if prompt else []
    for name in columns.among(known.TEXTS) if asked and not (has_images or columns.among(known.ANSWERS)) else ():
        if (
            name not in (*asked, *answer)
            and str(columns.cells[name]).strip()
            and str(columns.cells[asked[0]]) not in str(columns.cells[name])
        ):
            raise BadRecord(
                f"its {name} may be what {asked[0]} is about.\n"
                f"  To put it after the question: --dataset_prompt_field {' '.join(asked)} {name}\n"
                f"  To answer without: {unused_columns.ignoring([name], config)}"
            )
    return asked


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
    texts = [name for name in texts if column_name(name) not in (*known.ANSWERS, *known.CHOSEN, *known.REJECTED)]
    longest = max(texts, key=lambda name: len(str(record[name])), default=None)
    return f"--dataset_prompt_field {shlex.quote(column_name(longest))}" if longest else ""
