"""A write that fails is raised once, and then its tensor is as if it had never been made."""

import random

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")


def beyond():
    return tt.arange(2) + 6


def by_index(x):
    x[beyond()] = 1


def through_a_view(x):
    x[1:][beyond()] = 1


def by_scalar_index(x):
    x[beyond()[0]] += 1


def by_an_index_that_has_failed(x):
    x[tt.arange(5)[beyond()]] = 1


def augmented(x):
    x[beyond()] += 1


def through_a_view_with_a_bad_index(x):
    x.reshape(5, 1)[beyond()[0]][0] = 1


def to_a_row_that_is_not_there(x):
    x.reshape(5, 1)[beyond()[0]] += 1


def by_an_operator_on_a_copy(x):
    x[x > 1] += tt.arange(2)


def by_an_operator_on_an_element(x):
    x[1] //= 0


def by_zero(x):
    x //= tt.arange(5)


def of_the_wrong_size(x):
    x[:2] = tt.arange(5)[tt.arange(5) > 0]


def with_a_larger_operand(x):
    part = x[:1]
    part += tt.arange(5)[tt.arange(5) > 0]


WRITES = [
    by_index,
    through_a_view,
    by_scalar_index,
    by_an_index_that_has_failed,
    augmented,
    through_a_view_with_a_bad_index,
    to_a_row_that_is_not_there,
    by_an_operator_on_a_copy,
    by_an_operator_on_an_element,
    by_zero,
    of_the_wrong_size,
    with_a_larger_operand,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wait", ["sync", "fetch", "another value", "executor"])
def test_the_next_wait_raises_and_then_the_old_value_is_back(ctx, write, wait):
    x, other = tt.arange(5), tt.ones(()) + 1
    with tt.Executor() as executor:
        earlier = x[2:]
        write(x)
        derived, later = x + 1, x[::2]
        waits = {"sync": ctx.sync, "fetch": x.numpy, "another value": other.numpy}
        with pytest.raises(tt.errors.InvalidArgumentError, match=f"in {write.__name__}"):
            waits.get(wait, executor.wait)()
        assert (x.tolist(), earlier.tolist(), later.tolist()) == (
            [0, 1, 2, 3, 4],
            [2, 3, 4],
            [0, 2, 4],
        )
        with pytest.raises(tt.errors.InvalidArgumentError):
            derived.numpy()
    x[0] = 7
    assert int(x.sum()) == 17
    ctx.sync()


@pytest.mark.parametrize("keep", [True, False])
def test_a_read_from_another_executor_raises_once(ctx, keep):
    x, executor = tt.arange(5), tt.Executor()
    with executor:
        by_index(x)
    if not keep:
        del executor
    with pytest.raises(IndexError):
        x.numpy()
    assert int(x.sum()) == 10
    ctx.sync()


def test_a_later_write_counts_or_is_said_to_be_skipped(ctx):
    x = tt.arange(5)
    by_index(x)
    x[:] = tt.function(lambda x: x * 2)(x)
    with tt.device(ctx.devices[1]):
        x += 1
    with pytest.raises(IndexError, match="(?s)1 more op failed.*skipped too"):
        ctx.sync()
    assert x.tolist() == [0, 2, 4, 6, 8]


def test_printing_shows_the_error_and_leaves_it_to_be_raised(ctx):
    x = tt.arange(5)
    by_index(x)
    assert "InvalidIndexError" in repr(x) and "InvalidIndexError" in repr(x)
    with pytest.raises(IndexError):
        ctx.sync()
    assert "[0, 1, 2, 3, 4]" in repr(x) or "[0 1 2 3 4]" in repr(x)


def test_a_failed_right_hand_side_fails_the_tensor(ctx):
    x, y, bad = tt.arange(5), tt.arange(5000), tt.arange(5)[beyond()]
    x[tt.arange(2)] = bad
    y += bad[0]
    for _ in range(2):
        for each in x, y:
            with pytest.raises(IndexError):
                each.numpy()


def test_a_copy_on_another_worker_is_made_again(ctx):
    x = tt.arange(5)
    by_index(x)
    with tt.device(ctx.devices[1]):
        spoilt = x + 1
        with pytest.raises(IndexError):
            ctx.sync()
        assert (x + 1).tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(IndexError):
        spoilt.numpy()


def test_a_variable_and_its_view_keep_their_values(ctx):
    v = tt.Variable(tt.arange(5))
    part = v[1:]
    by_index(part)
    with pytest.raises(IndexError):
        ctx.sync()
    assert (v.tolist(), part.tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4])


def test_each_component_of_a_parallel_tensor_is_restored(ctx):
    parallel = tt.ParallelDevice(ctx.devices[:2])
    with parallel:
        x = tt.arange(5)
        by_index(x)
    with pytest.raises(IndexError):
        ctx.sync()
    assert [each.tolist() for each in parallel.unpack(x)] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("seed", range(20))
def test_the_writes_around_a_failed_one_count(ctx, seed):
    rng, array = random.Random(seed), np.arange(12).reshape(4, 3)
    x, owed = tt.asarray(array), 0
    for step in range(40):
        action, row = (
            rng.choice(["set", "add", "view", "copy", "pick", "bad", "bad", "wait"]),
            rng.randrange(4),
        )
        for each in x, array:
            if action == "set":
                each[[row]] = step
            elif action == "add":
                each += 1
            elif action == "view":
                each.T[1:, row] *= 2
            elif action == "pick":
                each[[row, 0], 1] += step
            elif action == "copy":
                each[row] = each[0] + 1
        if action == "bad":
            x[beyond(), 1] = -1
            owed += 1
        elif action == "wait" and owed:
            more = f"{owed - 1} more" if owed > 1 else "test_failed_writes.py"
            with pytest.raises(IndexError, match=more):
                ctx.sync()
            owed = 0
    if owed:
        with pytest.raises(IndexError):
            x.numpy()
    np.testing.assert_array_equal(x.numpy(), array)
