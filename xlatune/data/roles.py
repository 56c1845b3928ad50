"""Which sources a run trains on, and which it evaluates on."""

from collections.abc import Sequence
from typing import Any

from xlatune.config import SFTConfig
from xlatune.data import files, sources, splits
from xlatune.errors import UserError


def find_sources(
    config: SFTConfig, train_dataset: Any, eval_dataset: Any
) -> tuple[list[sources.Source], list[sources.Source]]:
    def find(
        role: str, setting: str, given: Any, split: str, trained: Sequence[sources.Source] = ()
    ) -> list[sources.Source]:
        names = getattr(config, setting) or []
        if given is not None and names:
            raise UserError(f"The {role} data is given twice: as an object and as {setting}. Keep one.")
        if given is not None:
            return [sources.from_memory(f"{role} data", given, split)]
        names = [names] if isinstance(names, str) else names
        return [sources.from_name(name, split, config, trained) for name in names]

    train = find("training", "dataset_name", train_dataset, config.dataset_train_split)
    if not train:
        raise UserError("There is no training data. Set dataset_name to a file, a folder or a hub id.")
    if config.dataset_weights and len(config.dataset_weights) != len(train):
        raise UserError(f"dataset_weights has {len(config.dataset_weights)} entries for {len(train)} set(s).")
    evaluation = find("evaluation", "eval_dataset_name", eval_dataset, config.dataset_test_split, train)
    if evaluation and config.eval_fraction:
        raise UserError("eval_fraction would have no effect beside evaluation data. Keep one.")
    if config.wants_evaluation and not (evaluation or config.eval_fraction):  # TRL takes the set's own test split
        sliced = _are_slices_of_one_split(config)
        if sliced or (train_dataset is None and all(files.holds_splits(source.name) for source in train)):
            evaluation = find("evaluation", "dataset_name", train_dataset, config.dataset_test_split, train)
        if not evaluation or any(
            a.fingerprint == b.fingerprint is not None or (a.files == b.files != () and not sliced)
            for a, b in zip(train, evaluation, strict=True)
        ):
            raise UserError(
                "The settings ask for evaluation, but there is no data for it. Set eval_dataset_name or eval_fraction."
            )
    return train, evaluation


def _are_slices_of_one_split(config: SFTConfig) -> bool:
    parts = splits.parts(config.dataset_train_split) + splits.parts(config.dataset_test_split)
    return all(part.is_sliced and part.name == parts[0].name for part in parts)
