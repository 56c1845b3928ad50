"""Hold examples out for evaluation, and tell which ones a run has seen. Both go by the prompt."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from xlatune.data.examples import Examples
from xlatune.errors import UserError

# Of all examples. A group that has more is split by the next finer key.
_MOST_WITH_AN_OPENING, _MOST_WITH_A_PROMPT = 0.25, 0.8
# Lower than the last, so that a prompt by which a set was not split never marks its held-out part as seen.
_MOST_TELLING = 0.5


def contents_of(examples: Examples, seed: int = 0) -> np.ndarray:
    def content(number: int, start: int, size: int, *_: object) -> bytes:
        corpus, images = examples.corpora[number], examples.corpora[number].images
        keys = images.table["key"][images.numbers(start, size)].tobytes() if images else b""
        return corpus.tokens[start : start + size].tobytes() + keys

    found = (xxhash.xxh3_64_intdigest(content(*entry), seed) for entry in examples.table.tolist())
    return np.fromiter(found, np.uint64, len(examples))


def _keys(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each example's opening question, its whole prompt and its content. One that is not known is the next."""
    contents, openings, prompts = contents_of(examples), examples.of_records("openings"), examples.of_records("prompts")
    prompts = np.where(prompts, prompts, contents)
    return np.where(openings, openings, prompts), prompts, contents


def among(examples: Examples, others: Examples) -> np.ndarray:
    """For each example, whether one of `others` has the same tokens and images."""
    as_long = others.where(np.isin(others.table["length"], examples.table["length"]))
    return np.isin(contents_of(examples), contents_of(as_long))


def digests(examples: Examples) -> np.ndarray:
    """What to keep of the examples that a run trains on, for `seen`. A prompt that most of them have tells nothing."""
    openings, prompts, contents = _keys(examples)
    contents, once = np.unique(contents, return_index=True)
    telling = [keys[_shares(keys) <= _MOST_TELLING] for keys in (openings[once], prompts[once])]
    groups = _named_groups(examples)
    return np.unique(np.concatenate([contents, *telling, groups[groups > 0]]))


def seen(examples: Examples, digests: np.ndarray) -> np.ndarray:
    """For each example, whether it, an answer to its prompt or a record of its group was trained on."""
    _, prompts, contents = _keys(examples)
    return np.isin(prompts, digests) | np.isin(contents, digests) | np.isin(_named_groups(examples), digests)


def _named_groups(examples: Examples) -> np.ndarray:
    """Of a classifier's records. It is 0 where there is none."""
    has_them = all(corpus.values.get("group", np.zeros(0)).dtype == np.uint64 for corpus in examples.corpora)
    return examples.of_values("group") if has_them else np.zeros(len(examples), np.uint64)


def _shares(keys: np.ndarray) -> np.ndarray:
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sizes[groups] / len(keys)


def _groups(examples: Examples) -> np.ndarray:
    """A key for each example. Those with one key stay on one side."""
    openings, prompts, contents = _keys(examples)
    prompts = _shortest_prompts(examples, prompts)
    keys = np.where(examples.of_records("openings"), openings, prompts)
    keys = np.where(_shares(keys) > _MOST_WITH_AN_OPENING, prompts, keys)
    return np.where(_shares(keys) > _MOST_WITH_A_PROMPT, contents, keys)


def _shortest_prompts(examples: Examples, prompts: np.ndarray) -> np.ndarray:
    """Two texts that begin alike may share the start of their answers too. Such a prompt counts as the shorter one."""
    unsure = np.flatnonzero((examples.of_records("openings") == 0) & (examples.of_records("prompts") > 0))
    starts = []
    for number in unsure.tolist():
        tokens, trained = examples[number]
        starts.append((tokens[: trained.argmax()].tobytes(), number))
    prompts, root, first = prompts.copy(), b"", 0
    for start, number in sorted(starts):
        if not (root and start.startswith(root)):
            root, first = start, number
        prompts[number] = prompts[first]
    return prompts


def count_to_hold_out(examples: Examples, fraction: float, groups: int) -> float:
    if groups < 2:
        raise UserError("eval_fraction needs at least two different examples.")
    count = fraction if fraction > 1 else fraction * len(examples)
    if count >= len(examples):
        raise UserError(f"eval_fraction holds out {count:,.0f} examples, and there are only {len(examples):,}.")
    return count


class Split(NamedTuple):
    is_held_out: np.ndarray
    belong: Callable[[Examples], np.ndarray]  # which of a stream's later examples must not be trained on


def by_prompt(examples: Examples, fraction: float, seed: int) -> Split:
    """Whole groups are drawn by a hash, until they have about the share that was asked for."""
    keys = _groups(examples)
    groups, sizes = np.unique(keys, return_counts=True)
    count = count_to_hold_out(examples, fraction, len(groups))
    draws = [xxhash.xxh3_64_intdigest(group.tobytes(), seed) for group in groups]
    order = np.lexsort((np.array(draws, np.uint64), np.maximum(sizes, count)))  # one that is too large comes last
    held_out = groups[order[: np.abs(np.cumsum(sizes[order])[:-1] - count).argmin() + 1]]
    return Split(np.isin(keys, held_out), lambda later: np.isin(_keys(later), held_out).max(0))
