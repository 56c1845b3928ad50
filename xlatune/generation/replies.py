"""Take an answer apart into its text and its tool calls, leaving out its reasoning."""

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trl.chat_template_utils import add_response_schema, parse_response

_REASONING = re.compile(r".*(</think>|\[/THINK\])", re.S)
_NAMED_BEFORE = re.compile(r"\[TOOL_CALLS\]([^\[\s]+)(\[CALL_ID\]\w+)?\[ARGS\]\s*$")  # Mistral's form


class Reply(NamedTuple):
    text: str
    calls: list[tuple[str, Any]]  # each tool's name and arguments


class Reader:
    """trl knows the forms of many templates. Under any other, a call is a JSON object with a name and arguments."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
        self._tokenizer, self._stops = copy.deepcopy(tokenizer), stop_tokens
        if not getattr(tokenizer, "response_template", None):
            with suppress(ValueError):
                add_response_schema(self._tokenizer)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def read(self, prompt: Sequence[int], answer: Sequence[int]) -> Reply:
        tokenizer, body = self._tokenizer, [token for token in answer if token not in self._stops]
        if not getattr(tokenizer, "response_template", None):
            text = _REASONING.sub("", tokenizer.decode(body), 1)  # its tags may be special tokens
            return Reply(text.strip(), json_calls(text))
        message = parse_response(tokenizer, list(answer), prefix=list(prompt))
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        content = message["content"]
        for stop in tokenizer.convert_ids_to_tokens([token for token in answer if token in self._stops]):
            content = content.replace(stop, "")
        return Reply(content.strip(), calls)


def final_answer(pattern: re.Pattern[str], text: str) -> str | None:
    """The pattern's last match, or the first group that took part in it."""
    if not (matches := [match for match in pattern.finditer(text) if match[0]]):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def json_calls(text: str) -> list[tuple[str, Any]]:
    calls, end = [], 0
    for opening in re.finditer(r'\{\s*["}]', text):
        if opening.start() < end:
            continue
        with suppress(ValueError, RecursionError):
            found, end = json.JSONDecoder().raw_decode(text, opening.start())
            if named := _NAMED_BEFORE.search(text, 0, opening.start()):
                found = {"name": named[1], "arguments": found}
            found = found["function"] if isinstance(found.get("function"), dict) else found
            arguments = found.get("arguments", found.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                calls.append((found["name"], arguments))
    return calls
