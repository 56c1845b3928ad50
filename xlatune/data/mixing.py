"""Hold examples out for evaluation, and mix sets by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from xlatune.data.batches import shuffled
from xlatune.data.examples import Examples
from xlatune.errors import UserError


def _hashes(examples: Examples, seed: int = 0) -> np.ndarray:
    def content(number: int, start: int, size: int, *_: Any) -> bytes:
        corpus, images = examples.corpora[number], examples.corpora[number].images
        keys = images.table["key"][images.numbers(start, size)].tobytes() if images else b""
        return corpus.tokens[start : start + size].tobytes() + keys

    digests = (xxhash.xxh3_64_intdigest(content(*entry), seed) for entry in examples.table.tolist())
    return np.fromiter(digests, np.uint64, len(examples))


def among(examples: Examples, others: Examples) -> np.ndarray:
    """For each example, whether one of `others` has the same tokens and images."""
    as_long = others.where(np.isin(others.table["length"], examples.table["length"]))
    return np.isin(_hashes(examples), _hashes(as_long))


def hold_out(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """Training and evaluation examples. They are drawn by a hash of their tokens, so duplicates stay together."""
    keys = _hashes(examples, seed)
    groups, sizes = np.unique(keys, return_counts=True)
    if len(groups) < 2:
        raise UserError("eval_fraction needs at least two different examples.")
    count = fraction if fraction > 1 else fraction * len(examples)
    if count >= len(examples):
        raise UserError(
            f"eval_fraction holds out {count:,.0f} examples, and there are only {len(examples):,}. Lower it."
        )
    last = np.abs(np.cumsum(sizes)[:-1] - count).argmin()
    return examples.where(keys > groups[last]), examples.where(keys <= groups[last])


def mix(examples: Examples, weights: Sequence[float], seed: int) -> Examples:
    """Each set's share of an epoch's examples is its weight. No set is cut: the others repeat to keep the shares."""
    sets = [np.flatnonzero(examples.table["corpus"] == number) for number in range(len(weights))]
    if empty := [corpus.name for corpus, members in zip(examples.corpora, sets, strict=True) if not len(members)]:
        raise UserError(f"eval_fraction leaves {empty[0]} no training example. Lower it.")
    scale = max(len(members) / weight for members, weight in zip(sets, weights, strict=True))
    if scale * sum(weights) > 1000 * len(examples):
        raise UserError("dataset_weights would repeat a set more than a thousand times an epoch. Bring them closer.")
    drawn = (
        np.resize(members[shuffled(len(members), seed, "mix", number)], round(scale * weight))
        for number, (members, weight) in enumerate(zip(sets, weights, strict=True))
    )
    return examples.where(np.sort(np.concatenate(list(drawn))))
