"""The columns that a record's format does not use, and that change what it means all the same. They stop the run."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from xlatune.config import RunConfig
from xlatune.config.filters import Filter
from xlatune.data.formats import labels, media, quality_columns, tools
from xlatune.data.formats.columns import CHOSEN, CONTEXTS, CONVERSATIONS, REASONING, SYSTEMS, TOOLS, Columns, asked_for
from xlatune.data.formats.documents import Render, with_documents
from xlatune.data.notes import is_lenient, warning
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import column_name
from xlatune.data.types import BadRecord, Chat, Text

_HISTORIES = ("history", "chat_history", "conversation_history", *CONVERSATIONS)
_CONTEXTS = (*CONTEXTS, *SYSTEMS, "instruction")
_RETRIEVED = re.compile("((retrieved|relevant|source|gold)_)?(contexts?|documents|passages?)|retrieved_(docs|chunks)")
# One word there is a name, and more is the thing itself.
_MAYBE_CONTEXTS = ("table", "schema", "document", "docs", "article", "story", "paragraph", "paragraphs")
_ANSWERING = re.compile(r"(^|_)(answer|response|reply|output|completion|target|gold|ground_truth|ideal|expected)$")
_PLACEHOLDERS = re.compile("<bbox>|<ref-object>")  # ms-swift fills them from `objects`, in another way for each model


class _Doubt(NamedTuple):
    column: str
    cause: str
    remedy: str = ""  # that uses the column


def _flag(setting: str, values: Iterable[str]) -> str:
    words = (value if re.fullmatch(r"[\w.=-]+(!=[\w.-]*)?", value) else shlex.quote(value) for value in values)
    return f"--{setting} {' '.join(dict.fromkeys(words))}"


def ignoring(names: Iterable[str], config: RunConfig) -> str:
    """The flag, with what it has already, since a second one would replace the first."""
    return _flag("dataset_ignore_columns", [*(config.dataset_ignore_columns or ()), *names])


def has_answer(example: Chat | Text) -> bool:
    return isinstance(example, Chat) or example.spans is not None


def check_verdicts(columns: Columns, example: Chat | Text, config: RunConfig) -> None:
    """Stops where a column may tell answers that are to be learned from those that are not."""
    if is_lenient():
        return
    filtered = [column_name(Filter.parse(entry).column) for entry in config.dataset_filter or ()]
    # The scores of a pair are about the choice that the user has made.
    is_ranked = (has_answer(example) or columns.is_formatted) and set(CHOSEN).isdisjoint(columns.used)
    found = {}
    for name in filter(quality_columns.may_judge, columns.unused):
        cell = columns.cells[name]
        if name in filtered or not isinstance(cell, str | int | float):
            continue
        if name == "label" and labels.text_of(cell).lower() == _answer(example).strip(" .").lower():
            continue  # it is the class that the answer gives
        if entry := quality_columns.filter_for_cell(name, cell) or (is_ranked and columns.ranked_by.get(name)):
            found[name] = entry
    if found:
        cells = " and ".join(f"{name} is {labels.text_of(columns.cells[name])[:40]}" for name in found)
        keeping = _flag("dataset_filter", [*(config.dataset_filter or ()), *found.values()])
        raise BadRecord(
            f"its {cells}. Such a column may say which records are good ones to learn, or be about something else.\n"
            f"  To learn only the good ones: {keeping}\n"
            f"  To learn all alike: {ignoring(found, config)}"
        )


def _answer(example: Chat | Text) -> str:
    if isinstance(example, Chat):
        return example.messages[-1]["content"]
    return example.text[example.spans[-1][0] :] if example.spans else ""


def check_inputs(
    columns: Columns, sides: Sequence[Chat | Text], config: RunConfig, why_no_vision: str | None, render: Render | None
) -> Sequence[Chat | Text]:
    """Stops where an answer would be learned without what it rests on. Gives the sides, with any documents."""
    doubts = []
    for name in columns.among(columns.all, also_used=columns.is_formatted):
        cell = columns.cells[name]
        doubt = _of_media(name, cell, sides[0], config, why_no_vision, is_read=name in columns.used)
        if not doubt and name not in columns.used and (has_answer(sides[0]) or columns.is_formatted):
            doubt = _of_context(columns, name, sides, config)
        if doubt and name == "documents" and render and not is_lenient():
            given = [isinstance(side, Chat) and with_documents(side, cell, render, columns.note) for side in sides]
            if all(given):
                sides, doubt = [side for side in given if side], None
                columns.used.append(name)
        doubts += [doubt] if doubt else []
    _stop(columns, doubts, config)
    return sides


def check_answers(columns: Columns, example: Chat | Text, config: RunConfig) -> None:
    """Stops where the answer may be in another column."""
    doubts = []
    for name in columns.unused:
        cell, remedy = columns.cells[name], f"To learn it: {_flag('dataset_completion_field', [name])}"
        is_open = isinstance(example, Chat) and example.messages[-1]["role"] == "user"
        if not (name in CHOSEN or name in REASONING or (is_open and _ANSWERING.search(name))):
            continue
        if not isinstance(cell, str | list | Mapping) or all(_parts_within(cell, _texts([example]))):
            continue
        if name in REASONING:
            if has_answer(example):
                columns.note(warning(f"{name} is not learned. If it leads to the answer, give it in the answer's turn"))
        elif name not in CHOSEN:
            doubts.append(_Doubt(name, f"its last question has no answer, and {name} may hold that", remedy))
        elif labels.truth_of(cell) is None and not (asked_for(config) or columns.is_formatted):
            if has_answer(example):
                columns.note(warning(f"{name} holds another answer, which is not learned. {remedy}"))
            else:
                doubts.append(_Doubt(name, f"it would be learned as plain text, without the answer in {name}", remedy))
    _stop(columns, doubts, config)


def _stop(columns: Columns, doubts: Sequence[_Doubt], config: RunConfig) -> None:
    if is_lenient():
        for doubt in doubts:
            columns.note(warning(f"{doubt.cause}. It is read as when this run began"))
    elif doubts:
        lines = ["; ".join(doubt.cause for doubt in doubts) + ".", *filter(None, (doubt.remedy for doubt in doubts))]
        verb = "train" if columns.verb == "learn" else "answer"
        lines.append(f"To {verb} without: {ignoring([doubt.column for doubt in doubts], config)}")
        raise BadRecord("\n  ".join(dict.fromkeys(lines)))


def _of_media(
    name: str, cell: Any, example: Chat | Text, config: RunConfig, why_no_vision: str | None, is_read: bool
) -> _Doubt | None:
    has_parts = is_read and media.has_image_parts(cell)
    kind = media.PICTURE if has_parts else media.kind_in(name, cell, by_suffix=has_answer(example))
    if not kind or (kind == media.PICTURE and config.ignore_images):
        return None
    if isinstance(cell, str) and len(cell) > 3 and any(cell in text for text in _texts([example])):
        return None  # the text is about that file's name
    if kind != media.PICTURE:
        return _Doubt(name, f"{name} holds {kind}, and xlatune trains on text and images only")
    if getattr(example, "images", None) and media.may_name_the_shown(name, cell):
        return None
    cause, without = f"{name} holds {kind}, which the model is not shown", "To leave out all images: --ignore_images"
    if why_no_vision:
        return _Doubt(name, f"{cause}, as {why_no_vision}", without)
    if not has_answer(example):
        return _Doubt(name, f"{cause}, as only a conversation can show one", without)
    is_free = not getattr(example, "images", None)
    return _Doubt(name, cause, f"To show it: {_flag('dataset_image_field', [name])}" if is_free else "")


def _of_context(columns: Columns, name: str, sides: Sequence[Chat | Text], config: RunConfig) -> _Doubt | None:
    cell, cause = (
        columns.cells[name],
        f"the model is not shown {name}, so it would {columns.verb} the answer without that",
    )
    if not isinstance(cell, str | list | Mapping) or (isinstance(cell, str) and media.says_nothing(cell)):
        return None
    is_a_name = isinstance(cell, str) and bool(re.fullmatch(r"[\w./:-]{,200}", cell, re.ASCII))
    if name in TOOLS:
        return None if _has_tools(sides[0], cell) else _Doubt(name, cause)
    if name == "objects":
        found = next(filter(None, map(_PLACEHOLDERS.search, _texts(sides))), None)
        remedy = "Write the names and boxes into the text, in the form that your model was trained on."
        return _Doubt(name, f"its text has {found[0]}, which is not filled in from objects", remedy) if found else None
    if name in _HISTORIES:  # one that shares a turn with the example is another form of it
        within = list(_parts_within(cell, _texts(sides)))
        is_shown = is_a_name or not within or any(within)
    elif name in _CONTEXTS or _RETRIEVED.fullmatch(name) or name in _MAYBE_CONTEXTS:
        is_a_name &= name in _MAYBE_CONTEXTS
        is_another_question = name == "instruction" and (config.dataset_prompt_field or columns.is_formatted)
        is_shown = bool(is_a_name or is_another_question) or all(_parts_within(cell, _texts(sides, answers=False)))
    else:
        return None
    return None if is_shown else _Doubt(name, cause, _to_show(columns, name, sides[0]))


def _to_show(columns: Columns, name: str, example: Chat | Text) -> str:
    cell = columns.cells[name]
    if columns.is_formatted:
        return "To show it, use it in formatting_func."
    if columns.question and not isinstance(cell, Mapping):
        return f"To put it after the question: {_flag('dataset_prompt_field', [*columns.question, name])}"
    if isinstance(example, Chat) and isinstance(cell, str) and example.messages[0]["role"] != "system":
        return f"To make it the system turn: {_flag('dataset_system_field', [name])}"
    template = "choose a template that takes documents, with chat_template_path, or " * (name == "documents")
    return f"To show it, {template}write it into the conversation."


def _has_tools(example: Chat | Text, cell: Any) -> bool:
    with suppress(BadRecord):
        shown = example.text if isinstance(example, Text) else [t["function"]["name"] for t in example.tools or ()]
        return all(tool["function"]["name"] in shown for tool in tools.schemas(cell, lambda _: None) or ())
    return all(_parts_within(cell, _texts([example])))


def _texts(sides: Iterable[Chat | Text], answers: bool = True) -> list[str]:
    texts = []
    for side in sides:
        if isinstance(side, Text):
            texts.append(side.text if answers or not side.spans else side.text[: side.spans[-1][0] or None])
        else:
            turns = side.messages[: None if answers or side.messages[-1]["role"] != "assistant" else -1]
            texts += [turn.get(key, "") for turn in turns for key in ("content", "reasoning_content")]
    return texts


def _parts_within(cell: Any, texts: Sequence[str]) -> Iterator[bool]:
    """For each text in a cell, whether the example has it. Many sets repeat in a column what their turns say."""
    if isinstance(cell, str) and cell.startswith(("[", "{")) and not any(cell in text for text in texts):
        with suppress(BadRecord):
            cell = stored(cell, "it")
    if isinstance(cell, Mapping):
        key = next((key for key in ("content", "value", "text") if cell.get(key) is not None), None)
        cell = cell[key] if key else [part for part in cell.values() if isinstance(part, str | list | Mapping)]
    if isinstance(cell, list):
        for part in cell:
            yield from _parts_within(part, texts)
    elif cell is not None and (wanted := str(cell).strip()):
        yield any(wanted in text for text in texts)
