"""Finds the kernel for a signature, whether the op is TensorFlow's or the worker's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, NotFoundError
from teletensor._wire.protocol import is_native
from teletensor_server.engine.kernels import Kernel, RefusedKernel, prepare
from teletensor_server.requests import file_ops, model_ops, part_ops, shared_ops
from teletensor_server.requests.array_ops import ArrayKernel
from teletensor_server.requests.request import BundleItemKernel, Request, RequestKernel
from teletensor_server.state.context import Context

_REQUESTS: dict[str, Callable[[Context, Request], Any]] = {
    **{
        f"Shared.{verb}": partial(shared_ops.share, method)
        for verb, method in shared_ops.METHODS.items()
    },
    "Folder.New": file_ops.new_folder,
    "Folder.Append": file_ops.append,
    "Folder.Read": file_ops.read_piece,
    "File.Open": file_ops.open_file,
    "File.Read": file_ops.read_tensors,
    "File.Save": file_ops.save,
    "File.ReadParts": part_ops.read_parts,
    "File.Verify": part_ops.verify,
    "File.Stage": part_ops.stage,
    "File.WriteParts": part_ops.write_parts,
    "File.Checksums": part_ops.sum_ranges,
    "File.Commit": part_ops.commit,
    "Model.Describe": model_ops.describe,
    "Model.Load": model_ops.load,
    "Model.Function": model_ops.define_function,
    "Model.Gradient": model_ops.gradient,
    "Model.Dataset": model_ops.define_dataset,
}


def kernel_for(context: Context, signature: pb.Signature) -> Kernel:
    """Makes the kernel for a signature. One that is refused raises when its op runs."""
    op, arity = signature.op, (signature.inputs, signature.outputs)
    if not is_native(op):
        return prepare(context.engine, context.resources, signature)
    if op.startswith("Array."):
        try:
            return ArrayKernel(context.engine, signature)
        except Error as error:
            return RefusedKernel(op, *arity, error)
    if op in ("Bundle.Tensor", "Bundle.Variable") and arity == (2, 1):
        return BundleItemKernel(signature)
    if op == "Model.Call" and signature.inputs:
        return model_ops.CallKernel(signature, context)
    if op in _REQUESTS and signature.inputs and signature.outputs == 2:
        return RequestKernel(signature, context.engine.host, partial(_REQUESTS[op], context))
    return RefusedKernel(op, *arity, NotFoundError("there is no such op of this arity"))
