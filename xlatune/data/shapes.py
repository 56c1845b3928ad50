"""Recognise a record's shape by its columns, and convert it into an example."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from xlatune.config import SFTConfig
from xlatune.data import turns
from xlatune.data.example import BadRecord, Chat, Example, Message, Note, Record, Text, Tokens
from xlatune.data.json_values import parsed
from xlatune.errors import did_you_mean

CONVERSATIONS = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns", "contents")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "human")
# These often hold something else, so they are the prompt only where no column above is.
SECOND_PROMPTS = ("input", "inputs", "input_text", "article", "document", "source", "src", "text")
ANSWERS = (
    "completion",
    "output",
    "response",
    "answer",
    "solution",
    "target",
    "targets",
    "output_text",
    "assistant",
    "reply",
    "summary",
    "tgt",
)
CONTEXTS = ("input", "context", "passage", "choices", "options")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TEXTS = ("text", "content")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
NAME_THE_COLUMNS = (
    "say which columns to use, with dataset_prompt_field and dataset_completion_field, "
    "dataset_messages_field or dataset_text_field."
)


@functools.lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").lower())


def _asked(config: SFTConfig) -> list[str]:
    fields = (config.dataset_messages_field, config.dataset_text_field, config.dataset_completion_field)
    return [column_name(name) for name in (*fields, *(config.dataset_prompt_field or ())) if name]


def has_shape(columns: Iterable[str], config: SFTConfig | None = None) -> bool:
    names = {column_name(name) for name in columns}
    if config and (asked := _asked(config)):
        return not names.isdisjoint(asked)
    is_pair = not names.isdisjoint(PROMPTS + SECOND_PROMPTS) and not names.isdisjoint((*ANSWERS, "chosen"))
    return is_pair or not names.isdisjoint((*CONVERSATIONS, *TEXTS, "input_ids", "segments"))


class _Columns:
    """A record's cells by their plain names. Remembers which were used, to say which were not."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.all = [column_name(str(name)) for name in record]
        if len(set(self.all)) < len(self.all):
            raise BadRecord(
                f"two of its columns have the same name but for case or spaces: {', '.join(map(str, record))}."
            )
        cells = zip(self.all, record.values(), strict=True)
        self.cells: Record = {
            name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in cells if cell is not None
        }
        self.used: list[str] = []

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.cells and name not in self.used]

    def take(self, name: str) -> Any:
        if name not in self.all:
            raise BadRecord(f"it has no column {name}; it has {', '.join(self.all)}.{did_you_mean(name, self.all)}")
        self.used.append(name)
        return self.cells.get(name, "")

    def one_of(self, names: Iterable[str], asked: str | None, flag: str) -> str | None:
        found = [column_name(asked)] if asked else self.among(names)
        if len(found) > 1 and (filled := [name for name in found if self.cells[name] != ""]):
            if any(self.cells[name] != self.cells[filled[0]] for name in filled):
                raise BadRecord(f"either of {' and '.join(filled)} could be meant. Choose with {flag}.")
            return filled[0]
        return found[0] if found else None


def to_example(record: Any, config: SFTConfig, note: Note) -> Example | None:
    """None, with a note, if the record has nothing to learn."""
    if isinstance(record, Text):
        return record if record.text.strip() else None
    if isinstance(record, list | str):
        record = {"messages" if isinstance(record, list) else "text": record}
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be a mapping of columns, not {record!r}.")
    columns = _Columns(record)
    if all(cell == "" for cell in columns.cells.values()):
        return None
    if media := [name for name in columns.among(MEDIA) if columns.cells[name] and not _asked(config)]:
        raise BadRecord(
            f"it has {media[0]}, and xlatune trains on text only. To train without them, {NAME_THE_COLUMNS}"
        )
    kind, example = _convert(columns, config)
    remark = f"read as {kind}, from {', '.join(columns.used)}"
    if unused := [name for name in columns.all if name not in columns.used and name in columns.cells]:
        remark += f". Not used: {', '.join(unused)}"
        if not _asked(config) and has_shape([*unused, "prompt"]):
            remark += f". To read it another way, {NAME_THE_COLUMNS[:-1]}"
    note(remark)
    if example is None:
        note("warning: left out, as there is no answer or text")
    elif isinstance(example, Chat) and any(m["role"] == "user" and not m["content"].strip() for m in example.messages):
        note("warning: a question is empty, and its answer is learned all the same")
    return example


