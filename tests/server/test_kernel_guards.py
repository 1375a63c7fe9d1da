"""Arguments on which kernels abort, hang or exhaust memory. `make sweep` finds them."""

import re

import numpy as np
import pytest

import teletensor as tt
from benchmarks.sweep import calls, cases
from benchmarks.sweep.__main__ import allowed_ops
from teletensor import raw_ops as ops
from teletensor.errors import InvalidArgumentError, ResourceExhaustedError
from tests.support.ops import this_line, variable
from tests.support.workers import Daemon

pytestmark = pytest.mark.long

MEMORY = "it needs .* --max-memory"
# The op, the sweep's name for the case, and what the error says.
REFUSED = [
    ("RFFT", "fft_length: zero", r"fft_length must be at least 1 \(fft_length is \[0\]"),
    ("IRFFT", "fft_length: zero", "fft_length must be at least 1"),
    ("RFFT2D", "fft_length: zero last", "fft_length must be at least 1"),
    ("IRFFT3D", "fft_length: zero last", "fft_length must be at least 1"),
    ("Conv2DBackpropInput", "input_sizes: scalar", "input_sizes must be a list of sizes"),
    ("Conv3DBackpropInputV2", "input_sizes: negative last", "input_sizes must be a list of sizes"),
    ("Conv2DBackpropFilter", "strides: short", "strides must be a list of 4 numbers"),
    ("Conv3DBackpropFilterV2", "dilations: short", "dilations must be a list of 5 numbers"),
    ("Conv2D", "explicit_paddings: negative", "explicit_paddings must be between 0"),
    ("AvgPool", "ksize: huge inside", "ksize must span at most"),
    ("MaxPoolGrad", "ksize: zero inside", "ksize must be at least 1"),
    ("FractionalAvgPoolGrad", "out_backprop: long on axis 3", "must have the batch and depth"),
    ("BlockLSTMGrad", "cs: short on axis 0", "cs must have the shape of i"),
    ("LSTMBlockCell", "x: scalar", "x must have rank 2"),
    ("CTCLoss", "inputs: empty on axis 2", "inputs must have a class"),
    ("CombinedNonMaxSuppression", "max_total_size: huge", MEMORY),
    ("CropAndResizeGradImage", "boxes: NaN", "boxes must be finite"),
    ("AdjustHue", "delta: infinite", "delta must be between"),
    ("TensorListReserve", "num_elements: huge", MEMORY),
    ("TensorListScatter", "indices: huge last", MEMORY),
    ("TensorListGetItem", "index: empty", "index must be a scalar|tensor with 0 values"),
    ("TensorArrayV3", "size: huge", MEMORY),
    ("SparseReduceSum", "input_shape: huge", MEMORY),
    ("SparseMatrixSparseCholesky", "permutation: negative", "each row's number once"),
    ("SegmentSum", "segment_ids: huge last", MEMORY),
    ("RaggedRange", "limits: huge", MEMORY),
    ("RaggedTensorToTensor", "row_partition_tensors: negative last", "row splits must rise"),
    ("Fill", "dims: large", MEMORY),
    ("Range", "limit: huge", MEMORY),
    ("RandomPoissonV2", "rate: NaN", "rate must not be NaN"),
    ("RandomPoissonV2", "rate: vast", "rate is too large for the dtype"),
    ("LookupTableExportV2", "Tkeys: string", "the table maps int64 to float32, not string"),
    ("StatelessRandomBinomial", "counts: NaN", "counts must not be NaN"),
    ("GatherV2", "int64 all: least", "axis must be at least"),
    ("ResourceScatterUpdate", "updates: long on axis 1", "updates must be a scalar, or have"),
    ("ResourceApplyAdam", "float64 all: zero", "variable is float32, but the update is float64"),
    ("ResourceAccumulatorApplyGradient", "int32 all: zero", "the accumulator is float32"),
    ("SaveV2", "tensor_names: zero", "must not have an empty name"),
    ("ShuffleDataset", "buffer_size: huge", MEMORY),
    ("ParallelInterleaveDatasetV4", "cycle_length: huge", "cycle_length must be at most"),
    ("ParseExampleDatasetV2", "input_dataset: a dataset", "expected string but got int64"),
    ("InitializeTableFromDataset", "dataset: a dataset", "expected 2 types but got 1"),
]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Daemon("--max-memory", "256MiB", "--data-root", tmp_path_factory.mktemp("root")) as daemon:
        yield daemon
        assert "starting another" not in daemon.output()


