"""Which files of a folder xlatune wrote. It removes or replaces no other, unless it is told to, and never an input."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from upath import UPath

from xlatune.checkpoint import retention
from xlatune.checkpoint.folds import read_folds
from xlatune.checkpoint.record import read_run
from xlatune.errors import UserError
from xlatune.result import METRICS
from xlatune.utils import filenames, storage
from xlatune.utils.console import warn
from xlatune.utils.filenames import ADAPTER_CONFIG, CARD, MANIFEST, RUN, is_our_card, is_side_file, kind_of

LOGS = (RUN, METRICS, filenames.PLOT)
REPORT_MARK = '<meta name="generator" content="xlatune">'
_TOKENIZER = "tokenizer.json"
_OTHER_WEIGHTS = re.compile(r"(adapter|pytorch)_model.*\.bin")


class Manifest:
    """A file is listed before it is written, so that a killed run still knows it.

    Unless it is a log, it then gets its size and checksum, and stops being ours if someone changes it.
    """

    def __init__(self, folder: UPath) -> None:
        self.folder = folder
        try:
            listed = json.loads((folder / MANIFEST).read_bytes())["files"]
            self.files: dict[str, dict[str, Any]] = {name: dict(about) for name, about in listed.items()}
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            self.files = _inferred(folder)
        # `rm FOLDER/*` leaves the list behind, and a log has no checksum to be told by.
        if RUN in self.files and not _holds_run(folder):
            self.files = {name: about for name, about in self.files.items() if name not in LOGS}

    def is_ours(self, name: str) -> bool:
        about = self.files.get(name)
        return about is not None and not ("xxh3_128" in about and storage.fault(self.folder / name, about))

    def record(self, written: Mapping[str, dict[str, Any]], gone: Collection[str] = ()) -> None:
        self.files = {name: about for name, about in self.files.items() if name not in gone} | dict(written)
        storage.replace(self.folder / MANIFEST, json.dumps({"files": self.files}, indent=1).encode())

    def remove(self, names: Collection[str]) -> None:
        """A model's config goes first, so that a folder which has one is whole."""
        for name in sorted(names, key=lambda name: name != kind_of(name)):
            storage.remove(self.folder / name)
        self.record({}, gone=names)

    def foreign(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (self.folder / name).exists() and not self.is_ours(name)]

    def in_the_way(self, files: Mapping[str, bytes], kind: str, keeps_other_kind: bool = False) -> list[str]:
        """What must go for a model with these small files to load as it is meant. `kind` is its config's name."""
        kinds = (
            {kind} if keeps_other_kind else {kind, *filter(self._is_whole, (ADAPTER_CONFIG, filenames.MODEL_CONFIG))}
        )
        found = []
        for name in _listing(self.folder):
            is_earlier = self.files.get(name, {}).get("of_model") and name != CARD
            if name in files:
                is_in_the_way = name in self.files or bool(kind_of(name)) or not self.holds(name, files[name])
            elif other := kind_of(name):
                is_in_the_way = other in kinds or (not keeps_other_kind and bool(is_earlier or name == other))
            else:
                is_in_the_way = bool(is_earlier) or is_side_file(name)
            found += [name] * is_in_the_way
        return found

    def blocking(self, names: list[str], overwrite: bool) -> list[str]:
        """Of `names`, those that may not go. `overwrite` gives up the model that is there, and no loose file."""
        if not overwrite:
            return self.foreign(names)
        models = [
            kind for kind in (ADAPTER_CONFIG, filenames.MODEL_CONFIG) if kind not in self.files and self._is_whole(kind)
        ]
        return [name for name in names if name not in self.files and not (models and kind_of(name) in (None, *models))]

    def saved_by_a_script(self, names: list[str], files: Mapping[str, bytes], is_this_model: bool) -> list[str]:
        """Of `names`, those that save_pretrained made of what xlatune writes too. They are set aside, not refused.

        `is_this_model` says that a model here is the one being written, or an earlier state of it.
        """
        vocabularies = [_parsed(content).get("model") for content in (self._read(_TOKENIZER), files.get(_TOKENIZER))]
        is_this_tokenizer = vocabularies[0] and vocabularies[0] == vocabularies[1]
        kind = ADAPTER_CONFIG if ADAPTER_CONFIG in files else filenames.MODEL_CONFIG
        is_this_model = is_this_model and self._is_whole(kind)
        is_stray_config = not self._is_whole(filenames.MODEL_CONFIG) and "model_type" in _parsed(
            self._read(filenames.MODEL_CONFIG)
        )
        return [
            name
            for name in names
            if name in self.files
            or (is_side_file(name) and (is_this_tokenizer or is_this_model))
            or (kind_of(name) == kind and is_this_model)
            or (name == filenames.MODEL_CONFIG and is_stray_config and RUN in self.files)
        ]

    def set_aside(self, name: str) -> None:
        path = self.folder / name
        for number in itertools.count(1):
            aside = self.folder / f"{name}.{number}.kept"
            if not aside.exists():
                warn(f"{path} is in the result's way, and xlatune did not write it. It is now {aside.name}.")
                return storage.move(path, aside)
            if storage.checksum(aside) == storage.checksum(path):  # a script saves the same each time it is run
                return storage.remove(path)

    def _read(self, name: str) -> bytes | None:
        return (self.folder / name).read_bytes() if (self.folder / name).is_file() else None

    def holds(self, name: str, content: bytes) -> bool:
        path = self.folder / name
        return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content

    def _is_whole(self, kind: str) -> bool:
        names = _listing(self.folder)
        return kind in names and any(
            name != kind and (kind_of(name) == kind or _OTHER_WEIGHTS.fullmatch(name)) for name in names
        )

    def refusal(self, names: list[str], flag: str | None = None) -> UserError:
        """`flag` is how the user asks to overwrite a model."""
        would_help = flag and not self.blocking(names, overwrite=True)
        return UserError(
            f"{self.folder} holds {', '.join(names)}, which xlatune did not write and would have to replace. "
            f"Move {'it' if len(names) == 1 else 'them'}, or choose another folder"
            + (f", or set {flag} to replace that model." if would_help else ".")
        )


