import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import eventually, live, run_python

X = np.random.default_rng(0).normal(size=(6, 300)).astype(np.float32)


def test_a_keras_models_variables_are_copied_once(ctx, tf):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [tf.keras.Input((300,)), layers.Dense(200, "tanh"), layers.Dropout(0.5), layers.Dense(2)]
    )
    expected = model(X).numpy()
    moved = tt.from_tf(model, device="/task:1")
    model.set_weights([0 * each for each in model.get_weights()])
    ctx.sync()
    before = ctx.stats().bytes_sent
    for rows in (6, 3, 1, 6):
        result = moved(tt.asarray(X[:rows], device="/task:1"))
        np.testing.assert_allclose(result.numpy(), expected[:rows], atol=1e-5)
    assert ctx.stats().bytes_sent - before < 300 * 200 * 4 / 2
    assert not np.allclose(moved(X, training=True).numpy(), expected)


def test_a_function_with_state_loops_tables_and_nests(ctx, cluster, tf):
    total, offset = tf.Variable(0.0), tf.constant([10.0, 20.0])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([7], ["seven"]), "?")

    @tf.function
    def step(batch, *, z, times=2, a):
        for _ in tf.range(times):
            total.assign_add(tf.reduce_sum(batch["x"]))
        found = names.lookup(table.lookup(batch["key"]))
        return {"sum": total + offset, "more": [found, None, z - a]}

    functions = live(cluster[:1], "functions")
    moved = tt.from_tf(step)
    for _ in range(2):
        batch = {"x": tt.asarray([1.0, 2.0]), "key": np.array(["a", "b"])}
        result = tt.fetch(moved(batch, z=tt.asarray(5), a=np.int64(1), times=3))
    assert result["sum"].tolist() == [28, 38]
    assert result["more"][0].tolist() == [b"seven", b"?"]
    assert result["more"][1:] == [None, 4]
    assert (float(moved.variables[0]), float(total)) == (18, 0)
    del moved
    eventually(lambda: live(cluster[:1], "functions") <= functions)


def test_input_signatures(ctx, tf):
    function = tf.function(lambda x: x * 2, input_signature=[tf.TensorSpec([None], tf.float64)])
    for source in (function, function.get_concrete_function()):
        moved = tt.from_tf(source)
        assert moved(x=[1, 2]).tolist() == moved(tf.constant([1.0, 2.0])).tolist() == [2, 4]
        with pytest.raises(ValueError, match=r"'x' has shape \(1, 1\), and needs \(None,\)"):
            moved([[1.0]])


def test_a_dataset_gives_what_it_gives_here(ctx, tf):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [5, 6]), 0)
    dataset = (
        tf.data.Dataset.from_tensor_slices((X, tf.range(6)))
        .cache()
        .shuffle(6, seed=1)
        .map(lambda x, n: {"x": x * 2, "n": (n, table.lookup(n))}, tf.data.AUTOTUNE)
        .batch(4)
    )
    moved = tt.from_tf(dataset, ctx.devices[1])
    assert len(moved) == 2
    for _ in range(2):
        for ours, theirs in zip(moved, dataset.as_numpy_iterator(), strict=True):
            assert ours["x"].device == ctx.devices[1]
            tf.nest.map_structure(np.testing.assert_array_equal, tt.fetch(ours), theirs)


def test_a_pipelines_files_are_the_workers(ctx, tf, data_root):
    (data_root / "lines.txt").write_text("a\nb\n")
    assert [x.item() for x in tt.from_tf(tf.data.TextLineDataset("lines.txt"))] == [b"a", b"b"]
    with pytest.raises(PermissionError, match="outside this worker's data root"):
        list(tt.from_tf(tf.data.TextLineDataset("/etc/hostname")))


def test_an_error_comes_in_its_turn(ctx, tf):
    elements = iter(tt.from_tf(tf.data.Dataset.range(5).map(lambda n: tf.gather([7, 8], n))))
    assert [int(next(elements)) for _ in range(2)] == [7, 8]
    with pytest.raises(ValueError, match=r"is not in \[0, 2\)"):
        next(elements)


def test_python_and_refused_ops(ctx, tf):
    def callback(n):
        return tf.py_function(lambda n: n, [n], tf.int64)

    generated = tf.data.Dataset.from_generator(lambda: [1], tf.int64)
    for dataset in (generated, tf.data.Dataset.range(3).map(callback)):
        with pytest.raises(ValueError, match="pipeline calls Python"):
            tt.from_tf(dataset)
    with pytest.raises(ValueError, match="function calls Python"):
        tt.from_tf(tf.function(callback))(tt.asarray(1))
    with pytest.raises(PermissionError, match="PrintV2"):
        tt.from_tf(tf.data.Dataset.range(3).map(lambda n: (tf.print(n), n)[1]))
    with pytest.raises(TypeError, match="from_tf takes a tf.function"):
        tt.from_tf("model")


def test_a_failed_call_leaves_the_executor_usable(ctx, tf):
    pick = tt.from_tf(tf.function(lambda n: tf.gather([7, 8], n)))
    with pytest.raises(ValueError, match="is not in"):
        pick(np.array(2)).numpy()
    assert int(pick(np.array(1))) == 8


