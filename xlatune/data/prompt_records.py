"""A record as a prompt to sample from. It stays with its tokens, for the rewards."""

import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from xlatune.config import RunConfig
from xlatune.data.chat_template.render import with_image_parts
from xlatune.data.chat_template.turn_endings import ANSWER
from xlatune.data.encoder import Encoder, naming
from xlatune.data.formats import columns as known
from xlatune.data.formats import filters, prompt_keys
from xlatune.data.formats.columns import asked_for
from xlatune.data.formats.messages import conversation, is_turn
from xlatune.data.formats.prompt_keys import PromptKeys
from xlatune.data.formats.prompts import as_record
from xlatune.data.images.loading import Loaded
from xlatune.data.notes import Kind, Note, Notes, Remark
from xlatune.data.originals import cells_of
from xlatune.data.prompts import PromptEncoder, by_line, span_of
from xlatune.data.readers.values import column_name, copy_of, native
from xlatune.data.sources.source import Source, digest_of
from xlatune.data.tokenize import Tokenized
from xlatune.data.toolbox import Toolbox
from xlatune.data.types import BadRecord, Chat, Content, Item, Message, Prompt, Span, Text
from xlatune.errors import first_line

_REFERENCES = ("answer", "ground_truth", "final_answer", "gold", *known.ANSWERS, "label")
_BESIDE_A_PROMPT = (*known.IMAGES, known.OUTER_IMAGES, "chat_template_kwargs")


@dataclass(frozen=True)
class _Prefilled(Chat):
    start: str = ""  # of the answer


class PromptRecord(NamedTuple):
    columns: dict[str, Any]
    prompt: str | list[Message]  # as a reward gets it
    content: Content
    reference: Any  # its right answer, if it has one