def write_own(folder: UPath, files: Mapping[str, bytes], of_model: bool = False, overwrite: bool = False) -> None:
    """Small files, beside whatever else the folder holds."""
    with storage.writing_to(folder):
        manifest = Manifest(folder)
        changed = {name: content for name, content in files.items() if not manifest.holds(name, content)}
        foreign = [] if overwrite else manifest.foreign(changed)
        aside = manifest.saved_by_a_script(foreign, files, False)
        if refused := [name for name in foreign if name not in aside]:
            raise manifest.refusal(refused)
        for name in aside:
            manifest.set_aside(name)
        role = {"of_model": True} if of_model else {}
        manifest.record(dict.fromkeys(changed, role))
        written = {name: role | storage.replace(folder / name, content) for name, content in changed.items()}
        manifest.record(written)


def _parsed(content: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(content or b"{}"), dict):
            return found
    return {}


def _listing(folder: UPath) -> list[str]:
    names = [path.name for path in storage.children(folder)]
    templates = storage.children(folder / filenames.TEMPLATES) if filenames.TEMPLATES in names else []
    return names + [f"{filenames.TEMPLATES}/{path.name}" for path in templates]


def _holds_run(folder: UPath) -> bool:
    return bool(read_run(folder)) or any(entry.reason for entry in retention.entries(folder))


def _evaluation_in(folder: UPath) -> list[str]:
    names = []
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if "difference" in json.loads((folder / filenames.EVALUATION).read_bytes())["tuned"]:
            names.append(filenames.EVALUATION)
            with (folder / filenames.ANSWERS).open("rb") as file:
                names += [filenames.ANSWERS] * ("answer" in json.loads(file.readline())["tuned"])
    return names


def _inferred(folder: UPath) -> dict[str, dict[str, Any]]:
    """A folder may have no list: a copy often lacks hidden files. A run's record, its report and a card still tell."""
    run, logs, model = read_run(folder), [], []
    if _holds_run(folder):
        logs = list(LOGS)
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        logs += [filenames.REPORT] * (REPORT_MARK.encode() in (folder / filenames.REPORT).read_bytes())
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        card = (folder / CARD).read_bytes()
        if is_our_card(card):
            kind = ADAPTER_CONFIG if b"library_name: peft" in card else filenames.MODEL_CONFIG
            model = [CARD, *(name for name in _listing(folder) if kind_of(name) == kind or is_side_file(name))]
            model += [filenames.DIGESTS] * (not run and (folder / filenames.DIGESTS).is_file())
    if read_folds(folder):
        logs, model = [filenames.FOLDS], [filenames.OUT_OF_FOLD, *_evaluation_in(folder)]
    if run and "model_files" in run:
        model = run["model_files"] + [filenames.SAMPLES] * bool(run["settings"].get("sample_prompts"))
    if run:
        logs += [filenames.REFERENCE] * (run.get("objective") == "dpo" and (folder / filenames.REFERENCE).is_file())
        logs += [filenames.COMPLETIONS] * bool(run["settings"].get("log_completions"))
        logs += [filenames.DIGESTS] * ("train_digests" in run)
        model = model + _evaluation_in(folder)
    return {name: {} for name in logs} | {name: {"of_model": True} for name in model}
