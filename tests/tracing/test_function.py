import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import eventually, live

pytestmark = pytest.mark.usefixtures("ctx")
BOTH = pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])


def test_it_traces_once_for_each_signature_and_then_costs_one_op(ctx):
    traces, offset, scale = [], tt.asarray(1.0), tt.Variable(2.0)

    @tt.function
    def f(nest, power=1):
        traces.append(power)
        return {"y": (nest["a"] * scale + offset) ** power, "same": nest["a"], "text": "kept"}

    x = tt.ones(2)
    assert f({"a": x})["y"].tolist() == [3, 3]
    scale.assign(3)
    before = ctx.stats()
    result = f(nest={"a": x})
    assert (ctx.stats().ops - before.ops, ctx.stats().round_trips - before.round_trips) == (1, 0)
    assert (result["y"].shape, result["y"].tolist(), result["same"].tolist(), result["text"]) == (
        (2,),
        [4, 4],
        [1, 1],
        "kept",
    )
    assert f({"a": np.ones(1, "f")}, 2)["y"].tolist() == [16]
    assert traces == [1, 2]


def test_side_effects_keep_their_order_through_nested_calls():
    v = tt.Variable(1.0)
    double = tt.function(lambda: v.assign(v * 2))

    @tt.function
    def f():
        seen = [v.read_value()]
        v.assign_add(1)
        double()
        return [*seen, v.read_value()]

    assert tt.fetch([f(), f()]) == [[1, 4], [4, 10]]


def test_random_numbers_are_fresh_at_each_call():
    eager, traced = tt.random.default_rng(3), tt.random.default_rng(3)
    draw = tt.function(lambda: traced.normal(size=3))
    values = [draw().tolist() for _ in range(2)]
    assert values == [eager.normal(size=3).tolist() for _ in range(2)]
    assert values[0] != values[1]


def test_a_function_runs_on_the_workers_that_it_names(ctx):
    counter = tt.Variable(0.0, ctx.devices[1])

    @tt.function
    def f(x):
        with tt.device(ctx.devices[1]):
            y = x + 1
            counter.assign_add(y.sum())
        with tt.device(ctx.devices[0]):
            return y, tt.while_loop(lambda z: z.sum() < 9, lambda z: z + counter, y * 2)

    y, z = f(tt.ones(2))
    assert (y.device, y.tolist(), z.tolist(), float(counter)) == (ctx.devices[1], [2, 2], [8, 8], 4)


@BOTH
def test_cond_and_while_loop(wrap):
    taken = tt.Variable(0)

    def triple(n):
        taken.assign_add(1)
        return 3 * n + 1

    @wrap
    def collatz(n):
        def body(n, steps):
            return tt.cond(n % 2 == 0, lambda n: n // 2, triple, n), steps + 1

        return tt.while_loop(lambda n, _: n != 1, body, (n, 0))[1]

    assert tt.fetch([collatz(tt.asarray(6)), collatz(tt.asarray(1)), taken]) == [8, 0, 2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "tt.cond"),
        (lambda x: x.numpy(), "return it"),
        (lambda x: tt.cond(x, lambda: 1, lambda: 2), "one element"),
        (lambda x: tt.cond(x[0] > 0, lambda: 1, lambda: 2.0), "dtypes"),
        (lambda x: tt.cond(x[0] > 0, lambda: x, lambda: (x, x)), "differ in form"),
        (lambda x: tt.while_loop(lambda x: True, lambda x: x[1:], [x]), "changes shape"),
        (lambda x: tt.Variable(x), "outside the trace"),
    ],
)
def test_mistakes_say_what_to_do(body, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message):
        tt.function(body)(tt.ones(2))


def test_a_traced_tensor_that_escapes():
    kept = []
    tt.function(kept.append)(tt.ones(2))
    for use in (lambda: kept[0] + 1, tt.function(lambda: kept[0] + 1)):
        with pytest.raises(tt.errors.InvalidArgumentError, match="traced"):
            use()


def test_frequent_retracing_warns_once(recwarn):
    f = tt.function(lambda x, n: x + n)
    assert [int(f(tt.asarray(0), n)) for n in range(12)] == list(range(12))
    assert ["retraced" in str(each.message) for each in recwarn] == [True]


