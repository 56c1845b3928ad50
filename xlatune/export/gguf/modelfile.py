"""Ollama's Modelfile.

Ollama's templates are in Go's syntax, and a model's own is in Jinja. So the model's is run on placeholders, and the
text between them is put into a Go template. That is kept if it gives the model's prompt for longer conversations too.
"""

import calendar
import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from xlatune.data.chat_template.defaults import split_defaults, with_defaults
from xlatune.data.chat_template.render import clock_macro
from xlatune.export.gguf.prompt import changes_the_prompt
from xlatune.export.gguf.tokens import adds_bos

MODELFILE = "Modelfile"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_TURN, _DATE = re.compile(r"xlatune[sua]\d"), re.compile(r"xlatunedate([YmdbB])")
_CHECKED = ("u", "su", "uau", "suau", "uauauau", "suauauau")
_GREEDY = ("PARAMETER temperature 0", "PARAMETER repeat_penalty 1")  # as `xlatune chat`. Ollama's are 0.8 and 1.1
Render = Callable[[str], str]  # from the roles' initials to a prompt


@dataclass(frozen=True)
class Layout:
    """A template's text around the turns."""

    opening: str  # before the first question, with no system prompt
    before_system: str
    after_system: str  # up to the question
    before_answer: str  # from a question to its earlier answer
    after_answer: str  # up to the next question
    closing: str  # from the last question to where the model writes
    before_late_system: str | None  # after an answer, where the system prompt goes with the last question

    def prompt(self, roles: str) -> str:
        """What the Go template gives."""
        turns = [_placeholder(role, index) for index, role in enumerate(roles)]
        system = turns.pop(0) + self.after_system if roles[0] == "s" else ""
        leads = [self.opening, *[self.before_answer, self.after_answer] * (len(turns) // 2)]
        if system and self.before_late_system is not None and len(turns) > 1:
            leads[-1] = self.before_late_system + system
        elif system:
            leads[0] = self.before_system + system
        return "".join(lead + turn for lead, turn in zip(leads, turns, strict=True)) + self.closing

    def go_template(self, default_system: str | None = None) -> str:
        """Ollama joins all system turns into .System. A last turn of the assistant's is left open, to be continued."""
        system = "{{ $system }}" + _go(self.after_system)
        is_first, later = "$system", _go(self.after_answer)
        if self.before_late_system is not None:
            is_first = "and $system $last"
            later = _go_if(is_first, _go(self.before_late_system) + system, later)
        lines = [
            "{{ $system := or .System " + _quoted(default_system or "") + " }}",
            '{{ $before := "" }}',
            "{{ range $i, $turn := .Messages }}",
            "{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if ne .Role "system" }}',
            '{{ if eq $before "" }}' + _go_if(is_first, _go(self.before_system) + system, _go(self.opening)),
            '{{ else if eq (eq $before "assistant") (eq .Role "assistant") }}' + _go("\n\n"),
            '{{ else if eq $before "assistant" }}' + later,
            "{{ end }}",
            '{{ if and (eq .Role "assistant") (ne $before "assistant") }}',
            _go_if("$last", _go(self.closing), _go(self.before_answer)),
            "{{ end }}",
            "{{ .Content }}{{ $before = .Role }}",
            "{{ end }}",
            "{{ end }}",
            '{{ if ne $before "assistant" }}' + _go(self.closing) + "{{ end }}",
        ]
        return "\n".join("{{-" + line.removeprefix("{{") for line in lines)


def modelfile(tokenizer: Any, stops: Sequence[int], model: str, has_renderer: bool = False) -> str | None:
    """`model` is the GGUF file beside it. None if Ollama cannot be made to prompt in the trained form."""
    lines = [f"FROM ./{model}"]
    if not tokenizer.chat_template:
        if has_renderer:
            return None
        lines.append("TEMPLATE {{ .Prompt }}")
    elif layout := layout_of(tokenizer):
        system = _system_prompt(tokenizer)
        # Ollama's own renderers read SYSTEM alone.
        lines += [f'TEMPLATE """{layout.go_template(system)}"""', *_instruction("SYSTEM", system)]
    else:
        return None
    if has_renderer and changes_the_prompt(tokenizer, enable_thinking=True):
        lines += ["# Ollama's own parser would turn reasoning on. Remove this for tool calls.", "PARSER passthrough"]
    for token in stops:
        lines += _instruction("PARAMETER stop", tokenizer.decode([token]))
    return "\n".join([*lines, *_GREEDY]) + "\n"


def layout_of(tokenizer: Any) -> Layout | None:
    today, bos = datetime.date.today(), tokenizer.bos_token if adds_bos(tokenizer) else ""

    def renderer(clock: Callable[[str], str]) -> Render:
        return lambda roles: _render(tokenizer, roles, clock).removeprefix(bos)

    def dated(prompt: str) -> str:
        return _DATE.sub(lambda match: today.strftime(f"%{match[1]}"), prompt)

    # A template that computes with the date cannot take a placeholder for it, and keeps the day of the export.
    for clock in (lambda form: today.strftime(re.sub(r"%([YmdbB])", r"xlatunedate\1", form)), today.strftime):
        try:
            layout = _read(renderer(clock))
            if all(dated(layout.prompt(roles)) == renderer(today.strftime)(roles) for roles in _CHECKED):
                return layout
        except (TemplateError, ValueError, TypeError):
            continue
    return None


def _placeholder(role: str, index: int) -> str:
    return f"xlatune{role}{index}"


def _render(tokenizer: Any, roles: str, clock: Callable[[str], str]) -> str:
    template, defaults = split_defaults(tokenizer.get_chat_template())
    template = with_defaults(template, defaults._replace(system_prompt=None))  # the Go template has its own default
    template = clock_macro(template, clock) + template

    def prompt(messages: list[dict[str, str]]) -> str:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )

    messages = [{"role": _ROLES[role], "content": _placeholder(role, index)} for index, role in enumerate(roles)]
    if roles[0] != "s":
        return prompt(messages)
    try:
        if messages[0]["content"] in (text := prompt(messages)):
            return text
    except TemplateError:
        pass
    # The template has no system turn, so that text leads the first question.
    system, question, *rest = messages
    return prompt([question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest])


def _read(render: Render) -> Layout:
    opening, before_answer, after_answer, closing = _TURN.split(render("uau"))
    before_system, after_system, _ = _TURN.split(render("su"))
    longer = render("suau")
    is_late = longer.index(_placeholder("s", 0)) > longer.index(_placeholder("a", 2))
    late = _TURN.split(longer)[2] if is_late else None
    return Layout(opening, before_system, after_system, before_answer, after_answer, closing, late)


def _system_prompt(tokenizer: Any) -> str | None:
    """The template's default, as it comes out: many templates trim it."""
    if not (text := split_defaults(tokenizer.chat_template)[1].system_prompt):
        return None

    def prompt(system: str) -> str:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
        return tokenizer.apply_chat_template(turns, tokenize=False)

    return text.strip() if text != text.strip() and prompt(text) == prompt(text.strip()) else text


def _instruction(name: str, text: str | None) -> list[str]:
    """A Modelfile has no escapes. Three quotes may end a value, and its parser drops what is not printable.

    Such a text is left out: the template has the system prompt too, and the GGUF file the stop tokens.
    """
    if not text or '"""' in text or not re.sub(r"[\t\r\n]", "", text).isprintable():
        return []
    quotes = '"""' if '"' in text or not text.isprintable() else '"'
    return [f"{name} {quotes}{text}{quotes}"]


def _go_if(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _go(text: str) -> str:
    """Text goes into quoted strings, so that no character of it means anything to Go or to the Modelfile's parser."""
    pieces = _DATE.split(text)
    return "".join("{{ " + (_go_date(p) if index % 2 else _quoted(p)) + " }}" for index, p in enumerate(pieces))


def _quoted(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def _go_date(code: str) -> str:
    """Ollama gives the date as YYYY-MM-DD."""
    if code in "Ymd":
        return "slice currentDate " + {"Y": "0 4", "m": "5 7", "d": "8 10"}[code]
    names = calendar.month_abbr if code == "b" else calendar.month_name
    months = (f'(and (eq (slice currentDate 5 7) "{month:02}") {_quoted(names[month])})' for month in range(1, 13))
    return "or " + " ".join(months)
