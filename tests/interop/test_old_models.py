"""The SavedModels of Keras 2 and TensorFlow 1, against TensorFlow's own results."""

import numpy as np
import pytest

import teletensor as tt

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def training_module(tf, kind):
    """One step of Adam for each call, by an optimizer that is saved as an object of this kind."""

    class Adam(tf.compat.v1.train.AdamOptimizer):
        _object_identifier = kind

    class Model(tf.Module):
        def __init__(self):
            self.w = tf.Variable([1.0, 2.0, 3.0], name="w")
            self.b = tf.Variable([0.5, 0.0, -4.0], name="b")
            self.optimizer = Adam(0.1)

        @tf.function(input_signature=[tf.TensorSpec([None, 3])])
        def __call__(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((x * self.w + self.b) ** 2)
            both = [self.w, self.b]
            self.optimizer.apply_gradients(zip(tape.gradient(loss, both), both, strict=True))
            return self.w + self.b

    return Model()


@pytest.mark.parametrize("kind", ["optimizer", "tf_deprecated_optimizer", "_generic_user_object"])
def test_training_goes_on_from_the_saved_slots(ctx, tf, tmp_path, kind):
    original = training_module(tf, kind)
    for _ in range(3):
        original(X)
    tf.saved_model.save(original, str(tmp_path))
    model = tt.load_model(tmp_path)
    for scale in (5, -1):
        np.testing.assert_allclose(model(X * scale).numpy(), original(X * scale), rtol=1e-6)
    slots = [original.optimizer.get_slot(v, n) for n in "mv" for v in (original.b, original.w)]
    by_name = {each.name: each.numpy() for each in model.variables}
    assert len(by_name) == 8
    for slot in slots:
        np.testing.assert_allclose(by_name[slot.name], slot, rtol=1e-6)


@pytest.mark.parametrize("slots", [[], ["row sums"]])
def test_an_optimizer_with_no_slots_or_slots_of_another_shape(ctx, tf, tmp_path, slots):
    weights, sums = tf.Variable(X), tf.Variable(X.sum(axis=1, dtype=np.float64))

    class Optimizer(tf.Module):
        _object_identifier = "optimizer"

        def get_slot_names(self):
            return slots

        def get_slot(self, variable, name):
            return sums if variable is weights else None

    root = tf.Module()
    root.weights, root.optimizer = weights, Optimizer()
    root.optimizer.iterations = tf.Variable(7)
    tf.saved_model.save(root, str(tmp_path))
    expected = [X.tolist(), 7] + [sums.numpy().tolist()] * len(slots)
    assert [each.tolist() for each in tt.load_model(tmp_path).variables] == expected


class Graphs:
    """Each public method builds a graph of TensorFlow 1, and returns its outputs."""

    def __init__(self, tf):
        self.tf = tf.compat.v1
        self.x = self.tf.placeholder(tf.float32, [None, 3])
        self.training = self.tf.placeholder(tf.bool, [])
        self.row = tf.reduce_mean(self.x, 0)
        self.v, self.w = self._variable([1.0, 2.0, 3.0]), self._variable([-1.0, 0.5, 4.0])

    def _variable(self, value, **options):
        return self.tf.Variable(value, use_resource=False, **options)

    def _after(self, updates, compute):
        with self.tf.control_dependencies(updates):
            return compute()

    def _if_training(self, then, otherwise):
        return self.tf.cond(self.training, then, otherwise)

    def batch_norm(self):
        tf = self.tf
        mean, variance = tf.nn.moments(self.x, [0])

        def train():
            pairs = (self.v, mean), (self.w, variance)
            updates = [tf.assign_sub(moving, (moving - new) * 0.25) for moving, new in pairs]
            return self._after(updates, lambda: (tf.identity(mean), tf.identity(variance)))

        a, b = self._if_training(train, lambda: (tf.identity(self.v), tf.identity(self.w)))
        return [tf.nn.batch_normalization(self.x, a, tf.abs(b), None, None, 1e-3)]

    def batch_norm_with_update_ops(self):
        """As tf.layers made it: the update is a cond of its own, whose branches give references."""
        tf, mean = self.tf, self.row
        y = self.x - self._if_training(lambda: mean, lambda: self.v * 1)
        update = self._if_training(
            lambda: self._after([y], lambda: tf.assign_sub(self.v, (self.v - mean) * 0.25)),
            lambda: self.v,
        )
        return [self._after([update], lambda: tf.identity(y))]

    def moving_average(self):
        average = self.tf.train.ExponentialMovingAverage(0.5, zero_debias=True)

        def train():
            return self._after([average.apply([self.row])], lambda: self.row * 1)

        return [self._if_training(train, lambda: average.average(self.row))]

    def a_merge_of_two_variables(self):
        tf = self.tf
        chosen = self._if_training(
            lambda: tf.assign_sub(self.v, self.row), lambda: tf.assign_add(self.w, self.row)
        )
        return [tf.assign_add(chosen, [1.0, 1.0, 1.0]) * 2]

    def nested_conds(self):
        tf = self.tf

        def inner():
            return tf.cond(
                self.x[0, 0] > 0,
                lambda: tf.assign(self.v, self.row),
                lambda: tf.assign_add(self.v, self.row),
            )

        return [self._if_training(inner, lambda: self.v + 1)]

    def scatters(self):
        tf = self.tf

        def update():
            v = tf.scatter_add(self.v, [0, 0], self.row[:2])
            v = tf.scatter_update(tf.scatter_mul(v, [1], [2.0]), [2], self.row[2:])
            v = tf.scatter_nd_sub(tf.scatter_max(v, [0], [0.5]), [[1]], self.row[:1])
            return self._after([v], lambda: self.w[1:].assign(v[:2]))

        return [self._if_training(update, lambda: self.v - self.w)]

    def updates_in_a_loop(self):
        tf = self.tf

        def body(i, total):
            step = self._after([total], lambda: tf.assign_add(self.v, self.row))
            update = self._if_training(lambda: tf.assign_sub(self.w, step), lambda: self.w)
            return self._after([step, update], lambda: (i + 1, total + self.v * self.w))

        start = [0, tf.zeros(3)]
        return [tf.while_loop(lambda i, _: i < 4, body, start, parallel_iterations=1)[1]]

    def a_reference_as_a_loops_value(self):
        tf = self.tf

        def body(i, v):
            return i + 1, tf.raw_ops.RefIdentity(input=tf.assign_add(v, self.row))

        return [tf.while_loop(lambda i, _: i < 3, body, [0, self.v._ref()])[1] * 1]

    def a_loop_that_starts_from_a_value_and_goes_on_with_a_reference(self):
        tf = self.tf

        def body(i, last):
            return i + 1, tf.assign_sub(self.v, last * 0.5 + self.row)

        def loop():
            start = [0, tf.identity(self.v)]
            return tf.while_loop(lambda i, _: i < 3, body, start, parallel_iterations=1)[1] * 1

        return [self._if_training(loop, lambda: self.row)]

    def reads_see_earlier_updates(self):
        tf = self.tf
        update = self._if_training(lambda: tf.assign_sub(self.v, self.row), lambda: self.row)
        later = self._after([update], lambda: tf.identity(self.v))
        return [later, update * 2 + self.v, self.v, self.w]

    def optimizers(self):
        tf = self.tf
        loss = tf.reduce_sum((self.x * self.v + tf.gather(self.w, [0, 0, 2])) ** 2)
        gradients = tf.gradients(loss, [self.v, self.w])

        def train():
            steps = [
                tf.train.AdamOptimizer(0.1).apply_gradients([(gradients[0], self.v)]),
                tf.train.AdagradOptimizer(0.1).apply_gradients([(gradients[1], self.w)]),
            ]
            return self._after(steps, lambda: self.v + self.w)

        return [
            self._after([loss, gradients[0]], lambda: self._if_training(train, lambda: -self.v))
        ]

    def counters(self):
        tf = self.tf
        count = self._variable(0)
        return [tf.count_up_to(count, 100), tf.is_variable_initialized(count)]

    def a_variable_that_grows(self):
        tf = self.tf
        seen = self._variable([0.0], validate_shape=False)
        return [tf.assign(seen, tf.concat([seen, self.row], 0), validate_shape=False)]


@pytest.fixture
def session(tf):
    """For a graph with TensorFlow 1's control flow and variables."""
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        graph = tf.Graph()
        with graph.as_default(), v1.variable_scope("", use_resource=False), v1.Session() as made:
            yield made
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in vars(Graphs) if not name.startswith("_")])
def test_reference_variables_give_a_sessions_results(ctx, tf, session, tmp_path, name):
    v1, graphs = tf.compat.v1, Graphs(tf)
    outputs = {f"y{n}": each for n, each in enumerate(getattr(graphs, name)())}
    session.run(v1.global_variables_initializer())
    inputs = {"x": graphs.x, "training": graphs.training}
    v1.saved_model.simple_save(session, str(tmp_path / "m"), inputs, outputs)
    model = tt.load_model(tmp_path / "m")
    for scale, training in [(1, False), (2, True), (-1, True), (1, False), (3, True)]:
        expected = session.run(outputs, {graphs.x: X * scale, graphs.training: training})
        found = tt.fetch(model(x=X * scale, training=training))
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value, rtol=1e-5, atol=1e-6)
    for ours, theirs in zip(model.variables, v1.global_variables(), strict=True):
        assert (ours.name, ours.trainable) == (theirs.name, theirs.trainable)
        np.testing.assert_allclose(ours.numpy(), session.run(theirs), rtol=1e-5, atol=1e-6)


def test_what_cannot_be_converted_is_named(ctx, tf, session, tmp_path):
    v1, index = tf.compat.v1, tf.compat.v1.placeholder(tf.int32, [])
    choices = [v1.get_variable(name, ())._ref() for name in "ab"]
    chosen = tf.raw_ops.RefSelect(index=index, inputs=choices)
    session.run(v1.global_variables_initializer())
    v1.saved_model.simple_save(session, str(tmp_path / "m"), {"i": index}, {"y": chosen + 1})
    with pytest.raises(NotImplementedError, match=r"\(RefSelect\).*resource variables"):
        tt.load_model(tmp_path / "m")
