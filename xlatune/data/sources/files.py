"""The data files that a name stands for: a file, an archive's members, a folder's split or a glob's matches."""

import glob
import itertools
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from fsspec.utils import glob_translate
from upath import UPath

from xlatune.config import RunConfig
from xlatune.data import readers
from xlatune.data.notes import Rule, is_lenient
from xlatune.data.readers import workbook
from xlatune.data.readers.opening import IMAGE_FILE, DataFile, Expected, kind_of
from xlatune.data.sources import run_outputs, splits
from xlatune.errors import UserError, did_you_mean
from xlatune.utils import storage
from xlatune.utils.console import say, warn

_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX|~\$|(readme|licen[cs]e)(\.|$)|(dataset_infos?|dataset_dict|state)\.json$|cache-\w+\.arrow$)",
    re.I,
)
_KINDS = (*readers.SUFFIXES, ".zip")
_PROSE = (".txt", ".text", ".md")


def is_on_the_hub(name: str) -> bool:
    path = storage.locate(name)
    could_be = kind_of(name) not in _KINDS and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return bool(could_be) and not (path.is_file() or path.is_dir())


def holds_splits(name: str) -> bool:
    path = storage.locate(name)
    return (
        kind_of(name) in (".zip", *workbook.SUFFIXES) if path.is_file() else path.is_dir() or not glob.has_magic(name)
    )


