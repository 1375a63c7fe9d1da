"""Plain TensorFlow programs, for a cluster of two workers and a parameter server.

    python scenarios.py CLUSTER_JSON [NAME...]

It prints a line of JSON for each, with its result or the class of its error.
"""

import contextlib
import copy
import faulthandler
import gc
import json
import os
import sys
import threading
import time

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

W0, W1, PS = "/job:worker/task:0", "/job:worker/task:1", "/job:ps/task:0"
HOST = "/job:localhost/task:0"
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def on(device, value):
    with tf.device(device):
        return tf.identity(value)


def variable(device, value):
    with tf.device(device):
        return tf.Variable(value)


def failure(action):
    try:
        return "no error", plain(action())
    except tf.errors.OpError as error:
        return type(error).__name__


def plain(value):
    def leaf(each):
        each = np.asarray(each.numpy() if hasattr(each, "numpy") else each)
        if each.dtype.kind == "f":
            return np.round(each.astype(float), 4).tolist()
        return each.tolist() if each.dtype.kind in "biuU" else repr(each.tolist())

    return tf.nest.map_structure(leaf, value, expand_composites=False)


@contextlib.contextmanager
def asynchronously():
    tf.config.experimental.set_synchronous_execution(False)
    try:
        yield
    finally:
        with contextlib.suppress(tf.errors.OpError):
            context.async_wait()
        context.async_clear_error()
        tf.config.experimental.set_synchronous_execution(True)


@scenario
def devices():
    return sorted(each.name for each in tf.config.list_logical_devices())


@scenario
def eager_ops():
    with tf.device(W0):
        y = tf.nn.softmax(tf.matmul(X, X, transpose_b=True))
    return y, y.device, y.shape.as_list()


@scenario
def dtypes_both_ways():
    kinds = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64"]
    values = [np.array([0, 1, 3]).astype(kind) for kind in kinds]
    return [on(W0, each) for each in (*values, ["é", "", "a\0"], np.zeros((0, 2)), 7)]


@scenario
def bfloat16():
    with tf.device(W1):
        return tf.cast(tf.constant([1.5, 2], tf.bfloat16) * 2, tf.float32)


@scenario
def several_outputs_and_attrs():
    with tf.device(W0):
        image = tf.reshape(tf.range(32.0), (1, 4, 4, 2))
        conv = tf.nn.conv2d(image, tf.ones((2, 2, 2, 1)), 2, "SAME")
        return tf.split(X, 2), list(tf.unique([1, 1, 2])), conv, tf.einsum("ij,kj->ik", X, X)


@scenario
def strings_ragged_and_sparse():
    with tf.device(W0):
        words = tf.strings.split(["a b", "c"])
        sparse = tf.sparse.from_dense([[0, 2], [3, 0]])
        return words.to_tensor(), tf.sparse.to_dense(tf.sparse.transpose(sparse))


@scenario
def a_large_copy():
    data = np.arange(5_000_000, dtype=np.float32)
    return np.array_equal(on(W1, on(W0, data)).numpy(), data)


@scenario
def copies_between_all_tasks():
    x = tf.constant(1.0)
    for device in (W0, W1, PS, W0, PS, HOST, W1):
        with tf.device(device):
            x = x * 2 + 1
    return x, x.device


@scenario
def seeded_random_numbers():
    with tf.device(W0):
        tf.random.set_seed(1)
        draws = [tf.random.uniform([2], seed=2) for _ in range(2)] + [tf.random.normal([2])]
        return draws, tf.random.Generator.from_seed(3).normal([2])


@scenario
def asynchronous_execution():
    with asynchronously():
        x = on(W0, 0.0)
        for step in range(60):
            with tf.device((W0, W0, W1)[step % 3]):
                x += 1
        return x.numpy()


@scenario
def an_asynchronous_error():
    with asynchronously(), tf.device(W0):
        found = failure(lambda: tf.matmul(X, X) + 1)
    return found, on(W0, 1)