def test_the_registration_is_freed_with_the_function_or_the_instance(ctx):
    class Model:
        def __init__(self):
            self.weight = tt.Variable(2.0)

        @tt.function
        def apply(self, x):
            return x * self.weight

    eventually(lambda: live(ctx.addresses, "functions") == [0, 0])
    f, model = tt.function(lambda x: x + 1), Model()
    assert tt.fetch([f(tt.ones(())), model.apply(tt.ones(()))]) == [2, 2]
    assert live(ctx.addresses, "functions") == [2, 0]
    del f, model
    eventually(lambda: live(ctx.addresses, "functions") + live(ctx.addresses) == [0] * 4)


def test_what_cannot_be_differentiated_says_so():
    def power(x):
        return tt.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (0, x))[1]

    x = tt.asarray(2.0)
    assert float(tt.grad(tt.grad(tt.function(power)))(x)) == 12
    with pytest.raises(NotImplementedError, match="second derivative"):
        tt.function(tt.grad(tt.grad(power)))(x)


def test_a_stale_view_can_be_captured():
    x = tt.zeros(2)
    part = x[1:]
    x += 1
    assert tt.function(lambda: part * 2)().tolist() == [2]
    assert part.tolist() == [1]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_reduce_retracing_forgets_only_the_sizes_that_change(ctx, jit_compile):
    shapes = []

    @tt.function(reduce_retracing=True, jit_compile=jit_compile)
    def centred(x):
        shapes.append(x.shape)
        x = x - x.mean(axis=0)
        x[::2] = 0
        return x

    for shape in [(2, 3), (4, 3), (5, 3), (2, 3), (1, 3), (5,), (6, 2), (7, 7)]:
        data = np.random.default_rng(0).normal(size=shape)
        wanted = data - data.mean(axis=0)
        wanted[::2] = 0
        np.testing.assert_allclose(centred(data).numpy(), wanted)
    assert shapes == [(2, 3), (None, 3), (5,), (None, None)]


@pytest.mark.long
def test_compiled_random_numbers_are_those_of_the_same_seed(ctx):
    def draw(generator):
        floats = (tt.bfloat16, tt.float16, tt.float32, tt.float64)
        exact = [generator.random((2, 3), dtype) for dtype in floats]
        exact += [generator.integers(-5, 9, 7), generator.permutation(6), generator.random(0)]
        return exact, [
            generator.standard_normal(size, dtype) for dtype in floats for size in (5, ())
        ]

    eager, compiled = tt.random.default_rng(3), tt.random.default_rng(3)
    function = tt.function(draw, jit_compile=True)
    for _ in range(2):
        found, wanted = tt.fetch((function(compiled), draw(eager)))
        for got, want in zip(found[0], wanted[0], strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        for got, want in zip(found[1], wanted[1], strict=True):
            error = 30 * float(tt.finfo(got.dtype).eps)
            np.testing.assert_allclose(got.astype(float), want.astype(float), atol=error)
    assert compiled.state.tolist() == eager.state.tolist()


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: x + tt.real(tt.linalg.eigvals(x)),
        lambda _, x: x + tt.raw_ops.Reshape(tensor=x, shape=[5]).sum(),
    ],
)
@pytest.mark.cpu_only
def test_errors_of_xla_name_the_line(ctx, body, in_loop):
    def run(x):
        return tt.fori_loop(0, 2, body, x) if in_loop else body(0, x)

    with pytest.raises(
        ValueError, match=f"py:{body.__code__.co_firstlineno} in <lambda>"
    ) as raised:
        tt.function(run, jit_compile=True)(tt.ones((2, 2))).numpy()
    assert "dummy_file_name" not in str(raised.value)


def test_reduce_retracing_keeps_a_size_that_the_code_needs(ctx):
    share = tt.function(lambda x: x / len(x) + 1 / x.size, reduce_retracing=True)
    assert [float(share(tt.ones(n))[0]) for n in (2, 4, 8)] == [1, 0.5, 0.25]


@pytest.mark.parametrize("size", [3, 20_000])
@pytest.mark.parametrize("extreme", [tt.max, tt.min])
def test_a_compiled_extreme_keeps_a_nan(ctx, extreme, size):
    array = np.ones((2, size), np.float32)
    array[0, 1] = np.nan
    both = tt.function(lambda x: (extreme(x), extreme(x, axis=1)), jit_compile=True)
    np.testing.assert_equal(tt.fetch(both(array)), (np.nan, [np.nan, 1]))


def test_one_element_at_a_traced_position_has_a_gradient_under_xla(ctx):
    slope = tt.function(tt.grad(lambda x, p: x[p, p] * 2 + x[0][p]), jit_compile=True)
    assert slope(tt.ones((2, 2)), tt.asarray(1)).tolist() == [[0, 1], [0, 2]]
