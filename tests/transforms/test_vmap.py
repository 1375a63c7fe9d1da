"""`vmap` gives what a loop over the examples would."""

import re

import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves
from teletensor._transforms import batching
from tests.array.namespace_cases import INPUTS
from tests.autodiff.test_namespace_gradients import CALLS, FLOATS, assigned

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
X, W = rng.normal(size=(5, 4)), rng.normal(size=(4, 3))
# Their shapes depend on values, or they read a value.
NEED_VALUES = r"\[b\b|, b\b.*\]|nonzero|unique|repeat\(|lstsq|assigned\(x, b"


@pytest.fixture
def looped(monkeypatch):
    """The names of the ops that have run example by example."""
    names, loop = [], batching._one_by_one
    monkeypatch.setattr(batching, "_one_by_one", lambda call: names.append(call.op) or loop(call))
    return names


def assert_as_a_loop(function, *batches, in_axes=0):
    axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(batches)
    size = next(
        np.shape(x)[axis] for x, axis in zip(batches, axes, strict=True) if axis is not None
    )

    def example(n):
        pairs = zip(batches, axes, strict=True)
        return [tt.asarray(x if axis is None else np.take(x, n, axis)) for x, axis in pairs]

    rows = tt.fetch([leaves(function(*example(n))) for n in range(size)])
    found = leaves(tt.vmap(function, in_axes)(*map(tt.asarray, batches)))
    for ours, column in zip(found, zip(*rows, strict=True), strict=True):
        expected = np.stack(column)
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        tolerance = 1e-4 if expected.itemsize == 4 or expected.dtype == "F" else 1e-6
        np.testing.assert_allclose(ours.numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("call", [each for each in CALLS if not re.search(NEED_VALUES, each)])
def test_the_namespace_and_its_gradients_are_batched(call, looped):
    words = set(re.findall(r"\w+", call))
    names = [name for name in FLOATS if name in words]
    fixed = {name: tt.asarray(INPUTS[name]) for name in words & INPUTS.keys()}

    def function(*tensors):
        given = {name: x.copy() for name, x in zip(names, tensors, strict=True)}
        return eval(call, {"xp": tt, "np": np, "assigned": assigned, **fixed, **given})

    def with_gradients(*tensors):
        value, pullback = tt.vjp(lambda *given: leaves(function(*given)), *tensors)
        return value, pullback([each * 2 for each in value])

    batches = [np.stack([INPUTS[name] * scale for scale in (1, 0.9, 0.8)]) for name in names]
    assert_as_a_loop(with_gradients, *batches)
    if len(names) > 1:
        shared = [each[0] for each in batches[1:]]
        assert_as_a_loop(with_gradients, batches[0], *shared, in_axes=(0, *[None] * len(shared)))
    assert set(looped) <= {"Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"}


def test_a_batch_costs_the_ops_of_one_example(ctx, looped):
    def loss(w, x, label):
        return tt.nn.cross_entropy(tt.tanh(x @ w)[None], label[None])

    per_example, costs = tt.vmap(tt.grad(loss), (None, 0, 0)), []
    for size in (5, 5000):
        x, labels = tt.asarray(rng.normal(size=(size, 4))), tt.arange(size) % 3
        before = ctx.stats().ops
        gradients = per_example(W, x, labels)
        costs.append(ctx.stats().ops - before)
        whole = tt.grad(lambda w: tt.nn.cross_entropy(tt.tanh(x @ w), labels))(W)  # noqa: B023
        np.testing.assert_allclose(gradients.mean(0).numpy(), whole.numpy())
    assert (costs[0], looped) == (costs[1], [])


def test_axes_nests_and_keywords():
    def function(pair, shift, *, scale):
        return {"sum": pair["a"] + pair["b"] * scale + shift, "fixed": tt.ones(2), "none": None}

    mapped = tt.vmap(function, ({"b": None, "a": -1}, None), {"sum": 1, "fixed": None, "none": 0})
    result = tt.fetch(mapped({"a": X.T, "b": X[0]}, 1, scale=np.arange(5.0)))
    np.testing.assert_allclose(result["sum"], X.T + X[0][:, None] * np.arange(5) + 1)
    assert (result["fixed"].tolist(), result["none"]) == ([1, 1], None)
    outer = tt.vmap(tt.vmap(lambda a, b: a @ b, (None, 0)), (0, None))
    np.testing.assert_allclose(outer(X, W.T).numpy(), X @ W)
    assert tt.vmap(lambda x: x.sum())(np.zeros((0, 3))).shape == (0,)
    assert tt.vmap(lambda x: 7)(X).tolist() == [7] * 5


def test_each_example_has_its_own_indices(looped):
    def function(row, i):
        written = row.copy()
        written[i[None]] = 0
        return row[i], tt.asarray(W)[i, ::-1], tt.dynamic_slice(row, [i], [2]), written

    assert_as_a_loop(function, X, np.array([0, -1, 2, 3, 1]))
    assert looped == []
    with pytest.raises(IndexError):
        tt.vmap(lambda row, i: row[i])(X, np.arange(5)).numpy()


def test_an_op_with_no_rule_is_looped(looped):
    assert_as_a_loop(lambda x: tt.raw_ops.L2Loss(t=x), X)
    assert looped == ["L2Loss"]
    traced = tt.function(tt.vmap(lambda x: tt.raw_ops.L2Loss(t=x)))
    np.testing.assert_allclose(traced(X).numpy(), (X**2).sum(1) / 2)


def halvings(x):
    return tt.while_loop(lambda x, n: x.max() > 0.1, lambda x, n: (x / 2, n + 1), (abs(x), 0))


def safe_root(x):
    return tt.cond(x[0] > 0, lambda: tt.sqrt(x[0]) * x, lambda: -x)


def running(x):
    return tt.scan(lambda total, row: (tt.sin(total + row), total), tt.zeros((), "float64"), x)


def checked_lookup(x):
    index = (x[0] * 100).astype("int64")
    return tt.cond(abs(index) < 4, lambda: x[index], lambda: x[0])


@tt.custom_gradient
def tilted(x):
    slope = tt.cos(x)
    return x, lambda dy: dy * slope


@pytest.mark.parametrize("function", [halvings, safe_root, running, checked_lookup, tilted])
def test_control_flow_and_custom_gradients(function, looped):
    def total(x):
        return sum(each.sum() for each in leaves(function(x)))

    assert_as_a_loop(function, X)
    assert_as_a_loop(tt.function(function), X)
    assert looped == []
    expected = np.stack([tt.grad(total)(row).numpy() for row in X])
    for gradient in (tt.vmap(tt.grad(total)), tt.grad(tt.vmap(total))):
        np.testing.assert_allclose(gradient(X).numpy(), expected)
        np.testing.assert_allclose(tt.function(gradient)(X).numpy(), expected)


def test_variables_are_read_and_differentiated_and_not_assigned():
    w = tt.Variable(W)
    with tt.GradientTape() as tape:
        y = tt.vmap(lambda x: x @ w)(X)
    np.testing.assert_allclose(tape.gradient(y, w).numpy(), X.sum(0)[:, None] * np.ones(3))
    with pytest.raises(ValueError, match="updates a variable with a value that differs"):
        tt.vmap(lambda x: w.assign_add(x[0]))(X)


def test_each_example_draws_its_own_numbers():
    first, second = tt.random.default_rng(3), tt.random.default_rng(3)
    expected = [first.normal(size=2).tolist() for _ in X]
    assert tt.vmap(lambda _: second.normal(size=2))(X).tolist() == expected
    assert_as_a_loop(lambda key: tt.random.from_key(key).uniform(size=3), np.eye(2, dtype=int))


def test_traced_for_any_batch_compiled_and_sharded(ctx):
    function, expected = tt.vmap(lambda x: tt.tanh(x @ W).sum()), np.tanh(X @ W).sum(1)
    with tt.Graph() as graph:
        x = graph.placeholder("float64", (None, 4))
        result = function(x)
    np.testing.assert_allclose(graph.run(result, {x: X}).numpy(), expected)
    sharded = function(tt.asarray(X, device=tt.Mesh(ctx.devices)))
    assert tt.is_sharded(sharded)
    np.testing.assert_allclose(sharded.numpy(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tt.vmap(tt.add)(X, W), r"differ in size: \[5, 4\]"),
        (lambda: tt.vmap(tt.add, (0,))(X, X), r"in_axes has \(0,\) for 2 items"),
        (lambda: tt.vmap(tt.add, None)(X, X), "maps none"),
        (lambda: tt.vmap(tt.add)(X, 1), "a scalar has no axis"),
        (lambda: tt.vmap(tt.sin, 2)(X), "axis 2 is out of range"),
        (lambda: tt.vmap(tt.sin, 0, None)(X), "out_axes is None for a result that is mapped"),
        (lambda: tt.vmap(lambda x: x if x[0] > 0 else -x)(X), "use tt.cond"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tt.errors.Error, match=message):
        call()
