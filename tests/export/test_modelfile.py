"""tests/platforms/test_gguf.py runs these templates in Ollama itself."""

import datetime
import json
import re
from pathlib import Path

import pytest
from tokenizers import processors
from trl import chat_template_utils

from tests.support import miniatures, tiny
from xlatune.export.gguf import tokens
from xlatune.export.gguf.modelfile import layout_of, modelfile
from xlatune.model.loading.files import files_of

ROLES = {"s": "system", "u": "user", "a": "assistant"}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def assert_gives_the_models_prompt(tokenizer):
    layout, opening = layout_of(tokenizer), tokenizer.bos_token if tokens.adds_bos(tokenizer) else ""
    for roles in ("u", "suauau", "uauauauau"):
        messages = [{"role": ROLES[role], "content": f"xlatune{role}{index}"} for index, role in enumerate(roles)]
        prompt = re.sub("xlatunedate(.)", lambda code: f"{datetime.date.today():%{code[1]}}", layout.prompt(roles))
        assert opening + prompt == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_todays_models_get_their_prompt_and_their_stop_tokens(miniature, name):
    tokenizer = files_of(miniature(name), None, False).tokenizer()
    assert_gives_the_models_prompt(tokenizer)
    generation = Path(miniature(name), "generation_config.json")
    content = generation.read_bytes() if generation.exists() else b"{}"
    listed = json.loads(content).get("eos_token_id", [])
    expected = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    stops = tokens.stop_tokens(tokenizer, content)
    written = re.findall(r'^PARAMETER stop "(.*)"$', modelfile(tokenizer, stops, "m.gguf"), re.M)
    assert set(tokenizer.convert_tokens_to_ids(written)) == expected
    keys = tokens.gguf_keys(tokenizer, stops)
    assert {value for key, value in keys.items() if re.search(r"\.eo._token_id", key)} == expected


def test_a_system_prompt_may_go_with_the_last_question():
    tokenizer = tiny.tokenizer(tiny.LATE_SYSTEM_TEMPLATE)
    assert layout_of(tokenizer).before_late_system is not None
    assert_gives_the_models_prompt(tokenizer)


def test_a_template_with_no_system_turn_puts_that_text_before_the_first_question():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    assert layout_of(tiny.tokenizer(refusal + TURNS)).prompt("su") == "[user]xlatunes0\n\nxlatuneu1[assistant]"


def test_the_date_is_ollamas_and_not_the_exports():
    text = modelfile(tiny.tokenizer("{{ strftime_now('%Y') }}" + TURNS), [], "m.gguf")
    assert "currentDate" in text and str(datetime.date.today().year) not in text


def test_a_template_that_go_cannot_follow_gets_no_modelfile():
    numbered = "{% for m in messages %}[{{ loop.index }}]{{ m.content }}{% endfor %}"
    assert modelfile(tiny.tokenizer(numbered), [1], "m.gguf") is None


@pytest.mark.parametrize(
    ("template", "tokenizer_adds_it", "expected"),
    [
        ("{{ bos_token }}" + TURNS, True, True),
        ("{{ bos_token }}" + TURNS, False, True),
        (TURNS, True, False),
        (chat_template_utils.smollm2_chat_template, False, False),
        (None, True, True),
    ],
)
def test_a_prompt_gets_a_bos_only_if_the_template_opens_with_one(template, tokenizer_adds_it, expected):
    tokenizer = tiny.tokenizer(template)
    tokenizer.bos_token = tiny.START
    if tokenizer_adds_it:
        single, special = f"{tiny.START} $A", [(tiny.START, 0)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    assert tokens.gguf_keys(tokenizer, [1])["tokenizer.ggml.add_bos_token"] is expected
