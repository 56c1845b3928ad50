"""Take records through the stages: their format, their images, the chat template, and the tokenizer."""

import copy
import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import resources
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, cast

import transformers
import trl
import xxhash

from xlatune.config import RunConfig
from xlatune.data.cache import Corpus
from xlatune.data.chat_template.control_tokens import ControlTokens
from xlatune.data.chat_template.loss_mask import REASONING_TAG
from xlatune.data.chat_template.render import reads_the_clock
from xlatune.data.chat_template.setup import opening_tokens
from xlatune.data.chat_template.template import Template
from xlatune.data.chat_template.turn_endings import TAG
from xlatune.data.examples import Examples, Fitting, fit
from xlatune.data.formats import filters, prompt_keys
from xlatune.data.formats.columns import Columns
from xlatune.data.formats.prompt_keys import PromptKeys
from xlatune.data.formats.sft import NO_TOWER, to_content
from xlatune.data.images.budget import VisionConfig
from xlatune.data.images.loading import Loaded, load
from xlatune.data.images.store import Found
from xlatune.data.notes import Kind, Note, Notes, Remark, Rule, add_note, applies
from xlatune.data.readers.values import column_name, copy_of
from xlatune.data.sources.source import Source
from xlatune.data.tokenize import ExampleTokenizer, Rendered, Tokenized
from xlatune.data.types import BadRecord, Chat, Content, Item, Record, Relabel, Span, Text, Tokens
from xlatune.errors import UserError

_WORD = re.compile("[a-z]{1,16}")  # as a reasoning_effort is


@contextmanager
def naming(item: Item) -> Iterator[None]:
    try:
        yield
    except BadRecord as problem:
        raise UserError(f"{item.place}: {problem}") from None
    except Exception as error:
        error.add_note(f"The record is at {item.place}.")
        raise


