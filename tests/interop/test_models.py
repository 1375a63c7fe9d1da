"""`load_model`, against TensorFlow's own results."""

import json
import shutil
import signal
import subprocess
import sys
import urllib.request
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.workers import Daemon, eventually, live, run, run_python, status

IMAGES = np.random.default_rng(0).normal(size=(5, 8, 8, 1)).astype(np.float32)
WORDS = ["pear", "fig", "unknown", "é"]


@pytest.fixture(scope="module")
def folder(data_root):
    (made := data_root / "modèles à moi").mkdir(exist_ok=True)
    return made


@pytest.fixture(scope="module")
def convolutional(tf, folder):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input((8, 8, 1), name="image"),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPool2D(),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.export(str(folder / "cnn"), verbose=False)
    return model


@pytest.fixture(scope="module")
def text(tf, folder, tmp_path_factory):
    vocabulary = tmp_path_factory.mktemp("words") / "words.txt"
    vocabulary.write_text("fig\npear\né\n", "utf-8")
    whole, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER

    class Text(tf.Module):
        def __init__(self):
            source = tf.lookup.TextFileInitializer(
                str(vocabulary), tf.string, whole, tf.int64, number
            )
            self.table = tf.lookup.StaticHashTable(source, 3)
            self.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
            self.seen.insert(["fig"], tf.constant([9], tf.int64))
            self.embeddings = tf.Variable(np.arange(8, dtype=np.float32).reshape(4, 2))
            self.note = tf.saved_model.Asset(str(vocabulary))

        @tf.function
        def __call__(self, words, double=False):
            vectors = tf.gather(self.embeddings, self.table.lookup(words))
            return {"vectors": vectors * (1 + double), "seen": (self.seen.lookup(words), None)}

        @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
        def read(self, path):
            return tf.io.read_file(self.note), tf.io.read_file(path)

        @tf.function(input_signature=[])
        def words(self):
            return tf.io.read_file(self.note)

    model = Text()
    for double in (False, True):
        model.__call__.get_concrete_function(tf.TensorSpec([None], tf.string), double)
    tf.saved_model.save(model, str(folder / "text"))
    vocabulary.unlink()
    return model


WITHOUT_TENSORFLOW = """
import json, sys
sys.modules["tensorflow"] = None
import teletensor as tt
address, folder, images, words = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
results = []
with tt.connect(address):
    for remote in (False, True):
        cnn = tt.load_model(f"{folder}/cnn", remote=remote)
        text = tt.load_model(f"{folder}/text/", remote=remote)
        results.append([cnn(tt.asarray(images)).tolist(), text(words)["vectors"].tolist()])
print(json.dumps(results))
"""


def test_results_are_tensorflows_in_a_process_without_it(tf, cluster, folder, convolutional, text):
    inputs = json.dumps(IMAGES.tolist()), json.dumps(WORDS)
    result = run_python(WITHOUT_TENSORFLOW, cluster[0], folder, *inputs)
    assert result.returncode == 0, result.stderr
    for scores, vectors in json.loads(result.stdout):
        np.testing.assert_allclose(scores, convolutional(IMAGES), rtol=1e-5)
        assert vectors == text(tf.constant(WORDS))["vectors"].numpy().tolist()


