"""A labelled record: which columns hold its text and its label, and the text or the conversation that they make."""

import re
import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xlatune.config import RunConfig
from xlatune.data.formats import columns as known
from xlatune.data.formats import image_slots, sft
from xlatune.data.formats.columns import Columns
from xlatune.data.formats.messages import cell_text, conversation
from xlatune.data.formats.schema import Schema
from xlatune.data.notes import warning
from xlatune.data.readers.values import column_name
from xlatune.data.task import PLACEHOLDER
from xlatune.data.types import BadRecord, Chat, Text
from xlatune.errors import UserError

GROUP, WEIGHT = "group", "sample_weight"
_SHORT = "sentence", "review", "comment", "comment_text", "tweet", "message", "utterance", "question", "query", "prompt"
_TEXTS = (*known.TEXTS, *_SHORT, "full_text", "body", "document", "input", "description", "excerpt", "essay")
_PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis"))
_LABELS = ("label", "labels", "target", "probabilities")
_SECOND_LABELS = ("class", "category", "intent", "sentiment", "topic", "score", "rating", "stars", "tag", "tags", "y")
_ID = re.compile(r"(\w+_)?(id|idx|index)|unnamed:.*")
_OF_A_CLASS = "probability_"
_WORDY = 4  # words in the usual cell of a column that could be the text
_TEXT_ONLY = "a classifier reads text only"


def _named(names: str | Sequence[str] | None) -> list[str]:
    return [column_name(name) for name in ([names] if isinstance(names, str) else names or ())]


def _asked_texts(config: Any) -> list[str]:
    inside = PLACEHOLDER.findall(config.input_template or "")
    names = config.dataset_text_field or config.dataset_messages_field or [one for one in inside if '"' not in one]
    return list(dict.fromkeys(_named(names)))


class LabelledSchema(Schema):
    example_columns = "text", "label"

    def __init__(self, config: RunConfig, asked: Sequence[str] | None = None, is_for_prompts: bool = False) -> None:
        """`asked` are the columns that a trained model reads."""
        self.config, self.is_for_prompts = config, is_for_prompts
        self.asked = [*_asked_texts(config), *_named(config.dataset_label_field)] if asked is None else list(asked)

    def has_format(self, columns: Iterable[str], by_settings: bool = True) -> bool:
        usual = (*_TEXTS, *known.CONVERSATIONS, *_LABELS, *_SECOND_LABELS, *(first for first, _ in _PAIRS))
        return not {*_named(list(columns))}.isdisjoint(self.asked if by_settings and self.asked else usual)

    def names_an_exchange(self, columns: Sequence[str]) -> bool:
        return False

    def suggested_flags(self, record: Mapping[str, object]) -> str:
        names = sorted((k for k in record if not _ID.fullmatch(column_name(k))), key=lambda k: -len(str(record[k])))
        labels = _flag("label", names[-1:]) if len(names) > 1 and not self.is_for_prompts else ""
        count = max(1, len(self.asked) * self.is_for_prompts)  # a trained model takes one for each of its own
        texts = [name for name in record if name in names[:count]]
        return f"{_flag('text', texts)} {labels}".strip() if len(names) >= count else ""

    def opens_a_conversation(self, first: Any) -> bool:
        return False


def _flag(part: str, names: Iterable[str]) -> str:
    return f"--dataset_{part}_field {shlex.join(map(column_name, names))}"


