"""The publisher's tokenizer files, with a run's changes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from xlatune.export.assets import json_edit
from xlatune.export.assets.names import TOKENIZER, TOKENIZER_CONFIG, Files, in_folder
from xlatune.utils.filenames import TEMPLATES
from xlatune.utils.storage import NoScratchSpace

_ADDED, _SPECIAL, _DECODER = "added_tokens.json", "special_tokens_map.json", "added_tokens_decoder"
_JINJA, _OLD_TEMPLATE, _TEMPLATE = "chat_template.jinja", "chat_template.json", "chat_template"
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
)
_BUILD_OPTIONS = ("add_prefix_space", "legacy", "fix_mistral_regex")
_SAMPLE = " It's 12345.67,  isn't it?\n\n\tdef f(x_1): return CamelCase  # cafe\u0301 \u4f60\u597d \U0001f642 "


@dataclass(frozen=True)
class Traits:
    """What two tokenizers must share to be the same."""

    vocabulary: dict[str, int]
    added_tokens: dict[int, dict[str, Any]]
    special_tokens: dict[str, str]
    extra_special_tokens: list[str]
    templates: dict[str, str]
    settings: dict[str, Any]
    pipeline: dict[str, Any]
    encoding: list[int]

    def difference(self, other: "Traits") -> str | None:
        names = (field.name for field in fields(self))
        return next((name.replace("_", " ") for name in names if getattr(self, name) != getattr(other, name)), None)


class Unlike(Exception):
    """The files do not give the run's tokenizer."""


class Loaded:
    def __init__(self, files: Mapping[str, bytes], beside: Mapping[str, bytes], trust_remote_code: bool) -> None:
        """`beside` are the result's other files. Its config.json has a say in the tokenizer's class."""
        self.files, self._beside, self._trust = dict(files), beside, trust_remote_code
        try:
            with in_folder({**beside, **files}) as folder:
                self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            self.traits = _traits(self.tokenizer)
        except NoScratchSpace:
            raise
        except Exception as error:  # the tokenizers library raises no narrower one
            raise Unlike(str(error)) from error

    def of(self, files: Mapping[str, bytes]) -> "Loaded":
        return self if files == self.files else Loaded(files, self._beside, self._trust)

    def with_eos(self, token: int) -> "Loaded":
        return self.of(_with_settings(self.files, {"eos_token": self.tokenizer.convert_ids_to_tokens(token)}))

    def with_class_of(self, other: "Loaded") -> "Loaded":
        return self.of(naming_class(self.files, other))

    def ending(self, stops: Sequence[int]) -> int | None:
        """The one of `stops` that ends a plain answer under the template. Others may end a tool call."""
        turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "Forty-two"}]
        if not self.traits.templates:
            return None
        try:
            after = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Forty-two")[2]
        except (TemplateError, TypeError, ValueError):
            return next(iter(stops), None)  # a checkpoint lists the trained ones first
        return next((t for t in self.tokenizer.encode(after, add_special_tokens=False) if t in stops), None)


