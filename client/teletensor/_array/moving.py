"""Moves whole nests to a device."""

from typing import Any

import numpy as np

from teletensor._array.rules.conversion import converted
from teletensor._array.rules.layouts import keeping_order
from teletensor._core.convert import to_array
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.nest import flatten, keyed_leaves
from teletensor._core.placement import destination
from teletensor._core.scope import contexts, current_scope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, as_array, wrap
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidTypeError
from teletensor._wire.protocol import MAX_ARITY


def to_device(nest: Any, device: Device | str, /) -> Any:
    """Returns the nest with a tensor on `device` for each of its tensors and arrays.

    The arrays travel as one transfer, which is much quicker than `asarray` of each. Other leaves,
    such as Python's numbers, stay as they are, and so does a tensor that is there already. An array
    that is in the nest twice becomes one tensor, and a variable elsewhere gives its value.
    """
    found, structure = flatten(nest)
    # By identity, so that a leaf that is there twice, as tied weights are, moves once.
    movable = {id(leaf): leaf for leaf in found if _is_array(leaf)}
    context = next((x.device._context for x in movable.values() if isinstance(x, Tensor)), None)
    target = destination(device, context)
    uploads, downloads, foreign, moved = {}, {}, {}, {}
    is_followed = current_handler().lowering.differentiable  # Then each copy must be an op.
    for key, leaf in movable.items():
        if not isinstance(leaf, Tensor):
            uploads[key] = leaf
        elif leaf.device._context is not target._context:
            foreign[key] = leaf
        elif is_followed or leaf.device._runs_ops == target._runs_ops or target._is_custom:
            moved[key] = converted("to_device", leaf, None, target)
        elif target._runs_ops:
            uploads[key] = leaf
        else:
            downloads[key] = leaf
    moved.update(zip(uploads, _upload([*uploads.values()], nest, target), strict=True))
    moved.update(zip(downloads, _download([*downloads.values()], target), strict=True))
    moved.update(zip(foreign, _hand_over([*foreign.values()], target), strict=True))
    return structure.fill(moved.get(id(leaf), leaf) for leaf in found)


def _is_array(leaf: Any) -> bool:
    """Whether a leaf is a tensor, an array of any library, or a NumPy scalar that is not text."""
    if isinstance(leaf, np.generic):
        return not isinstance(leaf, str | bytes)
    return isinstance(leaf, Tensor) or hasattr(type(leaf), "__dlpack__")


def _upload(leaves: list[Any], nest: Any, target: Device) -> list[Tensor]:
    """Puts leaves of `nest` that are in the client's memory on `target`."""
    arrays = [_array_of(leaf, nest, target) for leaf in leaves]
    handles, made = target._as_target()._put_all(current_scope().executor, arrays), []
    for leaf, (array, _), handle in zip(leaves, arrays, handles, strict=True):
        like = leaf if isinstance(leaf, Tensor) else array
        made.append(as_array(keeping_order(wrap(handle), like)))
    return made


def _array_of(leaf: Any, nest: Any, target: Device) -> tuple[Array, DType]:
    """Returns the data of an array, or of a tensor that is in the client's own memory."""
    if isinstance(leaf, Tensor):
        assert leaf._handle.value is not None
        return leaf._handle.value, leaf.dtype
    try:
        return to_array(leaf, None, target._context.default_float)
    except InvalidTypeError as error:
        keys = next(keys for keys, each in keyed_leaves(nest) if each is leaf)
        where = "".join(f"[{key!r}]" for key in keys)
        raise InvalidTypeError(f"to_device: nest{where}: {error}") from None


def _hand_over(tensors: list[Tensor], target: Device) -> list[Tensor]:
    """Brings tensors of other contexts to `target`."""
    handles = [each._handle.current() for each in tensors]
    made = contexts.hand_over(handles, target) if handles else []
    return [*map(keeping_order, map(wrap, made), tensors)]


def _download(tensors: list[Tensor], host: Device) -> list[Tensor]:
    """Copies tensors to the client's own device, many with one op."""
    made: list[Tensor] = []
    for start in range(0, len(tensors), MAX_ARITY):
        group = tensors[start : start + MAX_ARITY]
        handles = [each._handle for each in group]
        types = tuple(each.dtype for each in handles)
        signature = Signature("IdentityN", {"T": types}, len(types), types, copies=True)
        copies = dispatch(signature, handles, [each.shape for each in handles], host)
        made += map(keeping_order, map(wrap, copies), group)
    return made
