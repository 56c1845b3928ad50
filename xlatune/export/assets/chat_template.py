"""A result's chat templates, which default to the run's system prompt and switches."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from xlatune.checkpoint import migrations
from xlatune.data.chat_template.defaults import Defaults, split_defaults, takes_system_prompt, with_defaults
from xlatune.export.assets import json_edit
from xlatune.export.assets.names import TOKENIZER, TOKENIZER_CONFIG, Files, is_of_processor
from xlatune.utils.console import say

_KEY = "chat_template"


def with_run_defaults(files: Mapping[str, bytes], facts: Mapping[str, Any]) -> Files:
    """In every file that has a template, since programs differ in which they prefer."""
    prompting = migrations.prompting_of(facts)
    if prompting.as_text:
        return without_defaults(files)

    def change(template: str) -> str:
        prompt, switches = prompting.system_prompt, prompting.chat_template_kwargs
        # A run whose records had no turns may have a prompt that its template would raise an error at.
        takes_it = prompt and takes_system_prompt(split_defaults(template)[0], switches)
        return with_defaults(template, Defaults(prompt if takes_it else None, switches))

    changed = _changed(files, change)
    if TOKENIZER in changed and defaults_in(changed) != Defaults():
        changed.pop("tekken.json", None)  # Mistral's own tokenizer would be preferred, and runs no template
    return changed


def without_defaults(files: Mapping[str, bytes]) -> Files:
    return _changed(files, lambda template: split_defaults(template)[0])


def templates_in(files: Mapping[str, bytes]) -> list[str]:
    found: list[str] = []

    def note(template: str) -> str:
        found.append(template)
        return template

    _changed(files, note)
    return found


def defaults_in(files: Mapping[str, bytes]) -> Defaults:
    return split_defaults(dict(enumerate(templates_in(files))))[1]


def what_it_holds(files: Mapping[str, bytes]) -> str | None:
    prompt, switches = defaults_in(files)
    held = ["the run's system prompt"] * bool(prompt) + [f"{name}={json.dumps(switches[name])}" for name in switches]
    if not held:
        return None
    readers = " Anyone who has these files can read that prompt." * bool(prompt)
    return f"The chat template defaults to {' and '.join(held)}, as in training.{readers}"


def say_what_it_holds(files: Mapping[str, bytes]) -> None:
    if text := what_it_holds(files):
        say(text)


def _changed(files: Mapping[str, bytes], change: Callable[[str], str]) -> Files:
    """A file whose templates stay as they are keeps its bytes."""
    changed = dict(files)
    for name, content in files.items():
        if name.endswith(".jinja"):
            changed[name] = change(content.decode()).encode()
        elif name in (TOKENIZER_CONFIG, "chat_template.json") or is_of_processor(name):
            old = json_edit.read(files, name).get(_KEY)
            if old and (new := _each(old, change)) != old:
                changed[name] = json_edit.updated(content, {_KEY: new})
    return changed


def _each(templates: Any, change: Callable[[str], str]) -> Any:
    if isinstance(templates, list):
        return [named | {"template": change(named["template"])} for named in templates]
    if isinstance(templates, dict):
        return {name: change(template) for name, template in templates.items()}
    return change(templates)
