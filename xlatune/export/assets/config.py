"""The publisher's config.json and generation config, with a run's changes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from xlatune.errors import UserError
from xlatune.export.assets import json_edit
from xlatune.export.assets.names import in_folder
from xlatune.utils.console import warn
from xlatune.utils.filenames import GENERATION, MODEL_CONFIG

Keys = dict[str, Any]
Change = tuple[tuple[str, ...], str, Any, Any]  # the path of a sub-config, a key, its old value and its new one

EOS, _TIE, _QUANTISATION, _ROPE = "eos_token_id", "tie_word_embeddings", "quantization_config", "rope_parameters"
_DTYPES = ("dtype", "torch_dtype")
_NO_CHANGE = ("transformers_version", "architectures", "model_type", _QUANTISATION, *_DTYPES)


def as_list(tokens: list[int] | int | None) -> list[int]:
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


class PublishedConfig:
    """transformers reads both the publisher's file and the run's, so what it fills in or renames is no change."""

    def __init__(self, files: Mapping[str, bytes], trust_remote_code: bool) -> None:
        self._content, self._generation = files[MODEL_CONFIG], files.get(GENERATION)
        with in_folder(files) as folder:
            try:
                self._config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            except ValueError:  # its class is remote code that is not trusted, so its defaults count as changes
                self._config = PreTrainedConfig.from_pretrained(folder)
        text = self._config.get_text_config(decoder=True)
        self._text = _path_to(text, self._config) or ()
        self._text_class = type(text)
        made = GenerationConfig.from_model_config(self._config).to_diff_dict()
        self._generating: Keys = json.loads(self._generation) if self._generation else made
        self.stops = as_list(self._generating.get(EOS))

    def model_config(self, saved: bytes, dtype: str | None, end_token: int | None) -> bytes:
        kind, path = self._part(json.loads(saved))
        run = _read(kind, saved)
        changes = self._changes(self._content, run, path)
        content = self._with(self._content, changes, saved)
        if lost := self._changes(content, run, path):
            warn(
                f"The base model's config.json cannot express the run's {lost[0][1]}, so it is written anew. "
                "transformers 4 may misread it."
            )
            content = self._with(self._config.to_json_string().encode(), changes, saved)
        keys = json.loads(content)
        if end_token is not None:
            sections = [keys, self._section(keys, self._text)]
            for section in [section for section in sections if EOS in section] or sections:
                known = section.get(EOS)
                section[EOS] = list(dict.fromkeys([*known, end_token])) if isinstance(known, list) else end_token
        for section in _sections(keys):
            section |= {key: dtype for key in _DTYPES if dtype and isinstance(section.get(key), str)}
        return json_edit.edited(content, keys)

    def generation_config(self, saved: bytes | None) -> bytes | None:
        """None if the publisher has none, and the run needs none."""
        if saved is None:
            return self._generation
        old, run = self._generating, json.loads(saved)
        stops = as_list(run.get(EOS))
        stops = [token for token in dict.fromkeys([*self.stops, *stops]) if token in stops]
        run[EOS] = old.get(EOS) if set(stops) == set(self.stops) else stops[0] if len(stops) == 1 else stops or None
        changed = [key for key in old | run if old.get(key) != run.get(key) and _counts(key, run.get(key))]
        # These come from config.json where there is no generation config.
        changed = [key for key in changed if key in run or not key.startswith(("output_", "use_cache"))]
        if not changed:
            return self._generation
        keys = {key: value for key, value in old.items() if key not in changed}
        keys |= {key: run[key] for key in changed if run.get(key) is not None}
        if keys.get("_from_model_config"):  # or transformers may rebuild it from config.json
            keys["_from_model_config"] = False
        return json_edit.edited(self._generation, keys)

    def _part(self, saved: Keys) -> tuple[Any, tuple[str, ...]]:
        """The class of the run's config, and its place in the publisher's."""
        kind = saved.get("model_type")
        if kind in (self._config.model_type, type(self._config).model_type):
            return type(self._config), ()
        if kind == self._text_class.model_type:
            return self._text_class, self._text
        raise UserError(f"The base model is a {self._config.model_type} model, and the trained one a {kind} model.")

    def _changes(self, content: bytes, run: Keys, path: tuple[str, ...]) -> list[Change]:
        old = _read(type(self._config), content)
        old = self._section(old, path)
        if old.get("is_encoder_decoder"):  # the class for its decoder alone sets these whenever it is built
            run = {key: value for key, value in run.items() if key not in ("is_decoder", "is_encoder_decoder")}
        return list(_differences(old, run, path))

    def _with(self, content: bytes, changes: list[Change], saved: bytes) -> bytes:
        keys = json.loads(content)
        for path, key, old, new in changes:
            section = self._section(keys, path)
            section |= _older_rope(old, new) if key == _ROPE and _ROPE not in section and old and new else {key: new}
            # A multimodal config repeats some keys of its text part, and has the last word on the tie.
            if path and path == self._text and (key == _TIE or (key in keys and keys[key] == old)):
                keys[key] = new
        if quantisation := json.loads(saved).get(_QUANTISATION):
            keys.setdefault(_QUANTISATION, quantisation)
        else:
            for section in list(_sections(keys)):
                if section.get(_QUANTISATION):
                    del section[_QUANTISATION]
        return json_edit.edited(content, keys)

    def _section(self, keys: Keys, path: tuple[str, ...]) -> Keys:
        if path and path == self._text and not keys.get(path[0]):  # Qwen2-VL has its text part's keys at the top
            return keys
        for name in path:
            keys[name] = keys.get(name) or {}
            keys = keys[name]
        return keys


def _path_to(part: Any, config: Any) -> tuple[str, ...] | None:
    if part is config:
        return ()
    for name, inner in vars(config).items():
        if isinstance(inner, PreTrainedConfig) and (path := _path_to(part, inner)) is not None:
            return (name, *path)
    return None


def _read(kind: Any, content: bytes) -> Keys:
    with in_folder({MODEL_CONFIG: content}) as folder:
        return json.loads(json.dumps(kind.from_json_file(folder / MODEL_CONFIG).to_dict()))


def _counts(key: str, value: Any) -> bool:
    return not (key in _NO_CHANGE or key.startswith("_") or (key == "use_cache" and not value))


def _differences(old: Keys, new: Keys, path: tuple[str, ...]) -> Iterator[Change]:
    for key, value in new.items():
        if isinstance(value, dict) and "model_type" in value and isinstance(old.get(key), dict):
            yield from _differences(old[key], value, (*path, key))
        elif value != old.get(key) and _counts(key, value):
            yield path, key, old.get(key), value


def _sections(keys: Keys) -> Iterator[Keys]:
    yield keys
    for name, value in keys.items():
        if isinstance(value, dict) and name != _QUANTISATION:
            yield from _sections(value)


def _older_rope(old: Keys, new: Keys) -> Keys:
    """The change under the keys that transformers 4 reads."""

    def spelled(rope: Keys) -> Keys:
        local = rope.get("sliding_attention") or {}
        scaling = dict(rope.get("full_attention") or rope)
        keys = {key: scaling.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
        is_plain = scaling in ({}, {"rope_type": "default"})
        return keys | {"rope_scaling": None if is_plain else scaling, "rope_local_base_freq": local.get("rope_theta")}

    before = spelled(old)
    return {key: value for key, value in spelled(new).items() if value != before[key]}
