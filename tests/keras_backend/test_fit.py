"""`fit` gives the TensorFlow backend's results, from a client that has no TensorFlow."""

import contextlib
import io
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest

import teletensor as tt
from teletensor._remote.link.stalls import stall_listeners
from tests.keras_backend.models import BODIES, IMAGES, LABELS, build, losses
from tests.support.ops import this_line
from tests.support.workers import Daemon, status
from tests.test_docs import ROOT, blocks


def trained(name, folder, who):
    """Trains a model. Our backend also opens the files that TensorFlow's has left."""
    import keras

    (model, x), found = build(name), {}
    found["first weights"] = np.concatenate([each.ravel() for each in model.get_weights()])
    history = model.fit(x, LABELS, 16, 3, 0, shuffle=False, validation_split=0.2).history
    found |= history | {"predicted": model.predict(x, verbose=0)}
    model.save(folder / f"{who}.keras")
    model.save_weights(folder / f"{who}.weights.h5")
    opened = keras.models.load_model(folder / "theirs.keras")
    found["resumed"] = (
        opened.test_on_batch(x, LABELS),
        int(opened.optimizer.iterations) * np.ones(2),
    )
    model.load_weights(folder / "theirs.weights.h5")
    return found | {"evaluated": model.evaluate(x, LABELS, verbose=0)}


@pytest.mark.parametrize(
    "name",
    [each if each == "convnet" else pytest.param(each, marks=pytest.mark.long) for each in BODIES],
)
def test_losses_are_tensorflows_and_files_go_both_ways(on_backend, tf, tmp_path, name):
    expected, found = trained(name, tmp_path, "theirs"), on_backend(trained, name, tmp_path, "ours")
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-4, atol=1e-5, err_msg=key)
    (model, x), opened = build(name), tf.keras.models.load_model(tmp_path / "ours.keras")
    model.load_weights(tmp_path / "ours.weights.h5")
    for each in (model, opened):
        np.testing.assert_allclose(each.predict(x, verbose=0), found["predicted"], atol=1e-5)


def in_every_mode(name):
    import keras

    modes = {"run_eagerly": True, "jit_compile": True, "steps_per_execution": 3}
    found = {key: losses(*build(name, **{key: value})) for key, value in modes.items()}
    x = build(name)[1]
    found["remote data"] = losses(build(name)[0], tt.asarray(x), tt.asarray(LABELS))
    with keras.RematScope():
        found["remat"] = losses(*build(name))
    return losses(*build(name)), found


@pytest.mark.long
@pytest.mark.parametrize("name", BODIES)
def test_every_mode_gives_the_same_losses(on_backend, name):
    expected, found = on_backend(in_every_mode, name)
    for mode, each in found.items():
        np.testing.assert_allclose(each, expected, rtol=1e-4, err_msg=mode)


def with_other_settings():
    import keras

    optimizers, found = keras.optimizers, []
    for optimizer in (
        lambda: optimizers.SGD(0.1, gradient_accumulation_steps=2, use_ema=True),
        lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.01, 9), global_clipnorm=0.1),
        lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(), dynamic_growth_steps=2),
    ):
        model, x = build("transformer")
        model.compile(optimizer(), model.loss)
        found.append(losses(model, x, class_weight={0: 2, 1: 1, 2: 0.5}))
    return found


@pytest.mark.long
def test_optimizers_settings_are_tensorflows(on_backend, tf):
    np.testing.assert_allclose(on_backend(with_other_settings), with_other_settings(), rtol=1e-4)


def in_other_precisions():
    import keras

    found = {}
    for name in BODIES:
        for policy in ("float32", "mixed_float16", "mixed_bfloat16", "float64"):
            keras.mixed_precision.set_global_policy(policy)
            model, x = build(name)
            found[name, policy] = losses(model, x, epochs=2), model.layers[-2].output.dtype
    return found


@pytest.mark.long
def test_mixed_and_double_precision(on_backend):
    found = on_backend(in_other_precisions)
    for (name, policy), (each, dtype) in found.items():
        assert dtype == policy.removeprefix("mixed_")
        # A seed gives other numbers in 64 bits.
        tolerance = 0.5 if dtype == "float64" else 0.02
        np.testing.assert_allclose(each, found[name, "float32"][0], rtol=tolerance, err_msg=policy)


def with_backups(folder, kill_at):
    import keras

    class Killer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    model, x = build("lstm")
    callbacks = [keras.callbacks.BackupAndRestore(folder), Killer()]
    return losses(model, x, epochs=4, callbacks=callbacks), model.get_weights()


