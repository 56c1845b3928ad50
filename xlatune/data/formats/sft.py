"""The formats of one example: a conversation, a question and its answer, a text or tokens."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, cast

from xlatune.config import RunConfig
from xlatune.data.formats import columns as known
from xlatune.data.formats import image_slots, pretokenized, quality_columns, tools, unused_columns
from xlatune.data.formats.columns import Columns, asked_for
from xlatune.data.formats.documents import Render
from xlatune.data.formats.messages import CONTENT, cell_text, conversation, is_content, is_turn, is_whole
from xlatune.data.formats.schema import has_format, suggested_flags
from xlatune.data.notes import Kind, Note, Remark, Rule, applies, is_lenient, warning
from xlatune.data.readers.json_values import parsed
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.tables import NAME_THE_COLUMNS
from xlatune.data.readers.values import Doubtful, Struct, as_meant, column_name, from_arrow
from xlatune.data.types import BadRecord, Chat, Content, Message, Text

NO_TOWER = "this model has no vision tower"
SOME_ANSWER = {"role": "assistant", "content": "An answer"}  # stands in for the one that a prompt lacks
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*(['"])(role|from|content)\1\s*:""")
UNKNOWN = "of no known format"


def to_content(
    record: Any, config: RunConfig, note: Note, why_no_vision: str | None = NO_TOWER, render: Render | None = None
) -> Content | None:
    """None, with a note, if the record has nothing to learn. `render` tells whether the template shows documents."""
    if isinstance(record, Text):
        return record if record.text.strip() else None
    if isinstance(record, list | str):
        record = {"messages" if isinstance(record, list) else "text": record}
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be a mapping of columns, not {record!r}.")
    # A table's nulls outlast it, in a list of its rows or in the JSON that it writes.
    if not isinstance(record, Struct) and any(tools.is_filled(record.get(name)) for name in known.TOOLS):
        record = from_arrow(record)
    columns = Columns(record, note)
    if columns.is_formatted:
        text = cell_text(record[known.FORMATTED] or "", "the result of formatting_func")
        if not text:
            return None
        kind, example = "plain text, by formatting_func", cast(Content | None, Text(text) if text.strip() else None)
    elif columns.is_blank:
        return None
    else:
        kind, example = _with_images(columns, config, why_no_vision)
    if isinstance(example, Chat | Text):  # the other columns of tokens are what they were made from
        if is_lenient() and unused_columns.has_answer(example) and quality_columns.was_dropped(columns):
            return None
        unused_columns.check_verdicts(columns, example, config)
        (example,) = unused_columns.check_inputs(columns, [example], config, why_no_vision, render)
        unused_columns.check_answers(columns, example, config)
    remark = f"read as {kind}, from {', '.join(columns.used)}"
    if unused := columns.unused:
        remark += f". Not used: {', '.join(unused)}"
        if not asked_for(config) and has_format([*unused, "prompt"]):
            remark += f". To read it another way, {NAME_THE_COLUMNS[:-1]}"
    note(remark)
    if example is None:
        note(warning("left out, as there is no answer or text"))
    warn_of_empty_question(example, note)
    return example


def _with_images(columns: Columns, config: RunConfig, why_no_vision: str | None) -> tuple[str, Content | None]:
    if media := [name for name in columns.among(known.SOUND_AND_FILM) if columns.cells[name] and not asked_for(config)]:
        raise BadRecord(
            f"it has {media[0]}, and xlatune trains on text and images only.\n"
            f"  To train without: {unused_columns.ignoring(media, config)}"
        )
    images = image_slots.from_columns(columns, config, why_no_vision)
    is_shown = bool(images) and not config.ignore_images
    kind, example = (is_shown and _captioned(columns, config)) or convert(columns, config, is_shown)
    if isinstance(example, Chat):
        example = image_slots.placed(example, images, config, why_no_vision, columns.note)
    elif kind == "tokens" and columns.among(["pixel_values"]) and not config.ignore_images:
        if not (why_no_vision and is_lenient()):
            raise BadRecord(
                "it has pixel_values, and xlatune runs the processor itself. Give the conversations and their images "
                f"as they were before that. {image_slots.TO_GO_WITHOUT}"
            )
    elif example and is_shown:
        image_slots.refuse_unshown(f"it has an image beside {kind}, and only a conversation can show one", columns.note)
    return kind, example


