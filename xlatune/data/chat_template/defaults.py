"""A run's system prompt and switches, as a prelude to its chat template, so that any program prompts as it did."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateError, nodes
from transformers.utils.chat_template_utils import render_jinja_template

_BEGIN = "{#- Defaults from fine-tuning with xlatune. A system turn or keyword that you pass wins. #}\n"
_END = "{#- End of the defaults. #}\n"
_PRELUDE = re.compile(f"{re.escape(_BEGIN)}(.*?\n){re.escape(_END)}", re.S)
_HAS_NO_SYSTEM_TURN = " and ".join(
    f'"{role}" not in (messages | map(attribute="role") | list)' for role in ("system", "developer")
)
# llama.cpp knows no \u, so all other characters stand as they are.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# Programs search a template's source for tags and control tokens, so a text is cut where one could begin or end.
_CUT = re.compile(r"(?<=[<\[])(?=\S)|(?<=\{)(?=[{%#])|(?<=[}%#])(?=\})")
_MARK = "Answer as a lighthouse keeper"


class Defaults(NamedTuple):
    system_prompt: str | None = None
    switches: Mapping[str, Any] = {}  # keywords of apply_chat_template, such as enable_thinking


def with_defaults(template: Any, defaults: Defaults) -> Any:
    """`template` is a tokenizer's: a text, a dict of named ones, or None. Earlier defaults are replaced."""
    if isinstance(template, Mapping):
        return {name: with_defaults(text, defaults) for name, text in template.items()}
    template = split_defaults(template)[0]
    if not template:
        return template
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in sorted(defaults.switches.items())
        if name.isidentifier()  # no template can read another
    ]
    if prompt := defaults.system_prompt:
        in_parts = _shows_only_parts(template, "system", defaults.switches)
        turn = _literal(_turn("system", prompt, in_parts))
        lines.append(
            f"{{%- if {_HAS_NO_SYSTEM_TURN} %}}{{%- set messages = [{turn}] + (messages | list) %}}{{%- endif %}}\n"
        )
    return "".join([_BEGIN, *lines, _END, template]) if lines else template


def split_defaults(template: Any) -> tuple[Any, Defaults]:
    """The inverse of `with_defaults`. A prelude that was edited into another form counts as the template's own."""
    if isinstance(template, Mapping):
        split = {name: split_defaults(text) for name, text in template.items()}
        found = (defaults for _, defaults in split.values() if defaults != Defaults())
        return {name: text for name, (text, _) in split.items()}, next(found, Defaults())
    if isinstance(template, str) and (prelude := _PRELUDE.match(template)):
        with suppress(TemplateError, nodes.Impossible, AttributeError, LookupError, TypeError):
            return template[prelude.end() :], _read(prelude[1])
    return template, Defaults()


def takes_system_prompt(template: Any, switches: Mapping[str, Any]) -> bool:
    """False for a template that refuses a system turn or drops it."""
    texts = template.values() if isinstance(template, Mapping) else [template] if template else []
    return any(_shows(text, "system", in_parts, switches) for text in texts for in_parts in (False, True))


def takes_only_parts(template: str) -> bool:
    """Whether a question must be given as a list of parts, since the template drops a plain text or refuses it."""
    return _shows_only_parts(template, "user", {})


def _read(prelude: str) -> Defaults:
    environment, prompt, switches = Environment(), None, {}
    context = nodes.EvalContext(environment)
    assignment: Any
    for assignment in environment.parse(prelude).find_all(nodes.Assign):
        if assignment.target.name == "messages":
            content = assignment.node.left.as_const(context)[0]["content"]
            prompt = content if isinstance(content, str) else content[0]["text"]
        else:
            switches[assignment.target.name] = assignment.node.as_const(context)
    return Defaults(prompt, switches)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return " ~ ".join(f'"{piece.translate(_ESCAPES)}"' for piece in _CUT.split(value))
    if isinstance(value, Mapping):  # llama.cpp would take }} for the end of an expression
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return str(value).lower()


def _turn(role: str, text: str, in_parts: bool) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def _shows_only_parts(template: str, role: str, switches: Mapping[str, Any]) -> bool:
    return not _shows(template, role, False, switches) and _shows(template, role, True, switches)


def _shows(template: str, role: str, in_parts: bool, switches: Mapping[str, Any]) -> bool:
    turns = [_turn(role, _MARK, in_parts), *[_turn("user", "Hello", in_parts)] * (role != "user")]
    variables: dict[str, Any] = {f"{name}_token": "" for name in ("bos", "eos", "pad", "unk")} | dict(switches)
    for tools in (None, []):  # type: ignore[var-annotated]
        with suppress(Exception):  # a template can raise anything
            texts, _ = render_jinja_template(
                [turns], tools, chat_template=template, add_generation_prompt=True, **variables
            )
            return _MARK in texts[0]
    return False
