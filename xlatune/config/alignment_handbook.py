"""How the recipes of the alignment handbook name their data: `dataset_mixer` in 2024, `dataset_mixture` today."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from xlatune.config.mappings import mapping, only
from xlatune.config.precedence import Choice
from xlatune.config.values import coerce
from xlatune.errors import UserError
from xlatune.utils.console import say

_COLUMNS = {"messages": "dataset_messages_field", "text": "dataset_text_field"}


def _share(name: str, value: Any) -> float:
    share = coerce(name, value, float)
    if not 0 <= share <= 1:
        raise UserError(f"{name} is a share of the set, from 0 to 1, not {value}. To repeat one, use dataset_weights.")
    return share


def _sets(shares: Mapping[str, float], spelling: str) -> Iterator[Choice]:
    if not shares:
        raise UserError(f"{spelling} takes nothing of any set. Give one a share above 0.")
    yield Choice("dataset_name", list(shares), spelling)
    if min(shares.values()) < 1:
        yield Choice("dataset_fractions", list(shares.values()), spelling)


def _mixer(value: Any) -> Iterator[Choice]:
    given = mapping("dataset_mixer", value)
    shares = {name: _share(f"{name} in dataset_mixer", share) for name, share in given.items()}
    if shares:
        yield from _sets({name: share for name, share in shares.items() if share}, "dataset_mixer")


def _splits(value: Any) -> Iterator[Choice]:
    """The handbook tells the two sides apart by a word in the name."""
    names = coerce("dataset_splits", value, list[str] | None) or []
    if strange := [name for name in names if "train" not in name and "test" not in name]:
        raise UserError(
            f"dataset_splits has {strange[0]}, which is named neither train nor test. "
            "Use dataset_train_split and dataset_test_split."
        )
    train = [name for name in names if "train" in name]
    for side, own in (("train", train), ("test", [name for name in names if name not in train])):
        if own:
            yield Choice(f"dataset_{side}_split", "+".join(own), "dataset_splits")


def _configs(value: Any) -> Iterator[Choice]:
    names = {None if name == "default" else name for name in coerce("dataset_configs", value, list[str] | None) or ()}
    if len(names) > 1:
        raise UserError("All of dataset_configs must be the same. Save the other sets as files, and name those.")
    yield from (Choice("dataset_config", name, "dataset_configs") for name in names)


def _mixture(value: Any) -> Iterator[Choice]:
    options = mapping("dataset_mixture", value)
    if not options:
        return
    only("dataset_mixture", options, "datasets test_split_size seed")
    entries = options.get("datasets")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "id" in entry for entry in entries):
        raise UserError("dataset_mixture must have datasets: a list of mappings, each with an id.")
    parts: dict[str, list[tuple[str, float]]] = {}
    for entry in entries:
        only("dataset_mixture", entry, "id config split columns weight")
        name, weight = coerce("an id in dataset_mixture", entry["id"], str), entry.get("weight")
        if share := _share(f"The weight of {name} in dataset_mixture", 1 if weight is None else weight):
            parts.setdefault(name, []).append((str(entry.get("split") or "train"), share))
    # dataset_fractions has one share a set. Where a set's splits have different weights, each is sliced.
    shares = {name: own[0][1] if len({share for _, share in own}) == 1 else None for name, own in parts.items()}
    yield from _sets({name: share or 1 for name, share in shares.items()}, "dataset_mixture")
    splits = {
        "+".join(split if shares[name] else _sliced(split, share) for split, share in own)
        for name, own in parts.items()
    }
    configs = {str(entry.get("config") or "default") for entry in entries}
    if len(splits) > 1 or len(configs) > 1:
        raise UserError(
            "xlatune reads the same config and splits of each set, and those of dataset_mixture differ. "
            "Save the sets as files, and name those in dataset_name, with dataset_fractions."
        )
    if any(share < 1 for own in parts.values() for _, share in own):
        say("A weight in dataset_mixture takes that share from the start, where the handbook draws it at random.")
    yield Choice("dataset_train_split", splits.pop(), "the split in dataset_mixture")
    yield Choice("dataset_config", None if "default" in configs else configs.pop(), "the config in dataset_mixture")
    yield from _columns([coerce("columns", entry.get("columns"), list[str] | None) or [] for entry in entries])
    for key, name in (("test_split_size", "eval_fraction"), ("seed", "data_seed")):
        if options.get(key) is not None:
            yield Choice(name, options[key], f"dataset_mixture.{key}", is_implied=key == "seed")


def _sliced(split: str, share: float) -> str:
    if abs(100 * share - round(100 * share)) > 1e-6:
        raise UserError(f"Where a set's splits differ in weight, each is a whole percentage. Round that of {split}.")
    return split if share == 1 else f"{split}[:{round(100 * share)}%]"


def _columns(listed: list[list[str]]) -> Iterator[Choice]:
    for column, setting in _COLUMNS.items():
        if all(column in columns for columns in listed):
            yield Choice(setting, column, "the columns in dataset_mixture", is_implied=True)
            break
    if any(listed):
        say("The columns in dataset_mixture hide no others, such as tools. The run says which it reads.")


def _tokenizer(value: Any) -> Iterator[Choice]:
    if value:
        say("tokenizer_name_or_path gives its chat template and special tokens. The vocabulary stays the model's.")
        yield Choice("chat_template_path", value, "tokenizer_name_or_path")


TRANSLATED: dict[str, Callable[[Any], Iterable[Choice]]] = {
    "dataset_mixer": _mixer,
    "dataset_splits": _splits,
    "dataset_configs": _configs,
    "dataset_mixture": _mixture,
    "tokenizer_name_or_path": _tokenizer,
}
