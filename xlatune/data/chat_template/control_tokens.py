"""The tokens with which a chat template ends answers and divides turns. In the text of a turn they are only text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from xlatune.data.chat_template.loss_mask import REASONING_TAG
from xlatune.data.chat_template.stop_tokens import added_tokens_in, template_stop_tokens
from xlatune.data.chat_template.turn_endings import Endings
from xlatune.data.types import BadRecord, Message, Span

_STAND_IN = re.compile(r"zq(\d+)ct7vx")  # letters and digits, which no filter escapes or trims
_PRIVATE_USE = 0xF0000


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ControlTokens:
    def __init__(self, tokenizer: Any, endings: Sequence[Endings], published_stops: Sequence[int]) -> None:
        self._tokenizer, self.stops = tokenizer, template_stop_tokens(tokenizer, endings)
        added, source = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self._added = {number: token.content for number, token in added.items() if token.content.strip()}
        # Not every publisher calls them special: DeepSeek's <｜User｜> is a plain added token.
        dividing = {*added_tokens_in(endings[0].header + endings[0].answer.earlier, tokenizer), *self.stops}
        named = {getattr(tokenizer, name) for name in ("bos_token", "eos_token") if name in source}
        written = {n for n, text in self._added.items() if added[n].special and (text in source or text in named)}
        ending = {*published_stops, tokenizer.eos_token_id, *self.stops} & self._added.keys()
        # A system turn or an answer may mean the template's other tokens, as Gemma 4's <|think|>.
        by_role = {"user": dividing | written, "system": dividing, "assistant": dividing | ending}
        by_role = {k: {n for n in own if not REASONING_TAG.fullmatch(self._added[n])} for k, own in by_role.items()}
        self._patterns = {role: re.compile(_any_of(map(self._added.__getitem__, own))) for role, own in by_role.items()}
        self._numbers = {self._added[number]: number for number in sorted(set().union(*by_role.values()))}
        self._any = re.compile(_any_of(self._numbers))
        self._ending = tuple(self._added[number] for number in ending)

    def are_in(self, content: Any) -> bool:
        return bool(self._any.search(str(content)))

    def hidden(self, value: Any, role: str = "user") -> Any:
        """With a stand-in for each, which `restored` finds again in the template's text."""
        if isinstance(value, str):
            pattern = self._patterns.get(role, self._patterns["user"])
            return pattern.sub(lambda found: f"zq{self._numbers[found[0]]}ct7vx", value)
        if isinstance(value, dict):
            return {self.hidden(key, role): self.hidden(part, role) for key, part in value.items()}
        return [self.hidden(part, role) for part in value] if isinstance(value, list) else value

    def hidden_in(self, messages: Sequence[Message]) -> list[Message]:
        """An answer loses a stop token at its end, since the template writes one."""
        found = []
        for message in messages:
            text = message["content"]
            while message["role"] == "assistant" and text.rstrip().endswith(self._ending):
                text = text.rstrip().removesuffix(next(filter(text.rstrip().endswith, self._ending)))
            found.append(self.hidden(message | {"content": text}, message["role"]))
        return found

    def restored(self, text: str, spans: Sequence[Span] = ()) -> tuple[str, list[Span]]:
        """A text for `tokenised`, and the spans as that moves them.

        The hidden tokens are spelt out again. Those that the template wrote get other names, of the same length.
        """
        marks = [found for found in _STAND_IN.finditer(text) if int(found[1]) in self._added]

        def moved(place: int) -> int:
            return place + sum(len(self._added[int(m[1])]) - len(m[0]) for m in marks if m.end() <= place)

        renamed = self._any.sub(lambda found: self._alias(found[0]), text)
        spelt = _STAND_IN.sub(lambda found: self._added.get(int(found[1]), found[0]), renamed)
        return spelt, [(moved(low), moved(high)) for low, high in spans]

    def _alias(self, token: str) -> str:
        return chr(_PRIVATE_USE + list(self._numbers).index(token)) + token[1:]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The tokenizer with those other names, and the own number of each of its added tokens."""
        if not self._tokenizer.is_fast:
            raise BadRecord("a turn holds one of the chat template's control tokens. Remove it.")
        core = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for entry in core["added_tokens"]:
            entry["content"] = self._alias(entry["content"]) if entry["content"] in self._numbers else entry["content"]
        other = Tokenizer.from_str(json.dumps(core))
        return other, {other.token_to_id(entry["content"]): entry["id"] for entry in core["added_tokens"]}

    def tokenised(self, text: str) -> tuple[list[int], Any]:
        """The tokens of a restored text, and their offsets as an Encoding."""
        other, numbers = self._renamed
        encoding = other.encode(text, add_special_tokens=False)
        return [numbers.get(token, token) for token in encoding.ids], encoding
