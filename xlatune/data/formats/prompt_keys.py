"""A digest of what an example asks. It follows from the record's own texts and images, and not from the template."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from xlatune.data.types import SLOT, Chat, Text


class PromptKeys(NamedTuple):
    """0 where there is none, as in a document."""

    opening: int = 0  # of all before the first answer. 0 too if the record does not tell where that begins
    prompt: int = 0  # of all before the last answer, or before the completion


def digest(content: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(content, sort_keys=True, default=str).encode()) or 1


def of_chat(chat: Chat, images: Sequence[int], system_prompt: str | None) -> PromptKeys:
    """`images` are their keys. The run's `system_prompt` is left out, since another run may have another."""
    roles = [message["role"] for message in chat.messages]
    answers = [turn for turn, role in enumerate(roles) if role == "assistant" and "user" in roles[:turn]]
    if not answers:
        return PromptKeys()

    def before(end: int) -> int:
        turns = [m for m in chat.messages[:end] if (m["role"], m["content"]) != ("system", system_prompt)]
        shown = images[: sum(message["content"].count(SLOT) for message in turns)]
        texts = [(turn["role"], turn["content"].strip(), turn.get("tool_calls")) for turn in turns]
        others = [shown, chat.tools, chat.template_options.get("documents")]
        return digest([texts, *others] if len(texts) > 1 or any(others) else texts[0][1])  # as of a text

    last = answers[-1]
    opening = before(answers[0])
    end = chat.prompt_turns if answers[0] <= chat.prompt_turns <= last else last
    return PromptKeys(opening, opening if end == answers[0] else before(end))


def of_text(text: Text, header: str) -> PromptKeys:
    """`header` opens an answer in a text that has been through the chat template."""
    if text.prompt:
        return PromptKeys(*[digest(text.text[: text.prompt].strip())] * 2)
    if header and header in text.text:
        return PromptKeys(digest(text.text.partition(header)[0]), digest(text.text.rpartition(header)[0]))
    start = text.text[: text.spans[0][0]].strip() if text.spans else ""
    return PromptKeys(0, digest(start)) if start else PromptKeys()


def of_tokens(tokens: np.ndarray, trained: np.ndarray) -> PromptKeys:
    """By the mask alone. The first token never carries loss, so it is no prompt."""
    starts = np.flatnonzero(trained[1:] > trained[:-1]) + 1
    if not len(starts) or starts[0] == 1:
        return PromptKeys()
    return PromptKeys(*(xxhash.xxh3_64_intdigest(tokens[:start].tobytes()) or 1 for start in starts[[0, -1]]))
