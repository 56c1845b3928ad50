"""Answers in each miniature's own form, as its template writes them."""

import pytest

from tests.support import miniatures
from xlatune import SFTConfig
from xlatune.data.encoder import Encoder
from xlatune.data.types import Item
from xlatune.generation.replies import Reader, Reply
from xlatune.model.loading.files import files_of

PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}]
CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"at": "moon"}}}


def read(folder, answer, **more):
    words, config = files_of(folder, None, False).tokenizer(), SFTConfig(output_dir="unused")
    encoder, turns = (
        Encoder(words, config, len(words)),
        [{"role": "user", "content": "cat"}, {"role": "assistant"} | answer],
    )
    ((tokens, trained),), _ = encoder.encode([Item("here", {"messages": turns, **more})])
    stops, start = encoder.control_tokens.stops, trained.argmax()
    end = max(place for place, token in enumerate(tokens) if token in stops)
    return Reader(words, list(stops)).read(tokens[:start].tolist(), tokens[start : end + 1].tolist())


@pytest.mark.parametrize("name", [name for name in miniatures.NAMES if name != "gemma3"])
def test_a_tool_call(miniature, name):
    assert read(miniature(name), {"content": "", "tool_calls": [CALL]}, tools=TOOLS).calls == [("look", {"at": "moon"})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss", "mistral3", "glm4.7-flash"])
def test_reasoning_is_no_part_of_the_text(miniature, name):
    assert read(miniature(name), {"content": "owl", "reasoning_content": "red dog"}) == Reply("owl", [])
