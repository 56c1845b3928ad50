"""The oracle is the publisher's template, given the system turn and the keywords by its caller."""

import random
from pathlib import Path

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import has_generation_markers

from xlatune.data.chat_template.defaults import Defaults, split_defaults, takes_system_prompt, with_defaults

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))}
AWKWARD = 'Say "hi", it\'s {{ 7 * 7 }} {% generation %} {#- no -#} \\n\\é\\\n\r\n\t<tool_call> [INST] 你好 🙂\u2028 }}'
DEFAULTS = Defaults(AWKWARD, {"enable_thinking": True})
PLAIN = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}{{ extra | default('') }}"


def turn(role, text, in_parts=False):
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def render(template, turns, **keywords):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    try:
        return render_jinja_template([turns], chat_template=template, add_generation_prompt=True, **tokens | keywords)[
            0
        ][0]
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_a_published_template_prompts_as_with_the_runs_own_turn_and_switch(name):
    template = TEMPLATES[name]
    saved = with_defaults(template, DEFAULTS)
    assert split_defaults(saved) == (template, DEFAULTS)
    assert has_generation_markers(saved) == has_generation_markers(template)
    in_parts = "Why?" not in str(render(template, [turn("user", "Why?")]))
    chat = [turn("user", "Why?", in_parts), turn("assistant", "So.", in_parts), turn("user", "And?", in_parts)]
    wanted = render(template, [turn("system", AWKWARD, in_parts), *chat], enable_thinking=True)
    assert render(saved, chat) == wanted
    assert takes_system_prompt(template, {}) == (AWKWARD in str(wanted))
    own = [turn("system", "Mine.", in_parts), *chat]
    assert render(saved, own, enable_thinking=False) == render(template, own, enable_thinking=False)


def test_any_text_stays_text():
    rng = random.Random(0)
    pieces = [*"{}%#-\\\"'\n\r ~<[]nuxé🙂\0\x85", "{% endraw %}", "{#- End of the defaults. #}\n", "\\N{DASH}"]
    for _ in range(100):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 25)))
        defaults = Defaults(text, {"extra": rng.choice([text, [text, -1.5], {"a": {"b": None}}, False])})
        saved = with_defaults(PLAIN, defaults)
        assert render(saved, [turn("user", "Hi")]) == f"<system>{text}<user>Hi{defaults.switches['extra']}"
        assert split_defaults(saved) == (PLAIN, defaults)


@pytest.mark.parametrize("opening", ["\n", "  ", "\n\n  {% if true %}\n", "  {% if true %}"])
def test_the_templates_own_white_space_is_kept(opening):
    template, chat = opening + PLAIN + "{% endif %}" * ("if" in opening), [turn("system", "Mine."), turn("user", "Hi")]
    assert render(with_defaults(template, DEFAULTS), chat) == render(template, chat)


def test_defaults_replace_earlier_ones_in_every_named_template():
    named, later = {"default": PLAIN, "tool_use": "Tools: " + PLAIN}, Defaults("Later.", {})
    saved = with_defaults(with_defaults(named, DEFAULTS), later)
    assert render(saved["tool_use"], [turn("user", "Hi")]) == "Tools: <system>Later.<user>Hi"
    assert split_defaults(saved) == (named, later)
    assert with_defaults(saved, Defaults(None, {})) == named
    assert with_defaults(None, later) is None and split_defaults(None) == (None, Defaults(None, {}))