class RecordEncoder(PromptEncoder):
    """Its attributes are set before it encodes."""

    value_types = {"record": np.uint64}
    toolbox: Toolbox
    has_own_template = True

    def items(self, source: Source, config: RunConfig) -> Iterator[Item]:
        for item in by_line(filters.filtered(source, config).items()):
            with naming(item):
                record = {"question": item.record} if isinstance(item.record, str) else as_record(item.record)
            yield item._replace(record=record)

    @cached_property
    def key(self) -> str | None:
        own = [dict(self.options), list(self.toolbox.schemas.items()), bool(self.toolbox.environments)]
        return f"{super().key}/{json.dumps([*own, self.as_trained, self.has_own_template], default=str)}"

    def encode(self, items: Sequence[Item]) -> tuple[list[Tokenized], Notes]:
        """A run knows its records by their content, and not by how this Python pickles them."""
        examples, notes = super().encode(items)
        for number, one in enumerate(examples):
            with naming(item := items[one.item]):
                try:
                    kept, digest = pickle.dumps(item.record), digest_of(cells_of(item.record))
                except (pickle.PicklingError, TypeError, AttributeError) as error:
                    raise BadRecord(f"it cannot be kept for the rewards: {first_line(error)}") from None
            examples[number] = replace(one, record=kept, values={"record": int(digest[:15], 16)})
        return examples, notes

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        if isinstance(record, Chat | Text):
            return [(record, {})]
        if not record or (content := self._content(record, note)) is None:
            return []
        for name in record:
            note(Remark(Kind.COLUMN, str(name)))
        if isinstance(content, Text) and not (self.header and self.header in content.text):
            note(Remark(Kind.CONTINUES_TEXT))
        return [(content, {})]

    def read(self, record: Mapping[str, Any]) -> PromptRecord:
        """One that has been encoded. A column named prompt goes to the rewards as it is, as in TRL."""
        content, cells = self._content(record, lambda _: None), cells_of(record)
        assert content
        if isinstance(content, Chat):
            is_as_given = _is_turns(given := cells.get("prompt")) and self._prompt_column(record)
            prompt = given if is_as_given else with_image_parts(content.messages)
        else:
            prompt = content.text if isinstance(content, Text) else self.tokenizer.decode(content.ids)
        return PromptRecord(cells, cast(Any, prompt), content, self._reference(cells))

    def prompt_of(self, content: Content, place: str) -> Prompt:
        """For what a run writes while it samples."""
        (example,), _ = Encoder.encode(self, [Item(place, content)])
        return Prompt(example.tokens, list(map(span_of, example.found)))

    def _prompt_column(self, record: Mapping[str, Any]) -> str | None:
        """Unless the settings name another, it is the whole prompt, and the other columns are the rewards'."""
        named = {*asked_for(self.config)} - {"prompt", column_name(self.config.dataset_completion_field or "")}
        return None if named else next((k for k in record if column_name(str(k)) == "prompt"), None)

    def _content(self, record: Mapping[str, Any], note: Note) -> Content | None:
        config, schemas, shown = self.config, self.toolbox.schemas[self.toolbox.kind_of(record)], record
        if name := self._prompt_column(record):
            named = [column_name(one or "") for one in (config.dataset_image_field, config.dataset_system_field)]
            kept = [k for k in record if k == name or column_name(str(k)) in (*named, *_BESIDE_A_PROMPT)]
            shown = copy_of(record, {k: record[k] for k in kept})
            if others := [str(k) for k in record if k not in kept]:
                note(f"not shown to the model: {', '.join(others)}")
        is_a_turn = bool(schemas) or (self.has_own_template and not name)
        if config.use_chat_template is None:
            config = cast(RunConfig, SimpleNamespace(**vars(config) | {"use_chat_template": is_a_turn}))
        if self.toolbox.environments and (not name or _is_blank(record[name])) and not asked_for(config):
            content: Content | None = self._for_an_observation(record, name, config, note)
        else:
            content = self.prompt_in(shown, config, note)
        if isinstance(content, Chat) and name and _is_turns(turns := native(record[name])):
            last = conversation(turns, name, lambda _: None)[-1]
            if last["role"] == "assistant" and last["content"]:
                note("its prompt ends in the start of an answer, which the model goes on with")
                content = _Prefilled(**vars(content), start=last["content"])
        if content and schemas and not isinstance(content, Chat):
            raise BadRecord("its prompt is plain text, and tools need a conversation. Give it as turns.")
        return replace(content, tools=schemas) if isinstance(content, Chat) and schemas else content

    def _for_an_observation(self, record: Mapping[str, Any], name: str | None, config: RunConfig, note: Note) -> Chat:
        """The environment's `reset` gives the question."""
        turns = conversation(native(record[name]), name, note) if name and _is_turns(native(record[name])) else []
        if config.system_prompt and all(turn["role"] != "system" for turn in turns):
            turns.insert(0, {"role": "system", "content": config.system_prompt})
            note(Remark(Kind.SYSTEM_PROMPT))
        return Chat(
            turns if turns[-1:] and turns[-1]["role"] == "user" else [*turns, {"role": "user", "content": ""}],
            template_options=dict(self.options),
        )

    def _reference(self, cells: Mapping[str, Any]) -> Any:
        by_name = {column_name(name): cell for name, cell in cells.items() if cell not in (None, "")}
        config = self.config
        if config.dataset_completion_field:
            names = [column_name(config.dataset_completion_field)]
        else:
            names = [name for name in _REFERENCES if name not in asked_for(config)]
            names += [column_name(config.dataset_messages_field or ""), *known.CONVERSATIONS]
        for name in filter(by_name.__contains__, names):
            if not (_is_turns(cell := by_name[name]) or name in known.CONVERSATIONS):
                return cell
            if (turns := conversation(cell, name, lambda _: None)) and turns[-1]["role"] == "assistant":
                return turns[-1]["content"]
        return None

    def _text_and_spans(self, content: Chat, note: Note) -> tuple[str, list[Span]]:
        return self.template.prompt(content, note) + getattr(content, "start", ""), []

    def _keys(self, content: Content, images: Sequence[Loaded]) -> PromptKeys:
        """Those that the prompt has with an answer, so that `sft` holds out the same ones."""
        if isinstance(content, Text):
            is_templated = self.header and self.header in content.text
            return prompt_keys.of_text(
                content if is_templated else replace(content, prompt=len(content.text)), self.header
            )
        if isinstance(content, Chat):
            content = replace(content, messages=[*content.messages, ANSWER])
        return super()._keys(content, images)


def _is_turns(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(map(is_turn, cell))


def _is_blank(cell: Any) -> bool:
    cell = native(cell)
    return not (cell[-1].get("role") != "system" and cell[-1].get("content") if _is_turns(cell) else cell)
