"""Slices and writes at positions that are on the worker, against NumPy."""

import itertools

import numpy as np
import pytest

import teletensor as tt
from tests.support.usage import MIB, Usage

MODES = {"eager": lambda f: f, "traced": tt.function, "xla": tt.function(jit_compile=True)}
in_all_modes = pytest.mark.parametrize("wrap", MODES.values(), ids=MODES)
DATA = np.arange(6 * 7 * 5, dtype=np.float32).reshape(6, 7, 5)
ROWS = np.array([4, 0, 2])
# Each fits for the positions in `FITTING`.
KEYS = [
    lambda p, q: p,
    lambda p, q: (p, q),
    lambda p, q: (p, -1, q),
    lambda p, q: (..., q),
    lambda p, q: (p, slice(1, -1)),
    lambda p, q: (p, slice(2, 3), slice(None, None, -1)),
    lambda p, q: (None, p, slice(None, None, 2), None, q),
    lambda p, q: (slice(None), slice(p, p + 1)),
    lambda p, q: (slice(p - 1, 1 + p), 3, slice(q, q + 3, 2)),
    lambda p, q: (slice(p, p + 2), ROWS),
    lambda p, q: (slice(0, 0), q),
    lambda p, q: (p, slice(None, None, 3), slice(4, 1, -2)),
]
FITTING = [(1, 2), (3, 0), (-3, -4)]


def computed(number, dtype=tt.int64):
    """A scalar whose value the client does not know."""
    return tt.asarray([number], dtype)[0]


def values_for(key):
    shape = np.shape(DATA[key])
    return -1 - np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.long