def warn_of_empty_question(example: Content | None, note: Note) -> None:
    if isinstance(example, Chat) and any(m["role"] == "user" and not m["content"].strip() for m in example.messages):
        note(warning("a question is empty, and its answer is learned all the same"))


def _captioned(columns: Columns, config: RunConfig) -> tuple[str, Content | None] | None:
    """An image with one text, and no question."""
    asked = config.dataset_completion_field
    texts = [column_name(asked)] if asked else columns.among(known.CAPTIONS)
    questions = set(columns.among((*known.CONVERSATIONS, *known.PROMPTS, *known.SECOND_PROMPTS))).difference(texts)
    if questions or len(texts) != 1 or len(asked_for(config)) > bool(asked):
        return None
    answer = as_turns(columns, texts[0], "assistant")
    return "an image and its text", chat_of(columns, config, [{"role": "user", "content": ""}], answer)


def convert(columns: Columns, config: RunConfig, has_images: bool = False) -> tuple[str, Content | None]:
    if config.dataset_text_field:
        if columns.among(["input_ids"]) and column_name(config.dataset_text_field) not in columns.all:
            return "tokens", pretokenized.tokens(columns)  # as in TRL, one of a script's sets may be tokenised already
        return _document(columns, column_name(config.dataset_text_field))
    if not (config.dataset_prompt_field or config.dataset_completion_field):
        if columns.among(["input_ids"]) and not config.dataset_messages_field:
            return "tokens", pretokenized.tokens(columns)
        if columns.among(["segments"]) and not config.dataset_messages_field:
            return "segments", pretokenized.segments(columns.take("segments"))
        name = columns.one_of(known.CONVERSATIONS, config.dataset_messages_field, "dataset_messages_field")
        answers = columns.among(known.ANSWERS)
        # Beside an answer, a column such as `dialogue` may be a transcript to sum up.
        if name and not (
            answers
            and isinstance(columns.cells.get(name), str)
            and not config.dataset_messages_field
            and columns.cells[name].lstrip()[:1] != "["
        ):
            return _conversation(columns, config, name)
    if pair := _pair(columns, config, has_images):
        return pair
    if is_turn(columns.cells):
        text = next(iter(columns.among(CONTENT)), "content")
        raise BadRecord(
            "it is a single turn of a conversation. Gather each conversation's turns, in order, as a list under "
            f"messages. To learn each turn as plain text, set dataset_text_field={text}."
        )
    if texts := columns.among(known.TEXTS):
        return _document(columns, texts[0])
    _refuse_preferences(columns)
    if columns.among(known.PROMPTS + known.SECOND_PROMPTS) and any(
        name in columns.all for name in known.ANSWERS
    ):  # its answer is null
        return "a question and its answer", None
    if columns.among(known.ANSWERS) and (name := next((name for name in known.PROMPTS if name in columns.all), None)):
        raise BadRecord(f"it has an answer, and no {name}.\n  To leave out such records: --dataset_filter {name}!=")
    flags = suggested_flags({name: cell for name, cell in columns.cells.items() if isinstance(cell, str)}, config)
    raise BadRecord(
        f"its columns ({', '.join(columns.all)}) are {UNKNOWN}. Add what is missing, or {NAME_THE_COLUMNS}"
        + f"\n  For example: {flags}" * bool(flags)
    )


def _refuse_preferences(columns: Columns) -> None:
    if chosen := [key for key in columns.among(known.CHOSEN) if isinstance(columns.cells[key], str | list | Mapping)]:
        raise BadRecord(
            "it is preference data, which `xlatune dpo` trains on. To learn the chosen answers alone, set "
            f"dataset_completion_field={chosen[0]}."
        )


