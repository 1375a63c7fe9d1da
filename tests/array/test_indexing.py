import random

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import teletensor as tt
from tests.support.workers import live

pytestmark = pytest.mark.usefixtures("ctx")


@st.composite
def keys(draw, shape):
    """Any mixture of basic, integer and boolean indices."""
    key, axis = [], 0
    joint = draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    while axis < len(shape) and draw(st.integers(0, 7)):
        size = shape[axis]
        kind = draw(st.sampled_from(["slice", "int", "array", "mask", "new", "bool", "rest"]))
        used = 1
        if kind == "new":
            item, used = None, 0
        elif kind == "bool":
            item, used = draw(st.booleans()), 0
        elif kind == "rest" and not any(each is ... for each in key):
            item, used = ..., draw(st.integers(0, len(shape) - axis))
        elif kind == "mask":
            used = draw(st.integers(1, len(shape) - axis))
            item = draw(hnp.arrays(bool, shape[axis : axis + used]))
        elif kind == "int" and size:
            item = draw(st.integers(-size, size - 1))
        elif kind == "array" and size:
            item = draw(hnp.arrays(np.int32, joint, elements=st.integers(-size, size - 1)))
        else:
            bound = st.none() | st.integers(-size - 2, size + 2)
            item = slice(draw(bound), draw(bound), draw(st.sampled_from([None, 2, -1, -3])))
        key.append(item)
        axis += used
    return tuple(key)


@settings(max_examples=500)
@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3), st.booleans())
def test_any_key_reads_and_writes_as_in_numpy(data, shape, remote):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    key = data.draw(keys(shape))
    try:
        expected = array[key]
    except IndexError:
        assume(False)
    assume(array.size or not any(np.asarray(each).dtype == bool for each in key))  # NumPy is lax.
    x = tt.asarray(array)
    # Computed, so that the client does not know their values.
    ours = tuple(
        tt.raw_ops.Identity(input=each).reshape(each.shape)
        if remote and isinstance(each, np.ndarray)
        else each
        for each in key
    )
    part = x[ours]
    assert part.shape == expected.shape
    np.testing.assert_array_equal(part.numpy(), expected, strict=True)
    trailing = expected.shape[data.draw(st.integers(0, expected.ndim)) :]
    value = -np.arange(1, 1 + np.prod(trailing, dtype=int)).reshape(trailing)
    array[key] = value
    x[ours] = tt.asarray(value) if remote else value
    np.testing.assert_array_equal(x.numpy(), array, strict=True)


def random_view(rng, ndim, shape):
    order = rng.sample(range(ndim), ndim)
    key = tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 1, -1, 2])) for _ in shape)
    return rng.choice(
        [
            lambda xp, x: x[key],
            lambda xp, x: x[-1, ...] if ndim and shape[0] else x[None],
            lambda xp, x: xp.permute_dims(x, order),
            lambda xp, x: x.reshape(-1),
            lambda xp, x: x.reshape(shape[::-1]),
            lambda xp, x: x.ravel(),
            lambda xp, x: xp.flip(x) if ndim else x[...],
            lambda xp, x: xp.expand_dims(x, axis=0).squeeze(),
            lambda xp, x: x.copy(),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_writes_through_views_reach_what_they_reach_in_numpy(ctx, seed):
    rng = random.Random(seed)
    array = np.arange(48).reshape(2, 4, 6)
    pairs = [(tt.asarray(array), array)]
    for step in range(40):
        x, array = rng.choice(pairs)
        action = rng.choices(["view", "set", "add", "drop"], [5, 2, 2, 2])[0]
        if action == "view":
            cut = random_view(rng, array.ndim, array.shape)
            pairs.append((cut(tt, x), cut(np, array)))
            if not isinstance(pairs[-1][1], np.ndarray):
                pairs.pop()
        elif action == "set":
            key = (..., slice(0, 1)) if array.ndim else ...
            x[key] = array[key] = 1000 * step
        elif action == "add":
            x += step
            array += step
        elif len(pairs) > 1:
            del pairs[rng.randrange(len(pairs))]
    assert ctx.stats().round_trips == 0
    for actual, expected in tt.fetch(pairs):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_chained_assignment_and_swapping():
    x = tt.zeros((2, 2))
    x[0][1] = 5
    x[0, 0], x[0, 1] = x[0, 1], x[0, 0]
    for row in x:
        row += 1
    assert x.tolist() == [[6, 1], [1, 1]]


def test_a_function_result_is_never_a_view_of_its_input():
    x = tt.zeros((2, 2))
    results = [tt.diff(x, n=0), tt.concat([x]), tt.real(x), tt.clip(x), x.astype(tt.float32), +x]
    x[...] = 1
    assert [float(each.sum()) for each in results] == [0] * 6


def test_a_write_leaves_the_base_on_its_device(ctx):
    x = tt.zeros(3, device=ctx.devices[1])
    with tt.device(ctx.devices[0]):
        part = x[1:]
        part += tt.ones(2)
    assert (x.device, x.tolist()) == (ctx.devices[1], [0, 1, 1])


def test_views_of_views_keep_nothing_in_between(ctx):
    x = tt.arange(3000)
    for _ in range(2000):
        x = x[1:]
    assert len(x._cuts()) == 1
    ctx.sync()
    assert live(ctx.addresses) == [2, 0]
    assert int(x[0]) == 2000


def test_sums_and_elements_act_as_scalars():
    history, total = [], 0
    for element in tt.asarray([3, 1]):
        total += element
        history.append(total)
    total /= 8
    assert (tt.fetch(history), f"{total}") == ([3, 4], "0.5")
    array = alias = tt.zeros(())
    array += 1
    assert float(alias) == 1


def test_a_remote_scalar_index_gives_a_view():
    x = tt.asarray([[1, 2], [5, 6]])
    x[x[:, 0].argmax()][1] = 99
    assert x.tolist() == [[1, 2], [5, 99]]


def test_a_reshaped_transpose_of_unknown_size_is_a_copy():
    y = tt.ones((3, 2))[tt.arange(3) != 1]
    y.T.ravel()[0] = 99
    assert float(y.sum()) == 4