def through_kills(address, kills):
    """Trains with dropout on a worker, and has its engine killed during the steps in `kills`."""
    import keras

    class Killer(keras.callbacks.Callback):
        steps = itertools.count()

        def on_train_batch_begin(self, batch, logs=None):
            if next(self.steps) in kills:
                while (pid := status(address).get("pid")) is None:
                    time.sleep(0.1)
                os.kill(pid, signal.SIGKILL)

    with tt.connect(address, reconnect_timeout=120):
        model, x = build("convnet")
        return losses(model, x, epochs=6, callbacks=[Killer()]), model.get_weights()


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_fit_whose_worker_is_killed_twice_needs_no_recovery_code(on_backend, cluster, tmp_path):
    expected, weights = on_backend(through_kills, cluster[0], ())
    with Daemon("--state-dir", tmp_path / "state") as worker:
        found, survived = on_backend(through_kills, worker.address, (7, 18))
        assert status(worker.address)["restarts"] == 2
    assert found == expected
    assert [each.tobytes() for each in survived] == [each.tobytes() for each in weights]


@pytest.mark.long
def test_a_killed_fit_resumes(on_backend, tmp_path):
    expected, weights = on_backend(with_backups, tmp_path / "whole", None)
    on_backend(with_backups, tmp_path / "cut", 2, status=-signal.SIGKILL)
    found, resumed = on_backend(with_backups, tmp_path / "cut", None)
    assert found == expected[2:]
    assert all(map(np.array_equal, resumed, weights))


def costs():
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return remote[0][index * 50 :][:50], remote[1][index * 50 :][:50]

    class Counter(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            counts.append(len(waits))

    context, found, waits, counts = tt.connect(), {}, [], []
    stall_listeners.append(waits.append)
    (model, _), arrays = build("convnet"), (IMAGES.repeat(30, 0)[:2000], LABELS.repeat(30)[:2000])
    remote = tuple(map(tt.asarray, arrays))
    sources = {
        "arrays": lambda: {"x": arrays[0], "y": arrays[1], "batch_size": 50},
        "tensors": lambda: {"x": remote[0], "y": remote[1], "batch_size": 50},
        "dataset": lambda: {"x": Batches()},
        "generator": lambda: {"x": (Batches()[n] for n in range(40)), "shuffle": False},
    }
    model.fit(**sources["arrays"](), verbose=0)
    for name, source in sources.items():
        before, bar = context.stats(), io.StringIO()
        with contextlib.redirect_stdout(bar):
            model.fit(**source(), callbacks=[Counter()])
        after = context.stats()
        assert "40/40" in bar.getvalue()
        moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
        found[name] = after.ops - before.ops, moved / arrays[0].nbytes, counts[-1] - counts[-40]
    return found


def test_a_step_is_one_call_nothing_waits_for_it_and_remote_data_stays(on_backend):
    found = on_backend(costs)
    ops, moved, waits = found.pop("arrays")
    assert (ops < 40 + 30, moved > 1, waits) == (True, True, 0)
    assert all(moved < 0.2 and not waits for _, moved, waits in found.values()), found


def with_callbacks_and_generators():
    import keras

    class Watcher(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append((batch, int(self.model.optimizer.iterations), type(logs["loss"])))
            self.model.stop_training = batch == 2

    def batches():
        while True:
            taken.append(None)
            yield IMAGES[:8], LABELS[:8]

    (model, _), seen, taken = build("convnet"), [], []
    source = batches()
    model.fit(source, steps_per_epoch=50, callbacks=[Watcher()], shuffle=False, verbose=0)
    taken.clear()
    model.fit(source, steps_per_epoch=5, epochs=2, shuffle=False, verbose=0)
    threads = [each.name for each in threading.enumerate()]
    return seen, len(taken), threads.count("teletensor-prefetch") < 3


def test_a_callback_sees_each_step_in_time_and_a_generator_loses_no_batch(on_backend):
    seen = [(0, 1, float), (1, 2, float), (2, 3, float)]
    assert on_backend(with_callbacks_and_generators) == (seen, 10, True)


def augmented():
    import keras

    found = []
    for make in (
        lambda: keras.layers.RandomCrop(5, 4, seed=1),
        lambda: keras.layers.RandomElasticTransform(value_range=(-9, 9), seed=1),
    ):
        for run_eagerly in (False, True):
            keras.utils.set_random_seed(0)
            layers = [keras.layers.Dense(1), make(), keras.layers.GlobalMaxPooling2D()]
            model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers])
            model.compile("sgd", "mse", run_eagerly=run_eagerly)
            found.append(losses(model, IMAGES, epochs=2))
    return found


@pytest.mark.long
def test_layers_that_draw_a_size_or_a_place_train_in_a_traced_step(on_backend):
    found = on_backend(augmented)
    np.testing.assert_allclose(found[::2], found[1::2], rtol=1e-4)


