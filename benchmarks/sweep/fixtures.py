"""The resources, variants, functions and encoded bytes that some ops need as inputs."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

import teletensor as tt
from benchmarks.sweep.calls import function_of
from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import FunctionAttr, ShapeAttr, encode_attr

Maker = Callable[[], Any]
ops = tt.raw_ops

ELEMENT: dict[str, Any] = {"output_types": [tt.int64], "output_shapes": [[]]}
# A tf.train.Example whose feature "a" is the int64 list [1].
EXAMPLE = b"\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x01"
# A picture of one black pixel.
BITMAP = b"BM" + struct.pack("<3I3i2H", 58, 0, 54, 40, 1, 1, 1, 24) + bytes(28)


def of(*shape: int) -> Any:
    """Numbers that suit most ops. A square matrix of them is positive definite."""
    if len(shape) >= 2 and shape[-1] == shape[-2]:
        return np.ones(shape) + np.eye(shape[-1])
    return 1 + np.arange(math.prod(shape)).reshape(shape) % 2 / 2


def variable(value: Any = None, dtype: Any = tt.float32) -> Maker:
    def make() -> Any:
        tensor = tt.asarray(of(2, 2) if value is None else value, dtype=dtype)
        handle = ops.VarHandleOp(dtype=dtype, shape=None)
        ops.AssignVariableOp(resource=handle, value=tensor)
        return handle

    return make


def unset_variable() -> Any:
    return ops.VarHandleOp(dtype=tt.float32, shape=[2, 2])


def queue() -> Any:
    """It holds two items and is roomy, so that no op on it waits."""
    handle = ops.FIFOQueueV2(component_types=[tt.float32], shapes=[[2]])
    ops.QueueEnqueueManyV2(handle=handle, components=[np.float32(of(2, 2))])
    return handle


def closed_queue() -> Any:
    ops.QueueCloseV2(handle=(handle := queue()))
    return handle


def table() -> Any:
    return ops.AnonymousMutableHashTable(key_dtype=tt.int64, value_dtype=tt.float32)


def fixed_table() -> Any:
    return ops.AnonymousHashTable(key_dtype=tt.int64, value_dtype=tt.float32)


def stack() -> Any:
    handle = ops.StackV2(max_size=4, elem_type=tt.float32)
    ops.StackPushV2(handle=handle, elem=1.0)
    return handle


def accumulator() -> Any:
    handle = ops.ResourceConditionalAccumulator(dtype=tt.float32, shape=[2, 2])
    ops.ResourceAccumulatorApplyGradient(handle=handle, local_step=0, gradient=np.float32(of(2, 2)))
    return handle


def empty_tensor_array() -> Any:
    return ops.TensorArrayV3(size=2, dtype=tt.float32, dynamic_size=True).handle


def tensor_array() -> Any:
    handle = empty_tensor_array()
    ops.TensorArrayScatterV3(handle=handle, indices=[0, 1], value=np.float32(of(2, 2)), flow_in=0.0)
    return handle


def tensor_list() -> Any:
    return ops.TensorListFromTensor(tensor=np.float32(of(2, 2)), element_shape=[2])


def unset_tensor_list() -> Any:
    return ops.TensorListReserve(element_shape=-1, num_elements=2, element_dtype=tt.float32)


def tensor_map() -> Any:
    return ops.TensorMapInsert(input_handle=ops.EmptyTensorMap(), key=1.0, value=1.0)


def sparse_matrix() -> Any:
    indices = np.array([[0, 0], [1, 1]])
    return ops.DenseToCSRSparseMatrix(dense_input=np.float32(of(2, 2)), indices=indices)


def ragged() -> Any:
    return ops.RaggedTensorToVariant(
        rt_nested_splits=[np.array([0, 1, 2])], rt_dense_values=[1.0, 2.0], batched_input=True
    )


def serialized_sparse() -> Any:
    rows = np.array([[0, 0], [1, 1]])
    return ops.SerializeManySparse(sparse_indices=rows, sparse_values=[1.0, 2], sparse_shape=[2, 2])


def dataset() -> Any:
    return ops.RangeDataset(start=0, stop=4, step=1, **ELEMENT)


def dataset_of(*components: Any) -> Maker:
    shapes = [each.shape[1:] for each in components]
    return lambda: ops.TensorSliceDataset(components=components, output_shapes=shapes)


def iterator() -> Any:
    handle = ops.AnonymousIteratorV3(**ELEMENT)
    ops.MakeIterator(dataset=dataset(), iterator=handle)
    return handle


def multi_device_iterator() -> Any:
    return ops.AnonymousMultiDeviceIteratorV3(devices=["/device:CPU:0"], **ELEMENT)


def image(encode: str) -> Maker:
    return lambda: getattr(ops, encode)(image=np.ones((4, 4, 3), np.uint8))


def written(maker: Maker) -> Maker:
    """The name of a file that holds what `maker` gives."""

    def make() -> Any:
        ops.WriteFile(filename="text", contents=maker())
        return tt.asarray(b"text")

    return make


def checkpoint() -> Any:
    ops.SaveV2(
        prefix="saved", tensor_names=["a"], shape_and_slices=[""], tensors=[np.float32(of(2, 2))]
    )
    return tt.asarray(b"saved")


def old_checkpoint() -> Any:
    ops.Save(filename="old", tensor_names=["a"], data=[np.float32(of(2, 2))])
    return tt.asarray(b"old")


def _arguments(count: int) -> list[pb.Node]:
    return [graphs.placeholder_node(dtypes.int64, None)] * count


def picking(count: int, *results: int) -> FunctionAttr:
    """A function of `count` int64 arguments, which returns some of them."""
    return function_of(pb.Graph(nodes=_arguments(count), results=results))


def giving(value: Any, count: int = 1) -> FunctionAttr:
    array = np.asarray(value)
    constant = graphs.constant_node(array, dtypes.as_dtype(array.dtype))
    return function_of(pb.Graph(nodes=[*_arguments(count), constant], results=[count]))


def giving_dataset() -> FunctionAttr:
    attrs = [encode_attr("Toutput_types", (dtypes.int64,))]
    attrs += [encode_attr("output_shapes", (ShapeAttr(()),))]
    outputs = [graphs.tensor_type(dtypes.variant, ())]
    return function_of(graphs.one_op(_arguments(1), "TensorDataset", attrs, outputs))
