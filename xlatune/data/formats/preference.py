"""A record of preference data as its sides: two answers to one prompt, or one that is labelled good or bad.

Each side is made a record that a fine-tune could read, so every form of prompt and conversation is shared.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.formats import columns as known
from xlatune.data.formats import labels, messages, sft, tools, unused_columns
from xlatune.data.formats.columns import Columns
from xlatune.data.formats.documents import Render
from xlatune.data.formats.schema import suggested_flags
from xlatune.data.notes import Note, Remark, warning
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import Struct, column_name, from_arrow
from xlatune.data.types import BadRecord, Chat, Text

Side = tuple[Chat | Text, bool]  # with whether it is the good one
TEXT_ONLY = "preference tuning is on text only"
_ASKING = (*known.PROMPTS, *known.SECOND_PROMPTS, *known.CONVERSATIONS, *known.CONTEXTS, "history")
_SETTING = (*known.SYSTEMS, *known.TOOLS, "chat_template_kwargs")
_FROM_A_WINNER = " If a column says which of two answers won, make chosen and rejected from it first."
_LAST = "the last answer"  # of a conversation, as a column of its own
_ANSWER = "completion"  # beside `prompt` it is text to continue, as a pair of strings is in TRL


def to_members(record: Any, config: RunConfig, note: Note, render: Render | None = None) -> list[Side]:
    """None, with a note, if a side has no answer. `render` tells whether the template shows documents."""
    if not isinstance(record, Mapping):
        raise BadRecord("it is no preference data, which has columns such as prompt, chosen and rejected.")
    if not isinstance(record, Struct) and any(tools.is_filled(record.get(name)) for name in known.TOOLS):
        record = from_arrow(record)
    columns = Columns(record, note)
    if columns.is_blank:
        return []
    takes_labels = "label" in config.record_parts
    reader = _Reader(columns, config, Struct if isinstance(record, Struct) else dict)
    chosen = _column(columns, known.CHOSEN, config.dataset_chosen_field, "dataset_chosen_field")
    rejected = _column(columns, known.REJECTED, config.dataset_rejected_field, "dataset_rejected_field")
    label = _column(columns, labels.LABELS, config.dataset_label_field, "dataset_label_field")
    if not (chosen or (label and takes_labels)):
        rejected = rejected or next(iter(columns.among(["rejected_messages"])), None)
        chosen = rejected and _beside_rejected(columns, rejected, config)
    if chosen and rejected and not config.dataset_label_field:
        kind, sides = "a pair", reader.pair(chosen, rejected)
    elif label and takes_labels:
        kind, sides = "a labelled answer", reader.labelled(label)
    elif label and not (chosen or rejected):
        remedy = "set loss_type=kto in `xlatune dpo`, or use `xlatune classify`"
        raise BadRecord(f"it has one answer, and the column {label}. For labelled answers, {remedy}.")
    else:
        names = "dataset_chosen_field and dataset_rejected_field" + ", or dataset_label_field" * takes_labels
        flags = suggested_flags(columns.cells, config)
        raise BadRecord(
            f"its columns ({', '.join(columns.all)}) hold no preference. Name them with {names}."
            + (f"\n  For example: {flags}" if flags else _FROM_A_WINNER)
        )
    if sides:
        examples = unused_columns.check_inputs(columns, [example for example, _ in sides], config, TEXT_ONLY, render)
        sides = [(example, is_good) for example, (_, is_good) in zip(examples, sides, strict=True)]
    for remark in reader.remarks:
        note(remark)
    unused = f". Not used: {', '.join(columns.unused)}" if columns.unused else ""
    note(f"read as {kind}{reader.form}, from {', '.join(dict.fromkeys(columns.used))}{unused}")
    if not sides:
        note(warning("left out, as an answer is missing or empty"))
    return sides


def _beside_rejected(columns: Columns, rejected: str, config: RunConfig) -> str | None:
    """The column of the chosen answer, where that is the record's ordinary one, as for ms-swift."""
    cell = columns.cells.get(rejected)
    if rejected == "rejected" and labels.truth_of(cell) is not None:  # a label
        return None
    name = columns.one_of(known.CONVERSATIONS, config.dataset_messages_field, "dataset_messages_field")
    whole = stored(columns.cells[name], name) if name and name in columns.cells else None
    if not (name and isinstance(whole, list) and whole and messages.role_of(whole[-1]) in ("assistant", "call")):
        return columns.one_of(known.ANSWERS, None, "dataset_chosen_field")
    sft.parse_turns(columns, rejected)
    if _holds_its_prompt(cell := columns.cells.get(rejected)):
        return name
    # A text stands for the last answer, and turns for all that follows the last question.
    asking = [number for number, turn in enumerate(whole, 1) if messages.role_of(turn) == "user"]
    start = asking[-1] if asking and isinstance(cell, list) else len(whole) - 1
    columns.cells |= {name: whole[:start], _LAST: whole[start:]}
    columns.all.append(_LAST)
    return _LAST


def _column(columns: Columns, names: tuple[str, ...], asked: str | None, flag: str) -> str | None:
    """It may be null in this record."""
    found = columns.one_of(names, asked, flag) or next((name for name in names if name in columns.all), None)
    if found and asked and found not in columns.all:
        columns.take(found)  # which names the columns that there are
    return found