@dataclass
class Search:
    """For the files of one split. Says what it passes over."""

    split: str
    config: RunConfig
    expected: Expected
    trained: Collection[DataFile] = ()  # what the run trains on, when this is a search for its evaluation data
    remarks: set[Rule] = field(default_factory=set)

    def files(self, name: str) -> list[DataFile]:
        path = storage.locate(name)
        if path.is_file():
            found = [self._file(path)]
        elif path.is_dir():
            found = self._of_split(name, self._below(path))
        elif glob.has_magic(name):
            found = self._matches(name, path)
        else:
            beside = [child.name for child in storage.children(path.parent)]
            raise UserError(f"There is no file or folder {name}.{did_you_mean(path.name, beside)}")
        found = [sheet for file in found for member in self._members(file) for sheet in self._sheets(member)]
        if not found:
            raise UserError(
                f"{name} has no data for evaluation that is not trained on. Put some under a name with test or "
                "validation in it, or set eval_dataset_name to other data, or set eval_fraction."
            )
        return found

    def _file(self, path: UPath) -> DataFile:
        return DataFile(path, None, self.config.dataset_encoding)

    def _below(self, root: UPath, pattern: str = "**") -> dict[str, DataFile]:
        """By their names from `root`, in order, and without what runs have written."""
        if storage.is_local(root):
            names = sorted(_walk(root.path, None if "**" in pattern else pattern.count("/")))
        else:
            depth = None if "**" in pattern else pattern.count("/") + 1
            found = root.fs.find(root.path, maxdepth=depth)
            names = sorted(name.removeprefix(root.path).lstrip("/") for name in found if not name.endswith("/"))
        written = run_outputs.written(root, names, self.config.output_dir)
        names = list(filter(re.compile(glob_translate(pattern)).match, names))
        if passed := [one for one in names if one in written and kind_of(one) in _KINDS and not _NOT_DATA.search(one)]:
            say(f"{root}: not reading {_some({written[name] for name in passed})}, where xlatune writes.")
            if not all(map(run_outputs.is_of_a_run, passed)):
                self.remarks.add(Rule.RUN_FOLDER)
        return {name: self._file(root / name) for name in names if name not in written}

    def _matches(self, name: str, path: UPath) -> list[DataFile]:
        root = next(parent for parent in path.parents if not glob.has_magic(parent.path) or os.path.isdir(str(parent)))
        found = self._once(self._below(root, path.path.removeprefix(root.path).lstrip("/")))
        if not found:
            raise UserError(f"No file matches {name}.")
        held_out = [match for match in found if splits.is_held_out(match)]
        if self.split == "train" and 0 < len(held_out) < len(found):
            warn(f"{name} also matches {_some(held_out)}, so that is trained on. To hold it out, name the folder.")
        if self.split not in ("train", "test"):
            say(f"{name}: reading every match. The split {self.split} would choose among a folder's files.")
        return list(found.values())

    def _once(self, files: dict[str, DataFile]) -> dict[str, DataFile]:
        """Without the second way to a file that a linked folder opens."""
        kept: dict[tuple[str, str], str] = {}
        linked = [name for name, file in files.items() if not file.member and _is_linked(name, file.path)]
        for name in itertools.chain(files.keys() - linked, linked):
            path = files[name].path
            kept.setdefault((run_outputs.place(path.parent), files[name].member or path.name), name)
        names = set(kept.values())
        if not names.isdisjoint(linked):
            self.remarks.add(Rule.LINKED_FOLDER)
        return {name: file for name, file in files.items() if name in names}

    def _members(self, file: DataFile) -> list[DataFile]:
        if file.path.suffix.lower() != ".zip":
            return [file]
        with file.explained(), file.path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        return self._of_split(file.name, {name: replace(file, member=name) for name in names}, file.path.name)

    def _sheets(self, file: DataFile) -> list[DataFile]:
        if file.suffix not in workbook.SUFFIXES:
            return [file]
        tables, others = workbook.sheets(file, self.expected)
        if others:
            say(f"{file.name}: not reading {_some(others)}. Such a sheet is hidden or has no known header.")
        sheets = {name: replace(file, sheet=name) for name in tables}
        if len(sheets) == 1:  # whatever its name
            return [sheet for name, sheet in sheets.items() if name not in self._trained(sheets)]
        return list(self._choose(file.name, sheets, file.member or file.path.name).values())

    def _of_split(self, folder: str, files: dict[str, DataFile], own_name: str = "") -> list[DataFile]:
        shown = [name for name in files if not _NOT_DATA.search(name)]
        if unknown := [name for name in shown if kind_of(name) not in _KINDS and not IMAGE_FILE.search(name)]:
            say(f"{folder}: not reading {_some(unknown)}, of no kind that xlatune reads.")
        data = [name for name in shown if kind_of(name) in _KINDS]
        if (wanted := [name for name in data if self._is_wanted(folder, name, files[name], data)]) != data:
            if not wanted:  # each is a workbook with no known header, and this says which flags would read it
                workbook.sheets(files[data[0]], self.expected)
            data = wanted
        tables = [name for name in data if kind_of(name) not in _PROSE] or data  # notes lie beside many a data set
        chosen = self._once(self._choose(folder, {name: files[name] for name in tables}, own_name, data))
        if any(kind_of(name) in workbook.SUFFIXES for name in tables):
            self.remarks.add(Rule.WORKBOOK)
        return list(chosen.values())

    def _is_wanted(self, folder: str, name: str, file: DataFile, data: list[str]) -> bool:
        """A workbook beside other files is often their original, or notes on them."""
        if kind_of(name) not in workbook.SUFFIXES or len(data) == 1:
            return True
        stem = name.rpartition(".")[0]
        copies = (other for other in data if other.startswith(f"{stem}.") and kind_of(other) not in workbook.SUFFIXES)
        if copy := next((other for other in copies if kind_of(other) not in _PROSE), None):
            warn(f"{folder}: not reading {name}, as {copy} may be its copy. To read both, rename one.")
            return False
        try:
            workbook.sheets(file, self.expected)
        except workbook.NoTable as refusal:
            if refusal.seems_data:
                raise
            warn(f"{folder}: not reading {name}, which has no header row that says what to learn.")
            return False
        return True

    def _trained(self, files: dict[str, DataFile]) -> set[str]:
        if any(self.split == part.name for part in splits.parts(self.config.dataset_train_split)):
            return set()  # one split for both, as with two slices of it, is the user's own choice
        taken = set(map(_identity, self.trained))
        return {name for name, file in files.items() if taken and _identity(file) in taken}

    def _choose(
        self, folder: str, files: dict[str, DataFile], own_name: str, data: Iterable[str] = ()
    ) -> dict[str, DataFile]:
        """`own_name` is that of the archive or the workbook that holds them, which may itself name the split."""
        trained = self._trained(files)
        chosen, is_subtle = splits.choose(list(files), self.split, trained)
        if not is_lenient():
            chosen = self._without_guessing(folder, list(files), chosen)
        if not chosen and trained and self.split == "test":
            self.remarks.add(Rule.SPLIT_NAME)
            return {}
        if not chosen and self.split not in ("train", "test") and splits.has_name(own_name, self.split):
            chosen = list(files)
        if not chosen:
            raise UserError(
                f"{folder} has no data files for the split {self.split}; it holds {_some(files) or 'none'}. "
                "Name a file, or set dataset_train_split or dataset_test_split."
            )
        if unread := {*files, *data} - set(chosen):
            say(f"{folder}: reading {_some(chosen)} as {self.split}, and not {_some(unread)}. A glob takes others.")
        self.remarks |= {Rule.SPLIT_NAME} if is_subtle else set()
        return {name: files[name] for name in chosen}

    def _without_guessing(self, folder: str, names: list[str], chosen: list[str]) -> list[str]:
        are_documents = all(kind_of(name) in _PROSE for name in names)
        if self.split == "all" and are_documents:  # also beside all-about-cats.txt
            return names
        if self.split not in ("train", "test") or len(chosen) in (0, len(names)):
            return chosen
        if unclear := splits.unclear(names, are_documents):
            setting = "eval_dataset_name" if self.split == "test" else "dataset_name"
            raise UserError(
                f"{folder}: a word in the name of {_some(unclear)} may name a split, or be part of a title. "
                f"As {self.split}, only {_some(chosen)} would be read.\n"
                f"  To read all: --dataset_{self.split}_split all\n"
                f"  To read some, give those files, or a glob, as {setting}."
            )
        return chosen


def _identity(file: DataFile) -> tuple[str | None, ...]:
    return run_outputs.place(file.path), file.member, file.sheet


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")


def _is_linked(name: str, path: UPath) -> bool:
    folders = list(path.parents)[: name.count("/")]
    return storage.is_local(path) and any(os.path.islink(folder.path) for folder in folders)


def _walk(folder: str, depth: int | None, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links, but none that leads back up. fsspec follows none, and os.walk goes round such a loop."""
    above = (*above, os.path.realpath(folder))
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        is_lost = entry.is_symlink() and not os.path.exists(entry) and kind_of(entry.name) in _KINDS
        if entry.is_file() or (is_lost and not is_lenient()):  # reading that one will stop the run
            yield entry.name
        elif not entry.is_dir():
            if entry.is_symlink() and not _NOT_DATA.search(entry.name):
                warn(f"{entry.path} is a link to nothing, and is not read.")
        elif not os.access(entry.path, os.R_OK | os.X_OK):
            warn(f"{entry.path} may not be opened, and is not read.")
        elif depth != 0 and not any(f"{way}/".startswith(os.path.join(os.path.realpath(entry), "")) for way in above):
            yield from (f"{entry.name}/{name}" for name in _walk(entry.path, depth and depth - 1, above))
