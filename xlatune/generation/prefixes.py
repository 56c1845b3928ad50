"""Which prompts begin alike, as those with one system turn, one list of tools or the same few-shot examples do."""

import itertools
import os
from collections.abc import Iterator, Mapping

import numpy as np


def common_prefixes(prompts: Mapping[int, list[int]], unit: int, least: int) -> Iterator[tuple[int, list[int]]]:
    """Disjoint groups of their keys, each after its prefix's length, which is a multiple of `unit`.

    Those that save the most tokens are taken first, and each saves at least `least`.
    """
    keys = sorted(prompts, key=prompts.__getitem__)
    pairs = itertools.pairwise(prompts[key] for key in keys)
    shared = np.array([len(os.path.commonprefix(pair)) for pair in pairs], int) // unit * unit  # with the next one
    places = np.arange(len(shared))
    spans = places - places[:, None] + 1  # [first pair, last pair]
    lengths = np.minimum.accumulate(np.where(spans > 0, shared, shared.max(initial=0)), 1)
    saved = lengths * spans
    while saved.max(initial=0) >= least:
        first, last = divmod(int(saved.argmax()), len(shared))
        yield int(lengths[first, last]), keys[first : last + 2]
        saved[: last + 2, max(0, first - 1) :] = 0  # every range that has one of these prompts