def naming_class(files: Files, run: Loaded) -> Files:
    name = type(run.tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # as 4 and 5 know it
    return _with_settings(files, {"tokenizer_class": name})


def changed_like(base: Loaded, run: Loaded) -> Files:
    """The files of `base`, changed so that they load as `run`."""
    if type(base.tokenizer) is not type(run.tokenizer) and base.traits.pipeline != run.traits.pipeline:
        base = base.with_class_of(run)  # transformers overrules some publishers' class, but only beside a config.json
    old, new = base.traits, run.traits
    if replace(old, templates=new.templates, settings=new.settings) == new:
        files = base.files
    else:
        files = _with_pipeline(_with_tokens(_with_core(base, run), old, new), base, run)
    if (old.added_tokens, old.templates) != (new.added_tokens, new.templates) and "tekken.json" in files:
        # Mistral's own tokenizer would be preferred to the others, and can hold neither change.
        files = {name: content for name, content in (_with_core(base, run) | files).items() if name != "tekken.json"}
    changes = _changed(old.special_tokens | old.settings, new.special_tokens | new.settings)
    if old.extra_special_tokens != new.extra_special_tokens:
        is_list = isinstance(json_edit.read(files, TOKENIZER_CONFIG).get(_EXTRA), list)
        changes[_EXTRA if is_list else _ADDITIONAL] = list(map(str, run.tokenizer.extra_special_tokens))
    files = _with_settings(files, changes)
    if old.templates != new.templates:
        files = _with_templates(files, new.templates)
    if difference := base.of(files).traits.difference(new):
        raise Unlike(f"they differ in their {difference}")
    return files


def _traits(tokenizer: Any) -> Traits:
    template, core = tokenizer.chat_template, getattr(tokenizer, "backend_tokenizer", None)
    stages = {name: getattr(core, name, None) for name in _STAGES}
    added = tokenizer.added_tokens_decoder
    return Traits(
        tokenizer.get_vocab(),
        {number: {flag: getattr(added[number], flag) for flag in _FLAGS} for number in sorted(added)},
        {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        sorted(set(map(str, tokenizer.extra_special_tokens))),
        template if isinstance(template, dict) else {"default": template} if template else {},
        {name: getattr(tokenizer, name, None) for name in _SETTINGS},
        {name: None if stage is None else json.loads(stage.__getstate__()) for name, stage in stages.items()},
        tokenizer.encode(_SAMPLE, verbose=False),
    )


def _changed(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


def _with_settings(files: Files, changes: Mapping[str, Any]) -> Files:
    if not changes:
        return files
    files = files | {TOKENIZER_CONFIG: json_edit.updated(files.get(TOKENIZER_CONFIG), changes)}
    if _SPECIAL in files:
        tokens = {key: value for key, value in changes.items() if key.endswith("_token") or key == _ADDITIONAL}
        tokens = {key: value for key, value in tokens.items() if not key.startswith("add_")}
        keys = json_edit.read(files, _SPECIAL) | tokens
        kept = {key: value for key, value in keys.items() if value is not None or key not in tokens}
        files[_SPECIAL] = json_edit.edited(files[_SPECIAL], kept)
    return files


def _with_core(base: Loaded, run: Loaded) -> Files:
    """Only tokenizer.json can hold every change, so the run's stands in where the publisher has none."""
    return {name: content for name, content in run.files.items() if name == TOKENIZER} | base.files


def _with_tokens(files: Files, old: Traits, new: Traits) -> Files:
    changed = _changed(old.added_tokens, new.added_tokens)
    if not changed:
        return files

    def table(listed: Mapping[int, Any]) -> dict[int, Any]:
        """All of them, since a token's id is its place in the list."""
        kept = {number: token for number, token in listed.items() if number not in changed}
        return {number: kept.get(number, token) for number, token in new.added_tokens.items()}

    files, settings = dict(files), json_edit.read(files, TOKENIZER_CONFIG)
    if TOKENIZER in files:
        core = json_edit.read(files, TOKENIZER)
        tokens = table({token["id"]: token for token in core["added_tokens"]})
        core["added_tokens"] = [{"id": number} | token for number, token in tokens.items()]
        files[TOKENIZER] = json_edit.edited(files[TOKENIZER], core)
    if _DECODER in settings:
        tokens = table({int(number): token for number, token in settings[_DECODER].items()})
        files = _with_settings(files, {_DECODER: {str(number): token for number, token in tokens.items()}})
    # What reads a SentencePiece model, as llama.cpp's converter does, does not look into tokenizer.json.
    if _ADDED in files or (_DECODER not in settings and (TOKENIZER not in files or "tokenizer.model" in files)):
        listed = json_edit.read(files, _ADDED) | {
            token["content"]: number
            for number, token in new.added_tokens.items()
            if old.vocabulary.get(token["content"]) != number
        }
        true = {token: number for token, number in listed.items() if token in new.vocabulary}
        files[_ADDED] = json_edit.edited(files.get(_ADDED), true)
    return files


def _with_pipeline(files: Files, base: Loaded, run: Loaded) -> Files:
    stages = _changed(base.traits.pipeline, run.traits.pipeline)
    if not stages or TOKENIZER not in files:
        return files

    def options(tokenizer: Any) -> dict[str, Any]:
        """From which some classes build their pipeline, whatever tokenizer.json says."""
        tokens = tokenizer.encode("a")
        ends = {"add_bos_token": tokens[0] == tokenizer.bos_token_id}
        ends["add_eos_token"] = tokens[-1] == tokenizer.eos_token_id
        return ends | {name: tokenizer.init_kwargs.get(name) for name in _BUILD_OPTIONS}

    files = files | {TOKENIZER: json_edit.updated(files[TOKENIZER], stages)}
    return _with_settings(files, _changed(options(base.tokenizer), options(run.tokenizer)))


def _with_templates(files: Files, templates: Mapping[str, str]) -> Files:
    """In every place where the publisher has one, since programs differ in which they prefer."""
    had, settings = set(files), json_edit.read(files, TOKENIZER_CONFIG)
    files = {name: content for name, content in files.items() if name != _JINJA and not name.startswith(TEMPLATES)}
    is_single = list(templates) == ["default"]
    if settings.get(_TEMPLATE):
        named = [{"name": name, "template": template} for name, template in templates.items()]
        files = _with_settings(files, {_TEMPLATE: templates["default"] if is_single else named or None})
    if _OLD_TEMPLATE in had and is_single:
        files[_OLD_TEMPLATE] = json_edit.updated(files[_OLD_TEMPLATE], {_TEMPLATE: templates["default"]})
    elif _OLD_TEMPLATE in had:  # a processor refuses it beside named templates
        del files[_OLD_TEMPLATE]
    if _JINJA in had or not settings.get(_TEMPLATE) or (_OLD_TEMPLATE in had and not is_single):
        for name, template in templates.items():
            files[_JINJA if name == "default" else f"{TEMPLATES}/{name}.jinja"] = template.encode()
    return files
