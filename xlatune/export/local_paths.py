"""What is pushed names the base model by its hub id, and holds no path of the machine that it was made on."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xlatune.export.assets import json_edit
from xlatune.utils.filenames import ADAPTER_CONFIG

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_HOLDS_PATH = re.compile(r".*(_path|_file|_dir|_folder)")
_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


class HubName(NamedTuple):
    id: str
    revision: str | None


def hub_name(facts: Mapping[str, Any]) -> HubName | None:
    """Of a run's base model. A config's `_name_or_path` is no proof: it names the model that this one was made from."""
    for name in filter(None, (facts["base_model"], facts.get("trained_on"))):
        if HUB_ID.fullmatch(name):  # a folder is recorded by its absolute path
            return HubName(name, facts["settings"].get("model_revision"))
        if cached := _SNAPSHOT.fullmatch(name) or _SNAPSHOT.fullmatch(os.path.realpath(name)):
            return HubName(cached[1].replace("--", "/"), cached[2])
    return None


def is_config(name: str) -> bool:
    return name.endswith("config.json") or name in ("special_tokens_map.json", "chat_template.json")


def without_paths(name: str, content: bytes, base: HubName | None) -> bytes:
    """Of a config file. All its other keys keep their text."""
    keys = json.loads(content)
    wanted = _cleaned(keys)
    if name == ADAPTER_CONFIG:
        wanted["base_model_name_or_path"] = base and base.id
        if base and base.revision:
            wanted["revision"] = base.revision
    elif base:
        wanted |= {key: base.id for key in keys.keys() - wanted.keys() if key.endswith("name_or_path")}
    return content if wanted == keys else json_edit.edited(content, wanted)


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(inner) for key, inner in value.items() if not _is_path(key, inner)}
    return list(map(_cleaned, value)) if isinstance(value, list) else value


def _is_path(key: str, value: Any) -> bool:
    if not (value and isinstance(value, str) and _HOLDS_PATH.fullmatch(key)):
        return False
    if key.endswith("name_or_path"):
        return not HUB_ID.fullmatch(value) or os.path.isdir(value)
    return bool(_PATH.match(value)) or ("/" in value and os.path.exists(value))