@pytest.fixture
def ctx(worker):
    with tt.connect(worker.address) as context:
        yield context


def error_of(ctx, op, arguments, way):
    """The first error, after those that follow from it have been raised too."""
    try:
        results = calls.run(op, arguments, way)
        ctx.sync()
        del results
    except tt.errors.Error as error:
        while True:
            try:
                ctx.sync()
                return error
            except tt.errors.WorkerLostError:
                raise
            except tt.errors.Error:
                pass
    return None


@pytest.mark.parametrize(("name", "case", "message"), REFUSED)
def test_it_is_refused_however_it_runs_and_good_arguments_are_not(ctx, name, case, message):
    op = ctx._backend.catalog[name]
    example = cases.find_example(op, lambda good: not error_of(ctx, op, good, "eager"))
    arguments = {each.name: each.arguments for each in cases.cases_for(op, example)}
    for way in calls.WAYS:
        assert error_of(ctx, op, arguments["as it should be"], way) is None, way
        error = error_of(ctx, op, arguments[case], way)
        assert isinstance(error, InvalidArgumentError | ResourceExhaustedError), (way, error)
        assert re.search(message, str(error)), (way, error)


def test_a_traced_op_is_checked_at_each_call_and_blamed_on_its_line(ctx):
    line = this_line() + 1
    spectrum = tt.function(lambda x, n: ops.RFFT(input=x, fft_length=n - 1))
    x = np.arange(8, dtype=np.float32)
    np.testing.assert_allclose(spectrum(x, np.int32([9])), np.fft.rfft(x), atol=1e-4)
    with pytest.raises(InvalidArgumentError, match=rf"(?s)^RFFT: fft_length must.*:{line}\b"):
        spectrum(x, np.int32([1])).numpy()
    np.testing.assert_allclose(spectrum(x, np.int32([5])), np.fft.rfft(x, 4), atol=1e-4)


def test_a_computed_constant_is_not_folded_past_the_guard(ctx):
    def spectrum():
        return ops.RFFT(input=tt.ones(4), fft_length=tt.ones(1, dtype=tt.int32) - 1)

    with pytest.raises(InvalidArgumentError, match="fft_length must be at least 1"):
        tt.function(spectrum)().numpy()


def test_a_bad_op_in_a_branch_fails_only_when_that_is_taken(ctx):
    @tt.function
    def draw(taken):
        return tt.cond(
            taken, lambda: ops.RandomPoissonV2(shape=[1], rate=np.nan), lambda: tt.arange(1) * 0
        )

    assert draw(np.False_).tolist() == [0]
    with pytest.raises(InvalidArgumentError, match="rate must not be NaN"):
        draw(np.True_).numpy()


def test_a_loop_is_checked_at_each_turn(ctx):
    @tt.function
    def total(start):
        def body(n, found):
            spectrum = ops.RFFT(input=tt.ones(4), fft_length=n[None])
            return n - 1, found + tt.real(spectrum[0])

        return tt.while_loop(lambda n, _: n > start - 3, body, (start, tt.zeros(())))[1]

    assert float(total(np.int32(4))) == 4 + 3 + 2
    with pytest.raises(InvalidArgumentError, match="fft_length must be at least 1"):
        total(np.int32(2)).numpy()


