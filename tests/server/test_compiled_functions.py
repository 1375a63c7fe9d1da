"""What XLA compiles is shared, and its memory is given back."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import CancelledError, InvalidArgumentError
from teletensor_server.engine.xla_cache import MAX_NEW, SHARE, XlaCache
from tests.support.usage import MIB, Usage
from tests.support.workers import eventually, live

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.* was retraced")]


def compiled(function):
    return tt.function(function, jit_compile=True)


def test_identical_functions_are_compiled_once_for_all_lines_and_contexts(cluster):
    usage = Usage(cluster[0])
    with tt.connect(cluster[:1]):
        compiled(lambda x: tt.sin(x) * 3)(tt.ones(4)).numpy()
    eventually(lambda: live(cluster[:1], "functions") == [0])
    before, kept = usage.memory, []
    with ExitStack() as contexts:
        for number in range(100):
            if number % 25 == 0:
                contexts.enter_context(tt.connect(cluster[:1]))
            kept.append(function := compiled(eval("\n" * number + "lambda x: tt.sin(x) * 3")))
            np.testing.assert_allclose(function(tt.ones(4)).numpy(), np.sin(1) * 3, rtol=1e-6)
        assert live(cluster[:1], "functions") == [1]
    assert usage.memory - before < 10 * MIB  # A hundred programs take 22 MiB.


def test_a_shared_function_names_its_own_line_and_uses_its_own_variables(ctx):
    first = compiled(lambda x: tt.raw_ops.Reshape(tensor=x, shape=[7]))
    second = compiled(lambda x: tt.raw_ops.Reshape(tensor=x, shape=[7]))
    line = sys._getframe().f_lineno
    for function, traced_at in ((first, line - 2), (second, line - 1)):
        with pytest.raises(InvalidArgumentError, match=f"functions.py:{traced_at}"):
            function(tt.ones(4)).numpy()
    variables = tt.Variable(1.0), tt.Variable(10.0)
    for variable in variables:
        compiled(lambda v=variable: v.assign_add(1.0))()
    assert list(map(float, variables)) == [2, 11]


def new_function(number, _):
    return compiled(lambda x: x * number)(tt.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "compile_one",
    [
        new_function,
        lambda number, same: same(tt.ones(number), tt.asarray(1)),
        lambda number, same: same(tt.ones(1), tt.asarray(np.array([number])).sum()),
    ],
    ids=["functions", "shapes", "sizes as tensors"],
)
def test_memory_levels_off(ctx, cluster, compile_one):
    usage, same = (
        Usage(cluster[0]),
        compiled(lambda x, n: tt.raw_ops.Tile(input=x, multiples=n[None])),
    )
    peak = 0
    for number in range(1, 4 * MAX_NEW):
        assert float(compile_one(number, same).sum()) == number
        if number <= MAX_NEW + SHARE:
            peak = max(peak, usage.memory)
    eventually(lambda: usage.memory - peak < 25 * MIB)  # They would take 80 MiB.


@pytest.mark.slow
def test_while_a_compiled_loop_runs_others_go_on_within_the_bound(ctx, cluster):
    usage = Usage(cluster[0])
    spin = compiled(lambda i: tt.while_loop(lambda i: i > 0, lambda i: i % 5 + 1, i))
    with tt.Executor():
        endless = spin(tt.asarray(1))
    usage.await_work()
    for number in range(1, 4 * MAX_NEW):
        # Negated, since a program that an earlier test had is not new, and may stay.
        assert float(new_function(-number, None)[0]) == -number
        if number == MAX_NEW + SHARE:
            before = usage.memory
    assert usage.memory - before < 25 * MIB
    ctx.cancel()
    with pytest.raises(CancelledError):
        endless.numpy(timeout=20)


def test_xla_forgets_what_is_released(ctx, cluster):
    """The slow tests do this for several releases, and each kind of new program."""
    usage, same = Usage(cluster[0]), compiled(lambda x: x + 1)
    peak = 0  # Earlier tests' programs decide when the cache is first full.
    for size in range(1, 2 * MAX_NEW - SHARE):
        assert float(same(tt.ones(size))[-1]) == 2
        if size <= MAX_NEW:
            peak = max(peak, usage.memory)
    eventually(lambda: usage.memory - peak < 12 * MIB)  # They would take 24 MiB.


class Caller:
    """Stands for a function."""


@pytest.fixture
def releases():
    return []


@pytest.fixture
def cache(releases):
    return XlaCache(lambda: releases.append(True))


def call(cache, owner, key, caller=Caller, seconds=0.0):
    """Returns whether it may use XLA."""
    program = cache.enter(owner, caller, key)
    if program is not None:
        cache.leave(program, seconds)
    return program is not None


def test_nothing_is_released_under_a_running_call_and_each_context_has_its_share(cache, releases):
    running = cache.enter("slow", Caller, "loop")
    allowed = [call(cache, "busy", number) for number in range(2 * MAX_NEW)]
    assert (sum(allowed), releases) == (MAX_NEW - 1, [])
    assert call(cache, "busy", 0)
    assert sum(call(cache, "other", -number) for number in range(1, 100)) == SHARE
    cache.leave(running, 1.0)
    assert releases == [True]
    assert call(cache, "busy", "another")


def test_a_large_set_of_programs_in_use_stays_compiled(cache, releases):
    for _ in range(3):
        assert all(call(cache, "one", number) for number in range(3 * MAX_NEW))
    releases.clear()
    assert all(call(cache, "one", number) for number in range(3 * MAX_NEW))
    assert not releases


def test_one_context_does_not_make_another_compile_a_slow_function_again(cache, releases):
    model = Caller()
    call(cache, "trainer", "step", model, seconds=3600)
    call(cache, "trainer", "step", model, seconds=1)
    assert sum(call(cache, "busy", number) for number in range(2 * MAX_NEW)) == MAX_NEW - 1
    assert not releases
    del model
    assert call(cache, "busy", "another")
    assert releases == [True]
