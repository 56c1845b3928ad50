"""What `xlatune generate` wrote, as data to train on: each of a record's answers is an example."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from xlatune.data.formats import columns as known
from xlatune.data.formats.messages import conversation
from xlatune.data.notes import is_lenient, warning
from xlatune.data.readers.reprs import stored
from xlatune.data.readers.values import column_name, copy_of, native
from xlatune.data.types import BadRecord, Item
from xlatune.errors import UserError

_IN_A_CSV = re.compile(r"(generated_text|finish_reason|token_ids|log_probs)(_\d+)?")
_AS_FORMULA = re.compile(r"\A'(?=\s*[=+\-@]|[\t\r])")
_REPLACED = {*known.ANSWERS, *known.CHOSEN, *known.REJECTED, *known.REASONING}


def by_answer(items: Iterator[Item]) -> Iterator[Item]:
    """A cut answer is left out, since the model would learn to stop there."""
    for item in items:
        if (answers := answers_in(item.record)) is None:
            yield item
            continue
        asked = _without_answer(item)
        for text, reason in answers:
            if reason == "stop":
                remarks = *item.remarks, "its generated answer is learned, in place of any other"
                yield item._replace(record=copy_of(item.record, asked | {"response": text}), remarks=remarks)
            else:
                yield item._replace(record={}, remarks=(warning("left out, as its generated answer was cut short"),))


def answers_in(record: Any) -> list[tuple[str, str]] | None:
    if not isinstance(record, Mapping) or is_lenient():
        return None
    if isinstance(listed := record.get("answers"), list):
        is_ours = all(isinstance(one, Mapping) and one.keys() >= {"text", "finish_reason"} for one in listed)
        return [(one["text"], one["finish_reason"]) for one in listed] if is_ours and listed else None
    ends = [name.removeprefix("generated_text") for name in map(str, record) if name.startswith("generated_text")]
    pairs = ((record[f"generated_text{end}"], record.get(f"finish_reason{end}")) for end in ends)
    return [(_AS_FORMULA.sub("", text or ""), reason) for text, reason in pairs if reason in ("stop", "length")] or None


def _without_answer(item: Item) -> dict[str, Any]:
    kept = {}
    for name, cell in item.record.items():
        if (plain := column_name(str(name))) in _REPLACED or name == "answers" or _IN_A_CSV.fullmatch(str(name)):
            continue
        if plain in known.CONVERSATIONS and str(cell).lstrip()[:1] == "[":
            try:
                turns = conversation(native(stored(cell, plain)), plain, lambda _: None)
            except BadRecord as problem:
                raise UserError(f"{item.place}: {problem}") from None
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
            cell = turns
        kept[name] = cell
    return kept
