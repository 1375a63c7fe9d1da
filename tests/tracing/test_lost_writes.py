import warnings

import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")


def by_index(cache, k):
    cache["keys"][0] = k
    return k * 2


def in_place(cache, k):
    cache["keys"] += k


def after_the_last_read(cache, k):
    cache["keys"].T[0] += (total := cache["keys"].sum())
    return total


@pytest.mark.parametrize("function", [by_index, in_place, after_the_last_read])
def test_a_write_to_an_argument_that_changes_nothing_warns_at_its_line(function):
    cache, line = {"keys": tt.zeros((2, 2))}, function.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"test_lost_writes.py:{line} .*tt\.Variable") as caught:
        tt.function(function)(cache, tt.ones(2))
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]
    assert not cache["keys"].any()


def test_a_write_that_something_depends_on_does_not_warn():
    v = tt.Variable(tt.zeros(2))

    def returned(x):
        x[0] = 1
        return x.sum()

    def assigned(x):
        x += 1
        v.assign(x[0])

    def through_its_view(x):
        row = x[0]
        row += 1
        return row

    def to_a_copy(x):
        x.copy()[0] = 1

    with warnings.catch_warnings(action="error"):
        for function in returned, assigned, through_its_view, to_a_copy:
            tt.function(function)(tt.zeros((2, 2)))
