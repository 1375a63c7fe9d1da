"""`fori_loop` and `scan`, against Python's loops."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.usage import MIB, Usage

MODES = {"eager": lambda f: f, "traced": tt.function, "xla": tt.function(jit_compile=True)}
in_all_modes = pytest.mark.parametrize("wrap", MODES.values(), ids=MODES)
RANDOM = np.random.default_rng(0)
XS, WEIGHTS = RANDOM.normal(size=(5, 3)), RANDOM.normal(size=(3, 3)) / 2


def assert_close(found, wanted):
    for got, want in zip(tt.fetch(list(found)), tt.fetch(list(wanted)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)


def python_loop(lower, upper, body, value):
    for i in range(lower, upper):
        value = body(i, value)
    return value


def python_scan(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xs[i])
    return carry, tt.stack(ys)


@in_all_modes
def test_nested_loops_with_writes_and_traced_bounds(ctx, wrap):
    def triangle(loop, grid, last):
        def row(i, state):
            def element(j, grid):
                grid[i, j] += grid[i - 1, j] * grid[i, j - 1]
                return grid

            return {"turns": state["turns"] + 1, "grid": loop(i - 1, 3, element, state["grid"])}

        return loop(1, last, row, {"grid": grid, "turns": 0})

    function, grid = wrap(lambda *given: triangle(tt.fori_loop, *given)), tt.asarray(XS)
    for last in (5, 2, -1):
        found = function(grid, tt.asarray([last], tt.int32)[0])
        wanted = triangle(python_loop, XS.copy(), last)
        assert_close(found.values(), [wanted["grid"], np.array(wanted["turns"])])
    np.testing.assert_array_equal(grid.numpy(), XS)


@in_all_modes
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_on_nests(ctx, wrap, reverse):
    def add(total, x):
        total = total + x["a"].sum() * x["b"]
        return total, (total, None, {"odd": x["b"] % 2 == 1, "none": x["a"][:0]})

    xs = {"a": tt.asarray(XS), "b": tt.arange(5)}
    last, (totals, nothing, rest) = wrap(lambda xs: tt.scan(add, 0, xs, reverse=reverse))(xs)
    order = slice(None, None, -1 if reverse else 1)
    sums = np.cumsum((XS.sum(1) * np.arange(5))[order])
    assert_close([last, totals], [np.array(sums[-1]), sums[order]])
    assert (nothing, rest["none"].numpy().shape) == (None, (5, 0))
    assert rest["odd"].tolist() == [False, True, False, True, False]


@in_all_modes
@pytest.mark.parametrize("length", [0, 4])
def test_scan_with_only_a_length(ctx, wrap, length):
    def doubling(x):
        return tt.scan(lambda x, _: (2 * x, x), x, length=length)

    last, ys = tt.fetch(wrap(doubling)(tt.ones(2, dtype=tt.uint8)))
    assert (last.tolist(), ys.shape, ys.dtype) == ([2**length] * 2, (length, 2), np.uint8)
    assert ys[:, 0].tolist() == [1, 2, 4, 8][:length]


def test_an_eager_scan_of_many_rows_does_not_wait(ctx):
    _, ys = tt.scan(lambda total, x: (total + x, total), 0, tt.arange(4100), reverse=True)
    assert ctx.stats().round_trips == 0
    assert ys.tolist() == [sum(range(i + 1, 4100)) for i in range(4100)]


@in_all_modes
def test_a_loop_updates_variables_and_draws_afresh(ctx, wrap):
    table, generator = tt.Variable(tt.zeros(4)), tt.random.default_rng(1)

    def turn(i, _):
        table[i] = generator.random()

    wrap(lambda: tt.fori_loop(0, 4, turn, None))()
    twin = tt.random.default_rng(1)
    assert table.tolist() == [float(twin.random()) for _ in range(4)]


def recurrent(scan, loop, weights, start, xs, bias, reverse):
    def cell(state, x):
        state = tt.tanh(state @ weights + x + bias)
        return state, state * x

    def collect(i, carry):
        state, rows = carry
        state = loop(0, 2, lambda j, s: s * xs[i, j] + xs[i - 1 : i + 1].sum() * bias[j], state)
        rows[i] = state * xs[i] + xs[:, i - 1][:3] + weights[i - 1]
        return state, rows

    state, ys = scan(cell, start, xs, reverse=reverse)
    state, rows = loop(1, 4, collect, (state, ys.copy()))
    return state.sum() + (rows**2).sum()


@pytest.mark.long
@pytest.mark.parametrize("where", ["eager", "traced", "xla", "around a trace"])
def test_gradients_reach_the_carry_rows_captures_and_variables(ctx, where):
    weights, reverse = tt.Variable(WEIGHTS), where != "traced"

    def gradients_of(loss):
        def gradients(*given):
            with tt.GradientTape() as tape:
                tape.watch(given)
                total = loss(*given)
            return total, *tape.gradient(total, [weights, *given])

        return gradients

    def ours(*given):
        return recurrent(tt.scan, tt.fori_loop, weights, *given, reverse)

    given = [tt.asarray(each) for each in (XS[0], XS, XS[1])]
    wanted = gradients_of(lambda *x: recurrent(python_scan, python_loop, weights, *x, reverse))
    found = MODES[where](gradients_of(ours)) if where in MODES else gradients_of(tt.function(ours))
    assert_close(found(*given), wanted(*given))


@in_all_modes
def test_second_derivatives_and_a_traced_length(ctx, wrap):
    def power(x, n):
        return tt.fori_loop(0, n, lambda _, y: y * x, 1.0)

    second = wrap(tt.grad(tt.grad(power)))
    assert [float(second(tt.asarray(2.0), tt.asarray([n])[0])) for n in (3, 4)] == [12, 48]


@pytest.mark.parametrize("mode", ["traced", "xla"])
def test_a_gradient_keeps_no_copy_of_what_the_turns_fill_in(ctx, cluster, mode):
    def loss(xs):
        def turn(i, carry):
            total, rows = carry
            rows[i] = total = total + xs[i]
            return total, rows

        return tt.fori_loop(0, 1000, turn, (xs[0] * 0, tt.zeros_like(xs)))[1].sum()

    def check():
        gradient = MODES[mode](tt.grad(loss))(tt.ones((1000, 128)))
        assert gradient[:, 0].tolist() == list(range(1000, 0, -1))

    assert Usage(cluster[0]).peak_growth(check) < 200 * MIB  # A copy for each turn takes 500.


def shuffle(loop, x):
    """Each read here is still in use after a write, which tempts an engine to copy `x`."""

    def turn(i, carry):
        x, total = carry
        row = x[i].copy()
        x[i, 0], x[i, 1] = x[i + 1, 1] + 1, x[i, 0] + i
        x[i, 2] = x[i, 1] * 2 + x[i, 0]
        x[i + 1 : i + 3] = x[i - 1 : i + 1] * 0.5
        x[0] = x[1]
        x[i, 1:-1] += row[2:]
        return x, total + row[:4] + x[0, :4]

    x, total = loop(1, 6, turn, (x, x[0, :4] * 0))
    return x[:8, :8].sum(axis=0), total


# Without XLA a loop copies its first carry, once.
@pytest.mark.parametrize(("mode", "buffers"), [("traced", 2), ("xla", 1)])
def test_a_loop_writes_in_place(ctx, cluster, mode, buffers):
    function = MODES[mode](
        lambda one: shuffle(tt.fori_loop, tt.zeros((4096, 4096), tt.float64) + one)
    )

    def check():
        assert_close(function(np.array(1.0)), shuffle(python_loop, np.ones((8, 16))))

    check()  # Compiling takes memory too.
    assert Usage(cluster[0]).peak_growth(check) < (buffers + 0.5) * 128 * MIB


@pytest.mark.parametrize("jit_compile", [False, True])
def test_scans_of_unknown_sizes(ctx, jit_compile):
    def loss(scan, xs):
        return (scan(lambda c, x: (c * x, c + x), xs[0], xs, reverse=True)[1] ** 2).sum()

    function = tt.function(
        tt.grad(lambda xs: loss(tt.scan, xs)), jit_compile=jit_compile, reduce_retracing=True
    )
    for xs in map(tt.asarray, (XS, XS[:3, :2], XS[:4, :1])):
        assert_close([function(xs)], [tt.grad(lambda xs: loss(python_scan, xs))(xs)])


def test_a_body_that_spans_workers(ctx):
    def turn(i, x):
        return x.to_device(ctx.devices[1]) + i

    assert int(tt.function(lambda x: tt.fori_loop(0, 5, turn, x))(tt.asarray(1))) == 11


def test_a_bad_index_ends_a_compiled_loop_and_names_its_line(ctx):
    def turn(i, total):
        return total + data[i]

    data = tt.arange(4)
    endless = tt.function(lambda: tt.fori_loop(0, 2**60, turn, 0), jit_compile=True)
    with pytest.raises(IndexError, match=r"axis 0 of size 4(.|\n)* in turn"):
        endless().numpy(timeout=30)


@pytest.mark.parametrize("wrap", list(MODES.values())[:2])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.fori_loop(0, 2.0, max, x), TypeError, "upper must be an integer"),
        (lambda x: tt.fori_loop(x, 2, max, x), TypeError, "lower must be an integer scalar"),
        (lambda x: tt.fori_loop(0, 2, x, max), TypeError, "must be a function"),
        (lambda x: tt.fori_loop(0, 2, lambda i, x: (x, x), x), ValueError, "same form"),
        (lambda x: tt.fori_loop(0, 2, lambda i, x: x[1:], x), ValueError, r"\(3,\) to \(2,\)"),
        (lambda x: tt.fori_loop(0, 2, lambda i, x: x > 0, x), TypeError, "float32 to bool"),
        (lambda x: tt.scan(lambda c, x: c, x, x), TypeError, "must return a pair"),
        (lambda x: tt.scan(max, 0, (x, x[1:])), ValueError, r"differ: \[3, 2\]"),
        (lambda x: tt.scan(max, 0, x, length=2), ValueError, r"differ: \[3, 2\]"),
        (lambda x: tt.scan(max, 0, x[0]), ValueError, "needs an axis"),
        (lambda x: tt.scan(max, 0), ValueError, "needs a length"),
    ],
)
def test_mistakes(ctx, wrap, call, error, message):
    with pytest.raises(error, match=message):
        wrap(call)(tt.ones(3))
