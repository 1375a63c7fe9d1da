"""Converts what Keras passes around to tensors, and promotes their dtypes by Keras's rules."""

from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config
from keras.src.backend.common import KerasTensor, KerasVariable, result_type, standardize_dtype
from keras.src.backend.common.dtypes import promote_to_float_dtype

import teletensor as tt
from teletensor import Tensor

_NUMBERS = (bool, int, float)


def refuse_sparse(sparse: bool | None, ragged: bool | None = None) -> None:
    if sparse or ragged:
        kind = "sparse" if sparse else "ragged"
        raise ValueError(f"Unsupported value `{kind}=True`: the teletensor backend is dense only")


def convert_to_tensor(
    x: Any, dtype: Any = None, sparse: bool | None = None, ragged: bool | None = None
) -> Tensor:
    """Returns `x` as a tensor, which is `x` itself if it is one already. A variable is read."""
    refuse_sparse(sparse, ragged)
    name = None if dtype is None else standardize_dtype(dtype)
    if isinstance(x, KerasVariable):
        x = x.value
    if isinstance(x, tt.Variable):
        x = x.read_value()
    if isinstance(x, Tensor):
        return x if name is None or x.dtype.name == name else tt.astype(x, name)
    if isinstance(x, KerasTensor):
        raise ValueError(f"{x} is symbolic, and has no value to convert. Use it in a layer's call")
    if isinstance(x, np.ndarray):
        return tt.asarray(np.asanyarray(x, order="C"), name)  # Keras has no use for its strides.
    if hasattr(x, "dtype"):
        return tt.asarray(x.todense() if hasattr(x, "todense") else x, name)
    return _from_python(x, name)


def _from_python(x: Any, name: str | None) -> Tensor:
    """Converts numbers and nested lists. Python's own numbers have Keras's default dtypes."""
    if type(x) is float and "float" in (name := name or config.floatx()):
        return tt.full((), x, name)  # In a traced step this is a constant, and no further input.
    leaves = tree.flatten(x)
    if any(isinstance(each, Tensor | KerasVariable) for each in leaves):
        dtype = name or common_dtype(*leaves)
        return tt.asarray(tree.map_structure(lambda each: convert_to_tensor(each, dtype), x))
    array = np.asarray(x)
    if name is None and array.dtype.kind in "ifc" and not any(hasattr(n, "dtype") for n in leaves):
        is_small = array.dtype.kind == "i" and np.array_equal(array, array.astype("int32"))
        name = {"f": config.floatx(), "c": "complex64"}.get(array.dtype.kind)
        name = "int32" if is_small else name
    return tt.asarray(array, name)


def convert_to_numpy(x: Any) -> Any:
    if isinstance(x, KerasVariable):
        x = x.value
    if isinstance(x, list | tuple):
        x = tt.fetch(x)
    return x.numpy() if isinstance(x, Tensor) else np.array(x)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def cast(x: Any, dtype: Any) -> Tensor:
    return convert_to_tensor(x, standardize_dtype(dtype))


def shape(x: Any) -> tuple[Any, ...]:
    """Returns the sizes as ints. In a trace, one that depends on values is a tensor."""
    dims = tuple(x.shape if hasattr(x, "shape") else np.shape(x))
    if None not in dims:
        return dims
    actual = tt.raw_ops.Shape(input=x)
    return tuple(actual[axis] if size is None else size for axis, size in enumerate(dims))


def common_dtype(*values: Any) -> str:
    """Returns the dtype in which Keras combines tensors and Python numbers."""
    return str(result_type(*(getattr(each, "dtype", type(each)) for each in values)))


def promoted(*values: Any, to_float: bool = False) -> list[Any]:
    """Converts `values` to their common dtype. Beside a tensor, a Python number stays as it is."""
    given = [each if type(each) in _NUMBERS else convert_to_tensor(each) for each in values]
    kinds = {getattr(each, "dtype", None) for each in given}
    # Keras has no rules for strings or 8-bit floats, and one dtype needs none.
    dtype = given[0].dtype.name if len(kinds) == 1 and None not in kinds else common_dtype(*given)
    dtype = promote_to_float_dtype(dtype) if to_float else dtype
    has_tensor = kinds != {None}
    return [
        each if has_tensor and type(each) in _NUMBERS else convert_to_tensor(each, dtype)
        for each in given
    ]


def promoted_tensors(*values: Any, to_float: bool = False) -> list[Tensor]:
    """Does as `promoted`, and makes tensors of Python's numbers too."""
    given = promoted(*values, to_float=to_float)
    dtype = next(each.dtype for each in given if isinstance(each, Tensor))
    return [convert_to_tensor(each, dtype) for each in given]


def floats(x: Any) -> Tensor:
    """Converts `x` to a tensor, and integers and booleans to Keras's float for them."""
    x = convert_to_tensor(x)
    return cast(x, promote_to_float_dtype(x.dtype.name))


def widened(x: Tensor) -> Tensor:
    """Casts 16-bit floats to `float32`, for steps that they would round too coarsely."""
    return cast(x, "float32") if x.dtype.name in ("float16", "bfloat16") else x


def remote(value: Any) -> Any:
    """Converts a variable or an array to a tensor, and leaves other arguments as they are."""
    is_array = isinstance(value, KerasVariable | Tensor) or bool(getattr(value, "ndim", None))
    return convert_to_tensor(value) if is_array else value


def as_tensors(nest: Any) -> Any:
    """Converts each leaf of a nest that is not None."""
    return tree.map_structure(lambda x: None if x is None else convert_to_tensor(x), nest)
