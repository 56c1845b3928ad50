"""From the settings to the train and eval sources: files, folders, globs, URLs, the hub, or objects in memory."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from glob import glob
from typing import Any

import xxhash

from xlatune.config import RunConfig
from xlatune.config.values import coerce
from xlatune.data import readers
from xlatune.data.readers.opening import Expected
from xlatune.data.sources import splits
from xlatune.data.sources.files import Search, holds_splits, is_on_the_hub
from xlatune.data.sources.in_memory import from_memory, from_object
from xlatune.data.sources.source import Source, joined_sources, of_one_set
from xlatune.data.types import Item
from xlatune.errors import UserError, first_line
from xlatune.utils import storage
from xlatune.utils.console import say


def find_sources(
    config: RunConfig, expected: Expected, train_dataset: Any, eval_dataset: Any
) -> tuple[list[Source], list[Source]]:
    def find(role: str, setting: str, given: Any, split: str, trained: Sequence[Source] = ()) -> list[Source]:
        names = getattr(config, setting) or []
        if given is not None and names:
            raise UserError(f"The {role} data is given twice: as an object and as {setting}. Keep one.")
        if setting == "eval_dataset_name" and _names_sets(given, config, expected):
            return [from_memory(f"{role} data {k}", v, split, expected).of_set(str(k)) for k, v in given.items()]
        if given is not None:
            return [from_memory(f"{role} data", given, split, expected)]
        return _named(names, split, config, expected, trained)

    train = find("training", "dataset_name", train_dataset, config.dataset_train_split)
    if not train:
        raise UserError("There is no training data. Set dataset_name to a file, a folder or a hub id.")
    for setting in ("dataset_weights", "dataset_fractions"):
        if (entries := getattr(config, setting)) and len(entries) != len(train):
            raise UserError(f"{setting} has {len(entries)} entries for {len(train)} set(s). Give one for each.")
    evaluation = find("evaluation", "eval_dataset_name", eval_dataset, config.dataset_test_split, train)
    if evaluation and config.eval_fraction:
        raise UserError("eval_fraction would have no effect beside evaluation data. Keep one.")
    if config.wants_evaluation and not (evaluation or config.eval_fraction):  # TRL takes the set's own test split
        sliced = _are_slices_of_one_split(config)
        if sliced or (train_dataset is None and all(holds_splits(source.name) for source in train)):
            evaluation = find("evaluation", "dataset_name", train_dataset, config.dataset_test_split, train)
        if not evaluation or any(
            a.fingerprint == b.fingerprint is not None or (a.files == b.files != () and not sliced)
            for a, b in zip(train, evaluation, strict=True)
        ):
            raise UserError(
                "The settings ask for evaluation, but there is no data for it. Set eval_dataset_name or eval_fraction."
            )
    return train, evaluation


def named_for_evaluation(config: RunConfig, expected: Expected) -> list[Source]:
    """Files that were trained on are told from the others, as long as they are still there."""
    trained: list[Source] = []
    with suppress(UserError):
        local = [name for name in coerce("dataset_name", config.dataset_name or [], list[str]) if glob(name)]
        trained = _named(local, config.dataset_train_split, config, expected, ())
    return _named(config.eval_dataset_name, config.dataset_test_split, config, expected, trained)


def _named(names: Any, split: str, config: RunConfig, expected: Expected, trained: Sequence[Source]) -> list[Source]:
    return [
        from_name(name, split, config, expected, trained).of_set(label)
        for label, group in (names if isinstance(names, dict) else {None: names}).items()
        for name in ([group] if isinstance(group, str) else group)
    ]


def _are_slices_of_one_split(config: RunConfig) -> bool:
    parts = splits.parts(config.dataset_train_split) + splits.parts(config.dataset_test_split)
    return all(part.is_sliced and part.name == parts[0].name for part in parts)


def _names_sets(given: Any, config: RunConfig, expected: Expected) -> bool:
    """Whether evaluation data is a mapping of names to sets. One that has the test split stands for that split."""
    if not (isinstance(given, Mapping) and given):
        return False
    split, labels = config.dataset_test_split, [str(label) for label in given]
    asked = {split} if split in given else {part.name for part in splits.parts(split)}
    if asked & given.keys():
        if others := [label for label in labels if label not in (*asked, config.dataset_train_split)]:
            say(
                f"Evaluating on the split {split} only, and not on {', '.join(others)}. "
                f"To evaluate on each by its name, give {split} another."
            )
        return False
    holds_cells = all(isinstance(data, list) and data and not isinstance(data[0], Mapping) for data in given.values())
    if holds_cells and expected.has_format(labels, by_settings=False):
        raise UserError(
            f"The evaluation data has the columns {', '.join(labels)} where the names of sets belong. "
            "Pass a list of records, or Dataset.from_dict of it."
        )
    if not all(label.strip() for label in labels):
        raise UserError("An evaluation set has an empty name. Give it one, for its metrics to go by.")
    return True


def from_name(name: str, split: str, config: RunConfig, expected: Expected, trained: Sequence[Source] = ()) -> Source:
    """`trained` are the run's training sources, whose files are not taken for a test split."""
    with storage.reading_from(storage.locate(name)):
        if is_on_the_hub(name):
            return _from_hub(name, split, config, expected)
        if config.dataset_config:
            raise UserError(f"dataset_config would have no effect: {name} is not on the hub.")
        parts = splits.parts(split) if holds_splits(name) else of_one_set(splits.parts(split))
        taken = [file for source in trained for file in source.files]
        return joined_sources([(part, _of_files(name, Search(part.name, config, expected, taken))) for part in parts])


def _of_files(name: str, search: Search) -> Source:
    config, files = search.config, search.files(name)
    if config.dataset_columns and not any(file.suffix in readers.TABLES for file in files):
        raise UserError(f"dataset_columns would have no effect: {name} is no table.")
    paths, remarks = tuple(dict.fromkeys(file.path for file in files)), tuple(sorted(search.remarks))
    digest = xxhash.xxh3_128(json.dumps([[file.name for file in files], remarks]).encode())
    for block in itertools.chain.from_iterable(map(storage.blocks, [] if config.dataset_streaming else paths)):
        digest.update(block)

    def items() -> Iterator[Item]:
        for file in files:
            folder = file.folder
            for place, record, size, own, _ in readers.read(file, search.expected):
                yield Item(place, record, size, own + remarks, folder)

    return Source(name, None if config.dataset_streaming else digest.hexdigest(), items, paths, tuple(files))


def _from_hub(name: str, split: str, config: RunConfig, expected: Expected) -> Source:
    import datasets

    try:
        data = datasets.load_dataset(name, config.dataset_config, split=split, streaming=config.dataset_streaming)
    except Exception as error:  # it raises errors of many kinds, its HTTP library's among them
        raise UserError(
            f"{name} is no file or folder here, and the hub did not give it: {first_line(error)}\n"
            "Check the name, dataset_config and the split; for a private set, set HF_TOKEN."
        ) from None
    return from_object(name, data, expected)