def test_a_compiled_function_has_its_arguments_checked(ctx):
    spectrum = tt.function(lambda x, n: ops.RFFT(input=x, fft_length=n), jit_compile=True)
    assert spectrum(tt.ones(4), np.int32([4])).tolist() == [4, 0, 0]
    with pytest.raises(InvalidArgumentError, match="RFFT: fft_length must be at least 1"):
        spectrum(tt.ones(4), np.int32([0])).numpy()
    count = tt.function(lambda n: ops.Range(start=0, limit=n, delta=1), jit_compile=True)
    assert count(np.int32(3)).tolist() == [0, 1, 2]
    with pytest.raises(ResourceExhaustedError, match=MEMORY):
        count(np.int32(2**31 - 1)).numpy()


def stacked(count):
    elements = {"element_shape": np.int32([]), "element_dtype": tt.float32}
    made = ops.TensorListReserve(num_elements=count, **elements)
    return ops.TensorListStack(input_handle=made, **elements)


COMPUTED_SIZES = {
    "list": lambda n: stacked(n * 2 + 1),
    "by way of a vector": lambda n: stacked(tt.stack([n, n + 1]).sum().astype(tt.int32)),
    "branch": lambda n: tt.cond(n > 0, lambda: stacked(n * 2 + 1).sum(), lambda: tt.zeros(())),
    "fill": lambda n: ops.Fill(dims=(n * 2 + 1)[None], value=0.0),
}


@pytest.mark.parametrize("name", COMPUTED_SIZES)
def test_a_size_that_a_compiled_function_computes_is_checked(ctx, name):
    function = tt.function(COMPUTED_SIZES[name], jit_compile=True)
    assert not function(np.int32(3)).numpy().any()
    with pytest.raises(ResourceExhaustedError, match=MEMORY):
        function(np.int32(2**30 - 1)).numpy()


def test_a_size_from_a_variable_is_checked_in_a_compiled_function(ctx):
    size = tt.Variable(np.int32(2**30 - 1))
    with pytest.raises(ResourceExhaustedError, match=MEMORY):
        tt.function(lambda: stacked(size * 2 + 1), jit_compile=True)().numpy()


def test_tensorflows_compiled_functions_are_checked_wherever_they_are_called(ctx, tf):
    @tf.function(jit_compile=True)
    def total(count):
        return tf.reduce_sum(tf.TensorArray(tf.float32, count, element_shape=()).stack())

    def in_a_dataset(n):  # There it runs without XLA.
        return tf.data.Dataset.from_tensors(n * 2 + 1).map(total).get_single_element()

    @tf.function(jit_compile=True)
    def in_a_loop(n):
        return tf.while_loop(lambda x: x < 0, lambda x: [x + 1 + total(n * 2 + 1)], [-1.0])[0]

    for function in map(tt.from_tf, (lambda n: total(n * 2 + 1), in_a_dataset, in_a_loop)):
        assert float(function(np.int32(3))) == 0
        with pytest.raises(ResourceExhaustedError, match=MEMORY):
            function(np.int32(2**30 - 1)).numpy()