@scenario
def variables():
    v = variable(PS, X)
    with tf.device(W0):
        v.assign_add(X * 2)
        v[0].assign([1, 2, 3])
        v.scatter_sub(tf.IndexedSlices([[1.0, 1, 1]], [2]))
    return v, v.device, tf.gather(v, [3])


@scenario
def a_gradient_tape():
    v = variable(W1, X)
    with tf.GradientTape() as tape, tf.device(W0):
        loss = tf.reduce_sum(tf.tanh(v) ** 2)
    return tape.gradient(loss, v)


@scenario
def a_lookup_table_and_a_queue():
    with tf.device(W0):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), -1)
        queue = tf.queue.FIFOQueue(4, tf.int32)
        queue.enqueue(table.lookup(tf.constant("a")))
        return queue.dequeue(), table.lookup(tf.constant(["b"]))


@scenario
def a_tensor_array():
    with tf.device(W0):
        items = tf.raw_ops.TensorListFromTensor(tensor=X, element_shape=[3])
    with tf.device(W1):
        return tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=[3], element_dtype=tf.float32
        )


@scenario
def a_function_on_a_worker():
    with tf.device(W0):
        y = tf.function(lambda x: tf.reduce_sum(tf.nn.relu(x @ tf.transpose(x) + 1)))(X)
    return y, y.device


@scenario
def a_function_with_loops_and_branches():
    @tf.function
    def collatz(n):
        steps = 0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    with tf.device(W1):
        return collatz(tf.constant(27))


@scenario
def a_function_under_xla():
    compiled = tf.function(lambda x: tf.sin(x) * 2, jit_compile=True)
    with tf.device(W0):
        return tf.function(lambda x: compiled(x) + 1)(X)


@scenario
def the_gradient_of_a_function():
    v = variable(W0, X)
    with tf.GradientTape() as tape, tf.device(W0):
        y = tf.function(lambda: tf.reduce_sum(v * v))()
    return tape.gradient(y, v)


def _across(x):
    with tf.device(W0):
        y = tf.nn.relu(tf.nn.bias_add(x @ tf.transpose(x), tf.ones(4)))
    with tf.device(W1):
        z = y + 1
    with tf.device(W0):
        return y * z, tf.strings.as_string(tf.shape(z))


def _branching(x):
    def there():
        with tf.device(W1):
            return x * 2

    with tf.device(W0):
        return tf.cond(x > 0, there, lambda: on(PS, x) - 1)


def _nested_loops(n):
    total = 0.0
    for i in tf.range(n):
        with tf.device(W0):
            total += 1
        for j in tf.range(i):
            with tf.device(W1):
                total = total * 1.5 if j == 1 else on(PS, total) + 2
    return total


def _both_callers(function, *calls):
    """The client splits a function that it calls, and a worker one that is called on it."""
    found = []
    for device in (HOST, W0, W1):
        with tf.device(device):
            traced = tf.function(function)
            found.append([traced(tf.constant(each)) for each in calls])
    return found


@scenario
def a_function_across_tasks():
    return _both_callers(_across, X, X + 1)


@scenario
def a_branch_across_tasks():
    return _both_callers(_branching, 3.0, -3.0)


@scenario
def nested_loops_across_tasks():
    return _both_callers(_nested_loops, 4, 0, 2)


@scenario
def a_switch_across_tasks():
    branches = [lambda: on(W0, 1.0) + 1, lambda: on(W1, 2.0) + 1, lambda: on(PS, 3.0) + 1]
    return _both_callers(lambda n: tf.switch_case(n, branches), 0, 1, 9)


@scenario
def many_tensors_across_tasks():
    def bounce(x):
        for device in (W0, W1) * 3:
            with tf.device(device):
                x = [each + 1 for each in tf.unstack(x)] if device == W0 else tf.stack(x)
        return x

    return _both_callers(bounce, np.arange(40.0))