class _Reader:
    def __init__(self, columns: Columns, config: RunConfig, kind: type) -> None:
        self._columns, self._config, self._kind = columns, config, kind
        self.remarks: dict[Remark | str, None] = {}  # each counts once for a record, whichever sides it is about
        self.form = ""

    def pair(self, chosen: str, rejected: str) -> list[Side]:
        columns, config = self._columns, copy.copy(self._config)
        for name in (chosen, rejected):
            sft.parse_turns(columns, name)
        answers = [columns.take(name) for name in (chosen, rejected)]
        if not all(answer.strip() if isinstance(answer, str) else answer not in ([], {}) for answer in answers):
            return []
        asked = [column_name(name) for name in config.dataset_prompt_field or () if name]
        asked += [column_name(config.dataset_messages_field)] if config.dataset_messages_field else []
        config.dataset_messages_field, config.dataset_prompt_field = None, asked or None
        if all(map(_holds_its_prompt, answers)):
            config.dataset_prompt_field = config.dataset_completion_field = None
            found = [self._example({"messages": answer}, (), config) for answer in answers]
        elif asked or columns.among((*known.PROMPTS, *known.SECOND_PROMPTS, *known.CONVERSATIONS)):
            config.dataset_completion_field, used = _ANSWER, list(columns.used)
            found = []
            for answer in answers:
                columns.used[:] = used
                found.append(self._example({_ANSWER: answer}, (*asked, *_ASKING), config))
        else:
            found = list(_after_shared_start(*(messages.cell_text(a, "an answer with no prompt") for a in answers)))
            self.form = " of texts that begin alike"
        first, second = found
        if first is None or second is None:
            return []
        if isinstance(first, Chat) and isinstance(second, Chat):
            start = min(first.prompt_turns, second.prompt_turns) or _shared_turns(first, second)
            if not any(message["role"] != "system" for message in first.messages[:start]):
                raise BadRecord("its two conversations differ from their first turn on, so they answer no one prompt.")
            first, second = _from_turn(first, start), _from_turn(second, start)
            if first is None or second is None:
                return []
        elif type(first) is not type(second):
            raise BadRecord(f"one of {chosen} and {rejected} holds turns, and the other text. Give both one form.")
        return [(first, True), (second, False)]

    def labelled(self, label: str) -> list[Side]:
        columns, config = self._columns, self._config
        is_good = labels.is_good(label, columns.take(label), config, columns.note)
        named = (config.dataset_messages_field, config.dataset_completion_field, *(config.dataset_prompt_field or ()))
        wanted = (*(column_name(name) for name in named if name), *_ASKING, *known.ANSWERS, *known.REASONING)
        example = self._example({}, wanted, config)
        if isinstance(example, Chat):
            answers = [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]
            example = _from_turn(example, example.prompt_turns or answers[-1])
        elif example and example.spans is None:
            raise BadRecord("it is plain text, and a label is about an answer. Give it a prompt and a completion.")
        return [(example, is_good)] if example else []

    def _example(self, own: dict[str, Any], wanted: tuple[str, ...], config: RunConfig) -> Chat | Text | None:
        columns = self._columns
        system = [column_name(config.dataset_system_field)] if config.dataset_system_field else []
        names = [name for name in (*wanted, *system, *_SETTING) if name in columns.all and name not in own]
        names = [name for name in names if name not in columns.used or name in (*system, *_SETTING)]
        record = self._kind({name: columns.cells.get(name) for name in names} | own)
        side = Columns(record, self.remarks.setdefault)
        kind, example = sft.convert(side, config)
        sft.warn_of_empty_question(example, self.remarks.setdefault)
        columns.used += [name for name in side.used if name not in own]
        columns.question = side.question
        self.form = f" of {kind}" if kind.startswith("text") else ""
        assert example is None or isinstance(example, Chat | Text)
        return example


def _holds_its_prompt(answer: Any) -> bool:
    """Many sets repeat it there, and have a prompt column too."""
    if isinstance(answer, str) or not messages.is_whole(answer):
        return messages.is_whole(answer)
    return messages.conversation(answer[:1], "the answer", lambda _: None)[0]["role"] in ("system", "user")


def _shared_turns(first: Chat, second: Chat) -> int:
    """Each keeps a last turn, even if the two are equal."""
    return len(commonprefix([[*map(repr, chat.messages[:-1])] for chat in (first, second)]))


def _from_turn(chat: Chat, start: int) -> Chat | None:
    """Only the answers from there on count. None if there is none."""
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not (counted := [index for index in answers if index >= start and index not in chat.unlearned]):
        return None
    return replace(chat, messages=chat.messages[: counted[-1] + 1], prompt_turns=start)


def _after_shared_start(first: str, second: str) -> tuple[Text, Text]:
    """A space before the first difference goes with the answers, as it would with their first word."""
    start = len(commonprefix([first, second]).removesuffix(" "))
    if not first[:start].strip():
        raise BadRecord("it has no prompt, and its answers do not begin alike. Name one with dataset_prompt_field.")
    return Text(first, [(start, len(first))]), Text(second, [(start, len(second))])
