"""A labelled record as an example: its input's tokens, its target and its weight."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from xlatune.config import RunConfig
from xlatune.config.filters import number_in
from xlatune.data import truncation
from xlatune.data.cache import Corpus
from xlatune.data.chat_template.fallbacks import THINKING_SWITCHES
from xlatune.data.chat_template.template import Template
from xlatune.data.chat_template.turn_endings import QUESTION
from xlatune.data.classification.targets import Targets, label_of, name_of
from xlatune.data.encoder import Encoder
from xlatune.data.examples import Examples, Fitting, fit
from xlatune.data.formats import filters, prompt_keys
from xlatune.data.formats.columns import Columns
from xlatune.data.formats.labelled import GROUP, WEIGHT, to_input
from xlatune.data.formats.prompt_keys import PromptKeys
from xlatune.data.images.loading import Loaded
from xlatune.data.notes import Kind, Note, Remark, warning
from xlatune.data.readers.values import column_name
from xlatune.data.sources.source import Source
from xlatune.data.task import Task
from xlatune.data.tokenize import Tokenized
from xlatune.data.types import CHAT, BadRecord, Chat, Content, Item, Record, Span
from xlatune.errors import UserError


@dataclass(frozen=True)
class _Asked(Chat):
    spans: Sequence[Span] = ()  # of the record's own characters, in the question


class InputEncoder(Encoder):
    """The input alone, as it is to be scored."""

    def __init__(self, task: Task, *others: Any) -> None:
        super().__init__(*others)
        self.task = task

    @cached_property
    def key(self) -> str | None:
        return f"{super().key}/{self.task.as_file().decode()}"

    @cached_property
    def template(self) -> Template:
        """A head's input is what apply_chat_template gives."""
        return Template(self.tokenizer, self.config, self.date, self.task.uses_chat_template)

    def items(self, source: Source, config: RunConfig) -> Iterator[Item]:
        return filters.filtered(source, config).items()

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        return [(self._input(Columns(record, note)), {})] if record else []

    def _input(self, columns: Columns) -> Content:
        task = self.task
        content = to_input(columns, task.text_columns, task.input_template, self.config)
        if not task.uses_chat_template:
            return content
        if isinstance(content, Chat):
            if content.messages[-1]["role"] == "assistant":
                raise BadRecord("it ends in an answer, so the label cannot be the next. Use head=linear.")
            return replace(content, template_options=self._no_thinking | content.template_options)
        turns = [{"role": "user", "content": content.text}]
        if self.config.system_prompt:
            turns.insert(0, {"role": "system", "content": self.config.system_prompt})
            columns.note(Remark(Kind.SYSTEM_PROMPT))
        return _Asked(turns, template_options=self._no_thinking, spans=content.spans or [])

    @cached_property
    def _no_thinking(self) -> dict[str, Any]:
        return {name: False for name in THINKING_SWITCHES[:1] if name in str(self.tokenizer.chat_template)}

    def _text_and_spans(self, content: Chat, note: Note) -> tuple[str, list[Span]]:
        text = (self.template.prompt if self.task.uses_chat_template else self.template.whole)(content, note)
        asked = content.messages[-1]["content"]
        if isinstance(content, _Asked) and (start := text.rfind(asked.strip())) >= 0:
            start, end = start - (len(asked) - len(asked.lstrip())), start + len(asked.strip())
            return text, [(max(0, start + low), min(start + high, end)) for low, high in content.spans]
        return text, truncation.span_of_turns(text, content.messages)

    def _keys(self, content: Content, images: Sequence[Loaded]) -> PromptKeys:
        turns = content.messages if isinstance(content, Chat) else [{"content": getattr(content, "text", "")}]
        texts = (turn["content"] for turn in turns if turn.get("role") != "system")
        return PromptKeys(*[prompt_keys.digest(" ".join(" ".join(texts).casefold().split()))] * 2)

    def finish(self, examples: Sequence[Tokenized], cells: Record, note: Note) -> Sequence[Tokenized]:
        (example,), task = examples, self.task
        if example.kind != CHAT:
            mask, closing = example.loss_mask, self._closing if task.has_head else []
            mask[0] = not self.tokens.opening and str(task.input_template).startswith("{")
            tokens = np.append(example.tokens, closing).astype(np.int32)
            example = replace(example, tokens=tokens, loss_mask=np.pad(mask, (0, len(closing))))
        if task.max_length and self.config.overlong_examples == "cut":
            room = task.max_length - max(map(len, task.answers), default=0)
            example = truncation.cut(example, room, task.truncation_side, note)
        return [truncation.for_a_head(example, task.pad_token_id if task.has_head else None)]

    @cached_property
    def _closing(self) -> list[int]:
        """What the tokenizer puts after a text."""
        bare, wrapped = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        return wrapped[len(self.tokens.opening) + len(bare) :]

    def answer_for(self, word: str) -> list[int]:
        """The tokens with which the model is to give that label, and stop."""
        tokenised, stops = self.tokenizer(word, add_special_tokens=False)["input_ids"], self.tokens.all_stops
        if not self.task.uses_chat_template:
            return [*tokenised, *filter(lambda token: token is not None, [self.tokenizer.eos_token_id])]
        chat = Chat([QUESTION], template_options=self._no_thinking)
        answered = replace(chat, messages=[QUESTION, {"role": "assistant", "content": word}])
        prompt, whole = self.template.prompt(chat, lambda _: None), self.text_of(answered)
        rest = self.tokenizer(whole[len(os.path.commonprefix([prompt, whole])) :], add_special_tokens=False)
        ends = [place for place, token in enumerate(rest["input_ids"]) if token in stops]
        if not ends:
            raise UserError("The chat template ends no answer in a stop token. Set use_chat_template=false.")
        return rest["input_ids"][: ends[0] + 1]


