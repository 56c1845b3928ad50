import itertools
import tracemalloc

import pytest

from xlatune import UserError
from xlatune.data.sources.iterators import replayable


def test_an_endless_iterator_is_read_lazily_and_once():
    numbers = itertools.count()
    data = replayable({"text": str(number)} for number in numbers)
    assert replayable(data) is data
    early, late = iter(data), iter(data)
    assert [next(reader)["text"] for reader in (early, early, late, early, late, late, late)] == list("0102123")
    assert next(numbers) == 4


def test_what_can_be_read_again_is_left_alone():
    for data in ([{"text": "a"}], None, {"train": []}):
        assert replayable(data) is data
    splits = replayable({"train": iter("ab")})
    assert list(splits["train"]) == list(splits["train"]) == ["a", "b"]


def test_memory_does_not_grow_with_the_stream():
    data = replayable({"text": f"{number:10000}"} for number in range(2000))
    tracemalloc.start()
    counts = [sum(1 for _ in data) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [2000, 2000] and peak < 10**6


def test_an_iterator_that_failed_does_not_seem_shorter():
    data = replayable(1 / number for number in (1, 0, 2))
    with pytest.raises(ZeroDivisionError):
        list(data)
    with pytest.raises(UserError, match="broke off"):
        list(data)
