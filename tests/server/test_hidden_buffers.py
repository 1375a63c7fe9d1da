"""A small result either lets go of the large buffer that it came from, or is charged for it."""

import numpy as np
import pytest

import teletensor as tt
from teletensor import raw_ops as ops
from teletensor.errors import ResourceExhaustedError
from tests.support.usage import MIB, Usage
from tests.support.workers import Daemon, eventually, status

BASE = 40 * MIB  # The C library gives a block of this size straight back to the system.
LIMIT, ROUNDS = 3 * BASE + MIB, 7

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:the context closed")]


@pytest.fixture(scope="module")
def address():
    with Daemon("--context-memory", str(LIMIT)) as daemon:
        yield daemon.address


def big(dtype=tt.float32):
    """Its rows have 64 bytes, so slices of them are aligned, and share its memory."""
    return tt.ones((BASE // 64, 64 // dtype.itemsize), dtype=dtype)


def rows(x, count):
    """Unlike `x[:count]`, it does not keep a handle to `x` in the client."""
    return ops.StridedSlice(input=x, begin=[0], end=[count], strides=[1])


def traced(function, **options):
    function = tt.function(function, **options)
    return lambda: function(big())


def assigned():
    variable = tt.Variable(tt.zeros((1, 16)))
    variable.assign(big()[:1])
    return variable


def assigned_in_a_function(argument, value):
    variable = tt.Variable(tt.zeros((1, 16)))
    tt.function(lambda x: [variable.assign(value(x)), None][1])(argument)
    return variable


def read_in_a_function():
    variable = tt.Variable(big())
    return tt.function(lambda: variable[:1])()


def queued():
    queue = ops.FIFOQueueV2(component_types=[tt.float32])
    ops.QueueEnqueueV2(handle=queue, components=[big()[:1]])
    return queue


def in_a_tensor_array():
    handle, flow = ops.TensorArrayV3(size=1, dtype=tt.float32)
    return handle, ops.TensorArrayWriteV3(handle=handle, index=0, value=big()[:1], flow_in=flow)


def dataset_element():
    shapes = {"output_shapes": [(16,)]}
    slices = ops.TensorSliceDataset(components=[big()], **shapes)
    kinds = {"output_types": [tt.float32], **shapes}
    first = ops.TakeDataset(input_dataset=slices, count=np.int64(1), **kinds)
    return ops.DatasetToSingleElement(dataset=first, **kinds)[0]


def unset_list():
    return ops.TensorListReserve(element_shape=-1, num_elements=1, element_dtype=tt.float32)


# Each makes a variant that holds `x`.
WRAPPERS = {
    "optional": lambda x: ops.OptionalFromValue(components=[x]),
    "pushed": lambda x: ops.TensorListPushBack(input_handle=unset_list(), tensor=x),
    "set item": lambda x: ops.TensorListSetItem(input_handle=unset_list(), index=0, item=x),
    "map": lambda x: ops.TensorMapInsert(input_handle=ops.EmptyTensorMap(), key=0, value=x),
    "one element": lambda x: ops.TensorDataset(components=[x], output_shapes=[(1, 16)]),
    "elements": lambda x: ops.TensorSliceDataset(components=[x], output_shapes=[(16,)]),
    "ragged": lambda x: ops.RaggedTensorToVariant(
        rt_nested_splits=[np.int64([0, 1])], rt_dense_values=x, batched_input=False
    ),
}


def wrapped():
    for name, wrap in WRAPPERS.items():
        yield name, lambda wrap=wrap: wrap(big()[:1])
        yield f"{name} in a function", traced(lambda x, wrap=wrap: wrap((x * 2)[:1]))
    yield "optional of an argument", lambda: tt.function(WRAPPERS["optional"])(big()[:1])
    yield "optional of a slice of one", traced(lambda x: WRAPPERS["optional"](x[:1]))


def looped(x):
    return tt.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, (x * 2)[:1]), (0, x[1:2]))[1]


