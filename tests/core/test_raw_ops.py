import inspect

import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves, map_leaves
from tests.core.raw_op_cases import CASES, GRAPH_CASES, Attr
from tests.support.ops import read, variable

ops = tt.raw_ops
pytestmark = pytest.mark.usefixtures("ctx")


def test_the_table_is_wide():
    assert len({op for op, _ in CASES}) >= 150


@pytest.mark.parametrize(("op", "arguments"), CASES + GRAPH_CASES, ids=lambda c: str(c)[:24])
def test_results_are_tensorflows(tf, op, arguments):
    def given(to_tensor, to_attr):
        def convert(leaf):
            if isinstance(leaf, Attr):
                return to_attr(leaf.value)
            return to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        return map_leaves(convert, arguments)

    def reference():
        return getattr(tf.raw_ops, op)(**given(tf.constant, tf.make_tensor_proto))

    expected = tf.function(reference, autograph=False)() if op in dict(GRAPH_CASES) else reference()
    # Inputs as tensors and as arrays; tensor attrs as arrays and as TensorFlow's messages.
    for style in (given(tt.asarray, np.asarray), given(np.asarray, tf.make_tensor_proto)):
        actual = getattr(ops, op)(**style)
        assert map_leaves(bool, map_leaves(lambda _: 1, actual)) == map_leaves(
            lambda _: 1, expected
        )
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
            if theirs is not None:
                assert (ours.dtype.name, ours.shape) == (theirs.dtype.name, tuple(theirs.shape))
                if op in ("Qr", "Svd"):  # LAPACK may choose other signs than Eigen.
                    np.testing.assert_allclose(abs(ours.numpy()), abs(theirs.numpy()), atol=1e-5)
                elif ours.dtype in (tt.float32, tt.float64):  # NumPy's kernels round differently.
                    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 2e-6)
                else:
                    np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_every_op_has_tensorflows_keywords(tf):
    names = [name for name in dir(tf.raw_ops) if not name.startswith("_")]
    assert dir(ops) == names
    for name in names:
        ours = inspect.signature(getattr(ops, name)).parameters
        theirs = inspect.signature(getattr(tf.raw_ops, name)).parameters
        assert {key: each.default is each.empty for key, each in ours.items()} == {
            key: each.default is each.empty for key, each in theirs.items()
        }, name


def test_signatures_show_defaults():
    assert inspect.signature(ops.Conv2D).parameters["data_format"].default == "NHWC"
    assert "Multiply the matrix" in ops.MatMul.__doc__


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        (lambda x: ops.Matmul, AttributeError, "did you mean MatMul"),
        (lambda x: ops.MatMul(a=x, b=x, transpose=1), TypeError, "did you mean transpose_"),
        (lambda x: ops.MatMul(a=x), TypeError, "missing input 'b'"),
        (lambda x: ops.MatMul(x, x), TypeError, "only keyword"),
        (lambda x: ops.Cast(x=x), TypeError, "missing argument 'DstT'"),
        (lambda x: ops.Cast(x=x, DstT="flot"), TypeError, "DstT must be a type"),
        (lambda x: ops.Neg(x=x, T=tt.float32), TypeError, "inferred"),
        (lambda x: ops.AddV2(x=x, y=tt.asarray(1)), TypeError, "float32 and int64"),
        (lambda x: ops.AddV2(x=tt.asarray(1), y=1.5), TypeError, "y: expected int64"),
        (lambda x: ops.Sin(x=tt.asarray(1)), TypeError, "is int64, but must be one of"),
        (lambda x: ops.LogicalNot(x=x), TypeError, "x must be bool, not float32"),
        (lambda x: ops.AddN(inputs=x), TypeError, "must be a list"),
        (lambda x: ops.ConcatV2(values=[x], axis=0), ValueError, "at least 2"),
        (lambda x: ops.DynamicStitch(indices=[[0]], data=[x, x]), ValueError, "same length"),
        (lambda x: ops.Pack(values=[x], axis=1.5), TypeError, "axis must be an int"),
        (lambda x: ops.MatMul(a=x, b=x, transpose_a="no"), TypeError, "must be a bool"),
        (lambda x: ops.MirrorPad(input=x, paddings=[], mode="WRAP"), ValueError, "'REFLECT'"),
        (lambda x: ops.Neg(x=[[1], [1, 2]]), ValueError, "ragged"),
        (lambda x: ops.Neg(x=None), TypeError, "NoneType"),
        (lambda x: ops.Unpack(value=x, num=10**9), ValueError, "at most"),
        (lambda x: ops.VariableV2(shape=[], dtype=tt.int8), NotImplementedError, "reference"),
    ],
)
def test_mistakes_are_raised_at_the_call(ctx, call, builtin, message):
    x = tt.asarray([[1.0]])
    with pytest.raises(tt.errors.Error, match=message) as caught:
        call(x)
    assert isinstance(caught.value, builtin)
    assert ctx.stats().ops == 0