@scenario
def a_function_with_variables_everywhere():
    variables = [variable(device, 1.0) for device in (HOST, W0, W1, PS)]

    def step(x):
        for each in variables:
            x = each.assign_add(x)
        return x

    return _both_callers(step, 1.0, 2.0), variables


@scenario
def a_loop_over_anothers_variable():
    v = variable(PS, 0)

    def count(n):
        while v < n:
            v.assign_add(1)
        return v.assign(v // 2)

    return _both_callers(count, 3, 8)


@scenario
def a_function_of_other_tasks_tensors():
    a, b = on(W1, X), on(PS, X)
    add = tf.function(lambda a, b, c: a + b * c)
    with tf.device(W0):
        return add(a, b, tf.constant(2.0)), on(HOST, add(a, b, 3.0))


@scenario
def the_gradient_of_a_function_across_tasks():
    v = variable(PS, X)

    @tf.function
    def loss():
        y = v
        for device in (W1, W0):
            with tf.device(device):
                y = tf.tanh(y * v)
        return tf.reduce_sum(y)

    found = []
    for device in (HOST, W0):
        with tf.GradientTape() as tape, tf.device(device):
            value = loss()
        found.append(tape.gradient(value, v))
    return found


@scenario
def an_error_in_a_function_across_tasks():
    def broken(x):
        with tf.device(W1):
            y = tf.debugging.check_numerics(tf.math.log(x), "log")
        return on(PS, y) + on(W0, y)

    found = []
    for device in (HOST, W0):
        with tf.device(device):
            traced = tf.function(broken)
            found += [failure(lambda x=x, f=traced: f(tf.constant(x))) for x in (-1.0, 1.0)]
    return found


@scenario
def tensorflows_error_classes():
    with tf.device(W0):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="unset")
        queue = tf.queue.FIFOQueue(1, tf.int32)
        queue.close()
        actions = [
            lambda: tf.matmul(X, X),
            lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32),
            queue.dequeue,
            lambda: tf.strings.to_number("x"),
            lambda: tf.function(lambda x: [tf.debugging.assert_positive(x), x][1])(tf.constant(-1)),
            lambda: tf.ones(2),
        ]
        return list(map(failure, actions))


@scenario
def a_dataset_on_a_worker():
    with tf.device(W0):
        dataset = tf.data.Dataset.range(10).shuffle(10, seed=1).map(lambda n: n * n)
        return list(dataset.filter(lambda n: n % 2 == 0).batch(2).prefetch(1))


@scenario
def a_dataset_in_a_function():
    @tf.function
    def total(dataset):
        result = 0.0
        for x in dataset:
            result += tf.reduce_sum(x**2)
        return result

    with tf.device(W1):
        dataset = tf.data.Dataset.from_tensor_slices(X).batch(3)
        iterator = iter(dataset)
        return total(dataset), tf.function(iterator.get_next)(), next(iterator)


@scenario
def a_dataset_sent_to_a_worker():
    from tensorflow.python.data.experimental.ops.distribute import replicate

    copies = replicate(tf.data.Dataset.range(3).map(lambda n: n + 5), [W0, W1])
    with tf.device(W1):
        return list(copies[W1])


def _model():
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    hidden = layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dense(1)
    return tf.keras.Sequential([tf.keras.Input((3,)), *hidden])


@scenario
def keras_layers():
    with tf.device(W0):
        model, optimizer = _model(), tf.keras.optimizers.Adam(0.1)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        return step(), tf.function(step)(), model(X)


@scenario
def keras_fit():
    with tf.device(W1):
        model = _model()
        model.compile("sgd", "mse", jit_compile=False)
        return model.fit(X, X[:, 0], 2, 2, verbose=0, shuffle=False).history["loss"]


@scenario
def keras_builds_as_it_fits():
    with tf.device(W0):
        tf.keras.utils.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.layers.Dropout(0.5), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model.fit(X, X[:, 0], 4, 2, verbose=0, shuffle=False).history["loss"], model(X)


