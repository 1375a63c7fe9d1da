"""Turns the inputs of a raw op into handles. Python values take their dtype from the op."""

from typing import Any

import numpy as np

from teletensor._core.attr_values import allowed_values
from teletensor._core.convert import (
    KIND_ORDER,
    default_dtype,
    fits,
    leaf_types,
    python_kind,
    to_array,
)
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, literal
from teletensor._core.opdefs import OpDef, bind, is_list
from teletensor._core.scope import default_context
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error, InvalidTypeError


def read_inputs(op: OpDef, values: list[Any]) -> list[list[Handle]]:
    """The handles for each input of `op`: one, or several for an input that is a list."""
    groups = []
    for arg, value in zip(op.inputs, values, strict=True):
        if is_list(arg) and not isinstance(value, list | tuple):
            raise InvalidTypeError(
                f"{op.name}: {arg.name} must be a list of tensors, not {type(value).__name__}"
            )
        items = value if is_list(arg) else (value,)
        groups.append([item._handle if isinstance(item, Tensor) else item for item in items])
    if not all(isinstance(item, Handle) for group in groups for item in group):
        converter = _Converter(op, groups)
        for arg, group in zip(op.inputs, groups, strict=True):
            try:
                group[:] = [converter.convert(arg, item) for item in group]
            except Error as error:
                error.args = (f"{op.name}: {arg.name}: {error}",)
                raise
    return groups


class _Converter:
    """Makes handles of the Python and NumPy values among one op's inputs."""

    def __init__(self, op: OpDef, groups: list[list[Any]]) -> None:
        self._op = op
        self._peers: dict[str, list[Any]] = {}  # The inputs that share each type attr.
        for arg, group in zip(op.inputs, groups, strict=True):
            self._peers.setdefault(arg.type_attr, []).extend(group)
        devices = (item.device for group in groups for item in group if isinstance(item, Handle))
        device = next(filter(None, devices), None)
        self._context = device._context if device else default_context()

    def convert(self, arg: pb.ArgDef, item: Any) -> Handle:
        if isinstance(item, Handle):
            return item
        if arg.type_list_attr:
            return self._literal(item, None)
        fixed = not arg.type_attr
        dtype = dtypes.from_code(arg.type) if fixed else self._infer(arg.type_attr)
        if isinstance(item, np.ndarray):  # It keeps its dtype, unless only the width is off.
            narrow = fixed and item.dtype.kind in "iu" and dtype._kind in ("int", "uint")
            return self._literal(item.tolist() if narrow else item, dtype if narrow else None)
        return self._literal(item, dtype)

    def _literal(self, item: Any, dtype: DType | None) -> Handle:
        types = leaf_types(item)
        if any(issubclass(each, Tensor) for each in types):
            return self._pack(item, dtype or _first_dtype(item))
        default_float = self._context.default_float
        if dtype is not None and types:
            kind = python_kind(types) or to_array(item, None, default_float)[1]._kind
            if not fits(kind, dtype):
                raise InvalidTypeError(f"expected {dtype}, but got {kind} data: {item!r:.60}")
        return literal(*to_array(item, dtype, default_float))

    def _pack(self, item: Any, dtype: DType | None) -> Handle:
        """Stacks a list with tensors in it, such as a shape `[n, 3]`, on the worker."""
        if isinstance(item, Tensor):
            return item._handle
        if not isinstance(item, list | tuple):
            return self._literal(item, dtype)
        parts = [self._pack(each, dtype) for each in item]
        codes = tuple(part.dtype._code for part in parts)
        return dispatch(bind(self._context.catalog["Pack"], (codes,), ()), parts, (None,))[0]

    def _infer(self, attr: str) -> DType:
        """The dtype of a tensor or array that shares `attr`, or else one that the values fit."""
        peers = self._peers[attr]
        if dtype := _first_dtype(peers):
            return dtype
        default_float = self._context.default_float
        types = leaf_types(peers)
        kind = python_kind(types)
        if kind is None:
            typed = next(each for each in peers if python_kind(leaf_types(each)) is None)
            return to_array(typed, None, default_float)[1]
        allowed: Any = allowed_values(self._op.attrs[attr])
        preferred = self._op.default(attr)
        natural = default_dtype(kind, default_float)
        if preferred and (not types or KIND_ORDER.get(preferred._kind) == KIND_ORDER.get(kind)):
            natural = default_float if kind == "float" and types else preferred
        usable = [
            each
            for each in (natural, dtypes.int32, default_float, *allowed)
            if (not allowed or each in allowed) and (not types or fits(kind, each))
        ]
        return usable[0] if usable else natural


def _first_dtype(item: Any) -> DType | None:
    """The dtype of the first tensor in nested lists, if there is one."""
    if isinstance(item, Handle | Tensor):
        return item.dtype
    if isinstance(item, list | tuple):
        return next(filter(None, map(_first_dtype, item)), None)
    return None