def test_a_fixed_shuffle_has_one_order(ctx, tf):
    shuffled = tf.data.Dataset.range(100).shuffle(100, reshuffle_each_iteration=False)
    parts = shuffled.take(80), shuffled.skip(80)
    found = [n for part in parts for n in next(iter(tt.from_tf(part.batch(100)))).tolist()]
    assert found != sorted(found) == list(range(100))


def test_a_model_sees_each_calls_lengths(ctx, tf):
    class Mean(tf.keras.Model):
        def call(self, x):
            return tf.reduce_sum(x) / (x.shape[0] * x.shape[1])

    mean = tt.from_tf(Mean())
    assert [float(mean([[3.0] * n] * n)) for n in (1, 2, 3)] == [3] * 3


def test_objects_that_print_alike_have_their_own_traces(ctx, tf):
    class Scale:
        def __init__(self, by):
            self.by = by

        def __repr__(self):
            return "Scale"

    moved = tt.from_tf(tf.function(lambda x, scale: x * scale.by))
    assert [float(moved(np.float32(1), Scale(by))) for by in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_mutable_table_stays_mutable(ctx, tf):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    @tf.function
    def swap(keys):
        before = table.lookup(keys)
        table.insert(keys, keys * 2)
        return before

    moved = tt.from_tf(swap)
    assert [moved(np.array([4])).tolist() for _ in range(2)] == [[-1], [8]]
    assert int(table.size()) == 0


def test_a_layer_that_needs_the_batch_size(ctx, tf):
    flatten = tf.keras.layers.Lambda(lambda x: tf.reshape(x, [x.shape[0], -1]), output_shape=(4,))
    moved = tt.from_tf(tf.keras.Sequential([tf.keras.Input((2, 2)), flatten]))
    assert [moved(tt.ones((rows, 2, 2))).numpy().shape for rows in (3, 1)] == [(3, 4), (1, 4)]


BUILD = """
import numpy as np, tensorflow as tf, teletensor as tt

def build(seed):
    random = np.random.default_rng(seed)
    weights = [tf.Variable(random.normal(size=(3, 3)), name=f"w{n % 5}") for n in range(12)]

    @tf.function(input_signature=[tf.TensorSpec([3, 3], tf.float64)])
    def chain(x):
        for each in reversed(weights):
            x = tf.tanh(x @ each)
        return x

    return chain
"""
SAVE = """
import sys
with tt.connect(sys.argv[1]):
    tt.save(sys.argv[2], tt.from_tf(build(0)).variables)
"""


@pytest.mark.long
def test_variables_load_into_a_build_in_another_process(ctx, cluster, tf, tmp_path):
    result = run_python(BUILD + SAVE, cluster[0], tmp_path / "w.npz")
    assert result.returncode == 0, result.stderr
    exec(BUILD, names := {})
    build, x = names["build"], np.eye(3)
    second = build(2)
    for source in (build(1), second.get_concrete_function()):
        moved = tt.from_tf(source)
        assert [each.name for each in moved.variables] == [f"w{n % 5}:0" for n in range(12)]
        tt.load(tmp_path / "w.npz", into=moved.variables)
        np.testing.assert_allclose(moved(x).numpy(), build(0)(x))


@pytest.mark.parametrize("calls", [(True, False), (False, True)])
def test_the_order_of_variables_is_not_that_of_the_calls(ctx, tf, calls):
    v = [tf.Variable(float(n), trainable=n % 2 == 0) for n in range(8)]

    def function(x, first):
        if first:
            v[7].assign_add(x).read_value()
            return tf.cond(x > 0, lambda: v[5] * v[0], lambda: v[2] + x)
        return tf.while_loop(lambda y: y < v[6], lambda y: [y + v[4] + v[1] * v[3]], [x])

    moved = tt.from_tf(function)
    for first in calls:
        moved(np.float32(0), first)
    found = [(each.name, float(each), each.trainable) for each in moved.variables]
    assert found == [("Variable:0", n, n % 2 == 0) for n in range(8)]


def test_a_model_has_its_own_order_even_if_it_is_built_later(ctx, tf):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(4)]
    )

    class Lazy(tf.Module):
        def __call__(self, x):
            if not self.variables:
                with tf.init_scope():
                    self.z, self.a = tf.Variable(1.0, name="z"), tf.Variable(2.0, name="a")
            return x * self.z + self.a

    for source in (Lazy(), model):
        early = tt.from_tf(source)
        early(X)
        for moved in (early, tt.from_tf(source)):
            for ours, theirs in zip(moved.variables, source.variables, strict=True):
                assert ours.name.removesuffix(":0").endswith(theirs.name.removesuffix(":0"))
                np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    model.layers[0].trainable = False
    frozen = tt.from_tf(model).variables
    assert [each.trainable for each in frozen] == [each.trainable for each in model.variables]
    assert len({each.name for each in frozen}) == len(frozen)


def test_named_variables_can_be_packed(ctx, tf):
    module = tf.keras.layers.Dense(1, bias_initializer="ones")
    module.build((None, 1))
    biases = [tt.from_tf(module, device).variables[1] for device in ctx.devices[:2]]
    with tt.device(ctx.devices[1]):
        tt.pack(biases).assign_add([2.0])
    assert [each.tolist() for each in biases] == [[1], [3]]