class Encoder:
    """From records to examples. An objective may have its own, which overrides some of the public methods."""

    columns: tuple[str, ...] = ()  # that `finish` gets, and the format does not see
    value_types: Mapping[str, type] = {}  # of the examples' values that are not stored as float32

    def __init__(
        self,
        tokenizer: Any,
        config: RunConfig,
        vocabulary: int,
        date: datetime.date | None = None,
        stop_tokens: Sequence[int] = (),
        relabel: Relabel | None = None,
        vision_config: VisionConfig | None = None,
        why_no_vision: str = NO_TOWER,
    ) -> None:
        """`date` is the day that the template takes for today. `stop_tokens` are the model's own."""
        self.tokenizer, self.config = tokenizer, config.for_tokens()
        self.date = (date or datetime.date.today()) if reads_the_clock(str(tokenizer.chat_template)) else None
        self.vision_config, self._why_no_vision = vision_config, None if vision_config else why_no_vision
        self.tokens = ExampleTokenizer(tokenizer, vocabulary, tuple(stop_tokens), lambda: self.control_tokens, relabel)

    def items(self, source: Source, config: RunConfig) -> Iterator[Item]:
        """The records to encode. `config` has every setting."""
        return filters.selected(source, self.config).items()

    def encode(self, items: Sequence[Item]) -> tuple[list[Tokenized], Notes]:
        notes: Notes = {}
        records = []
        for item in items:
            with naming(item):
                note = partial(add_note, notes, item.place)
                for remark in item.remarks:
                    note(remark)
                record, cells = self._apart(item.record, note)
                records.append((self._rendered(self.convert(record, note), item, note), cells, note))
        tokenised = self.tokens.batch([one.text for group, *_ in records for one in group])
        results: list[Tokenized] = []
        for number, (item, (group, cells, note)) in enumerate(zip(items, records, strict=True)):
            with naming(item):
                examples = [replace(self.tokens.example(one, *next(tokenised), note), item=number) for one in group]
                if examples and all(len(example.tokens) for example in examples):
                    results += self.finish(examples, cells, note)
        return results, notes

    def convert(self, record: Any, note: Note) -> list[tuple[Content, dict[str, float]]]:
        """The group that a record becomes, each member with its values."""
        content = to_content(record, self.config, note, self._why_no_vision, self.text_of)
        return [] if content is None else [(content, {})]

    def render(self, content: Content, note: Note) -> tuple[str, list[Span]]:
        """Its text, and the characters that carry loss."""
        if isinstance(content, Tokens):
            return "", []
        if isinstance(content, Chat):
            text, spans = self._text_and_spans(content, note)
            note(Remark(Kind.CONVERSATION))
            for option in content.template_options.items():
                if isinstance(option[1], bool) or _WORD.fullmatch(str(option[1])):
                    note(Remark(Kind.OPTION, json.dumps(option)))
        else:
            text, spans = content.text, [(0, len(content.text))] if content.spans is None else content.spans
            if content.spans and content.opens and not (self.header and self.header in text):
                note(Remark(Kind.CONTINUES_TEXT))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"it holds half of a character, {text[error.start]!a}, as of a cut emoji.") from None
        return text, [(low, high) for low, high in spans if low < high]

    def finish(self, examples: Sequence[Tokenized], cells: Record, note: Note) -> Sequence[Tokenized]:
        """A record's examples, which `dataclasses.replace` may give arrays and values. With none it is left out."""
        return examples

    def fit(self, corpus: Corpus, config: RunConfig) -> tuple[Examples, Fitting]:
        """To the sequence length. It is not cached, so `config` has every setting."""
        return fit(corpus, config.max_length, config.overlong_examples == "drop", config.split_long_text)

    def contents_of(self, record: Any) -> list[Content]:
        return [content for content, _ in self.convert(self._apart(record, lambda _: None)[0], lambda _: None)]

    def with_settings(self, **changes: Any) -> Self:
        """A copy, which follows no collator."""
        other = copy.copy(self)
        other.config = cast(RunConfig, SimpleNamespace(**vars(self.config) | changes))
        other.tokens = replace(self.tokens, relabel=None)
        vars(other).pop("template", None)
        return other

    @cached_property
    def key(self) -> str | None:
        """Of all but the records that their tokens depend on. None for a user's encoder, which may use anything."""
        if not type(self).__module__.startswith("xlatune."):
            return None
        tokenizer, tokens = self.tokenizer, self.tokens
        parts = [
            tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items()),
            [tokenizer.chat_template, tokenizer.special_tokens_map, opening_tokens(tokenizer), str(self.date)],
            [tokens.vocabulary, tokens.published_stops, repr(tokens.relabel), self._why_no_vision],
            [type(self).__name__, vars(self.config), transformers.__version__, trl.__version__, _code()],
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.config, self.date)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.template.endings(), self.tokens.published_stops)

    @cached_property
    def header(self) -> str:
        """What opens an answer, if that has a tag. A text that holds it has been through the template already."""
        try:
            endings = self.template.endings()[0]
        except UserError:  # a text does not need the template to be sound
            return ""
        header = REASONING_TAG.split(endings.prompt or endings.header)[0].strip()
        return header if TAG.search(header) else ""

    def text_of(self, chat: Chat) -> str:
        return self.template.render(chat, lambda _: None)[0]

    def _text_and_spans(self, content: Chat, note: Note) -> tuple[str, list[Span]]:
        return self.template.render(content, note)

    def _apart(self, record: Any, note: Note) -> tuple[Any, Record]:
        """The record without `columns`, and their cells."""
        if not self.columns or not record:
            return record, {}
        if not isinstance(record, Mapping):
            raise BadRecord(f"it has no columns, and the objective needs {', '.join(self.columns)}.")
        columns = Columns(record, note)
        cells = {name: columns.take(column_name(name)) for name in self.columns}
        return copy_of(record, {k: record[k] for k in record if column_name(str(k)) not in columns.used}), cells

    def _rendered(self, group: list[tuple[Content, dict[str, float]]], item: Item, note: Note) -> list[Rendered]:
        said: dict[Remark | str, None] = {}  # once for a record, however many examples it has
        found = []
        for content, values in group:
            sources, fetches = getattr(content, "images", ()), self.config.fetch_image_urls
            images = [load(source, item.folder, fetches, said.setdefault) for source in sources]
            escaped = self._escaped(content, said.setdefault) if isinstance(content, Chat) else None
            text, spans, frames, patches = self._with_images(*self.render(escaped or content, said.setdefault), images)
            if escaped:
                text, moved = self.control_tokens.restored(text, [*spans, *frames])
                spans, frames = moved[: len(spans)], moved[len(spans) :]
            placed = [
                Found(low, high - low, n, one) for (low, high), n, one in zip(frames, patches, images, strict=True)
            ]
            found.append(Rendered(content, values, text, spans, placed, self._keys(content, images), bool(escaped)))
        for remark in said:
            note(remark)
        return found

    def _escaped(self, chat: Chat, note: Note) -> Chat | None:
        """With stand-ins for the control tokens in its texts. None if it has none."""
        tokens, given = self.control_tokens, (chat.messages, chat.tools, chat.template_options)
        if not tokens.are_in(given):
            return None
        hidden = tokens.hidden_in(chat.messages), tokens.hidden(chat.tools, "system"), tokens.hidden(given[2])
        if hidden == given or not applies(Rule.CONTROL_TOKEN_AS_TEXT, note):
            return None
        self.text_of(chat)  # gpt-oss's refuses answers that spell their own channels
        note("a control token of the chat template is read as text inside a turn, and left out at an answer's end")
        return replace(chat, messages=hidden[0], tools=hidden[1], template_options=hidden[2])

    def _with_images(
        self, text: str, spans: list[Span], images: Sequence[Loaded]
    ) -> tuple[str, list[Span], list[Span], list[int]]:
        """The text with each image's tokens, the spans as that moves them, and the images' own spans and patches."""
        if not (images and self.vision_config):
            return text, spans, [], []
        processing = self.vision_config.processing
        whole, frames = processing.expanded(text, [image.size for image in images])

        def moved(position: int) -> int:
            for low, high in frames:
                position += (high - low - len(processing.mark)) * (position > low)
            return position

        patches = [processing.measure(image.size).patches for image in images]
        return whole, [(moved(low), moved(high)) for low, high in spans], frames, patches

    def _keys(self, content: Content, images: Sequence[Loaded]) -> PromptKeys:
        if isinstance(content, Chat):
            return prompt_keys.of_chat(content, [image.key for image in images], self.config.system_prompt)
        return prompt_keys.of_text(content, self.header) if isinstance(content, Text) else PromptKeys()


@cache
def _code() -> str:
    """Of the whole package, so that no file can be moved out of it."""
    paths = sorted(Path(str(resources.files("xlatune"))).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, paths)))