class LabelledEncoder(InputEncoder):
    value_types = {"label": np.int64, "group": np.uint64}  # for a vector, the label is its digest

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self.task)

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        if not isinstance(record, Mapping) or (columns := Columns(record, note)).is_blank:
            return []
        config: Any = self.config
        content, label = self._input(columns), self._targets(label_of(columns, self.task.label_columns))
        values: dict[str, Any] = {"label": label, "weight": 1.0, "group": 0}
        if name := _column(columns, config.dataset_weight_field, WEIGHT):
            values["weight"] = number_in(cell := name_of(columns.take(name)))
            if values["weight"] is None or not 0 <= values["weight"] < 1e18:
                raise BadRecord(f"its {name} is {cell!r}, and a weight is a number of 0 or more.")
        if name := _column(columns, config.dataset_group_field, GROUP):
            if not (cell := name_of(columns.cells.get(name)).strip()):
                note(warning(f"its {name} is empty, so it is a group of its own"))
            values["group"] = cell and prompt_keys.digest([GROUP, cell]) or 0
        unused = f". Not used: {', '.join(columns.unused)}" if columns.unused else ""
        note(f"read from {', '.join(dict.fromkeys(columns.used))}{unused}")
        return [(content, values)]

    def finish(self, examples: Sequence[Tokenized], cells: Record, note: Note) -> Sequence[Tokenized]:
        (example,), task = super().finish(examples, cells, note), self.task
        label: Any = example.values["label"]
        group = int(example.values["group"]) or example.keys.opening
        example = replace(example, keys=example.keys._replace(opening=group))
        if task.answers:
            answer = task.answers[label if task.is_hard else label.argmax()]
            mask = np.arange(len(example.tokens) + len(answer)) >= len(example.tokens)
            example = replace(example, tokens=np.append(example.tokens, answer).astype(np.int32), loss_mask=mask)
        if task.is_hard:
            return [example]
        digest = xxhash.xxh3_64_intdigest(vector := label.tobytes()) >> 1
        return [replace(example, values={**example.values, "label": digest}, record=vector)]

    def fit(self, corpus: Corpus, config: RunConfig) -> tuple[Examples, Fitting]:
        """What is still too long is to be dropped."""
        if not self.task.is_hard:
            vectors = corpus.records.view(np.float32).reshape(len(corpus.lengths), -1)
            corpus = replace(corpus, values={**corpus.values, "label": vectors})
        examples, fitting = fit(corpus, config.max_length, drop=True, splits=False)
        examples.table["trained"] = np.maximum(examples.table["trained"], 1)  # a head can read a first token
        return examples, replace(fitting, untrained=0)


def _column(columns: Columns, asked: str | None, usual: str) -> str | None:
    """One that is asked for must be there."""
    if asked or usual in columns.all and usual not in columns.used:
        columns.take(name := column_name(asked or usual))
        return name
    return None