def test_signatures_variables_and_tracing(ctx, folder, convolutional):
    model = tt.load_model(folder / "cnn", device=ctx.devices[1])
    expected = convolutional(IMAGES).numpy()
    before = ctx.stats().round_trips
    (scores,) = model.signatures["serving_default"](image=IMAGES.astype(np.float64)).values()
    assert ctx.stats().round_trips == before
    assert scores.device == ctx.devices[1]
    np.testing.assert_allclose(scores.numpy(), expected, rtol=1e-5)
    best = tt.function(lambda x: model.serve(x * 1).argmax(axis=1))
    for _ in range(2):
        assert best(IMAGES).tolist() == expected.argmax(axis=1).tolist()
    for ours, theirs in zip(model.variables, convolutional.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
        with tt.Executor():
            ours.assign(tt.zeros_like(ours))
    np.testing.assert_allclose(model(IMAGES).numpy(), 1 / 3)


def test_a_models_variables_can_be_published(ctx, folder, convolutional):
    model = tt.load_model(folder / "cnn")
    ctx.publish("weights", list(model.variables))
    for each in ctx.lookup("weights"):
        each.assign(tt.zeros_like(each))
    ctx.unpublish("weights")
    np.testing.assert_allclose(model(IMAGES).numpy(), 1 / 3)


def test_wrong_inputs(ctx, folder, convolutional):
    model = tt.load_model(folder / "cnn/saved_model.pb")
    signature, takes = model.signatures["serve"], r"It takes \(image: float32 \(None, 8, 8, 1\)\)"
    with pytest.raises(TypeError, match=f"cnn.*no input 'imgae'; did you mean image. {takes}"):
        signature(imgae=IMAGES)
    with pytest.raises(ValueError, match=rf"shape \(8, 8, 1\), and needs .* {takes}"):
        model(IMAGES[0])
    with pytest.raises(TypeError, match="dtype int32, and needs float32"):
        model(tt.asarray(IMAGES, tt.int32))
    with pytest.raises(TypeError, match="'image' is missing"):
        signature()
    with pytest.raises(ValueError, match=r"image has shape \(8, 8, 1\), and needs"):
        model(tt.raw_ops.Identity(input=IMAGES[0])).numpy()
    with pytest.raises(KeyError, match="no signature 'predict'; it has .*serving_default"):
        model.signatures["predict"]


def test_tables_assets_and_freeing(ctx, cluster, folder, text):
    functions = live(cluster[1:], "functions")
    model = tt.load_model(folder / "text", "/task:1")
    doubled = tt.fetch(model(WORDS, double=True))
    assert doubled["vectors"][:, 1].tolist() == [6, 2, 14, 10]
    assert (doubled["seen"][0].tolist(), doubled["seen"][1]) == ([0, 9, 0, 0], None)
    assert model.words().item().decode() == "fig\npear\né\n"
    with pytest.raises(PermissionError, match="no --data-root"):
        tt.fetch(model.read("/etc/hostname"))
    with pytest.raises(ValueError, match="fit none of its traces"):
        model(WORDS, 5)
    assert live(cluster[1:], "functions") > functions
    del model
    eventually(lambda: live(cluster[1:], "functions") <= functions)


def test_the_policy_comes_before_anything_runs(ctx, tf, folder, data_root):
    class Noisy(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.AnonymousHashTable(key_dtype=tf.int64, value_dtype=tf.int64)

        def _initialize(self):
            tf.io.write_file(str(data_root / "initialised"), "")

    model = tf.Module()
    model.table = Noisy()
    model.f = tf.function(lambda x: tf.cond(x, lambda: tf.print(x), tf.no_op))
    model.f.get_concrete_function(tf.TensorSpec([], tf.bool))
    tf.saved_model.save(model, str(folder / "noisy"))
    with pytest.raises(PermissionError, match="noisy: this worker does not allow PrintV2"):
        tt.load_model(folder / "noisy", remote=True)
    assert not (data_root / "initialised").exists()
    del model.f
    tf.saved_model.save(model, str(folder / "noisy"))
    tt.load_model(folder / "noisy", remote=True)
    assert (data_root / "initialised").exists()


def test_a_model_of_tensorflow_1(ctx, tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        word = v1.placeholder(tf.string, [None])
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [2.0]), 0.0)
        result = table.lookup(word) * tf.Variable(3.0)
        session.run(v1.global_variables_initializer())
        ends = {"word": word}, {"y": result}
        v1.saved_model.simple_save(session, str(tmp_path / "old"), *ends, v1.tables_initializer())
    model = tt.load_model(tmp_path / "old", "/task:1")
    assert model(word=["a", "b"])["y"].tolist() == [6, 0]
    assert tt.fetch(model.variables) == [3]


def test_a_named_tuple_keeps_its_fields(ctx, tf, tmp_path):
    pair, model = namedtuple("Pair", "same twice"), tf.Module()
    model.__call__ = tf.function(lambda x: pair(x, 2 * x), input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(model, str(tmp_path))
    assert tt.fetch(tt.load_model(tmp_path)(1.0))._asdict() == {"same": 1, "twice": 2}


def test_a_default_that_is_a_tensor(ctx, tf, tmp_path):
    scale, more = tf.constant([2.0, 3.0], tf.float64), {"s": tf.constant(b"\xff\0"), "n": 1}
    module = tf.Module()
    module.f = tf.function(lambda x, scale=scale, more=more: (x * scale + more["n"], more["s"]))
    module.f(tf.constant(1.0, tf.float64))
    tf.saved_model.save(module, tmp_path)
    scaled, text = tt.fetch(tt.load_model(tmp_path).f(3.0))
    assert (scaled.tolist(), text.item()) == ([7, 10], b"\xff\0")


def test_an_empty_asset_is_named(ctx, folder, text, tmp_path):
    broken = shutil.copytree(folder / "text", tmp_path / "text")
    (broken / "assets/words.txt").write_text("")
    with pytest.raises(tt.errors.Error, match="assets/words.txt.*it is empty"):
        tt.load_model(broken)


def test_reference_variables(ctx, tf, tmp_path):
    v1 = tf.compat.v1

    def variable(value, **options):
        return v1.Variable(value, use_resource=False, **options)

    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2])
        weights, calls = variable([[1.0], [2.0]]), variable(0, trainable=False)
        doubled = variable(weights.initialized_value() * 2)
        table = v1.get_variable(
            "table", (4, 1), partitioner=v1.fixed_size_partitioner(2), use_resource=False
        )
        y = x @ weights + x @ doubled + v1.nn.embedding_lookup(table, [3])
        train = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(y))
        with tf.control_dependencies([v1.assign_add(calls, 1)]):
            outputs = {"y": y, "calls": tf.identity(calls._ref())}
        session.run(weights.initializer)  # Or `doubled` would race with it.
        session.run(v1.global_variables_initializer())
        session.run(train, {x: [[1, 1]]})
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, outputs)
        expected, trained = session.run([y, weights], {x: [[3, 4]]})
    first, second = (tt.load_model(tmp_path / "old") for _ in range(2))
    np.testing.assert_allclose(first(x=[[3, 4]])["y"].numpy(), expected, rtol=1e-6)
    assert [int(each(x=[[0, 0]])["calls"]) for each in (first, second, first)] == [2, 1, 3]
    np.testing.assert_array_equal(first.variables[0].numpy(), trained)


