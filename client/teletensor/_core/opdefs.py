"""Op definitions, which come from the worker, and the signatures made from them."""

import difflib
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from teletensor._core.attr_values import check_attr, keyword_of
from teletensor._core.signature import Signature
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import AttrValue, decode_attr
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    UnimplementedError,
    UnknownOpError,
)
from teletensor._wire.protocol import MAX_ARITY

# Per input, its dtype's code, or a tuple of them for a list.
InputCodes = tuple[int | tuple[int, ...], ...]


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of an error message that offers the nearest choices, or "" if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower().replace("_", ""), by_lower, n=3)
    return f"; did you mean {' or '.join(by_lower[each] for each in close)}?" if close else ""


def is_list(arg: pb.ArgDef) -> bool:
    """Whether an op's input or output is a list of tensors."""
    return bool(arg.number_attr or arg.type_list_attr)


class OpDef:
    """One op's inputs, outputs and attrs."""

    def __init__(self, message: pb.OpDef) -> None:
        self.name = message.name
        self.summary = message.summary
        self.inputs = list(message.inputs)
        self.outputs = list(message.outputs)
        self.attrs = {attr.name: attr for attr in message.attrs}
        inferred = {
            name
            for arg in self.inputs
            for name in (arg.type_attr, arg.type_list_attr, arg.number_attr)
        }
        # The attrs that the caller gives, by keyword.
        self.settable = {
            keyword_of(attr): attr for attr in message.attrs if attr.name not in inferred
        }

    def default(self, name: str) -> Any:
        """An attr's default, or None if it has none."""
        attr = self.attrs[name]
        return decode_attr(attr.default, attr.kind) if attr.HasField("default") else None

    def output_dtypes(self, signature_attrs: Any) -> list[tuple[DType, ...]]:
        """Per output, the dtypes of its tensors."""

        def value(name: str) -> Any:
            return signature_attrs[name] if name in signature_attrs else self.default(name)

        groups = []
        for arg in self.outputs:
            if arg.type_list_attr:
                groups.append(value(arg.type_list_attr))
            else:
                dtype = value(arg.type_attr) if arg.type_attr else dtypes.from_code(arg.type)
                count = value(arg.number_attr) if arg.number_attr else 1
                groups.append((dtype,) * min(count, MAX_ARITY + 1))
        return groups


@lru_cache(maxsize=4096)
def bind(op: OpDef, codes: InputCodes, given: tuple[tuple[str, AttrValue], ...]) -> Signature:
    """Makes an op's signature. It infers attrs from the inputs' dtypes, and checks them all."""
    if any(arg.is_ref for arg in op.inputs + op.outputs):
        raise UnimplementedError(
            f"{op.name}: ops on reference tensors cannot run eagerly; use its V2 or Resource form"
        )
    attrs: dict[str, Any] = dict(given)
    for name, value in given:
        check_attr(op.name, op.attrs[name], value, keyword_of(op.attrs[name]))
    sources: dict[str, str] = {}

    def infer(name: str, value: Any, aspect: str, arg: pb.ArgDef) -> None:
        """Sets an attr from an input, or checks that it agrees with an earlier input."""
        if name not in sources:
            check_attr(
                op.name,
                op.attrs[name],
                value,
                arg.name if isinstance(value, tuple) else f"the {aspect} of {arg.name}",
            )
            attrs[name], sources[name] = value, arg.name
        elif attrs[name] != value:
            who = f"{sources[name]} and " if sources[name] != arg.name else "all of "
            problem = InvalidTypeError if aspect == "dtype" else InvalidArgumentError
            raise problem(
                f"{op.name}: {who}{arg.name} must have the same {aspect}, "
                f"not {attrs[name]} and {value}"
            )

    count = 0
    for arg, code in zip(op.inputs, codes, strict=True):
        types = tuple(map(dtypes.from_code, code if isinstance(code, tuple) else (code,)))
        count += len(types)
        if arg.number_attr:
            infer(arg.number_attr, len(types), "length", arg)
        if arg.type_list_attr:
            infer(arg.type_list_attr, types, "dtype", arg)
            continue
        for dtype in types:
            if arg.type_attr:
                infer(arg.type_attr, dtype, "dtype", arg)
            elif dtype._code != arg.type:
                wanted = dtypes.from_code(arg.type)
                raise InvalidTypeError(f"{op.name}: {arg.name} must be {wanted}, not {dtype}")
    for name, attr in op.attrs.items():
        if name not in attrs and not attr.HasField("default"):
            if keyword_of(attr) in op.settable:
                raise InvalidTypeError(f"{op.name}: missing argument {keyword_of(attr)!r}")
            raise InvalidArgumentError(f"{op.name}: cannot infer {name} from an empty list")
    outputs = tuple(dtype for group in op.output_dtypes(attrs) for dtype in group)
    return Signature(op.name, attrs, count, outputs)


class Catalog:
    """The ops of one TensorFlow build. It is parsed on first use."""

    # Op definitions outlive their context, so that a closed one is reported as such.
    latest: "Catalog | None" = None

    def __init__(self, serialized: bytes) -> None:
        self._serialized = serialized
        self._parsed: dict[str, OpDef] = {}

    @cached_property
    def messages(self) -> dict[str, pb.OpDef]:
        return {op.name: op for op in pb.Catalog.FromString(self._serialized).ops}

    def __getitem__(self, name: str) -> OpDef:
        if name not in self._parsed:
            if name not in self.messages:
                raise UnknownOpError(f"there is no op {name!r}{suggestion(name, self.messages)}")
            self._parsed[name] = OpDef(self.messages[name])
        return self._parsed[name]

    def signature(self, node: pb.Node) -> Signature:
        """The signature of a node that a worker has described."""
        kinds = self[node.op].attrs
        attrs = {attr.name: decode_attr(attr, kinds[attr.name].kind) for attr in node.attrs}
        outputs = tuple(dtypes.from_code(output.dtype) for output in node.outputs)
        return Signature(node.op, attrs, len(node.inputs), outputs)
