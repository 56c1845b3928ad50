"""Mix sets by weight."""

from collections.abc import Sequence

import numpy as np

from xlatune.data.examples import Examples
from xlatune.data.sampler import shuffled
from xlatune.errors import UserError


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