@pytest.mark.parametrize("remote", [False, True])
def test_bad_files(ctx, folder, convolutional, remote):
    def refused(path, message):
        with pytest.raises(tt.errors.Error, match=message):
            tt.load_model(path, remote=remote)

    for name in ("m.keras", "m.h5"):
        convolutional.save(folder / name)
        refused(folder / name, f"{name} is in Keras's own format.*export")
    refused(folder / "absent", "absent: no such file")
    refused(folder, "not a SavedModel.*did you mean .*cnn")
    broken = shutil.copytree(folder / "cnn", folder / f"broken {remote}")
    for file in (broken / "saved_model.pb", *(broken / "variables").iterdir()):
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        refused(broken, "broken.*truncated or corrupt")
        file.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
        refused(broken, f"{file.name} is a Git LFS pointer")
        file.unlink()
        refused(broken, "broken")
        file.write_bytes(whole)
    shutil.rmtree(broken)


def test_inspect(cluster, folder, convolutional):
    shown = run("inspect", folder / "cnn", "--cluster", cluster[1]).stdout
    assert "signature serving_default\n  input   image  float32 (None, 8, 8, 1)\n" in shown


@pytest.mark.long
def test_the_serving_example_outlives_a_worker(cluster, folder, convolutional):
    def get(path, data=None):
        with urllib.request.urlopen(url + path, data and json.dumps(data).encode(), 60) as reply:
            return json.load(reply)

    def workers_that_answer():
        with ThreadPoolExecutor(5) as pool:
            replies = list(pool.map(lambda x: get("/predict", {"inputs": [x]}), IMAGES.tolist()))
        found = [reply["outputs"][0] for reply in replies]
        np.testing.assert_allclose(found, convolutional(IMAGES), rtol=1e-4)
        return {reply["worker"] for reply in replies}

    with Daemon() as doomed:
        command = [sys.executable, Path(__file__).parents[2] / "examples/serve.py", "--port", "0"]
        command += ["--model", folder / "cnn", "--cluster", f"{cluster[0]},{doomed.address}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
            try:
                url = service.stdout.readline().split()[-1]
                assert len(workers_that_answer()) == 2
                psutil.Process(status(doomed.address)["pid"]).kill()
                workers_that_answer()
                eventually(lambda: [s["loads"] for s in get("/health").values()] == [1, 2], 90)
                assert len(workers_that_answer()) == 2
            finally:
                service.send_signal(signal.SIGINT)
