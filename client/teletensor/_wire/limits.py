"""Checks of the protocol's limits. A client makes them early, and a worker makes them again."""

from collections.abc import Iterable

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import (
    MAX_ARITY,
    MAX_ATTR_BYTES,
    MAX_FUNCTION_DEPTH,
    MAX_FUNCTION_OPS,
)


def check_signature(signature: pb.Signature) -> None:
    """Raises if an op has too many inputs or outputs, or its attrs or functions are too large."""
    op = signature.op
    if max(signature.inputs, signature.outputs) > MAX_ARITY:
        raise InvalidArgumentError(f"{op}: an op may have {MAX_ARITY} inputs or outputs at most")
    if (size := signature.ByteSize()) > MAX_ATTR_BYTES:
        raise InvalidArgumentError(
            f"{op}: its attrs take {size} bytes, over the limit of {MAX_ATTR_BYTES}; "
            "send large values with asarray"
        )
    if (count := _count_ops(op, signature.attrs, 1)) > MAX_FUNCTION_OPS:
        raise InvalidArgumentError(
            f"{op}: its function has {count} ops, over the limit of {MAX_FUNCTION_OPS}"
        )


def _count_ops(op: str, attrs: Iterable[pb.Attr], depth: int) -> int:
    """Counts the ops of the functions in `attrs`, and raises if they are nested too deep."""
    count = 0
    for attr in attrs:
        for graph in attr.funcs:
            if depth > MAX_FUNCTION_DEPTH:
                raise InvalidArgumentError(
                    f"{op}: functions are nested deeper than the limit of {MAX_FUNCTION_DEPTH}"
                )
            count += sum(1 + _count_ops(op, node.attrs, depth + 1) for node in graph.nodes)
    return count
