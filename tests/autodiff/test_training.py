import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import live

rng = np.random.default_rng(0)
X, IMAGES, LABELS = (
    rng.normal(size=(5, 4)).astype("f"),
    rng.normal(size=(5, 4, 4, 1)).astype("f"),
    rng.integers(0, 3, 5),
)


def recurrent(tanh, loop):
    def model(x, w):
        return loop(lambda i, h: i < 3, lambda i, h: (i + 1, tanh(h @ w + x)), (0, x))[1]

    return model


# Each is the input, the weights' shapes, and the model for Teletensor and for TensorFlow.
MODELS = {
    "mlp": (
        X,
        [(4, 6), (6,), (6, 3)],
        lambda x, a, b, c: tt.nn.relu(x @ a + b) @ c,
        lambda tf: lambda x, a, b, c: tf.nn.relu(x @ a + b) @ c,
    ),
    "conv": (
        IMAGES,
        [(2, 2, 1, 3)],
        lambda x, f: tt.nn.max_pool2d(tt.nn.conv2d(x, f, padding="same")).mean(axis=(1, 2)),
        lambda tf: (
            lambda x, f: tf.reduce_mean(
                tf.nn.max_pool2d(tf.nn.conv2d(x, f, 1, "SAME"), 2, 2, "VALID"), (1, 2)
            )
        ),
    ),
    "attention": (
        X,
        [(3, 4), (4, 4)],
        lambda x, e, w: tt.nn.softmax(e[LABELS] @ w @ x.T) @ x,
        lambda tf: lambda x, e, w: tf.nn.softmax(tf.gather(e, LABELS) @ w @ tf.transpose(x)) @ x,
    ),
    "loop": (
        X,
        [(4, 4)],
        recurrent(tt.tanh, tt.while_loop),
        lambda tf: recurrent(tf.tanh, tf.while_loop),
    ),
    "branch": (
        X,
        [(4, 3), (3,)],
        lambda x, w, b: tt.cond(x.sum() > 99, lambda: x @ w + b, lambda: tt.sin(x @ w) * b),
        lambda tf: lambda x, w, b: tf.sin(x @ w) * b,
    ),
}


MODES = ["eager", "traced step", "traced model", "xla"]


# XLA cannot differentiate a loop without a bound on its turns.
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "mode"), [(n, m) for n in MODELS for m in MODES if (n, m) != ("loop", "xla")]
)
def test_models_give_tensorflows_values_and_gradients(ctx, tf, name, mode):
    data, shapes, model, reference = MODELS[name]
    arrays = [np.random.default_rng(1).normal(size=shape).astype("f") for shape in shapes]
    theirs = [tf.Variable(each) for each in arrays]
    with tf.GradientTape() as tape:
        logits = reference(tf)(tf.constant(data), *theirs)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits))
    expected = [loss, *map(tf.convert_to_tensor, tape.gradient(loss, theirs))]

    weights = [tt.Variable(each) for each in arrays]
    forward = tt.function(model) if mode == "traced model" else model

    def step(x):
        with tt.GradientTape() as tape:
            loss = tt.nn.cross_entropy(forward(x, *weights), LABELS)
        return [loss, *tape.gradient(loss, weights)]

    run = tt.function(step, jit_compile=mode == "xla") if mode in ("traced step", "xla") else step
    for ours, each in zip(tt.fetch(run(tt.asarray(data))), expected, strict=True):
        np.testing.assert_allclose(ours, each, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("Adam", {})]
)
def test_optimizers_follow_keras_and_a_new_learning_rate(ctx, tf, wrap, name, options):
    ours, theirs, traces = tt.Variable(X), tf.Variable(X), []
    optimizers = (
        getattr(tt.optim, name)(0.1, **options),
        getattr(tf.keras.optimizers, name)(0.1, **options),
    )

    @wrap
    def step():
        traces.append(1)
        optimizers[0].apply([tt.sin(ours)], [ours])

    for rate in (0.1, 0.1, 0.02, 0.3):
        for optimizer in optimizers:
            optimizer.learning_rate = rate
        step()
        optimizers[1].apply([tf.sin(theirs)], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-5)
    assert len(traces) == (1 if wrap is tt.function else 4)
    assert all(each.device == ours.device for each in optimizers[0].state.values())


def make_step(wrap, spoil=lambda gradient: gradient):
    w, optimizer = tt.Variable(tt.zeros((4, 3))), tt.optim.Adam(0.01)

    @wrap
    def step(x, y):
        with tt.GradientTape() as tape:
            loss = tt.nn.cross_entropy(x @ w, y)
        optimizer.apply(spoil(tape.gradient(loss, w)), w)
        return loss

    return step


@pytest.mark.long
@pytest.mark.parametrize(
    ("wrap", "steps"), [(lambda f: f, 1000), (tt.function, 10_000)], ids=["eager", "traced"]
)
def test_steps_make_no_round_trip_and_leave_memory_flat(ctx, wrap, steps):
    step = make_step(wrap)
    first = float(step(tt.asarray(X), tt.asarray(LABELS)))
    ctx.sync()
    before, held = ctx.stats().round_trips, live(ctx.addresses, "live_bytes")
    for number in range(steps):
        order = np.roll(np.arange(5), number)
        step(tt.asarray(X[order]), tt.asarray(LABELS[order]))
    assert ctx.stats().round_trips == before
    ctx.sync()
    assert live(ctx.addresses, "live_bytes") == held
    assert float(step(tt.asarray(X), tt.asarray(LABELS))) < first / 2


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_a_failed_update_raises_at_the_fetch_of_the_loss(ctx, wrap):
    step = make_step(
        wrap, lambda gradient: tt.raw_ops.CheckNumerics(tensor=gradient / 0, message="bad")
    )
    with pytest.raises(
        tt.errors.InvalidArgumentError, match=r"(?s)^CheckNumerics: .*test_training.py"
    ):
        float(step(tt.asarray(X), tt.asarray(LABELS)))
    ctx.sync()