def _conversation(columns: Columns, config: RunConfig, name: str) -> tuple[str, Content | None]:
    messages = conversation(columns.take(name) or [], name, columns.note)
    if messages and messages[-1]["role"] != "assistant":  # the answer may have a column of its own
        if answer := columns.one_of(known.ANSWERS, None, "dataset_completion_field"):
            if len(columns.among(known.ANSWERS)) > 1:
                columns.note(Rule.ANSWER_COLUMN)
            completion = as_turns(columns, answer, "assistant")
            return "a conversation and its answer", chat_of(columns, config, messages, completion)
        if not config.dataset_messages_field:
            _refuse_preferences(columns)
    return "a conversation", chat_of(columns, config, [], messages)


def _document(columns: Columns, name: str) -> tuple[str, Content | None]:
    text = cell_text(columns.take(name), name)
    return "plain text", Text(text) if text.strip() else None


def _pair(columns: Columns, config: RunConfig, has_images: bool) -> tuple[str, Content | None] | None:
    answer = columns.one_of(known.ANSWERS, config.dataset_completion_field, "dataset_completion_field")
    asked = [column_name(name) for name in config.dataset_prompt_field or ()]
    others = [name for name in (*known.PROMPTS, *known.SECOND_PROMPTS, *known.CONVERSATIONS) if name != answer]
    if answer is None and not asked:
        return None
    if not asked:
        prompt = columns.one_of([name for name in known.PROMPTS if name != answer], None, "dataset_prompt_field")
        prompt = prompt or next(iter(columns.among(others)), None)
        if prompt is None and not config.dataset_completion_field:
            return None
        contexts = (name for name in columns.among(known.CONTEXTS) if name not in (prompt, answer))
        asked = [prompt, *contexts] if prompt else []
    if answer and not asked:  # a preference pair with no prompt holds whole conversations
        parse_turns(columns, answer)
        if is_whole(columns.cells.get(answer)):
            return _conversation(columns, config, answer)
    if not asked or answer is None:
        missing = "dataset_prompt_field" if answer else "dataset_completion_field"
        raise BadRecord(f"set {missing} too; its columns are {', '.join(columns.all)}.")

    # Beside a plain question, an answer may be JSON that is to be learned.
    parse_turns(columns, answer, takes_json=parse_turns(columns, asked[0]) or answer in known.CHOSEN)
    cells = [columns.cells.get(name, "") for name in (asked[0], answer)]
    is_raw = (asked, answer) == (["prompt"], "completion") and not columns.among((*known.SYSTEMS, "tools", "history"))
    is_raw &= not (has_images or image_slots.has_inline_image(cells[0]))
    has_turns = any(is_turns(cell) or is_turn(cell) for cell in cells)
    if not (not is_raw if config.use_chat_template is None else config.use_chat_template) and not has_turns:
        start, end = joined(columns, asked), cell_text(columns.take(answer), answer)
        kind = "text to continue, as in TRL (use_chat_template=true makes it a conversation)"
        span = (len(start) if config.completion_only_loss else 0, len(start + end))
        return kind, Text(start + end, [span], prompt=len(start)) if end.strip() else None
    if is_turns(cells[0]):
        question = as_turns(columns, asked[0], "user")
    else:
        question = [{"role": "user", "content": joined(columns, asked)}]
    return "a question and its answer", chat_of(columns, config, question, as_turns(columns, answer, "assistant"))


def parse_turns(columns: Columns, name: str, takes_json: bool = True) -> bool:
    """A CSV can hold turns only as text: JSON, or Python's repr."""
    cell = columns.cells.get(name)
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return False
    try:
        value, is_json = parsed(cell, name), True
    except BadRecord:
        is_json = False
        try:
            value = stored(cell, name)
        except BadRecord:
            if _LIKE_TURNS.match(cell) and (takes_json or "'role'" in cell) and not is_lenient():
                raise BadRecord(
                    f"{name} looks like turns, and is neither JSON nor a whole repr. A spreadsheet may have cut it "
                    "short. Write it with json.dumps, or save the data as JSONL."
                ) from None
            return False
    is_request = isinstance(value, Mapping) and isinstance(value.get("messages"), list)
    listed = value["messages"] if is_request else value if isinstance(value, list) else [value]
    if not (listed and all(map(is_turn, listed))) or (is_json and not takes_json):
        return False
    if is_json and not (is_request or cell[0].isspace()):
        columns.note(Rule.TURNS_AS_JSON)
    elif not applies(Rule.TURNS_AS_REPR, columns.note):
        return False
    columns.cells[name] = value
    return True


