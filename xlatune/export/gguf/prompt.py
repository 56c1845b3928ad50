"""The chat template with which llama.cpp prompts a model as `xlatune chat` does."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

from xlatune.checkpoint import migrations
from xlatune.export.assets.chat_template import with_run_defaults

_FILE = "chat_template.jinja"
# Without a template, llama.cpp would put ChatML around the text.
_PLAIN_TEXT = '{% for turn in messages %}{% if turn.role != "system" %}{{ turn.content }}{% endif %}{% endfor %}'


def set_template(tokenizer: Any, facts: Mapping[str, Any]) -> None:
    """Leaves it one template, with the run's defaults, or none if the run learned plain text."""
    if migrations.prompting_of(facts).has_turns(tokenizer):
        files = with_run_defaults({_FILE: tokenizer.get_chat_template().encode()}, facts)
        tokenizer.chat_template = files[_FILE].decode()
    else:
        tokenizer.chat_template = None


def llama_cpp_template(tokenizer: Any) -> str:
    """llama.cpp sets some variables unasked. One that would change the prompt is made undefined again."""
    if not tokenizer.chat_template:
        return _PLAIN_TEXT
    unasked = {"enable_thinking": True, "date_string": f"{date.today():%d %b %Y}"}
    changing = [name for name, value in unasked.items() if changes_the_prompt(tokenizer, **{name: value})]
    return "".join(f"{{%- set {name} = as_in_training -%}}" for name in changing) + tokenizer.chat_template


def changes_the_prompt(tokenizer: Any, **variables: Any) -> bool:
    turns, options = [{"role": "user", "content": "Hello"}], {"tokenize": False, "add_generation_prompt": True}
    with suppress(Exception):  # a template can raise anything
        render = tokenizer.apply_chat_template
        return render(turns, **options, **variables) != render(turns, **options)
    return False
