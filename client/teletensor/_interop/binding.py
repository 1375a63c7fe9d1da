"""Matching a call's arguments to one of the traces that a SavedModel has of a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from teletensor._array.rules.shapes import incompatible
from teletensor._core.convert import fits, to_array
from teletensor._core.handle import Handle, Shape, literal
from teletensor._core.nest_json import decode_nest
from teletensor._core.opdefs import suggestion
from teletensor._core.tensor import Tensor
from teletensor._interop.calls import RemoteFunction
from teletensor._wire import dtypes
from teletensor._wire.errors import Error, InvalidArgumentError, InvalidTypeError


def spec_of(code: int, dims: list[int | None] | None) -> tuple[dtypes.DType, Shape]:
    return dtypes.from_code(code), None if dims is None else tuple(dims)


def spec_text(code: int, dims: list[int | None] | None) -> str:
    if not dtypes.is_known(code):
        return "sparse or ragged"
    dtype, shape = spec_of(code, dims)
    return f"{dtype} {'of any shape' if shape is None else shape}"


def _build(form: Any, tensor: Callable[[list[Any]], Any]) -> Any:
    """The nest that a worker has described, whose leaves are tensors and fixed values."""
    return decode_nest(form, lambda x: tensor(x["tensor"]) if "tensor" in x else x["value"])


class _Unquoted(str):
    __repr__ = str.__str__


def _show(part: Any) -> str:
    return repr(_build(part, lambda about: _Unquoted(spec_text(*about[1:]))))


class ModelFunction:
    """One of a model's functions or signatures. Its results stay on the worker."""

    def __init__(self, name: str, about: Any, traces: Sequence[RemoteFunction]) -> None:
        self._name = name
        self._parameters: list[str] = about["parameters"]
        self._defaults = {key: _build(part, repr) for key, part in about["defaults"].items()}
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
                return _build(trace["results"], lambda about: outputs[about[0]])  # noqa: B023
        if len(self._traces) > 1:
            raise InvalidArgumentError(
                f"{self._name}: the inputs fit none of its traces ({problem}). "
                f"It takes {self._forms()}"
            )
        raise type(problem)(f"{self._name}: {problem}. It takes {self._forms()}")

    def _bind(self, inputs: dict[str, Any], given: dict[str, Any], exact: bool) -> list[Handle]:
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
        return " or ".join(
            "(" + ", ".join(f"{key}: {_show(part)}" for key, part in trace["inputs"].items()) + ")"
            for trace, _ in self._traces
        )

    def __repr__(self) -> str:
        results = _show(self._traces[0][0]["results"]) if self._traces else "?"
        return f"<{self._name}{self._forms()} -> {results}>"


def _match(name: str, part: Any, value: Any, values: dict[int, Handle], exact: bool) -> None:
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
    """The program's data takes the input's dtype if it is of that kind. A tensor must have it."""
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
