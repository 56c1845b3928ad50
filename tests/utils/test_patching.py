import pytest

from xlatune.utils.patching import patched


class Base:
    inherited = 1


class Child(Base):
    own = 2


def test_own_and_inherited_names_are_put_back_after_an_error():
    before = dict(vars(Child))
    with pytest.raises(ZeroDivisionError), patched(Child, "own", 3), patched(Child, "inherited", 0):
        assert Base.inherited == 1
        Child.own / Child.inherited
    assert vars(Child) == before


def test_a_name_that_has_moved_is_an_error():
    with pytest.raises(AttributeError), patched(Child, "gone", 3):
        pass