def pooling_gradient(tf, pool, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        pooled = pool(tf.reshape(x, (1, 6, 6, 2)), [1, 1.5, 1.5, 1], seed=1)[0]
    return tape.gradient(pooled, x)


def ragged(tf, values, *splits):
    return tf.RaggedTensor.from_nested_row_splits(values, splits)


def detections(tf, x):
    boxes, scores = tf.reshape(x, (1, 18, 1, 4)), tf.reshape(x[:18], (1, 18, 1))
    return tf.image.combined_non_max_suppression(boxes, scores, 3, 2**31 - 1, pad_per_class=True)[0]


def interleaved(tf, x):
    rows = tf.data.Dataset.from_tensor_slices(x)
    return rows.interleave(tf.data.Dataset.from_tensors, 20_000).batch(72).get_single_element()


VALID = {
    "a ragged row": lambda tf, x: tf.gather(ragged(tf, x, [0, 10, 72]), 1),
    "a nested ragged row": lambda tf, x: tf.gather(ragged(tf, x, [0, 1, 2], [0, 9, 72]), 1).values,
    "splits of row ids": lambda tf, x: ragged(
        tf, tf.RaggedTensor.from_value_rowids(x[:2], [0, 4]), [0, 2, 5]
    ).to_tensor(),
    "fractional max pool": lambda tf, x: pooling_gradient(tf, tf.nn.fractional_max_pool, x),
    "fractional avg pool": lambda tf, x: pooling_gradient(tf, tf.nn.fractional_avg_pool, x),
    "a NaN probability": lambda tf, x: tf.random.stateless_binomial(
        [2], [1, 2], x[5:7], [np.nan, 0.5], tf.float32
    ),
    "detections with no total limit": detections,
    "a long cycle": interleaved,
    "many parallel iterations": lambda tf, x: tf.map_fn(tf.square, x, parallel_iterations=2**21),
}


@pytest.mark.parametrize("name", VALID)
def test_what_tensorflow_accepts_is_not_refused(ctx, tf, name):
    x = np.arange(72, dtype=np.float32)
    function = tf.function(lambda x: VALID[name](tf, x), autograph=False)
    np.testing.assert_allclose(tt.from_tf(function)(x).numpy(), function(x))


@pytest.mark.parametrize("size", [2**31, 2**23])
def test_an_identity_matrix_is_refused_before_its_rows_are_numbered(ctx, size):
    with pytest.raises(ResourceExhaustedError, match=r"^Fill: .* already holds 0 B"):
        tt.eye(size).numpy()
    assert tt.eye(size, 0).numpy().shape == (size, 0)


def test_a_large_identity_matrix_that_fits_is_made(ctx):
    def make():
        return tt.eye(6000, 7000, k=2)  # It is more than half of the worker's memory.

    for each in (make, tt.function(make), tt.function(make, jit_compile=True)):
        matrix = each()
        assert (matrix.shape, float(matrix.sum()), float(matrix[5, 7])) == ((6000, 7000), 6000, 1)
        del matrix


def test_a_repeated_run_of_ops_does_not_slip_past_the_guard(ctx):
    x, good, bad = tt.ones(4), tt.asarray(np.int32([4])), tt.asarray(np.int32([0]))
    for length in [good] * 300 + [bad]:
        result = tt.abs(ops.RFFT(input=(x + 1) * 2 - 1, fft_length=length)) * 2 + 1
    with pytest.raises(InvalidArgumentError, match="fft_length must be at least 1"):
        result.numpy()


def test_a_refused_update_leaves_its_variable_alone(ctx):
    handle = variable([1.0, 2.0])
    ops.ResourceApplyGradientDescent(var=handle, alpha=np.float64(1), delta=np.ones(2))
    with pytest.raises(InvalidArgumentError, match="the variable is float32"):
        ctx.sync()
    assert ops.ReadVariableOp(resource=handle, dtype=tt.float32).tolist() == [1, 2]


def test_a_batch_of_any_size_may_stand_for_all_elements(ctx):
    element = {"output_types": [tt.int64], "output_shapes": [None]}
    numbers = ops.RangeDataset(start=0, stop=3, step=1, output_types=[tt.int64], output_shapes=[[]])
    batch = ops.BatchDatasetV2(
        input_dataset=numbers, batch_size=2**62, drop_remainder=False, **element
    )
    assert ops.DatasetToSingleElement(dataset=batch, **element)[0].tolist() == [0, 1, 2]


def test_every_condition_applies_to_some_op():
    """A misspelt name would make one do nothing."""
    from tensorflow.python.framework import op_def_registry

    from teletensor_server.engine.guards import table

    used, listed = set(), set()
    for name in allowed_ops():
        op = op_def_registry.get(name)
        inputs = [arg.name for arg in op.input_arg]
        facts = {
            *(attr.name for attr in op.attr),
            *inputs,
            *(f"shape_of_{each}" for each in inputs),
        }
        for each in table.conditions_in_graphs(name):
            listed.add(each)
            found = [facts & set(fact.split("|")) for fact in each.facts]
            if all(found) or each.kind.name == "SHAPES":
                used.add(each)
    assert [each.facts for each in listed - used] == []
