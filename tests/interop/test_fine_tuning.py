"""Gradients of SavedModels and of `from_tf`, and `copy_back`."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
IDS, X = rng.integers(0, 10, (4, 5)).astype(np.int32), rng.normal(size=(4, 3)).astype(np.float32)


@pytest.fixture(params=["from_tf", "load_model"])
def move(request, tf, tmp_path):
    def saved(module):
        if hasattr(module, "export"):
            module.export(tmp_path / "model", verbose=False)
        else:
            tf.saved_model.save(module, str(tmp_path / "model"))
        return tt.load_model(tmp_path / "model")

    return tt.from_tf if request.param == "from_tf" else saved


def module_of(tf, function):
    class Module(tf.Module):
        def __init__(self):
            self.w, self.calls = tf.Variable([1.0, 2, 3]), tf.Variable(0, trainable=False)
            self.unused = tf.Variable(0.0)

        @tf.function(input_signature=[tf.TensorSpec([None, 3])])
        def __call__(self, x):
            return function(self, x)

    return Module()


def weight_of(moved):
    return next(each for each in moved.variables if each.shape == (3,))


@pytest.mark.long
def test_a_keras_models_gradients_are_tensorflows(tf, move):
    layers = tf.keras.layers
    ids, x = tf.keras.Input((5,), dtype="int32"), tf.keras.Input((3,))
    text = layers.LSTM(4)(layers.Embedding(10, 6)(ids))
    model = tf.keras.Model([ids, x], layers.Dense(2, "silu")(layers.Concatenate()([text, x])))
    given = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(given)
        loss = tf.reduce_sum(model([tf.constant(IDS), given]) ** 2)
    expected = tape.gradient(loss, [given, *model.trainable_variables])
    moved = move(model)
    call = tt.function(lambda x: moved([IDS, x]))

    def gradients(x, run):
        with tt.GradientTape() as tape:
            tape.watch(x)
            loss = (run(x) ** 2).sum()
        return tape.gradient(loss, [x, *(each for each in moved.variables if each.trainable)])

    for way in (gradients, tt.function(gradients)):
        for run in (call.python_function, call):
            for ours, theirs in zip(tt.fetch(way(tt.asarray(X), run)), expected, strict=True):
                np.testing.assert_allclose(ours, tf.convert_to_tensor(theirs), 1e-4, 1e-6)


def test_the_call_runs_once_and_custom_gradients_count(ctx, tf, move):
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda dy: dy * 10

    def function(self, x):
        self.calls.assign_add(1)
        noise = tf.nn.dropout(tf.ones_like(x), 0.5)
        return {"y": rounded(x * self.w) * noise, "noise": noise, "count": tf.shape(x)[0]}

    moved = move(module_of(tf, function))
    moved(X)
    for _ in range(2):
        before = ctx.stats().round_trips
        with tt.GradientTape() as tape:
            result = moved(X)
        found = tape.gradient(result["y"], moved.variables)
        waits = ctx.stats().round_trips - before
    (gradient,) = [each for each in found if each is not None]
    np.testing.assert_allclose(gradient.numpy(), (10 * X * result["noise"].numpy()).sum(0), 1e-5)
    assert ([int(each) for each in moved.variables if each.dtype == tt.int32], waits) == ([3], 0)


def test_an_op_with_no_gradient_matters_only_if_that_is_asked_for(tf, move):
    moved = move(
        module_of(
            tf,
            lambda self, x: tf.raw_ops.NthElement(
                input=tf.image.adjust_hue((x * self.w)[None], 0.1), n=0
            ),
        )
    )
    head = tt.Variable(2.0)
    with tt.GradientTape(persistent=True) as tape:
        y = moved(X) * head
    assert tape.gradient(y, head) is not None
    with pytest.raises(NotImplementedError, match="has no gradient.*AdjustHue"):
        tape.gradient(y, weight_of(moved))


def test_a_second_derivative_is_refused(tf, move):
    moved = move(module_of(tf, lambda self, x: (x * self.w) ** 3))
    with pytest.raises(NotImplementedError, match="second derivative"):
        tt.grad(tt.grad(moved))(X)


def test_training_reaches_the_original_through_copy_back(tf):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [tf.keras.Input((3,)), layers.BatchNormalization(), layers.Dense(1)]
    )
    first, moved, optimizer = model.get_weights(), tt.from_tf(model), tt.optim.Adam(0.05)
    losses = []
    for _ in range(30):
        with tt.GradientTape() as tape:
            losses.append(((moved(X, training=True) - 1) ** 2).mean())
        optimizer.apply(tape.gradient(losses[-1], moved.variables), moved.variables)
    assert float(losses[-1]) < float(losses[0]) / 10
    assert all(map(np.array_equal, model.get_weights(), first))
    moved.copy_back()
    assert not any(map(np.array_equal, model.get_weights(), first))
    np.testing.assert_allclose(model(X), moved(X).numpy(), atol=1e-6)
