"""Matches a call's arguments to one of the traces that a SavedModel has of a function.

The worker describes each trace's inputs and results as nests in JSON. A leaf is either `{"tensor":
[number, dtype code, dims]}` or a fixed `{"value": ...}`.
"""

import base64
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._array.rules.shapes import incompatible
from teletensor._core.convert import fits, to_array
from teletensor._core.handle import Handle, Shape, literal
from teletensor._core.nest_json import decode_nest
from teletensor._core.opdefs import suggestion
from teletensor._core.tensor import Tensor
from teletensor._interop.calls import RemoteFunction
from teletensor._wire import codec, dtypes
from teletensor._wire.errors import Error, InvalidArgumentError, InvalidTypeError


def spec_of(code: int, dims: list[int | None] | None) -> tuple[dtypes.DType, Shape]:
    """Converts a worker's description of a tensor to a dtype and a shape."""
    return dtypes.from_code(code), None if dims is None else tuple(dims)


def spec_text(code: int, dims: list[int | None] | None) -> str:
    """Writes a worker's description of a tensor for people, such as `float32 (None, 3)`."""
    if not dtypes.is_known(code):
        return "sparse or ragged"
    dtype, shape = spec_of(code, dims)
    return f"{dtype} {'of any shape' if shape is None else shape}"


class _TensorLeaf(NamedTuple):
    """A tensor in a nest that a worker has described."""

    number: int  # Its position among the trace's inputs, or among its outputs.
    code: int
    dims: list[int | None] | None


def _build(form: Any, tensor: Callable[[_TensorLeaf], Any]) -> Any:
    """Builds the nest that a worker has described, with what `tensor` makes of each tensor."""

    def leaf(about: Any) -> Any:
        return tensor(_TensorLeaf(*about["tensor"])) if "tensor" in about else about["value"]

    return decode_nest(form, leaf)


def _default_leaf(about: Any) -> Any:
    """Reads a leaf of a parameter's default: a plain value, or a tensor's elements as an array."""
    if "tensor" not in about:
        return about["value"]
    data, (_, code, dims) = base64.b64decode(about["data"]), about["tensor"]
    return codec.decode(data, dtypes.from_code(code), tuple(dims))


class _Unquoted(str):
    """A string that shows without quotes inside a container's `repr`."""

    __repr__ = str.__str__


def _show(part: Any) -> str:
    """Writes a described nest for people, with each tensor's dtype and shape."""
    return repr(_build(part, lambda leaf: _Unquoted(spec_text(leaf.code, leaf.dims))))


class ModelFunction:
    """One of a model's functions or signatures. Its results stay on the worker."""

    def __init__(self, name: str, about: Any, traces: Sequence[RemoteFunction]) -> None:
        self._name = name
        self._parameters: list[str] = about["parameters"]
        self._defaults = {}
        for key, part in about["defaults"].items():
            with contextlib.suppress(KeyError):  # An older worker gives no tensor's data.
                self._defaults[key] = decode_nest(part, _default_leaf)
        self._traces = list(zip(about["traces"], traces, strict=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        extra = (f"argument {n + 1}" for n in range(len(self._parameters), len(args)))
        given = dict(zip([*self._parameters, *extra], args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise InvalidTypeError(f"{self._name}: the input {min(twice)!r} is given twice")
        given |= kwargs
        problem: Error = InvalidArgumentError("it was saved with no trace")
        for exact in (True, False):  # An array's own dtype is the best guide to the trace.
            for trace, function in self._traces:
                try:
                    values = self._bind(trace["inputs"], given, exact)
                except Error as error:
                    problem = error.with_traceback(None)
                    continue
                outputs = function(values)
                return _build(trace["results"], lambda leaf: outputs[leaf.number])  # noqa: B023
        if len(self._traces) > 1:
            raise InvalidArgumentError(
                f"{self._name}: the inputs fit none of its traces ({problem}). "
                f"It takes {self._forms()}"
            )
        raise type(problem)(f"{self._name}: {problem}. It takes {self._forms()}")

    def _bind(self, inputs: dict[str, Any], given: dict[str, Any], exact: bool) -> list[Handle]:
        """Returns a trace's input tensors in order, or raises if the arguments do not fit it."""
        for key in given:
            if key not in inputs:
                raise InvalidTypeError(
                    f"it has no input {key!r}{suggestion(key, inputs).rstrip('?')}"
                )
        values: dict[int, Handle] = {}
        for key, part in inputs.items():
            if key not in given and key not in self._defaults:
                raise InvalidTypeError(f"the input {key!r} is missing")
            _match(key, part, given[key] if key in given else self._defaults[key], values, exact)
        return [values[number] for number in range(len(values))]

    def _forms(self) -> str:
        """Writes the arguments that each trace takes, for messages."""
        return " or ".join(
            "(" + ", ".join(f"{key}: {_show(part)}" for key, part in trace["inputs"].items()) + ")"
            for trace, _ in self._traces
        )

    def __repr__(self) -> str:
        results = "?"
        if self._traces:
            first, _ = self._traces[0]
            results = _show(first["results"])
        return f"<{self._name}{self._forms()} -> {results}>"


def _match(name: str, part: Any, value: Any, values: dict[int, Handle], exact: bool) -> None:
    """Checks an argument against its described `part`, and adds its tensors to `values`."""
    match part:
        case {"tensor": [number, code, dims]}:
            values[number] = input_handle(name, value, *spec_of(code, dims), exact=exact)
        case {"dict": items}:
            keys = [key for key, _ in items]
            if not isinstance(value, Mapping) or set(value) != set(keys):
                got = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise InvalidArgumentError(f"the input {name!r} needs the keys {keys}, not {got}")
            for key, item in items:
                _match(f"{name}/{key}", item, value[key], values, exact)
        case {"list": items} | {"tuple": items}:
            if not isinstance(value, list | tuple) or len(value) != len(items):
                raise InvalidArgumentError(f"the input {name!r} is a list of {len(items)}")
            for index, item in enumerate(items):
                _match(f"{name}/{index}", item, value[index], values, exact)
        case {"value": wanted}:
            if isinstance(value, Tensor | np.ndarray) or value != wanted:
                raise InvalidArgumentError(f"the input {name!r} was fixed as {wanted!r}")


def input_handle(
    name: str, value: Any, dtype: dtypes.DType, shape: Shape, *, exact: bool = False
) -> Handle:
    """Converts an argument for an input of `dtype` and `shape`, or raises if it does not fit.

    A tensor must have that dtype. The program's data is converted if it is of that kind, unless
    `exact` is set.
    """
    if isinstance(value, Tensor):
        handle, given = value._handle, value.dtype
    else:
        try:
            array, given = to_array(value, None, dtypes.float32)
        except Error as error:
            raise type(error)(f"the input {name!r}: {error}") from None
        if given is dtype or (not exact and (fits(given._kind, dtype) or not array.size)):
            array, given = to_array(value, dtype, dtypes.float32)
        handle = literal(array, given)
    if given is not dtype:
        raise InvalidTypeError(f"the input {name!r} has dtype {given}, and needs {dtype}")
    if incompatible(handle.shape, shape):
        raise InvalidArgumentError(
            f"the input {name!r} has shape {handle.shape}, and needs {shape}"
        )
    return handle
