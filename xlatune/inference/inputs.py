"""A data set's records as a classifier or a reward model was given them in training."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from xlatune.checkpoint import migrations
from xlatune.config import ClassificationConfig, RewardConfig, RunConfig
from xlatune.data.classification.build import as_asked
from xlatune.data.classification.encoder import InputEncoder
from xlatune.data.encoder import Encoder, naming
from xlatune.data.formats import columns as known
from xlatune.data.formats import filters
from xlatune.data.formats.labelled import LabelledSchema
from xlatune.data.formats.schema import Schema
from xlatune.data.formats.sft import to_content
from xlatune.data.notes import Note, Notes, add_note
from xlatune.data.prompts import by_line
from xlatune.data.readers.values import column_name
from xlatune.data.sources.in_memory import from_memory
from xlatune.data.sources.resolve import from_name
from xlatune.data.task import Task
from xlatune.data.tokenize import Tokenized
from xlatune.data.types import CHAT, BadRecord, Content, Item, Record
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.inference.options import PredictOptions
from xlatune.model.checks.capabilities import limits_of
from xlatune.objectives.reward import RewardEncoder

_AT_A_TIME = 256  # records
_OF_A_RECORD = ("dataset_prompt_field", "dataset_messages_field", "dataset_system_field")
_OF_A_PAIR = (*_OF_A_RECORD, "dataset_chosen_field", "dataset_rejected_field")


class Input(NamedTuple):
    place: str
    record: Mapping[str, Any]
    texts: list[np.ndarray]  # two of a pair, and none of a record that has nothing to score


class _Sides(RewardEncoder):
    """Of a pair, also if they are equal."""

    is_of_chats: bool | None  # the model. None if the user has chosen the form

    def finish(self, sides: Any, cells: Record, note: Note) -> list[Tokenized]:
        if self.is_of_chats is not None and any((side.kind == CHAT) != self.is_of_chats for side in sides):
            given, known = ("plain text", "conversations")[:: 1 if self.is_of_chats else -1]
            raise BadRecord(
                f"it is given as {given}, and the model was trained on {known}, so its score would mean little. "
                f"To score it all the same, set --use_chat_template {str(not self.is_of_chats).lower()}."
            )
        return [self.scored(side, note) for side in sides]


class _Answers(_Sides):
    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        return [(content, {})] if (content := to_content(record, self.config, note, None, self.text_of)) else []


class Inputs:
    def __init__(self, pair: Pair, task: Task, options: PredictOptions) -> None:
        self._options, self._task = options, task
        config = self._config = _reading_config(pair, task, options.reading)
        if not task.is_reward:
            self._task = as_asked(task, config)
        schema = Schema(config) if task.is_reward else LabelledSchema(config, self._task.text_columns)
        schema.is_for_prompts, schema.keeps_empty_rows, split = True, not task.is_reward, config.dataset_train_split
        names = [config.dataset_name] if isinstance(config.dataset_name, str) else config.dataset_name or ()
        self.sources = [from_name(name, split, config, schema) for name in names]
        self.sources = self.sources or [from_memory("records", options.data, split, schema)]
        filters.check_names(self.sources, config)
        if (first := next(self._items(), None)) is None:
            raise UserError("There is nothing to predict: the data has no record.")
        columns = {column_name(str(name)) for name in first.record}
        rejected = *known.REJECTED, column_name(config.dataset_rejected_field or "")
        self.has_pairs = task.is_reward and not columns.isdisjoint(rejected)
        if task.is_reward and not (self.has_pairs or "dataset_completion_field" in options.reading):
            for name in columns.intersection(known.CHOSEN):
                raise UserError(
                    f"The data has no rejected. To score one answer, set --dataset_completion_field {name}."
                )
        self._encoder = self._encoder_for(pair)

    def _encoder_for(self, pair: Pair) -> Encoder:
        config, limits = self._config, limits_of(pair.files)
        others = (
            max(limits.vocabulary, len(pair.tokenizer)),
            migrations.reading_of(pair.trained.facts).date,
            pair.stop_tokens,
        )
        if not self._task.is_reward:
            return InputEncoder(self._task, pair.tokenizer, config, *others)
        encoder = (_Sides if self.has_pairs else _Answers)(pair.tokenizer, config, *others)
        encoder.is_of_chats = None if "use_chat_template" in self._options.reading else self._task.uses_chat_template
        if not self.has_pairs:
            encoder.config.record_parts = "prompt", "completion"  # type: ignore[misc]
            encoder.config.dataset_completion_field = self._options.reading.get("dataset_completion_field")
        return encoder

    def _items(self) -> Iterator[Item]:
        items = by_line(item for source in self.sources for item in filters.filtered(source, self._config).items())
        columns = self._task.text_columns or ["text"]
        for item in islice((item for item in items if item.record != {}), self._config.max_examples):
            with naming(item):
                if not isinstance(item.record, Mapping) and len(columns) > 1:
                    raise BadRecord(f"it has no columns, and this model reads {', '.join(columns)}.")
            name = "messages" if self._task.is_reward and isinstance(item.record, list) else columns[0]
            yield item if isinstance(item.record, Mapping) else item._replace(record={name: item.record})

    def records(self) -> Iterator[Mapping[str, Any]]:
        return (item.record for item in self._items())

    def encoded(self, skipped: int, notes: Notes) -> Iterator[Input]:
        """`notes` gets what is found on the way."""
        items = islice(self._items(), skipped, None)
        while batch := list(islice(items, _AT_A_TIME)):
            examples, found = self._encoder.encode(batch)
            for remark, (count, place) in found.items():
                add_note(notes, place, remark, count)
            inputs = [Input(item.place, item.record, []) for item in batch]
            for example in examples:
                inputs[example.item].texts.append(example.tokens)
            yield from inputs


def _reading_config(pair: Pair, task: Task, given: Mapping[str, Any]) -> RunConfig:
    """No record is left out for its length."""
    kind, run = RewardConfig if task.is_reward else ClassificationConfig, pair.trained.facts["settings"]
    own = {entry.name for entry in fields(kind)} - {"dataset_completion_field" if task.is_reward else ""}
    own -= set() if task.is_reward else {"use_chat_template"}
    if idle := [name for name in given if name not in own and name != "dataset_completion_field"]:
        raise UserError(f"--{idle[0]} would have no effect on this kind of model.")
    kept = {name: run.get(name) for name in (_OF_A_PAIR if task.is_reward else ["dataset_system_field"])}
    kept |= {"use_chat_template": task.uses_chat_template} if task.is_reward else {}
    kept |= {"max_length": task.max_length, "truncation_side": task.truncation_side, "overlong_examples": "cut"}
    kept |= {"system_prompt": pair.prompting.system_prompt, "allow_dropped_content": run["allow_dropped_content"]}
    return replace(kind(output_dir="unused", **kept), **{name: given[name] for name in given if name in own})