def of_unknown_sizes():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss="mae")
    x = tt.arange(10, dtype="float32")[:, None]
    parts = (x[mask] for mask in (x[:, 0] < 2, x[:, 0] < 0.5, x[:, 0] >= 3))
    return model.evaluate(((each, each * 0) for each in parts), verbose=0)


def test_a_batch_counts_by_its_size_though_only_the_worker_knew_that(on_backend):
    assert on_backend(of_unknown_sizes) == pytest.approx(4.3)


def from_pipelines():
    import tensorflow as tf

    pairs, found = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(16), []
    unknown_length = pairs.filter(lambda x, y: True)
    for data in (pairs, tt.from_tf(pairs), tt.from_tf(unknown_length)):
        model, _ = build("convnet")
        options = {"shuffle": False, "class_weight": {0: 2, 1: 1, 2: 0.5}, "validation_data": data}
        history = model.fit(data, epochs=2, verbose=0, **options).history
        found.append([*history["loss"], *history["val_loss"], *model.predict(data, verbose=0)[-1]])
    with pytest.raises(ValueError, match="pass only `x`"):
        model.fit(data, LABELS)
    return found


@pytest.mark.long
def test_a_tf_data_pipeline_runs_on_the_client_or_the_worker(on_backend, tf):
    local, *moved = on_backend(from_pipelines, with_tensorflow=True)
    np.testing.assert_allclose(moved, [local, local], rtol=1e-5)


def with_own_step():
    import keras

    class Residual(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape[-1:], "ones")
            is_ours = keras.backend.backend() == "teletensor"  # Elsewhere it would leak a symbol.
            self.ramp = (keras.ops if is_ours else np).arange(shape[-1], dtype="float32")

        def call(self, x):
            before = x
            x += x * self.w + self.ramp
            return x - before

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.residual = Residual()

        def call(self, x):
            return self.residual(x)

        def train_step(self, data):
            with tape_class() as tape:
                loss = keras.ops.mean(keras.ops.square(self(data[0]) - data[1]))
            weights = self.trainable_variables
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss, "size": keras.ops.sum(weights[0])}

    if keras.backend.backend() == "tensorflow":
        from tensorflow import GradientTape as tape_class
    else:
        tape_class = tt.GradientTape
    model = Own()
    model.compile(keras.optimizers.SGD(0.1))
    return losses(model, IMAGES, IMAGES * 3), model.get_weights()[0]


def test_a_custom_step_and_layer_mean_what_they_do_on_tensorflow(on_backend, tf):
    for found, expected in zip(on_backend(with_own_step), with_own_step(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def failures():
    model, x = build("lstm")
    found = []
    for run_eagerly in (False, True):
        model.compile("sgd", model.loss, run_eagerly=run_eagerly)
        try:
            line = this_line() + 1
            model.fit(tt.asarray(x) + 100, LABELS, verbose=0)
        except tt.errors.Error as error:
            found.append((str(error), line))
    return found, losses(model, x)


def test_an_error_names_the_users_line_and_the_model_lives_on(on_backend):
    (first, second), afterwards = on_backend(failures)
    for message, line in (first, second):
        assert "is not in [0, 20)" in message
        assert f"{__file__}:{line} " in message
        assert "keras/" not in message
    assert np.isfinite(afterwards).all()


def distributed(name):
    from keras import distribution as lib

    def under(distribution):
        with distribution.scope():
            model, x = build(name)
            found = losses(model, x, epochs=2), model.predict(x, verbose=0)
        return found, [
            each.value.layout.names for each in (*model.weights, *model.optimizer.variables)
        ]

    grid = lib.DeviceMesh((1, 2), ["batch", "model"], lib.list_devices()[1:])
    layouts = lib.LayoutMap(grid)
    layouts[".*dense.*kernel"] = ("model", None)
    layouts[".*embeddings"] = (None, "model")
    model, x = build(name)
    alone = losses(model, x, epochs=2), model.predict(x, verbose=0)
    parallel = lib.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    return alone, under(lib.DataParallel()), under(parallel)


@pytest.mark.long
@pytest.mark.parametrize("name", ["convnet", "transformer", "lstm"])
def test_distributions_run_on_meshes(on_backend, name):
    expected, (by_data, replicated), (by_model, split) = on_backend(distributed, name)
    for found in (by_data, by_model):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert not any(map(any, replicated))
    assert sum(names[:1] == ("model",) for names in split) >= 3  # A kernel, and Adam's two.


def run_source(source):
    exec(source, {"__name__": "__main__"})


@pytest.mark.long
def test_the_docs_examples_run(on_backend):
    on_backend(run_source, "".join(blocks(ROOT / "docs" / "keras.md", "py")))