def test_a_list_with_tensors_is_packed_on_the_worker(ctx):
    x = tt.asarray(np.arange(6))
    result = ops.Reshape(tensor=x, shape=[ops.Size(input=x) // 3, 3])
    assert ctx.stats().round_trips == 0
    assert result.shape == (2, 3)


def test_a_tensor_attr_in_text_format():
    text = "dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: 7"
    assert ops.Const(value=text, dtype=tt.int32).numpy().tolist() == [7, 7]
    assert ops.Const(value=[7], dtype=tt.int32).numpy().dtype == np.int32


def test_variables():
    first, second = variable([1.0, 2.0]), variable([5.0, 5.0])
    before = read(first)
    ops.AssignAddVariableOp(resource=first, value=[10.0, 10.0])
    values = tt.fetch([before, read(first), read(second)])
    assert [each.tolist() for each in values] == [[1, 2], [11, 12], [5, 5]]
    assert "ResourceHandle" in repr(first)
    with pytest.raises(TypeError, match="resource tensor cannot be fetched"):
        first.numpy()


def test_shared_names_are_shared_within_a_context_only(cluster):
    def named():
        return ops.VarHandleOp(dtype=tt.float32, shape=[], shared_name="w")

    ops.AssignVariableOp(resource=named(), value=3.0)
    assert float(read(named())) == 3
    with tt.connect(cluster):
        assert not ops.VarIsInitializedOp(resource=named())


def test_unnamed_queues_are_distinct():
    first, second = (ops.FIFOQueueV2(component_types=[tt.int64]) for _ in range(2))
    ops.QueueEnqueueV2(handle=first, components=[1])
    assert [int(ops.QueueSizeV2(handle=queue)) for queue in (first, second)] == [1, 0]


def test_a_variant_works_and_crosses_workers(ctx):
    items = ops.EmptyTensorList(element_shape=[2], max_num_elements=-1, element_dtype=tt.float32)
    items = ops.TensorListPushBack(input_handle=items, tensor=[1.0, 2.0])
    assert items.dtype == tt.variant
    with tt.device(ctx.devices[1]):
        stacked = ops.TensorListStack(
            input_handle=items, element_shape=[2], element_dtype="float32"
        )
    assert stacked.numpy().tolist() == [[1, 2]]


def test_a_dataset_iterates():
    structure = {"output_types": [tt.int64], "output_shapes": [[]]}
    iterator = ops.AnonymousIteratorV3(**structure)
    ops.MakeIterator(
        dataset=ops.RangeDataset(start=3, stop=5, step=1, **structure), iterator=iterator
    )
    results = [ops.IteratorGetNext(iterator=iterator, **structure)[0] for _ in range(3)]
    assert [int(each) for each in results[:2]] == [3, 4]
    with pytest.raises(tt.errors.OutOfRangeError):
        results[2].numpy()


def test_an_inplace_op_leaves_its_input_alone():
    x = tt.asarray([[1.0], [2.0]]) * 1
    assert ops.InplaceUpdate(x=x, i=[0], v=[[9.0]]).numpy().tolist() == [[9], [2]]
    assert x.numpy().tolist() == [[1], [2]]


@pytest.mark.parametrize("shape", [(300, 400), (8, 9, 10, 11, 12), (2, 3, 20, 10, 9, 8), (2,) * 16])
def test_a_large_transpose_which_may_take_another_kernel(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    for each in (x, x > 0.5, x.astype(np.complex64)):
        np.testing.assert_array_equal(tt.asarray(each).transpose().numpy(), each.T)
    with pytest.raises(tt.errors.InvalidArgumentError, match="Transpose"):
        ops.Transpose(x=x, perm=[0] * len(shape)).numpy()