LET_GO = {
    "traced slice": traced(lambda x: (x * 2)[:1]),
    "traced sum": traced(lambda x: (x * 2)[:1].sum(axis=0)),
    "traced op on a slice": traced(lambda x: (x * 2)[:1] + 1),
    "traced empty slice": traced(lambda x: x[:0]),
    "traced split": traced(lambda x: ops.Split(axis=0, value=-x, num_split=64)[0]),
    "traced branch": traced(lambda x: tt.cond(x[0, 0] > 0, lambda: (-x)[:1], lambda: x[:1])),
    "traced loop": traced(looped),
    "compiled": traced(lambda x: x[:1], jit_compile=True),
    "variable": assigned,
    "variable in a function": lambda: assigned_in_a_function(big(), lambda x: (x * 2)[:1]),
    "variable from an argument": lambda: assigned_in_a_function(big()[:1], lambda x: x),
    "slice of a variable": read_in_a_function,
    "queue": queued,
    "tensor array": in_a_tensor_array,
    "dataset": dataset_element,
    "strings": lambda: rows(ops.Fill(dims=[BASE // 24 // 8, 8], value="x"), 1),
    **dict(wrapped()),
}
CHARGED = {
    "slice": lambda: rows(big(), 1),
    "empty slice": lambda: rows(big(), 0),
    **{
        name: lambda name=name: getattr(big()[:1], name)(axis=0)
        for name in ("sum", "mean", "prod", "max", "min")
    },
    "all": lambda: big(tt.bool)[:1].all(axis=0),
    "a longer slice": lambda: ops.Sum(input=big()[:64][None], axis=0),
    "cast": lambda: ops.Cast(x=big()[:1], DstT=tt.float32),
    "transpose": lambda: ops.Transpose(x=big()[:1], perm=[1, 0]),
    "broadcast": lambda: ops.BroadcastTo(input=big()[:1], shape=[1, 16]),
    "tile": lambda: ops.Tile(input=big()[:1], multiples=[1, 1]),
    "pad": lambda: ops.Pad(input=big()[:1], paddings=[[0, 0], [0, 0]]),
    "stack": lambda: tt.stack([big()[0]]),
    "select": lambda: ops.Select(condition=False, x=tt.zeros((1, 16)), y=big()[:1]),
    "several": lambda: ops.IdentityN(input=[tt.ones(2), big()[:1]])[1],
    "merge": lambda: ops.Merge(inputs=[big()[:1]])[0],
    "sparse in order": lambda: ops.SparseReorder(
        input_indices=np.arange(16)[:, None], input_values=big()[0], input_shape=[16]
    )[1],
    "sparse with no empty row": lambda: ops.SparseFillEmptyRows(
        indices=np.arange(16)[:, None], values=big()[0], dense_shape=[16], default_value=0.0
    )[1],
    "ragged with no empty row": lambda: ops.RaggedFillEmptyRows(
        value_rowids=np.arange(16), values=big()[0], nrows=16, default_value=0.0
    )[1],
    "traced slice of an argument": traced(lambda x: x[:1]),
    "traced argument": lambda: tt.function(lambda x: x.sum(axis=0))(big()[:1]),
}


def hoard(address, make):
    """Keeps results until one is refused. Gives their number, and how much the engine grew."""
    usage, kept = Usage(address), []
    eventually(lambda: status(address)["live_tensors"] == 0)
    with tt.connect(address) as ctx:
        make(), ctx.sync()
        before = usage.memory
        try:
            for _ in range(ROUNDS):
                result = make()
                ctx.sync()
                kept.append(result)
        except ResourceExhaustedError:
            pass
        return len(kept), usage.memory - before


@pytest.mark.parametrize("name", LET_GO)
def test_a_small_result_lets_go_of_its_base(address, name):
    count, growth = hoard(address, LET_GO[name])
    assert count == ROUNDS
    assert growth < 2 * BASE


@pytest.mark.parametrize("name", CHARGED)
def test_or_else_it_is_charged_for_it(address, name):
    _, growth = hoard(address, CHARGED[name])
    assert growth < LIMIT + BASE


def test_small_results_of_eager_ops_let_go_of_their_intermediates(cluster):
    usage, kept = Usage(cluster[0]), []
    with tt.connect(cluster[:1]) as ctx:
        x = tt.ones((MIB // 16, 16))
        before = usage.memory
        for number in range(300):
            kept.append((((x * 2)[:1] + 1) * 3 - 4).sum(axis=0) / 5 + 1)
            if number % 3 == 2:
                ctx.sync()
        assert usage.memory - before < 100 * MIB  # Each holds 4 MiB otherwise.
        assert np.all(np.array(tt.fetch(kept)) == 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex128", "uint64", "bool", "float8_e4m3fn"])
def test_the_copy_has_the_same_elements(ctx, dtype):
    data = np.arange(256).reshape(4, 64).astype(tt.asarray(0.0).astype(dtype).numpy().dtype)
    function = tt.function(lambda x: ops.Reshape(tensor=tt.stack([x, x])[1:], shape=[4, 64]))
    result = function(tt.asarray(data)).numpy()
    assert (result.dtype, result.tobytes()) == (data.dtype, data.tobytes())
