"""The ops that a worker offers: those of `tf.raw_ops`, under its keywords."""

import hashlib
import inspect
import keyword
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import split_kind
from teletensor._wire.errors import InvalidArgumentError
from teletensor_server.engine import private

# The field of an AttrValue that holds each kind of attr. Any other kind's field has its own name.
SCALAR_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


class Catalog:
    """Lists the worker's ops, after loading the operator's `libraries` of custom ones.

    `registered` has the OpDef of every op that TensorFlow knows, and `definitions` has those that
    clients are offered. `serialized` describes the latter to a client, which caches it by `hash`.
    """

    def __init__(self, libraries: Sequence[Path]) -> None:
        self.registered = built_in = {op.name: op for op in private.op_definitions()}
        for library in libraries:
            try:
                tf.load_library(str(library.resolve()))
            except tf.errors.OpError as error:
                raise InvalidArgumentError(
                    f"--op-library: cannot load {library}: {error.message}. It must be built "
                    f"for TensorFlow {tf.__version__}"
                ) from None
            self.registered = {op.name: op for op in private.op_definitions()}
        self.custom = self.registered.keys() - built_in.keys()
        offered = set(dir(tf.raw_ops)) | self.custom
        self.definitions = {name: op for name, op in self.registered.items() if name in offered}
        ops = [_describe(op) for _, op in sorted(self.definitions.items())]
        self.serialized = pb.Catalog(ops=ops).SerializeToString(deterministic=True)
        self.hash = hashlib.sha256(self.serialized).hexdigest()


def _describe(op: Any) -> pb.OpDef:
    """Converts TensorFlow's OpDef to ours, with the keywords that `tf.raw_ops` uses."""
    if hasattr(tf.raw_ops, op.name):
        function = inspect.unwrap(getattr(tf.raw_ops, op.name))
        code, summary = function.__code__, function.__doc__ or ""
        parameters = code.co_varnames[: code.co_argcount]
    else:
        names = (each.name for each in (*op.input_arg, *op.attr))
        parameters = (*(name + "_" if keyword.iskeyword(name) else name for name in names), "name")
        summary = op.summary or "An op from the worker's --op-library."
    # A few inputs and attrs have other names in Python. Inputs come first, and keep their order.
    keywords = parameters[: len(op.input_arg)]
    attr_names = {attr.name for attr in op.attr}
    renamed = [name for name in parameters[len(keywords) : -1] if name not in attr_names]
    inferred = {
        name
        for arg in op.input_arg
        for name in (arg.type_attr, arg.type_list_attr, arg.number_attr)
    }
    described = pb.OpDef(
        name=op.name,
        inputs=map(_describe_arg, op.input_arg, keywords),
        outputs=[_describe_arg(arg, arg.name) for arg in op.output_arg],
        summary=" ".join(summary.partition("\n\n")[0].split()),
    )
    for attr in op.attr:
        entry = described.attrs.add(name=attr.name, kind=attr.type)
        if attr.name not in inferred and attr.name not in parameters:
            entry.keyword = attr.name + "_" if keyword.iskeyword(attr.name) else renamed.pop(0)
        kind, is_list = split_kind(attr.type)
        if attr.HasField("default_value"):
            entry.default.CopyFrom(convert_attr(attr.default_value, kind, is_list))
        if attr.HasField("allowed_values"):
            entry.allowed.CopyFrom(convert_attr(attr.allowed_values, kind, is_list=True))
        if attr.has_minimum:
            entry.minimum = attr.minimum
    return described


def _describe_arg(arg: Any, name: str) -> pb.ArgDef:
    return pb.ArgDef(
        name=name,
        type=arg.type,
        type_attr=arg.type_attr,
        type_list_attr=arg.type_list_attr,
        number_attr=arg.number_attr,
        is_ref=arg.is_ref,
    )


def convert_attr(value: Any, kind: str, is_list: bool) -> pb.Attr:
    """Converts TensorFlow's AttrValue to our `Attr`, which is left without a name."""
    field = SCALAR_FIELDS.get(kind, kind)
    elements = getattr(value.list, field) if is_list else [getattr(value, field)]
    attr = pb.Attr()
    if kind in SCALAR_FIELDS:
        getattr(attr, kind + "s").extend(elements)
    elif kind == "type":
        attr.types.extend(filter(dtypes.is_known, elements))
    elif kind == "shape":
        for shape in elements:
            attr.shapes.add(unknown_rank=shape.unknown_rank, dims=[dim.size for dim in shape.dim])
    elif kind == "tensor":
        for tensor in elements:
            attr.tensors.add(proto=tensor.SerializeToString())
    return attr
