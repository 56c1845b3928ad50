"""A data set's records with their prompts, in the form that a model was trained on."""

import datetime
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from xlatune.checkpoint import migrations
from xlatune.config import RunConfig
from xlatune.data.chat_template.setup import chat_format
from xlatune.data.formats.prompts import only_column
from xlatune.data.length import tell_of
from xlatune.data.notes import Kind, Notes, Remark
from xlatune.data.prompts import Asked, PromptEncoder, asked_by, records_of, source_of
from xlatune.data.readers.values import column_name
from xlatune.data.types import Item
from xlatune.data.writers import Jsonl, Row, row_of
from xlatune.errors import UserError, did_you_mean
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.generation.sizing import Extent
from xlatune.inference.options import OF_COLUMNS, GenerateOptions
from xlatune.model.checks.capabilities import limits_of
from xlatune.model.checks.kv_cache import caching_of
from xlatune.utils.console import say


class Prompts:
    def __init__(self, pair: Pair, options: GenerateOptions) -> None:
        self._pair, self._options, self._config = pair, options, pair.config
        self.longest = ""  # the place of the longest prompt
        if "chat_template_path" in options.changes:
            pair.tokenizer = _with_template(pair)
        self.sources = source_of(self._config, options.data)
        first = next(self._items(), None)
        if first is None:
            kept = " that dataset_filter keeps" * bool(self._config.dataset_filter)
            raise UserError(f"There are no prompts: the data has no record{kept}.")
        self._config = self._settings_for(first.record)

    def _settings_for(self, first: Row) -> RunConfig:
        """A column that the run named is taken from this data too, if it is there."""
        pair, config, changes = self._pair, self._config, dict[str, Any]()
        columns = {column_name(str(name)) for name in first}
        is_chosen = not {*self._options.changes}.isdisjoint(OF_COLUMNS[:3])
        for name in (name for name in OF_COLUMNS if name not in self._options.changes):
            named = [own] if isinstance(own := getattr(config, name), str) else own or ()
            if named and (columns.isdisjoint(map(column_name, named)) or (is_chosen and name in OF_COLUMNS[:3])):
                changes[name] = None
        if (only := only_column(first)) and not any(changes.get(name, getattr(config, name)) for name in OF_COLUMNS):
            changes["dataset_prompt_field"] = only
        if "use_chat_template" not in self._options.changes:
            changes["use_chat_template"] = pair.prompting.has_turns(pair.tokenizer)
        return replace(config, **changes)

    def _items(self) -> Iterator[Item]:
        return records_of(self.sources, self._config)

    def rows(self) -> Iterator[Row]:
        return (row_of(item.record) for item in self._items())

    def asked(self, skipped: int, notes: Notes) -> Iterator[Asked]:
        return asked_by(islice(self._items(), skipped, None), self._encoder, notes)

    def survey(self, form: Jsonl, date: str | None) -> tuple[int, Extent, str]:
        """The count of the records, the extent of their prompts, and a digest of both."""
        pair, options, limits = self._pair, self._options, limits_of(self._pair.files)
        trained_on = migrations.reading_of(pair.trained.facts).date or datetime.date.today()
        self.date = datetime.date.fromisoformat(date) if date else trained_on
        vocabulary, seeing = max(limits.vocabulary, len(pair.tokenizer)), limits.vision_config
        self._encoder = PromptEncoder(
            pair.tokenizer, self._config, vocabulary, self.date, pair.stop_tokens, None, seeing
        )
        self._encoder.options = {**pair.prompting.chat_template_kwargs, **options.chat_template_kwargs}
        self._encoder.as_trained = pair.was_tuned_here
        learned_documents = not pair.trained.facts.get("has_chats", True)
        self._encoder.continues_texts = learned_documents and "use_chat_template" not in options.changes
        context = getattr(pair.files.config().get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (caching_of(pair.files).positions, context)), default=None)
        notes: Notes = {}
        total, extent, digest, asked = 0, Extent(), xxhash.xxh3_128(), self.asked(0, notes)
        while batch := list(islice(asked, 256)):
            for place, _, prompt in batch:
                if prompt and limit and len(prompt) > limit:
                    raise UserError(
                        f"{place}: its prompt has {len(prompt):,} tokens, and this model takes {limit:,}. "
                        "Shorten it, or remove the record."
                    )
                if prompt and len(prompt) >= extent.longest:
                    extent, self.longest = extent._replace(longest=len(prompt)), place
                digest.update(np.array([*(prompt or ()), -1], "<i4").tobytes())
                for image in prompt.images if prompt else ():
                    digest.update(image.content())
            form.note(rows := [row_of(one.record) for one in batch])
            digest.update(Jsonl(()).lines(rows, [{}] * len(rows)))
            own = Extent.of(
                filter(None, (one.prompt for one in batch)), options.sampling.max_new_tokens, options.num_generations
            )
            total, extent = total + len(batch), extent.joined(own._replace(answers=extent.answers + own.answers))
        tell_of(notes, ", ".join(source.name for source in self.sources))
        for name in form.own.keys() & form.made:
            say(f"The data's own column {name} is written as {form.name_of(name)}.")
        if not extent.answers:
            raise UserError("There are no prompts: every record's is empty.")
        self._check_effect(Remark(Kind.CONVERSATION) in notes)
        if extent.patches:
            pair.use_vision()
        return total, extent, digest.hexdigest()

    def _check_effect(self, has_chats: bool) -> None:
        given, template = self._options.chat_template_kwargs, str(self._pair.tokenizer.chat_template)
        idle = ["system_prompt"] * bool("system_prompt" in self._options.changes and self._config.system_prompt)
        if not has_chats and (idle := idle + ["chat_template_kwargs"] * bool(given)):
            raise UserError(f"{idle[0]} would have no effect: no prompt goes through the chat template.")
        if unread := [name for name in given if name not in template]:
            near = did_you_mean(unread[0], re.findall(r"\w+", template))
            raise UserError(f"chat_template_kwargs would have no effect: the template reads no {unread[0]}.{near}")


def _with_template(pair: Pair) -> Any:
    chosen = chat_format(pair.tokenizer, pair.config)
    if names := chosen.tokenizer.convert_ids_to_tokens(list(chosen.new_tokens)):
        raise UserError(f"That template needs tokens that this model has not learned: {' '.join(names)}")
    return chosen.tokenizer
