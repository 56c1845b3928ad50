"""Metrics as a user writes them, and data that has a column for them."""

from tests.evaluation.conftest import distinct

HERE = __file__
SCRIPTED = {0: 9.0, 1: 0.2, 2: 0.7, 3: 0.72, 4: 0.4, 5: 0.5, 6: 0.1, 7: 0.95}  # by the step
calls = []


def records(start, stop):
    return [one | {"number": start + at} for at, one in enumerate(distinct(start, stop))]


def letters(completions, reference, number, **_):
    """The share of the reference's letters that the answer has. It applies to two records in three."""
    shares = (
        len({*own[0]["content"]} & {*wanted}) / len({*wanted})
        for own, wanted in zip(completions, reference, strict=True)
    )
    return [share if at % 3 else None for share, at in zip(shares, number, strict=True)]


def scripted(completions, trainer_state, **_):
    return [SCRIPTED[trainer_state.global_step]] * len(completions)


def noting(completions, **given):
    calls.append(given | {"completions": completions})
    return [0] * len(completions)


def length(completion_ids, **_):
    return list(map(len, completion_ids))


def failing(completions, number, trainer_state, **_):
    return [1 / (at != 103 or trainer_state.global_step < 2) for at in number]


def asking(completions, solutions, **_):
    return solutions


def loss(completions, **_):
    return [0] * len(completions)
