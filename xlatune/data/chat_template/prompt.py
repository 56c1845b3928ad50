"""From a user's turns to tokens, in the form that the run trained on."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from xlatune.data.chat_template.control_tokens import ControlTokens
from xlatune.data.chat_template.fallbacks import text_as_parts
from xlatune.data.chat_template.render import Renderer, with_image_parts
from xlatune.data.chat_template.turn_endings import Endings
from xlatune.data.formats.image_slots import without_marks
from xlatune.data.images.processing import Processing
from xlatune.data.notes import Kind, Notes, Remark, texts_of
from xlatune.data.types import SLOT, BadRecord, Message, Prompt
from xlatune.errors import UserError, first_line


class Prompting(NamedTuple):
    """A run records it."""

    as_text: bool = False  # it learned completions of plain prompts, whatever template the model has
    chat_template_kwargs: Mapping[str, Any] = {}
    system_prompt: str | None = None  # for a conversation that has none

    @classmethod
    def of(cls, notes: Iterable[Notes], has_chats: bool, system_prompt: str | None) -> "Prompting":
        """By the notes on the training data."""
        counts: Counter[Remark] = Counter()
        for own in notes:
            counts.update({remark: count for remark, (count, _) in own.items()})
        # Those that every conversation goes with.
        shared = (remark for remark, count in counts.items() if count == counts[Remark(Kind.CONVERSATION)])
        options = dict(map(json.loads, texts_of(shared, Kind.OPTION)))
        as_text = not has_chats and Remark(Kind.CONTINUES_TEXT) in counts
        return cls(as_text, options | dict.fromkeys(texts_of(counts, Kind.SWITCH), True), system_prompt)

    def has_turns(self, tokenizer: Any) -> bool:
        return bool(tokenizer.chat_template) and not self.as_text

    def tokens(
        self, tokenizer: Any, turns: Sequence[Message], system_prompt: str | None, processing: Processing | None = None
    ) -> list[int]:
        """A turn may have "images", which are loaded, and stand before its text."""
        if not self.has_turns(tokenizer):
            return tokenizer("".join(turn["content"] for turn in turns))["input_ids"]
        turns = [*([{"role": "system", "content": system_prompt}] if system_prompt else []), *turns]
        images = [image for turn in turns for image in turn.get("images", ())]
        turns = [{"role": turn["role"], "content": _with_slots(turn)} for turn in turns]
        control = self._control_tokens(tokenizer, turns) if not images else None
        turns = control.hidden_in(turns) if control else turns
        text = self._text(tokenizer, turns)
        if _shown(turns, text) < len(turns):
            with suppress(UserError):  # some templates take a text only as a list of parts
                text = max(text, self._text(tokenizer, text_as_parts(turns)), key=lambda one: _shown(turns, one))
        if control:
            return control.tokenised(control.restored(text)[0])[0]
        if not (images and processing):
            return tokenizer(text, add_special_tokens=False)["input_ids"]
        try:
            example = processing.example(text, images)
        except BadRecord as problem:
            raise UserError(f"The conversation cannot be shown to the model: {problem}") from None
        return Prompt(example.tokens, example.images)

    def _control_tokens(self, tokenizer: Any, turns: Sequence[Message]) -> ControlTokens | None:
        """If a turn may hold one. It is then text, as it is in training."""
        texts, template = "\n".join(turn["content"] for turn in turns), tokenizer.chat_template
        if not (tokenizer.is_fast and any(token in texts for token in tokenizer.get_added_vocab() if token.strip())):
            return None
        template = template.get("default") or next(iter(template.values())) if isinstance(template, dict) else template
        return ControlTokens(tokenizer, [Endings(Renderer(template, tokenizer.special_tokens_map))], ())

    def _text(self, tokenizer: Any, turns: Sequence[Message]) -> str:
        options = {"add_generation_prompt": True, "tokenize": False, **self.chat_template_kwargs}
        try:
            return tokenizer.apply_chat_template(with_image_parts(turns), **options)
        except Exception as error:  # a template can raise anything
            raise UserError(f"The chat template refuses the conversation: {first_line(error)}") from None


def _with_slots(turn: Message) -> str:
    count = len(turn.get("images", ()))
    return SLOT * count + without_marks(turn["content"]) if count else turn["content"]


def _shown(turns: Sequence[Message], text: str) -> int:
    return sum(turn["content"].strip(SLOT).strip() in text for turn in turns)