def _convert(columns: _Columns, config: SFTConfig) -> tuple[str, Example | None]:
    if config.dataset_text_field:
        return _document(columns, column_name(config.dataset_text_field))
    if not (config.dataset_prompt_field or config.dataset_completion_field):
        if columns.among(["input_ids"]) and not config.dataset_messages_field:
            return "tokens", _tokens(columns, config)
        if columns.among(["segments"]) and not config.dataset_messages_field:
            return "segments", _segments(columns.take("segments"))
        name = columns.one_of(CONVERSATIONS, config.dataset_messages_field, "dataset_messages_field")
        answers = columns.among(ANSWERS)
        # Beside an answer, a column such as `dialogue` may be a transcript to sum up.
        if name and not (
            answers
            and isinstance(columns.cells.get(name), str)
            and not config.dataset_messages_field
            and columns.cells[name].lstrip()[:1] != "["
        ):
            messages = turns.conversation(columns.take(name) or [], name)
            if len(answers) == 1 and messages and messages[-1]["role"] != "assistant":
                return "a conversation and its answer", _chat(
                    columns, config, messages, _as_turns(columns, answers[0], "assistant")
                )
            return "a conversation", _chat(columns, config, [], messages)
    if pair := _pair(columns, config):
        return pair
    if text := columns.among(TEXTS):
        return _document(columns, text[0])
    if columns.among(["chosen"]):
        raise BadRecord(
            "it is preference data. "
            "To learn the chosen answers, set dataset_completion_field or dataset_messages_field to chosen."
        )
    if columns.among(PROMPTS + SECOND_PROMPTS) and any(name in columns.all for name in ANSWERS):  # its answer is null
        return "a question and its answer", None
    raise BadRecord(
        f"its columns ({', '.join(columns.all)}) are of no known shape. Add what is missing, or {NAME_THE_COLUMNS}"
    )


def _document(columns: _Columns, name: str) -> tuple[str, Example | None]:
    text = turns.cell_text(columns.take(name), name)
    return "plain text", Text(text) if text.strip() else None


def _pair(columns: _Columns, config: SFTConfig) -> tuple[str, Example | None] | None:
    answer = columns.one_of(ANSWERS, config.dataset_completion_field, "dataset_completion_field")
    asked = [column_name(name) for name in config.dataset_prompt_field or ()]
    others = [name for name in (*PROMPTS, *SECOND_PROMPTS, *CONVERSATIONS) if name != answer]
    if answer is None and not asked:
        return None
    if not asked:
        prompt = columns.one_of([name for name in PROMPTS if name != answer], None, "dataset_prompt_field")
        prompt = prompt or next(iter(columns.among(others)), None)
        if prompt is None and not config.dataset_completion_field:
            return None
        asked = [prompt, *(name for name in columns.among(CONTEXTS) if name not in (prompt, answer))] if prompt else []
    if not asked or answer is None:
        missing = "dataset_prompt_field" if answer else "dataset_completion_field"
        raise BadRecord(f"set {missing} too; its columns are {', '.join(columns.all)}.")

    cells = [columns.cells.get(name, "") for name in (asked[0], answer)]
    is_raw = (asked, answer) == (["prompt"], "completion") and not columns.among((*SYSTEMS, "tools", "history"))
    if not (not is_raw if config.use_chat_template is None else config.use_chat_template) and not any(
        map(_is_turns, cells)
    ):
        start, end = _joined(columns, asked), turns.cell_text(columns.take(answer), answer)
        kind = "text to continue, as in TRL (use_chat_template=true makes it a conversation)"
        span = (len(start) if config.completion_only_loss else 0, len(start + end))
        return kind, Text(start + end, [span]) if end.strip() else None
    question = (
        _as_turns(columns, asked[0], "user")
        if _is_turns(cells[0])
        else [{"role": "user", "content": _joined(columns, asked)}]
    )
    return "a question and its answer", _chat(columns, config, question, _as_turns(columns, answer, "assistant"))


def _is_turns(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], Mapping)


