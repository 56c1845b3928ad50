"""What the names of columns mean, and a record's cells under those names."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.notes import Note, Rule
from xlatune.data.readers.json_values import TOO_DEEP
from xlatune.data.readers.values import Doubtful, Struct, column_name, native, single
from xlatune.data.types import BadRecord, Record
from xlatune.errors import did_you_mean

CONVERSATIONS = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns", "contents")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "human")
# These often hold something else, so they are the prompt only where no column above is.
SECOND_PROMPTS = ("input", "inputs", "input_text", "article", "document", "source", "src", "text")
ANSWERS: tuple[str, ...] = ("completion", "output", "response", "answer", "solution", "target", "targets")
ANSWERS += ("output_text", "assistant", "reply", "summary", "tgt")
CONTEXTS = ("input", "context", "passage", "choices", "options")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TEXTS = ("text", "content")
IMAGES, SOUND_AND_FILM = ("image", "images"), ("audio", "audios", "video", "videos")
OUTER_IMAGES = "outer_images"  # of the record whose list this one stood in
# Columns of our own. The first has, for each column whose values rank a set's answers, an entry of dataset_filter.
RANKED_BY = "xlatune_ranked_by"
FORMATTED, READ = "xlatune_text", "xlatune_read"  # what a formatting_func gave, and as JSON the columns that it read
CAPTIONS = (*TEXTS, "caption", *ANSWERS)
TOOLS = ("tools", "functions", "toolconfig")
REASONING = ("reasoning", "reasoning_content", "thinking")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_answer", "preferred_output", "preferred_response")
_NOT_PREFERRED = ("non_preferred_output", "non_preferred_response")
REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_answer", *_NOT_PREFERRED)


def asked_for(config: RunConfig) -> list[str]:
    fields = (config.dataset_messages_field, config.dataset_text_field, config.dataset_completion_field)
    return [column_name(name) for name in (*fields, *(config.dataset_prompt_field or ())) if name]


class Columns:
    """A record's cells by their plain names. Remembers which were used, to say which were not."""

    def __init__(self, record: Mapping[str, Any], note: Note) -> None:
        self.note, self._in_table = note, isinstance(record, Struct)
        self.ranked_by: Mapping[str, str | None] = record.get(RANKED_BY, {})
        self.is_formatted = FORMATTED in record
        self.used: list[str] = list(map(column_name, json.loads(record.get(READ, "[]"))))
        self.verb = "learn"  # what the model does with the answer, for messages
        self.question: list[str] = []  # the columns that are joined into it
        record = {name: cell for name, cell in record.items() if name not in (RANKED_BY, FORMATTED, READ)}
        if self.is_formatted:  # the function could tell two names apart by their case
            record = {column_name(str(name)): cell for name, cell in record.items()}
        self.all = [column_name(str(name)) for name in record]
        self.written = dict(zip(self.all, map(str, record), strict=True))
        if len(self.written) < len(self.all):
            raise BadRecord(f"two columns have the same name but for case or spaces: {', '.join(map(str, record))}.")
        try:
            cells = zip(self.all, map(native, record.values()), strict=True)
            self.cells: Record = {name: cell for name, cell in cells if cell is not None}
        except RecursionError:
            raise BadRecord(TOO_DEEP) from None
        if len(self.cells) < sum(cell is not None for cell in record.values()) and not self.is_formatted:
            note(Rule.ONE_SPELLING)  # NaN is no answer

    @property
    def unused(self) -> list[str]:
        return self.among(self.all)

    @property
    def is_blank(self) -> bool:
        return all(cell == "" and not isinstance(cell, Doubtful) for cell in self.cells.values())

    def among(self, names: Iterable[str], also_used: bool = False) -> list[str]:
        return [name for name in names if name in self.cells and (also_used or name not in self.used)]

    def take(self, name: str) -> Any:
        if name not in self.all:
            raise BadRecord(f"it has no column {name}; it has {', '.join(self.all)}.{did_you_mean(name, self.all)}")
        self.used.append(name)
        return single(self.cells.get(name, ""), self.note, self._in_table)

    def one_of(self, names: Iterable[str], asked: str | None, flag: str) -> str | None:
        found = [column_name(asked)] if asked else self.among(names)
        if len(found) > 1 and (filled := [name for name in found if self.cells[name] != ""]):
            if any(self.cells[name] != self.cells[filled[0]] for name in filled):
                raise BadRecord(f"either of {' and '.join(filled)} could be meant. Choose with {flag}.")
            return filled[0]
        return found[0] if found else None
