"""`vjp`, `jvp`, `jacobian`, `remat` and `has_aux`."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import live

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
A, X, V = rng.normal(size=(6, 3)), rng.normal(size=3), rng.normal(size=3)
JACOBIAN = A / np.cosh(A @ X)[:, None] ** 2


def layer(x):
    return tt.tanh(A @ x)


def test_has_aux():
    def function(x):
        return (x**2).sum(), {"twice": 2 * x, "note": "text"}

    (value, aux), gradient = tt.fetch(tt.value_and_grad(function, has_aux=True)(X))
    assert (value, aux["note"]) == (pytest.approx(X @ X), "text")
    np.testing.assert_allclose(gradient, 2 * X)
    gradient, aux = tt.fetch(tt.grad(function, has_aux=True)(X))
    np.testing.assert_allclose(gradient, aux["twice"])
    with pytest.raises(TypeError, match=r"must return a pair, \(value, aux\), and not one value"):
        tt.grad(layer, has_aux=True)(X)


def test_a_pullback_can_be_called_again_and_gives_zeros_for_what_is_unused():
    value, pullback, aux = tt.vjp(lambda x, _: (layer(x), 1), X, {"a": V}, has_aux=True)
    value += 1
    for row in np.eye(6)[:2]:
        of_x, unused = tt.fetch(pullback(row))
        np.testing.assert_allclose(of_x, row @ JACOBIAN)
        assert (unused["a"].tolist(), aux) == ([0, 0, 0], 1)
    with pytest.raises(ValueError, match=r"a cotangent has shape \(3,\), for \(6,\)"):
        pullback(X)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
def test_jvp(wrap):
    push = wrap(lambda x, v: tt.jvp(lambda x: (layer(x), x.argmax()), (x,), (v,)))
    (value, _), (tangent, of_integer) = tt.fetch(push(X, V))
    np.testing.assert_allclose(value, np.tanh(A @ X))
    np.testing.assert_allclose(tangent, JACOBIAN @ V)
    assert of_integer == 0
    _, product = wrap(lambda x, v: tt.jvp(tt.grad(lambda x: (x**3).sum()), [x], [v]))(X, V)
    np.testing.assert_allclose(product.numpy(), 6 * X * V)
    z = X + 1j * V
    np.testing.assert_allclose(tt.jvp(tt.exp, [z], [z])[1].numpy(), np.exp(z) * z)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
@pytest.mark.parametrize(
    "resize",
    [
        lambda x: tt.nn.resize(x, (7, 3)),
        lambda x: tt.nn.resize(x, (7, 3), "bicubic"),
        lambda x: tt.nn.resize(x, (7, 3), "lanczos3"),
        lambda x: tt.nn.resize(x, (7, 3), antialias=True),
        lambda x: tt.raw_ops.ResizeNearestNeighbor(images=x, size=[7, 3], align_corners=True),
    ],
)
def test_the_derivative_of_a_resize_is_that_resize(resize, wrap):
    x, v = tt.asarray(rng.normal(size=(2, 2, 4, 5, 1)), "float32")
    expected = resize(v).numpy()
    _, tangent = wrap(lambda x, v: tt.jvp(resize, (x,), (v,)))(x, v)
    np.testing.assert_allclose(tangent.numpy(), expected, atol=1e-5)
    jacobian = wrap(tt.jacobian(resize))(x)
    np.testing.assert_allclose(np.tensordot(jacobian.numpy(), v.numpy(), 4), expected, atol=1e-5)


def test_jvp_of_a_network_is_its_central_difference():
    images, filters = rng.normal(size=(2, 6, 6, 2)), rng.normal(size=(3, 3, 2, 4))

    def loss(images, filters):
        features = tt.nn.max_pool2d(tt.nn.relu(tt.nn.conv2d(images, filters))).reshape(2, -1)
        last, _ = tt.scan(lambda c, x: (tt.sin(c + x), None), features[0], features)
        return tt.nn.cross_entropy(tt.nn.layer_norm(features) * last, tt.asarray([1, 2]))

    steps = rng.normal(size=images.shape), rng.normal(size=filters.shape)
    ends = [float(loss(images + e * steps[0], filters + e * steps[1])) for e in (1e-7, -1e-7)]
    for run in (tt.jvp, tt.function(tt.jvp)):
        assert float(run(loss, (images, filters), steps)[1]) == pytest.approx(
            (ends[0] - ends[1]) / 2e-7, 1e-5
        )


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
def test_jacobians_of_both_modes(wrap):
    np.testing.assert_allclose(wrap(tt.jacobian(layer))(X).numpy(), JACOBIAN)
    np.testing.assert_allclose(wrap(tt.jacobian(lambda x: layer(x)[:2]))(X).numpy(), JACOBIAN[:2])
    both = wrap(tt.jacobian(lambda p, s: {"y": p["a"] @ p["x"] * s, "s": s}, (0, 1)))
    found = tt.fetch(both({"a": A, "x": X}, np.float64(2)))
    np.testing.assert_allclose(found["y"][0]["a"], 2 * np.eye(6)[:, :, None] * X)
    np.testing.assert_allclose(found["y"][1], A @ X)
    assert (found["s"][0]["x"].tolist(), found["s"][1]) == ([0, 0, 0], 1)
    hessian = wrap(tt.jacobian(tt.jacobian(lambda x: (x**3).sum())))
    np.testing.assert_allclose(hessian(X).numpy(), np.diag(6 * X))


def test_a_tall_jacobian_needs_no_square_matrix():
    times = tt.linspace(0, 1, 1_000_000, dtype="float64")
    found = tt.jacobian(lambda p: p[0] * tt.exp(p[1] * times))(np.array([2.0, -1]))
    np.testing.assert_allclose(found[-1].numpy(), [1 / np.e, 2 / np.e])


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
def test_remat_has_the_same_gradients_draws_and_updates(wrap):
    def run(maybe_remat):
        w, calls, generator = tt.Variable(A), tt.Variable(0), tt.random.default_rng(0)

        def step(x, scale):
            def block(x):
                calls.assign_add(1)
                hidden = tt.nn.dropout(tt.tanh(w @ x), 0.5, generator) * scale
                looped = tt.fori_loop(0, 2, lambda _, h: tt.sin(h * w[0, 0]), hidden)
                return {"y": tt.linalg.norm(looped) * looped, "note": "text"}

            with tt.GradientTape() as tape:
                tape.watch([x, scale])
                result = maybe_remat(block)(x)
            w.assign(w * 2)  # The gradient is still that at the old value.
            return result, tape.gradient(result["y"], [x, scale, w])

        return *tt.fetch(wrap(step)(tt.asarray(X), tt.asarray(np.float64(3)))), int(calls)

    (plain, expected, _), (result, gradients, calls) = run(lambda f: f), run(tt.remat)
    assert (result["note"], calls) == ("text", 1)
    for ours, theirs in zip([result["y"], *gradients], [plain["y"], *expected], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_remat_has_second_derivatives_and_maps():
    cube = tt.remat(lambda x: (x**3).sum())
    np.testing.assert_allclose(tt.jacobian(tt.grad(cube))(X).numpy(), np.diag(6 * X))
    for gradient in (tt.vmap(tt.grad(cube)), tt.grad(tt.vmap(cube)), tt.grad(tt.function(cube))):
        np.testing.assert_allclose(gradient(A).numpy(), 3 * A**2)


def test_remat_keeps_only_the_inputs(ctx, cluster):
    def block(x):
        for _ in range(20):
            x = tt.sin(x)
        return x

    x, held = tt.ones(1 << 18), []
    for function in (block, tt.remat(block)):
        before = sum(live(cluster, "live_bytes"))
        value, pullback = tt.vjp(function, x)
        ctx.sync()
        held.append(sum(live(cluster, "live_bytes")) - before)
        del value, pullback
        ctx.sync()
    assert held[1] < 5 * x.nbytes < 15 * x.nbytes < held[0]


def test_jvp_raises_where_tensorflow_would_take_a_gradient_for_a_constant(ctx):
    x = tt.asarray([0.5, 1.5], dtype=tt.float32)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        tt.jvp(lambda x: tt.raw_ops.FakeQuantWithMinMaxArgs(inputs=x), (x,), (x,))


def cube_with_control_flow_in_its_gradient(kind):
    @tt.custom_gradient
    def cube(x):
        square = x * x
        gradients = {
            "cond": lambda dy: tt.cond(tt.sum(square) > 0, lambda: 3 * square * dy, lambda: dy),
            "while_loop": lambda dy: tt.while_loop(
                lambda i, _: i < 3, lambda i, y: (i + 1, y + square * dy), (0, tt.zeros_like(dy))
            )[1],
            "scan": lambda dy: tt.scan(
                lambda y, row: (y + row * x * dy, None), tt.zeros_like(dy), tt.stack([x] * 3)
            )[0],
            "function": tt.function(lambda dy: 3 * square * dy),
            "vmap": lambda dy: tt.sum(
                tt.vmap(lambda row: row * square)(tt.stack([dy] * 3)), axis=0
            ),
        }
        return square * x, gradients[kind]

    return cube


REPLAYED = {
    "function": tt.function,
    "remat": tt.remat,
    "remat twice": lambda f: tt.remat(tt.remat(f)),
    "remat in a function": lambda f: tt.function(tt.remat(f)),
    "a loop": lambda f: lambda x: tt.scan(lambda y, _: (f(y), None), x, length=1)[0],
}


@pytest.mark.parametrize("kind", ["cond", "while_loop", "scan", "function", "vmap"])
@pytest.mark.parametrize("replayed", REPLAYED)
def test_a_replayed_custom_gradient_may_use_control_flow(ctx, kind, replayed):
    cube = REPLAYED[replayed](cube_with_control_flow_in_its_gradient(kind))
    slope = tt.grad(lambda x: tt.sum(cube(x)))
    for run in (slope, tt.function(slope)):
        for x in np.float32([[1, 2], [3, -4]]):
            np.testing.assert_allclose(run(tt.asarray(x)), 3 * x * x)


@pytest.mark.parametrize("replayed", REPLAYED)
def test_a_replayed_lstm_has_its_gradient(ctx, replayed):
    rng = np.random.default_rng(0)
    x, kernel, recurrent = (tt.asarray(rng.normal(size=s)) for s in [(2, 5, 3), (3, 12), (3, 12)])

    def layer(x):
        return tt.nn.lstm(x, kernel, recurrent)[0]

    expected = tt.grad(lambda x: tt.sum(layer(x)))(x)
    found = tt.grad(lambda x: tt.sum(REPLAYED[replayed](layer)(x)))(x)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