def is_turns(cell: Any) -> bool:
    cell = cell.get("messages") if isinstance(cell, Mapping) else cell
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], Mapping)


def as_turns(columns: Columns, name: str, role: str) -> list[Message]:
    cell = columns.take(name)
    if isinstance(cell, Mapping) and ("role" in cell or "from" in cell):
        cell = [cell]
    elif isinstance(cell, Mapping) and "messages" in cell:  # OpenAI's preference files hold a whole request
        columns.cells |= {"tools": cell["tools"]} if cell.get("tools") else {}
        columns.all += ["tools"] if cell.get("tools") else []
        cell = cell["messages"]
    if is_content(cell):
        cell = [{"role": role, "content": cell}]
    if is_turns(cell):
        return conversation(cell, name, columns.note)
    return [{"role": role, "content": cell_text(cell, name)}]


def joined(columns: Columns, names: list[str]) -> str:
    columns.question = names
    for name in () if is_lenient() else names:
        if isinstance(cell := columns.cells.get(name), Doubtful) and not cell:
            raise BadRecord(
                f"its answer would be learned without {name}: {cell.warning}.\n"
                f"  To leave out such records: --dataset_filter {shlex.quote(name + '!=')}"
            )
    cells = [(name, columns.take(name)) for name in names]
    texts = [
        "\n".join(_entry(entry, name) for entry in cell) if isinstance(cell, list) else cell_text(cell, name)
        for name, cell in cells
    ]
    return "\n\n".join(text for text in texts if text.strip())


def _entry(entry: Any, name: str) -> str:
    """Of a list, such as that of a question's documents."""
    if isinstance(entry, Mapping):
        return "\n".join(f"{key}: {cell_text(part, name)}" for key, part in entry.items() if part is not None)
    return cell_text(entry, name)


def chat_of(columns: Columns, config: RunConfig, prompt: list[Message], completion: list[Message]) -> Chat | None:
    opening: list[Message] = []
    if name := columns.one_of(known.SYSTEMS, config.dataset_system_field, "dataset_system_field"):
        cell = columns.take(name)
        system = conversation(
            [{"role": "system", "content": cell.get("parts") if isinstance(cell, Mapping) else cell}],
            name,
            columns.note,
        )
        if system[0]["content"].strip() and system != (prompt + completion)[:1]:
            opening = system
    has_history = prompt and columns.among(["history"])
    history = conversation(columns.take("history") or [], "history", columns.note) if has_history else []
    if prompt and completion[: len(prompt)] == prompt:  # preference sets repeat the prompt in `chosen`
        completion = completion[len(prompt) :]
    if prompt and (name := next(iter(columns.among(known.REASONING)), None)) and completion:
        completion[-1] |= {"reasoning_content": text} if (text := cell_text(columns.take(name), name)) else {}
    messages = opening + history + prompt + completion
    if config.system_prompt and messages and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": config.system_prompt})
        columns.note("given system_prompt as the system turn")
        columns.note(Remark(Kind.SYSTEM_PROMPT))
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if messages and not answers and config.assistant_only_loss:
        return None
    besides = {"tool_calls", "reasoning_content"}
    empty = [i for i in answers if not (messages[i]["content"].strip() or messages[i].keys() & besides)]
    if not messages or (answers and answers == empty):
        return None
    unlearned = frozenset([index for index in answers if messages[index].pop("weight", 1) == 0] + empty)
    schemas = next((tools.schemas(columns.take(name), columns.note) for name in columns.among(known.TOOLS)), None)
    if "toolconfig" in columns.used:
        columns.note(Rule.TOOL_CONFIG)
    tools.settle_arguments(messages, schemas, columns.note)
    options = (
        stored(columns.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if columns.among(["chat_template_kwargs"])
        else {}
    )
    if not isinstance(options, Mapping):
        raise BadRecord("chat_template_kwargs must be a mapping.")
    # The answers of a history are learned, as in the tools that write one.
    prompt_turns = len(messages) - len(completion) if prompt and not history else 0
    return Chat(messages, unlearned, prompt_turns, schemas, as_meant(options, columns.note))
