"""TensorFlow's functions, models and datasets can be stopped, and hide no memory."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import CancelledError
from tests.support.usage import MIB, Usage

pytestmark = pytest.mark.long

FOREVER = 1 << 62


@pytest.fixture
def usage(cluster):
    return Usage(cluster[0])


def counter(tf, where):
    """`where` says what XLA compiles."""

    class Counter(tf.Module):
        def __init__(self):
            self.turns, self.total = tf.Variable(0, dtype=tf.int64), tf.Variable(0.0)

        @tf.function(jit_compile=where == "inner")
        def loop(self, n):
            x = 0.0
            for _ in tf.range(1):
                i = n * 0
                while i < n:
                    x, i = tf.switch_case(tf.cast(i % 2, tf.int32), [lambda x=x: x + 1] * 2), i + 1
                    if where != "none":
                        self.turns.assign_add(1)
            return x

        @tf.function(jit_compile=where == "all", input_signature=[tf.TensorSpec((), tf.int64)])
        def __call__(self, n):
            for _ in tf.range(2):
                if n > 0:
                    self.total.assign_add(self.loop(n))
            return self.total + 0, self.turns + 0

    return Counter()


@pytest.mark.parametrize("where", ["none", "inner", "all"])
@pytest.mark.parametrize("kind", ["function", "saved"])
@pytest.mark.cpu_only
def test_a_loop_is_stopped_and_what_it_had_reached_is_not_used(
    ctx, tf, usage, tmp_path, kind, where
):
    model = counter(tf, where)
    if kind == "saved":
        tf.saved_model.save(model, str(tmp_path))
    function = tt.load_model(tmp_path) if kind == "saved" else tt.from_tf(model.__call__)
    turns = 0 if where == "none" else 6
    assert list(tt.fetch(function(tt.asarray(3)))) == [6, turns]
    endless, _ = function(tt.asarray(FOREVER))
    usage.await_work(0.1)
    ctx.cancel()
    with pytest.raises(CancelledError):
        endless.numpy(timeout=20)
    assert list(tt.fetch(function(tt.asarray(0)), timeout=20)) == [6, turns]


def test_the_gradient_of_a_compiled_loop_is_right(ctx, tf):
    @tf.function(jit_compile=True)
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda y: True, lambda y: [y * x], [x], maximum_iterations=3)[0]
        return tape.gradient(y, x)

    assert float(tt.from_tf(gradient)(np.float32(2))) == 4 * 2**3


def spinning(tf, jit):
    def spin(n):
        return tf.while_loop(lambda i: i >= 0, lambda i: [(i + 1) % 5], [n])[0]

    return tf.function(spin, jit_compile=jit)


ENDLESS = {
    "reduce": lambda tf, d: d.reduce(np.int64(0), lambda a, b: a + b),
    "reduce to the last": lambda tf, d: d.reduce(np.int64(0), lambda a, b: b),
    "filter": lambda tf, d: d.filter(lambda x: x < 0).take(1).get_single_element(),
    "filter by a constant": lambda tf, d: next(iter(d.map(lambda x: x < 0).filter(lambda x: x))),
    "prefetched": lambda tf, d: d.prefetch(1).reduce(np.int64(0), lambda a, b: a + b),
    "map": lambda tf, d: next(iter(d.map(spinning(tf, False)))),
    "compiled map": lambda tf, d: next(iter(d.map(spinning(tf, True)).prefetch(1))),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_work_on_an_endless_dataset_is_stopped(ctx, tf, usage, name):
    function = tt.from_tf(tf.function(lambda: ENDLESS[name](tf, tf.data.Dataset.range(9).repeat())))
    endless = function()
    usage.await_work()
    ctx.cancel()
    with pytest.raises(CancelledError):
        endless.numpy(timeout=20)
    usage.await_rest()


@pytest.mark.parametrize("jit", [False, True])
def test_a_pipeline_that_runs_ahead_stops_with_its_context(cluster, tf, usage, jit):
    spin = spinning(tf, jit)
    with tt.connect(cluster[:1]):
        elements = iter(tt.from_tf(tf.data.Dataset.from_tensor_slices([-1, -1, 0]).map(spin)))
        assert int(next(elements)) == -1
        usage.await_work()
    usage.await_rest()


@pytest.mark.parametrize("kind", ["function", "saved"])
def test_a_small_result_lets_go_of_its_base(ctx, tf, usage, tmp_path, kind):
    model = tf.Module()
    model.last = tf.Variable(tf.zeros(16))

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def head(x):
        model.last.assign((x * 3)[:16])
        return tf.function(lambda x: (x * 2)[:16])(x)

    model.__call__ = head
    tf.saved_model.save(model, str(tmp_path))
    function = tt.load_model(tmp_path) if kind == "saved" else tt.from_tf(head)
    x = tt.ones(16 * MIB)
    function(x[:32]).numpy()
    before = usage.memory
    kept = [function(x) for _ in range(4)]
    assert np.all(np.array(tt.fetch(kept)) == 2)
    assert usage.memory - before < 32 * MIB  # Each base has 64 MiB.
