"""TensorFlow's ops as functions, made from the worker's definitions."""

import collections
import contextlib
import inspect
from functools import cached_property, lru_cache
from typing import Any

from teletensor._core.attr_values import read_attr
from teletensor._core.convert import to_array
from teletensor._core.dispatch import dispatch
from teletensor._core.opdefs import Catalog, OpDef, bind, is_list, suggestion
from teletensor._core.raw_inputs import read_inputs
from teletensor._core.scope import contexts, default_context
from teletensor._core.signature import Signature
from teletensor._core.tensor import wrap
from teletensor._wire.attrs import FunctionAttr, ShapeAttr, TensorAttr
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import Error, InvalidTypeError, UnimplementedError
from teletensor._wire.protocol import is_native


class RawOp:
    """One of TensorFlow's ops as a function, with the keywords that `tf.raw_ops` takes."""

    def __init__(self, op: OpDef) -> None:
        self._op = op
        self._input_names = [arg.name for arg in op.inputs]
        self._lists = [is_list(arg) for arg in op.inputs]
        self._single = len(op.outputs) == 1 and not is_list(op.outputs[0])
        self.__name__ = self.__qualname__ = op.name
        inputs, outputs = (", ".join(arg.name for arg in args) for args in (op.inputs, op.outputs))
        self.__doc__ = f"{op.summary}\n\nInputs: {inputs or 'none'}\nOutputs: {outputs or 'none'}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op = self._op
        if args:
            raise InvalidTypeError(f"{op.name} takes only keyword arguments: {self.__signature__}")
        given = []
        for keyword, value in kwargs.items():
            attr = op.settable.get(keyword)
            if attr is not None:
                if (
                    attr.kind == "tensor"
                    and "dtype" in kwargs
                    and isinstance(value, list | int | float)
                ):
                    dtype = as_dtype(kwargs["dtype"])
                    value = to_array(value, dtype, dtype)[0]
                if value is not None or (attr.kind == "shape" and not attr.HasField("default")):
                    given.append((attr.name, read_attr(op.name, attr, value)))
            elif keyword != "name" and keyword not in self._input_names:
                raise self._unknown(keyword)
        try:
            values = [kwargs[name] for name in self._input_names]
        except KeyError as error:
            raise InvalidTypeError(f"{op.name}: missing input {error}") from None

        groups = read_inputs(op, values)
        codes = tuple(
            tuple(handle.dtype._code for handle in group) if many else group[0].dtype._code
            for group, many in zip(groups, self._lists, strict=True)
        )
        signature = bind(op, codes, tuple(given))
        inputs = [handle for group in groups for handle in group]
        # Only the worker knows the shapes of a raw op's outputs.
        outputs = map(wrap, dispatch(signature, inputs, (None,) * len(signature.outputs)))
        if self._single:
            return next(outputs)
        results = [
            [next(outputs) for _ in group] if is_list(arg) else next(outputs)
            for arg, group in zip(op.outputs, op.output_dtypes(signature.attrs), strict=True)
        ]
        return self._result_type(*results) if len(results) > 1 else next(iter(results), None)

    def _unknown(self, keyword: str) -> Error:
        """The error for a keyword that the op does not take."""
        op = self._op
        if keyword in op.attrs and not op.attrs[keyword].keyword:
            return InvalidTypeError(
                f"{op.name}: {keyword} is inferred from the inputs; leave it out"
            )
        known = [*self._input_names, *op.settable]
        hint = suggestion(keyword, known) or f"; it takes {', '.join(known) or 'none'}"
        return InvalidTypeError(f"{op.name}: unknown argument {keyword!r}{hint}")

    @cached_property
    def _result_type(self) -> Any:
        make: Any = collections.namedtuple
        return make(self._op.name, [arg.name for arg in self._op.outputs], rename=True)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        op, empty = self._op, inspect.Parameter.empty
        defaults: dict[str, Any] = dict.fromkeys(self._input_names, empty)
        optional: dict[str, Any] = {}
        for keyword, attr in op.settable.items():
            if attr.HasField("default"):
                optional[keyword] = None
                with contextlib.suppress(UnimplementedError):
                    optional[keyword] = as_written(op.default(attr.name))
            else:
                defaults[keyword] = empty
        return inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                for name, default in (defaults | optional | {"name": None}).items()
            ]
        )

    def __repr__(self) -> str:
        return f"<raw op {self._op.name}{self.__signature__}>"


def as_written(value: Any) -> Any:
    """An attr's value as a program would write it."""
    match value:
        case tuple():
            return [as_written(element) for element in value]
        case bytes():
            return value.decode(errors="replace")
        case ShapeAttr(dims):
            return dims
        case TensorAttr() | FunctionAttr():
            return None
    return value


def current_catalog() -> Catalog:
    """The op definitions of the default context, or of the last if none is open."""
    if not contexts.open and Catalog.latest is not None:
        return Catalog.latest
    return default_context().catalog


@lru_cache(maxsize=4096)
def _raw_op(catalog: Catalog, name: str) -> RawOp:
    return RawOp(catalog[name])


def find(name: str) -> RawOp:
    """The raw op with this name."""
    if name.startswith("_"):  # Tools probe modules for such names, which must not connect.
        raise AttributeError(name)
    return _raw_op(current_catalog(), name)


def names() -> list[str]:
    """The names of all raw ops, or none if there is no context to ask."""
    try:
        return list(current_catalog().messages)
    except Error:
        return []


def written_attrs(signature: Signature) -> dict[str, Any]:
    """All of an op's attrs, defaults included, as a program would write them."""
    if signature.driver is not None or is_native(signature.op):
        return {}
    definition = current_catalog()[signature.op]
    return {
        name: as_written(
            signature.attrs[name] if name in signature.attrs else definition.default(name)
        )
        for name in definition.attrs
    }