@in_all_modes
def test_reads_and_writes_match_numpy(ctx, wrap):
    def use(x, p, q, values):
        results = []
        for key, value in zip(KEYS, values, strict=True):
            written, filled = x.copy(), x.copy()
            written[key(p, q)] = value
            filled[key(p, q)] += 0.5
            results.append((x[key(p, q)], written, filled))
        return results

    function = wrap(use)
    for p, q in FITTING:
        values = [values_for(key(p, q)) for key in KEYS]
        found = tt.fetch(function(tt.asarray(DATA), computed(p), computed(q, tt.int32), values))
        wanted = use(DATA, p, q, values)
        for got, want in zip(itertools.chain(*found), itertools.chain(*wanted), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@in_all_modes
def test_slices_of_unknown_size_are_cut_short_as_in_numpy(ctx, wrap):
    def use(x, a, b, step):
        cleared = x.copy()
        cleared[a:b] = 0
        parts = x[a:b], x[:a], x[b:], x[a:b:step], x[b:a:-1], x[::step], x[2, a:b]
        return *parts, x[:a][::-1], x[:a].sum(), cleared

    data, function = DATA[:, :, 0], wrap(use)
    for given in itertools.product((-9, -2, 0, 3, 9), (-1, 2, 20), (2, -1)):
        found = tt.fetch(function(tt.asarray(data), *map(computed, given)))
        for got, want in zip(found, use(data, *given), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_an_eager_slice_is_a_view_that_does_not_wait(ctx):
    x, bounds = tt.arange(10), tt.asarray([2, 6, 99], tt.uint64)
    start, stop = tt.unstack(tt.asarray([2, 6]))
    before = ctx.stats()
    part = x[start:stop]
    ctx.sync()
    assert ctx.stats().ops - before.ops == 3
    part.reshape(2, 2)[0] = -1
    x[5] = 50
    tail = x[bounds[1] : bounds[2]]
    assert ctx.stats().round_trips == before.round_trips + 1
    assert (part.tolist(), x[2:4].tolist(), len(tail)) == ([-1, -1, 4, 50], [-1, -1], 4)
    assert float(tt.function(lambda x: x.sum() / x.shape[0])(x[start:stop])) == 13


def test_a_window_has_a_known_size_only_where_that_is_safe(ctx):
    shapes = []

    def look(x, p):
        def turn(i, _):
            shapes.extend([x[2 * i : 2 * i + 4].shape, x[2 * i : 2 * i + 5].shape])

        shapes.extend([x[p : p + 1].shape, x[p : p + 4].shape, x[cursor : cursor + 1].shape])
        before = cursor.read_value()
        cursor.assign_add(1)
        shapes.append(x[before : cursor + 1].shape)
        tt.fori_loop(0, 4, turn, None)
        return x[p : p + 4]

    cursor = tt.Variable(0)
    assert tt.function(look)(tt.arange(10), computed(8)).tolist() == [8, 9]
    assert shapes == [(1,), (None,), (1,), (None,), (4,), (None,)]


@pytest.mark.parametrize("mode", ["traced", "xla"])
@pytest.mark.parametrize(
    "read", [lambda x, p: x[p], lambda x, p: x[p : p + 1], lambda x, p: x[p[None], 0]]
)
def test_a_bad_position_is_an_index_error_at_its_line(ctx, mode, read):
    function = MODES[mode](read)
    assert function(tt.ones((3, 2)), computed(2)).numpy().all()
    for position in (3, -4):
        with pytest.raises(IndexError, match=rf"py:{read.__code__.co_firstlineno} in <lambda>"):
            function(tt.ones((3, 2)), computed(position)).numpy()


@in_all_modes
def test_a_failed_write_leaves_a_variable_whole(ctx, wrap):
    variable = tt.Variable(tt.zeros((4, 2)))

    @wrap
    def write(index):
        variable[index] = 1

    for index in (computed(4), tt.asarray([0, 1, 9]) + 0):
        write(index)
        with pytest.raises(IndexError):
            ctx.sync()
    assert not variable.numpy().any()


@in_all_modes
def test_writes_to_a_variable_spare_its_snapshots(ctx, wrap):
    def write(x, p):
        x[:, p : p + 1] = 7
        x[0] = x[p]
        x[p][1:3] *= 2
        x[1::2, 0] -= 1
        x[ROWS] = DATA[:3]
        x[p, p, p] = 0

    variable, wanted = tt.Variable(DATA), DATA.copy()
    whole, row = variable.read_value(), variable[0]
    wrap(lambda p: write(variable, p))(computed(3))
    write(wanted, 3)
    np.testing.assert_array_equal(variable.numpy(), wanted)
    np.testing.assert_array_equal(whole.numpy(), DATA)
    np.testing.assert_array_equal(row.numpy(), DATA[0])


@pytest.mark.parametrize("mode", ["eager", "traced", "shared"])
def test_any_part_of_a_variable_can_be_written(ctx, mode):
    keys = [
        *KEYS,
        lambda p, q: slice(p, None),
        lambda p, q: (slice(q, p), slice(-99, q, 2)),
        lambda p, q: (1, slice(p, q, -1)),
        lambda p, q: (slice(1, None), slice(1, -1), slice(None, None, -1)),
        lambda p, q: (slice(None, None, -2), None, 3),
        lambda p, q: ...,
    ]
    variables = [tt.Variable(DATA) for _ in keys]
    if mode == "shared":
        for number, variable in enumerate(variables):
            ctx.publish(f"part{number}", variable, replace=True)

    def write(arrays, p, q, values):
        for x, key, value in zip(arrays, keys, values, strict=True):
            x[key(p, q)] = value

    function, wanted = tt.function(write) if mode == "traced" else write, [DATA + 0 for _ in keys]
    for p, q in FITTING:
        values = [values_for(key(p, q)) + p for key in keys]
        function(variables, computed(p), computed(q), values)
        write(wanted, p, q, values)
        np.testing.assert_array_equal(tt.fetch(variables), wanted)
    for number in range(len(keys) if mode == "shared" else 0):
        ctx.unpublish(f"part{number}")


@pytest.mark.parametrize("mode", ["eager", "traced"])
def test_a_write_to_a_variable_copies_none_of_the_rest(ctx, cluster, mode):
    variable = tt.Variable(tt.zeros((2048, 16384)))  # 128 MiB.
    variable[0, 0] = 0  # This copies it, if the worker saw too late that the zeros were spare.

    @MODES[mode]
    def write(p):
        variable[p] = 1
        variable[5] += 2
        variable[:, p : p + 1] = 3
        variable[ROWS + p] = 4
        variable[7] = variable[5]
        return variable[7, 7:10]

    def check():
        assert write(computed(9)).tolist() == [2, 2, 3]

    ctx.sync()
    assert Usage(cluster[0]).peak_growth(check) < 64 * MIB


@in_all_modes
def test_all_dtypes(ctx, wrap):
    def use(x, p):
        y = x.copy()
        y[p : p + 2] = x[p]
        y[p, ::2] = x[0, :2]
        y[ROWS[1:]] = x[:2]
        return y

    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float64"
    dtypes = [getattr(tt, name).dtype for name in [*names.split(), "complex64", "complex128"]]
    arrays = [(DATA[:, :3, 0] % 11).astype(dtype) for dtype in dtypes]
    found = wrap(lambda xs, p: [use(x, p) for x in xs])(list(map(tt.asarray, arrays)), computed(3))
    for got, array in zip(tt.fetch(found), arrays, strict=True):
        np.testing.assert_array_equal(got, use(array, 3), strict=True)


@in_all_modes
def test_dynamic_slice_clamps_as_in_jax(ctx, wrap):
    function = wrap(lambda x, p, q: tt.dynamic_slice(x, (p, -2, q), (2, 3, 4)))
    for (p, q), (row, column) in {(1, 0): (1, 0), (5, 9): (4, 1), (-3, -99): (3, 0)}.items():
        found = function(tt.asarray(DATA), computed(p), computed(q, tt.int8))
        assert found.shape == (2, 3, 4)
        np.testing.assert_array_equal(found.numpy(), DATA[row : row + 2, 4:, column : column + 4])
    empty = wrap(lambda x, starts: tt.dynamic_slice(x, starts, (0, 7, 1)))
    assert empty(tt.asarray(DATA), tt.asarray([1, 2, 3])).numpy().shape == (0, 7, 1)


@in_all_modes
def test_gradients(ctx, wrap):
    def loss(x, value, p):
        y = x * x
        y[p : p + 2, 1] = value[:2]
        y[p, 2:] = value[2]
        y[tt.stack([p, p]) - 1] = value[:2, None] * x[0]  # The second wins.
        return (y * y).sum() + x[p : p + 2].prod() + tt.dynamic_slice(y, (p, 9), (2, 2)).sum()

    def with_numbers(x, value):
        y = x * x
        y[2:4, 1], y[2, 2:], y[1] = value[:2], value[2], value[1] * x[0]
        return (y * y).sum() + x[2:4].prod() + y[2:4, 2:].sum()

    random = np.random.default_rng(0)
    x, value = tt.asarray(random.normal(size=(5, 4))), tt.asarray(random.normal(size=3))
    found = wrap(tt.grad(loss, (0, 1)))(x, value, computed(2))
    for got, want in zip(found, tt.grad(with_numbers, (0, 1))(x, value), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy())


def test_more_axes_than_the_kernels_take(ctx):
    data = np.arange(3 * 2**8).reshape(3, *[2] * 8)
    x = tt.asarray(data)
    x[computed(1) :] = x[: computed(2)]
    np.testing.assert_array_equal(x.numpy(), data[[0, 0, 1]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[x[0, 0] :], TypeError, "must be an integer scalar, not a float32"),
        (lambda x: x[: tt.arange(2)], TypeError, r"shape \(2,\)"),
        (lambda x: x[computed(0) :: 0], ValueError, "step cannot be zero"),
        (lambda x: x[computed(0) :, 5], IndexError, "index 5 is out of range"),
        (lambda x: tt.dynamic_slice(x, [0], [1, 1]), ValueError, "not 1 and 2"),
        (lambda x: tt.dynamic_slice(x, [0, 0], [1, 3]), ValueError, "do not fit"),
        (lambda x: tt.dynamic_slice(x, [0.5, 0], [1, 1]), TypeError, "start must be an integer"),
    ],
)
def test_mistakes_are_raised_at_once(ctx, call, error, message):
    with pytest.raises(error, match=message):
        call(tt.ones((2, 2)))
