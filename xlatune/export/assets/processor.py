"""The publisher's processor configs, with a run's changes."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoProcessor

from xlatune.export.assets import json_edit
from xlatune.export.assets.names import Files, in_folder, is_of_processor
from xlatune.utils.console import warn

_WHOLE, _TEMPLATE = "processor_config.json", "chat_template"
# transformers 5 nests in one file what had a file each.
_OWN_FILES = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def processor_files(published: Files, saved: Files, beside: Files, trust_remote_code: bool) -> Files:
    if all(json_edit.read(saved, name).keys() == json_edit.read(published, name).keys() for name in saved):
        return published | saved  # they are the publisher's, with other values at most
    if not published:
        return saved

    def settings(files: Files) -> dict[str, Any]:
        with in_folder(beside | files) as folder:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
            processor.save_pretrained(folder / "again")
            again = {one.name: one.read_bytes() for one in (folder / "again").iterdir() if is_of_processor(one.name)}
        return json_edit.read(again, _WHOLE)

    try:
        old, new = settings(published), settings(saved)
        files = _changed(published, old, new)
        if old == new or settings(files) == new:
            return files
    except (ImportError, OSError, TypeError, ValueError):
        pass
    warn("The base model's processor files cannot be made to give the run's processor, so the run's own are written.")
    return saved


def with_template(files: Files, template: str | None) -> Files:
    holding = (name for name in files if json_edit.read(files, name).get(_TEMPLATE))
    return files | {name: json_edit.updated(files[name], {_TEMPLATE: template}) for name in holding}


def _changed(files: Files, old: Mapping[str, Any], new: Mapping[str, Any]) -> Files:
    files, whole = dict(files), json_edit.read(files, _WHOLE)
    for key, value in new.items():
        if value == old.get(key):
            continue
        if key not in _OWN_FILES:
            whole[key] = value
            continue
        changes = {name: inner for name, inner in value.items() if inner != old.get(key, {}).get(name)}
        if key in whole:
            whole[key] |= changes
        if key not in whole or _OWN_FILES[key] in files:
            files[_OWN_FILES[key]] = json_edit.updated(files.get(_OWN_FILES[key]), changes)
    return files | {_WHOLE: json_edit.edited(files.get(_WHOLE), whole)} if whole else files