@scenario
def quantized_copies():
    with tf.device(W0):
        quantized = tf.quantization.quantize(X, -1, 1, tf.quint8).output
    with tf.device(W1):
        return tf.quantization.dequantize(quantized, -1, 1)


@scenario
def an_error_beside_a_blocked_op_across_tasks():
    with tf.device(W0):
        queue = tf.queue.FIFOQueue(1, tf.int32)

    @tf.function
    def both(x):
        with tf.device(W1):
            checked = tf.debugging.check_numerics(x, "x")
        return queue.dequeue(), checked

    with tf.device(W0):
        return failure(lambda: both(tf.constant(np.nan)))


@scenario
def several_threads():
    found = {}

    def work(number):
        with tf.device((W0, W1)[number % 2]):
            found[number] = float(sum(tf.constant(float(number)) * n for n in range(10)))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    return [found[n] for n in range(4)]


@scenario
def liveness():
    return context.check_alive("/job:worker/replica:0/task:1")


@scenario
def a_cluster_update():
    kept = variable(W0, 4.0)
    found, server = [], copy.deepcopy(context.get_server_def())
    tasks = next(job for job in server.cluster.job if job.name == "worker").tasks
    for change in (lambda: tasks.pop(1), lambda: tasks.update({1: CLUSTER["worker"][1]})):
        change()
        context.update_server_def(server)
        found += [len(tf.config.list_logical_devices()), kept.assign_add(1).numpy()]
    return found, _both_callers(_across, X)


@scenario
def connecting_again():
    gc.collect()  # TensorFlow's client crashes if it touches a tensor of the old connection.
    spec = tf.train.ClusterSpec({"worker": CLUSTER["worker"][:1]})
    tf.config.experimental_connect_to_cluster(spec, make_master_device_default=False)
    return len(tf.config.list_logical_devices()), on(W0, X) * 2


def parameter_server_strategy():
    """It connects by itself, so it needs a process of its own."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(CLUSTER), rpc_layer="grpc"
    )
    halves = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, halves)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights, steps = tf.Variable(tf.zeros((3, 1))), tf.Variable(0)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)

    def dataset(_=None):
        return tf.data.Dataset.from_tensors((X, X[:, :1])).repeat().map(lambda x, y: (x, y * 3))

    @tf.function
    def step(iterator):
        def on_replica(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ weights - y) ** 2)
            parts = weights.variables
            for part, gradient in zip(parts, tape.gradient(loss, parts), strict=True):
                part.assign_sub(0.1 * gradient)
            steps.assign_add(1)
            return loss * table.lookup(tf.constant(1))

        return strategy.reduce("SUM", strategy.run(on_replica, next(iterator)), axis=None)

    distributed = tf.function(lambda: strategy.distribute_datasets_from_function(dataset))
    found = []
    for source in (dataset, distributed, dataset()):
        iterator = iter(coordinator.create_per_worker_dataset(source))
        found += [coordinator.schedule(step, (iterator,)).fetch() for _ in range(3)]
    for _ in range(20):
        coordinator.schedule(step, (iterator,))
    coordinator.join()
    coordinator.schedule(tf.function(lambda: [tf.debugging.assert_negative(steps), 0][1]))
    return found, steps, failure(coordinator.join)


if __name__ == "__main__":
    CLUSTER, names = json.loads(sys.argv[1]), sys.argv[2:] or SCENARIOS
    if names != ["parameter_server_strategy"]:
        spec = tf.train.ClusterSpec(CLUSTER)
        tf.config.experimental_connect_to_cluster(spec, make_master_device_default=False)
    faulthandler.enable()
    for name in names:
        faulthandler.dump_traceback_later(90, exit=True)
        try:
            outcome = {"result": plain(globals()[name]())}
        except Exception as error:
            outcome = {"error": type(error).__name__, "message": str(error)[-700:]}
        print(json.dumps({"name": name} | outcome), flush=True)
    # A worker can tell that a client has gone only if its port once answered. It asks once a
    # second, and the last scenario has only just connected.
    time.sleep(6)
    os._exit(0)
