"""What a classifier has to beat: always the same answer, and a linear model on TF-IDF of the same training texts."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_union

from xlatune.data.task import MULTI, SINGLE, Task

MOST_TEXTS = 50_000  # that TF-IDF learns from
_MOST_FEATURES, _LOOSENESS = 50_000, 20.0


def majority(task: Task, count: int) -> np.ndarray:
    """The classes' shares in training, or the mean target. Of a pair, a tie."""
    return np.tile(task.means or [0.0], (count, 1))


def tfidf(task: Task, trained_on: Sequence[str], targets: np.ndarray, texts: Sequence[str]) -> np.ndarray | None:
    """Of words and of characters. A pair has two texts. None if the texts have no features."""
    options: dict[str, Any] = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options)
    features = make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options))
    try:
        known, asked = features.fit_transform(trained_on).tocsr(), features.transform(texts).tocsr()
    except ValueError:
        return None
    with warnings.catch_warnings(action="ignore"):  # that it has not converged to the last digit
        if task.is_reward:
            leads, sides = known[::2] - known[1::2], np.repeat([1, 0], len(targets))
            model = LogisticRegression(C=_LOOSENESS, fit_intercept=False).fit(sparse.vstack([leads, -leads]), sides)
            return model.decision_function(asked[::2] - asked[1::2])[:, None]
        if task.problem_type == SINGLE:
            return _shares(known, targets.argmax(1), asked, len(task.labels))
        if task.problem_type == MULTI:
            return np.stack([_shares(known, (own >= 0.5).astype(int), asked, 2)[:, 1] for own in targets.T], 1)
        return Ridge().fit(known, targets).predict(asked).reshape(len(texts), -1)


def _shares(known: Any, classes: np.ndarray, asked: Any, count: int) -> np.ndarray:
    shares, seen = np.zeros((asked.shape[0], count)), np.unique(classes)
    shares[:, seen] = LogisticRegression(C=_LOOSENESS).fit(known, classes).predict_proba(asked) if len(seen) > 1 else 1
    return shares