def choose_columns(records: Sequence[Columns], config: Any, source: str) -> tuple[list[str], list[str]]:
    """Those of the text and those of the label, by the settings or by the first records."""
    texts, labels = _asked_texts(config), _named(config.dataset_label_field)
    others = [config.dataset_group_field or GROUP, config.dataset_weight_field or WEIGHT]
    taken = {*texts, *labels, *_named(others), *_named(config.dataset_ignore_columns)}
    if predicted := [name for name in predicted_columns(records[0]) if name not in taken]:
        labels, taken = labels or predicted, taken | {*predicted, "prediction", "fold"}
    free = [name for name in records[0].all if name not in taken and not _ID.fullmatch(name)]
    lead = f"{source} has the columns {', '.join(records[0].all)}"
    if config.input_template and not texts:
        raise UserError(f"input_template names no column. Write one in braces, as in {{{records[0].all[0]}}}.")
    if both := set(texts) & set(labels):
        raise UserError(f"{min(both)} is both in the text and a label, so the model would only learn to copy it.")
    if not texts:
        candidates = [name for name in free if name not in _LABELS]
        wordy = [name for name in candidates if statistics.median(_words(one, name) for one in records) >= _WORDY]
        pair = next((list(pair) for pair in _PAIRS if {*pair} <= {*free}), [])
        usual = pair or [name for name in free if name in (*_TEXTS, *known.CONVERSATIONS)]
        texts = [name for name in free if name in (*usual, *wordy)]
        if len(texts) != (len(pair) or 1):
            flags = _flag("text", texts or free[:1])
            raise UserError(f"{lead}. Name the one or more that the model is to read, as in: {flags}")
    free = [name for name in free if name not in texts]
    if not labels:
        labels = [k for k in free if k in _LABELS] or [k for k in free if k in _SECOND_LABELS] or free
        if len(labels) != 1:
            likely = [k for k in labels if all(str(one.cells.get(k)) in ("0", "1") for one in records)] or labels[-1:]
            example = f", as in: {_flag('label', likely)}" if labels else ". It has none but the text's."
            raise UserError(f"{lead}. Name the label's, or one for each class{example}")
    return texts, labels


def predicted_columns(record: Columns) -> dict[str, str]:
    """Those with the probabilities that `predict` or a fold wrote, each with its class's name."""
    own = (name for name in record.all if name == "probabilities" or name.startswith(_OF_A_CLASS))
    return {name: record.written[name][len(_OF_A_CLASS) :] for name in own} if "prediction" in record.all else {}


def _words(columns: Columns, name: str) -> float:
    """Some scripts put no spaces between them."""
    cell = columns.cells.get(name)
    if isinstance(cell, str) and not cell.startswith(("[", "{")):
        return len(cell.split()) + sum(letter > "\u0dff" for letter in cell[:200]) / 3
    return 0


def template_for(first: Columns, texts: Sequence[str], config: Any) -> str | None:
    """With the columns under their plain names. None if the one column holds a conversation."""
    if written := config.input_template:
        written = written if "\n" in written else written.replace("\\n", "\n")  # a shell leaves that as it is
        return PLACEHOLDER.sub(lambda one: f"{{{name}}}" if (name := column_name(one[1])) in texts else one[0], written)
    if len(texts) > 1:
        return "\n".join(f"{name}: {{{name}}}" for name in texts)
    is_turns = sft.parse_turns(first, texts[0]) or sft.is_turns(first.cells.get(texts[0]))
    return None if config.dataset_messages_field or is_turns else f"{{{texts[0]}}}"


def to_input(columns: Columns, texts: Sequence[str], template: str | None, config: RunConfig) -> Chat | Text:
    """A text's spans are the record's own characters."""
    if template is None:
        return _conversation(columns, texts[0], config)
    cells = {name: cell_text(columns.take(name), name) for name in texts}
    if not "".join(cells.values()).strip():
        columns.note(warning("its text is empty"))
    text, spans = "", []
    for number, part in enumerate(PLACEHOLDER.split(template)):
        if number % 2 and part in cells:
            spans.append((len(text), len(text := text + cells[part])))
        else:
            text += f"{{{part}}}" if number % 2 else part
    return Text(text or " ", spans, closes=False)


def _conversation(columns: Columns, name: str, config: RunConfig) -> Chat:
    turns = conversation(columns.take(name) or [], name, columns.note)
    chat = sft.chat_of(columns, config, turns, [dict(sft.SOME_ANSWER)]) if turns else None
    if not chat:
        raise BadRecord(f"its conversation in {name} is empty.")
    chat = image_slots.placed(chat, None, config, _TEXT_ONLY, columns.note)
    return Chat(chat.messages[:-1], tools=chat.tools, template_options=chat.template_options)
