"""Hold out a part that has each class in its share. Records of one group, or with one text, stay on one side."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from xlatune.data.examples import Examples
from xlatune.data.holdout import Split, count_to_hold_out
from xlatune.data.sampler import shuffled
from xlatune.data.task import MULTI, SINGLE, Task
from xlatune.errors import UserError

_BINS = 10  # of a regression's first target


def groups_of(examples: Examples) -> np.ndarray:
    """A number for each example, which does not depend on their order. A record's group is its opening key."""
    texts, groups = (np.unique(examples.of_records(k), return_inverse=True)[1] for k in ("prompts", "openings"))
    count = texts.max() + groups.max() + 2
    links = coo_array((np.ones(len(texts)), (texts, groups + texts.max() + 1)), shape=(count, count))
    return connected_components(links, directed=False)[1][texts]


def strata_of(examples: Examples, task: Task) -> np.ndarray:
    """With several labels, a record goes by its rarest."""
    targets = examples.of_values("label")
    if task.problem_type == SINGLE:
        return targets if task.is_hard else targets.argmax(1)
    if task.problem_type == MULTI:
        counts = np.where(targets >= 0.5, (targets >= 0.5).sum(0), np.inf)
        return np.where(np.isinf(counts.min(1)), len(task.labels), counts.argmin(1))
    return np.searchsorted(np.quantile(targets[:, 0], np.arange(1, _BINS) / _BINS), targets[:, 0])


def by_fraction(task: Task, examples: Examples, fraction: float, seed: int) -> Split:
    strata, groups = strata_of(examples, task), groups_of(examples)
    count, sizes = max(1, count_to_hold_out(examples, fraction, groups.max() + 1)), np.bincount(strata)
    held_out = np.diff(np.round(np.cumsum(sizes) * count / len(examples)), prepend=0)
    held_out = np.minimum(held_out, np.maximum(sizes - 1, 0))  # each class keeps an example to learn from
    return _split(_parts(strata, groups, np.stack([sizes - held_out, held_out]), seed) == 1)


def by_fold(task: Task, folds: int, fold: int, examples: Examples, fraction: float, seed: int) -> Split:
    strata, groups = strata_of(examples, task), groups_of(examples)
    if groups.max() + 1 < folds:
        raise UserError(f"The data has {groups.max() + 1} different groups or texts, and folds is {folds}. Lower it.")
    quotas = np.zeros((folds, strata.max() + 1))
    np.add.at(quotas, (np.arange(len(strata)) % folds, np.sort(strata)), 1)
    return _split(_parts(strata, groups, quotas, seed) == fold - 1)


def _split(is_held_out: np.ndarray) -> Split:
    return Split(is_held_out, lambda later: np.zeros(len(later), bool))  # a stream is read whole


def _parts(strata: np.ndarray, groups: np.ndarray, quotas: np.ndarray, seed: int) -> np.ndarray:
    """Each group in turn joins the part that lacks its classes most. `quotas` is [parts, strata].

    It is not scikit-learn's, whose draws may change with its version, since a resumed run must find its split again.
    """
    sizes, members = np.bincount(groups), np.argsort(groups, kind="stable")
    order = shuffled(len(sizes), seed, "split")
    is_large = sizes[order] > quotas.sum(1).min() / 4  # they come first, while there is room for them
    order = order[np.argsort(-sizes[order] * is_large, kind="stable")]
    lacking, totals, parts = quotas.copy(), quotas.sum(0), np.zeros(len(sizes), int)
    of_group, is_used = np.split(strata[members], np.cumsum(sizes)[:-1]), np.zeros(len(quotas), bool)
    for left, group in zip(range(len(order), 0, -1), order.tolist(), strict=True):
        own = of_group[group]
        need = (lacking[:, own] / totals[own]).sum(1) + 1e-9 * lacking.sum(1)
        part = parts[group] = is_used.argmin() if left <= np.count_nonzero(~is_used) else need.argmax()
        np.subtract.at(lacking[part], own, 1)
        is_used[part] = True
    return parts[groups]
