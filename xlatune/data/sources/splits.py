"""What a split such as `fold1` or `train[:10%]+extra` means: which files, and which of their records."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from xlatune.data.notes import is_lenient
from xlatune.data.types import Item
from xlatune.errors import UserError

_HELD_OUT = {"test", "validation", "valid", "val", "dev", "eval"}
# These are also everyday words, so they count only as a whole name.
_HELD_OUT_NAME = re.compile(
    r"(data[\W_]?)?(testing|tests|evaluation|evals|hold[\W_]?out|held[\W_]?out|(test|val|valid|dev|eval)(?=set|data))"
    r"[\W_]?(set|data)?[\W\d_]*(\.\w+)*"
)
# These add nothing to a split's name, as in train-00001-of-00004 or test_data.
_PLAIN = {"training", "all", "data", "dataset", "set", "split", "part", "shard", "of", "corpus", "input", "text", "raw"}
_SUFFIX = re.compile(r"(\.[a-z]+)?(\.(gz|bz2|xz|zstd?))?\Z")
_WORD = re.compile(r"[a-z]+|\d+|[^\W\da-z_]+")
_PART = re.compile(r"\s*([^\[\]]+?)\s*(?:\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\])?\s*")


class Part(NamedTuple):
    name: str
    start: str | None = None
    stop: str | None = None

    @property
    def is_sliced(self) -> bool:
        return bool(self.start or self.stop)

    def of(self, items: Callable[[], Iterator[Item]], source: str) -> Iterator[Item]:
        """The slice, rounded as datasets rounds it."""
        bounds = self.start, self.stop
        needs_count = any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in bounds)
        count = sum(1 for _ in items()) if needs_count else None
        start, stop = (
            round(int(bound[:-1]) * (count or 0) / 100) if bound and bound[-1] == "%" else int(bound) if bound else None
            for bound in bounds
        )
        if count is not None:
            start, stop, _ = slice(start, stop).indices(count)
            if count and start >= stop:
                raise UserError(
                    f"The slice [{self.start or ''}:{self.stop or ''}] holds none of the {count:,} record(s) of "
                    f"{source}. Widen it. A plain text file is one record."
                )
        return itertools.islice(items(), start, stop)


def parts(split: str) -> list[Part]:
    found = []
    for text in split.split("+"):
        match = _PART.fullmatch(text)
        if not match or any(bound and bound[-1] == "%" and abs(int(bound[:-1])) > 100 for bound in match.groups()[1:]):
            raise UserError(f"The split {split} is not written as train, train[:1000], train[10%:] or train+extra is.")
        found.append(Part(*match.groups()))
    return found


def _spaced(text: str) -> str:
    return "".join(f" {int(word) if word.isdecimal() else word}" for word in _WORD.findall(text.lower())) + " "


def has_name(path: str, split: str) -> bool:
    """Its words may stand anywhere in the path, but a number only after its word: fold1 is not fold2-part1."""
    words = re.findall(r" (?:[^\s\d]+(?: \d+)*|\d+)", _spaced(split))
    return bool(words) and all(f"{word} " in _spaced(path) for word in words)


def _sides(name: str) -> set[str]:
    words = set(_WORD.findall(name.lower()))
    is_held_out = words & _HELD_OUT or _HELD_OUT_NAME.fullmatch(name.lower())
    return (words & {"train"}) | ({"held out"} if is_held_out else set())


def _words(name: str) -> list[str]:
    return [word for word in _WORD.findall(_SUFFIX.sub("", name.lower())) if not word.isdecimal()]


def _title(name: str) -> list[str]:
    """The words of a name that are about no split."""
    is_plain = _HELD_OUT_NAME.fullmatch(name.lower())
    return [] if is_plain else [word for word in _words(name) if word not in {"train", *_HELD_OUT, *_PLAIN}]


def _telling(path: str) -> str:
    """Without a folder such as train_test_split, whose files say for themselves what they are."""
    *folders, file = path.split("/")
    if _title(file) and any(len(_sides(one)) == 1 and not _title(one) for one in folders) and not is_lenient():
        return "/".join(folders)  # as in test/train-times.txt
    rest = [folder for folder in folders if len(_sides(folder)) < 2] + [file]
    return "/".join(rest) if any(map(_sides, rest)) else path


def is_held_out(path: str) -> bool:
    return set().union(*map(_sides, _telling(path).split("/"))) == {"held out"}


def unclear(paths: list[str], are_documents: bool) -> list[str]:
    """The paths that a word such as train or dev sets apart, where that may be only a word of a title."""
    marks = {path: [name for name in _telling(path).split("/") if _sides(name)] for path in paths}
    sides = {path: frozenset().union(*map(_sides, names)) for path, names in marks.items()}
    titles = {path: tuple(word for name in path.split("/") for word in _title(name)) for path in paths}
    kinds: dict[tuple[str, ...], set[frozenset[str]]] = {}
    for path in paths:
        if sides[path] or not are_documents:  # setup.txt does not make a split of dev-setup.txt
            kinds.setdefault(titles[path], set()).add(sides[path])
    marked, others = [path for path in paths if sides[path]], [path for path in paths if not sides[path]]
    # A name is sure to be a split's if it is nothing more, or has a twin, as ptb.train.txt has in ptb.test.txt.
    doubtful = [path for path in marked if all(map(_title, marks[path])) and len(kinds[titles[path]]) < 2]
    has_both = len(frozenset().union(*sides.values())) == 2
    has_titles = any(titles[path] for path in others)
    if are_documents:
        has_train = any("train" in own for own in sides.values())
        return doubtful or (marked if others and not has_both and (has_titles or has_train) else [])
    # A table's name, such as faq_test.csv, often ends in its split.
    opened = [path for path in doubtful if _title(_words(marks[path][-1])[-1])]
    return opened if has_titles and not has_both and len(opened) == len(marked) else []


def choose(paths: list[str], split: str, trained: Collection[str] = ()) -> tuple[list[str], bool]:
    """The paths of a split, and whether more than its plain words chose them. `trained` are never taken for test."""
    if split == "all" and not any(has_name(path, split) for path in paths):
        return paths, False
    is_usual = split in _HELD_OUT | {"train"}
    named = [path for path in paths if has_name(path, split)]
    chosen = [path for path in named if has_name(_telling(path), split) and path not in trained] if is_usual else named
    is_subtle = chosen != named or not re.fullmatch(r"[a-zA-Z_-]+", split)
    if chosen or split not in ("train", "test"):
        return chosen, is_subtle
    if split == "train":
        plainly = [path for path in paths if _HELD_OUT.isdisjoint(_WORD.findall(path.lower()))]
        chosen = [path for path in plainly if not is_held_out(path)] or plainly
    else:
        plainly = [path for path in paths if not has_name(path, "train")]
        free = [path for path in paths if path not in trained]
        chosen = [path for path in free if is_held_out(path)] or [path for path in free if path in plainly]
    return chosen, is_subtle or chosen != plainly