def _as_turns(columns: _Columns, name: str, role: str) -> list[Message]:
    cell = columns.take(name)
    if isinstance(cell, Mapping) and ("role" in cell or "from" in cell):
        cell = [cell]
    return (
        turns.conversation(cell, name) if _is_turns(cell) else [{"role": role, "content": turns.cell_text(cell, name)}]
    )


def _joined(columns: _Columns, names: list[str]) -> str:
    cells = [(name, columns.take(name)) for name in names]
    texts = [
        "\n".join(turns.cell_text(line, name) for line in (cell if isinstance(cell, list) else [cell]))
        for name, cell in cells
    ]
    return "\n\n".join(text for text in texts if text.strip())


def _chat(columns: _Columns, config: SFTConfig, prompt: list[Message], completion: list[Message]) -> Chat | None:
    opening: list[Message] = []
    if name := columns.one_of(SYSTEMS, config.dataset_system_field, "dataset_system_field"):
        cell = columns.take(name)
        system = turns.conversation(
            [{"role": "system", "content": cell.get("parts") if isinstance(cell, Mapping) else cell}], name
        )
        if system[0]["content"].strip() and system != (prompt + completion)[:1]:
            opening = system
    history = (
        turns.conversation(columns.take("history") or [], "history") if prompt and columns.among(["history"]) else []
    )
    if prompt and completion[: len(prompt)] == prompt:  # preference sets repeat the prompt in `chosen`
        completion = completion[len(prompt) :]
    if (
        prompt
        and (name := next(iter(columns.among(("reasoning", "reasoning_content", "thinking"))), None))
        and completion
    ):
        completion[-1] |= {"reasoning_content": text} if (text := turns.cell_text(columns.take(name), name)) else {}
    messages = opening + history + prompt + completion
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if messages and not answers and config.assistant_only_loss:
        return None
    empty = [
        i
        for i in answers
        if not (messages[i]["content"].strip() or messages[i].keys() & {"tool_calls", "reasoning_content"})
    ]
    if not messages or (answers and answers == empty):
        return None
    unlearned = frozenset([index for index in answers if messages[index].pop("weight", 1) == 0] + empty)
    tools = next((turns.tools(columns.take(name)) for name in columns.among(("tools", "functions"))), None)
    options = (
        parsed(columns.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if columns.among(["chat_template_kwargs"])
        else {}
    )
    if not isinstance(options, Mapping):
        raise BadRecord("chat_template_kwargs must be a mapping.")
    # The answers of a history are learned, as in the tools that write one.
    prompt_turns = len(messages) - len(completion) if prompt and not history else 0
    return Chat(messages, unlearned, prompt_turns, tools, dict(options))


def _segments(cell: Any) -> Text:
    segments = parsed(cell, "segments")
    if not isinstance(segments, list) or not all(
        isinstance(part, Mapping) and {"text", "label"} <= part.keys() for part in segments
    ):
        raise BadRecord("each of its segments needs a text and a label.")
    text, spans = "", []
    for part in segments:
        start, text = len(text), text + turns.cell_text(part["text"], "a segment")
        spans += [(start, len(text))] if part["label"] else []
    return Text(text, spans, opens=False, closes=False)  # the format spells its own special tokens


def _tokens(columns: _Columns, config: SFTConfig) -> Tokens | None:
    def numbers(name: str) -> list[int]:
        values = parsed(columns.take(name), name)
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise BadRecord(f"{name} must be a list of whole numbers.")
        if name != "input_ids" and len(values) != len(ids):
            raise BadRecord(f"{name} has {len(values)} entries, and input_ids {len(ids)}.")
        return values

    ids = numbers("input_ids")
    if columns.among(["seq_lengths"]) or any(0 in numbers(name)[1:] for name in columns.among(["position_ids"])):
        raise BadRecord("it is already packed. Give one example a row; xlatune packs them.")
    masks = [numbers(name) for name in columns.among(MASKS)]
    for name in columns.among(["labels"]):
        labels = numbers(name)
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise BadRecord("labels must be input_ids, not shifted, with -100 where there is no loss.")
        masks.append([label != -100 for label in labels])
    real = next(map(numbers, columns.among(["attention_mask"])), [1] * len(ids))
    kept = [index for index in range(len(ids)) if real[index]]
    return (
        Tokens([ids[index] for index in kept], [all(mask[index] for mask in masks) for index in kept]) if kept else None
    )
