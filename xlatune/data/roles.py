"""Which sources a run trains on, and which it evaluates on."""

from typing import Any

from xlatune.config import SFTConfig
from xlatune.data import sources
from xlatune.errors import UserError


def find_sources(
    config: SFTConfig, train_dataset: Any, eval_dataset: Any
) -> tuple[list[sources.Source], list[sources.Source]]:
    def find(role: str, setting: str, given: Any, split: str) -> list[sources.Source]:
        names = getattr(config, setting) or []
        if given is not None and names:
            raise UserError(f"The {role} data is given twice: as an object and as {setting}. Keep one.")
        if given is not None:
            return [sources.from_memory(f"{role} data", given, split)]
        return [sources.from_name(name, split, config) for name in ([names] if isinstance(names, str) else names)]

    train = find("training", "dataset_name", train_dataset, config.dataset_train_split)
    if not train:
        raise UserError("There is no training data. Set dataset_name to a file, a folder or a hub id.")
    if config.dataset_weights and len(config.dataset_weights) != len(train):
        raise UserError(f"dataset_weights has {len(config.dataset_weights)} entries for {len(train)} set(s).")
    evaluation = find("evaluation", "eval_dataset_name", eval_dataset, config.dataset_test_split)
    if evaluation and config.eval_fraction:
        raise UserError("eval_fraction would have no effect beside evaluation data. Keep one.")
    if config.wants_evaluation and not (evaluation or config.eval_fraction):  # TRL takes the set's own test split
        if train_dataset is None and all(sources.has_splits(source.name) for source in train):
            evaluation = find("evaluation", "dataset_name", None, config.dataset_test_split)
        if not evaluation or any(
            a.fingerprint == b.fingerprint is not None for a, b in zip(train, evaluation, strict=True)
        ):
            raise UserError(
                "The settings ask for evaluation, but there is no data for it. Set eval_dataset_name or eval_fraction."
            )
    return train, evaluation
