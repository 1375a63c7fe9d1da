"""The ways in which good arguments are made bad."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.sweep import fixtures as make
from benchmarks.sweep.calls import Arguments, Data
from benchmarks.sweep.fixtures import ops
from teletensor._core.attr_values import allowed_values
from teletensor._core.opdefs import OpDef
from teletensor._wire import dtypes, worker_pb2 as pb

_INTEGERS = {
    "zero": 0,
    "negative": -1,
    "very negative": -(2**31),
    "large": 1 << 20,
    "huge": 2**31 - 1,
    "vast": 2**62,
}
_FLOATS = {
    "zero": 0,
    "negative": -1,
    "NaN": np.nan,
    "infinite": np.inf,
    "huge": 2.0**31,
    "vast": 1e30,
    "very negative": -np.inf,
}
_BOOLS = {"zero": False, "true": True}
_STRINGS = {"zero": b"", "garbled": b"\xff\x00%s[("}
_RESOURCES = {
    "a queue": make.closed_queue,
    "an unset variable": make.unset_variable,
    "an empty variable": make.variable(np.zeros(0)),
    "a scalar variable": make.variable(1),
    "a longer variable": make.variable(make.of(64, 64)),
    "an int8 variable": make.variable(dtype=dtypes.int8),
}
_VARIANTS = {
    "a list": make.tensor_list,
    "an unset list": make.unset_tensor_list,
    "a dataset": make.dataset,
}


class Change(NamedTuple):
    name: str
    arguments: Arguments


def _reshaped(given: Data) -> Iterator[tuple[str, Data]]:
    shape = given.array.shape
    shapes = {"scalar": (), "empty": (0,), "rank 1": (3,), "rank 9": (1,) * 9}
    shapes |= {"more axes": (*shape, 2), "fewer axes": shape[1:]}
    for axis, size in enumerate(shape):
        for name, new in {"empty": 0, "short": size - 1, "long": 64 * size}.items():
            shapes[f"{name} on axis {axis}"] = (*shape[:axis], max(new, 0), *shape[axis + 1 :])
    filling = given.array if given.array.size else [b"1" if given.dtype is dtypes.string else 1]
    for new, name in {new: name for name, new in reversed(shapes.items())}.items():
        if new != shape:
            yield name, given.but(np.resize(np.asarray(filling, given.array.dtype), new))


def _refilled(given: Data) -> Iterator[tuple[str, Data]]:
    array, kind = given.array, given.array.dtype.kind
    values: dict[str, Any] = _STRINGS if kind == "O" else _BOOLS if kind == "b" else _FLOATS
    if kind in "iu":
        limits = np.iinfo(array.dtype)
        values = {name: n for name, n in _INTEGERS.items() if limits.min <= n <= limits.max}
        values |= {"least": limits.min} if limits.bits == 64 else {}
    for name, value in values.items():
        yield name, given.but(np.full(array.shape, value, array.dtype))
        if kind in "iu" and array.size > 1 and name in ("zero", "negative", "huge"):
            for place, index in {"first": 0, "last": -1}.items():
                changed = array.copy()
                changed.flat[index] = value
                yield f"{name} {place}", given.but(changed)


def _bad_inputs(given: Any, code: int) -> Iterator[tuple[str, Any]]:
    if isinstance(given, list):
        yield "no tensors", []
        yield "more tensors", given + given[:1]
        for name, bad in _bad_inputs(given[-1], code) if given else ():
            yield name, [bad] * len(given)
            if len(given) > 1:
                yield f"{name} in one", [*given[:-1], bad]
    elif isinstance(given, Data):
        yield from _reshaped(given)
        yield from _refilled(given)
    elif code == dtypes.resource._code:
        yield from _RESOURCES.items()
    else:
        yield "empty", lambda: ops.Fill(dims=[0], value=ops.Reshape(tensor=given(), shape=[]))
        yield "more axes", lambda: ops.Pack(values=[given(), given()])
        if code == dtypes.variant._code:
            yield from _VARIANTS.items()
        else:
            yield from _refilled(Data(np.array(b"", object), dtypes.string))


def _bad_attrs(attr: pb.AttrDef, given: Any) -> Iterator[tuple[str, Any]]:
    if attr.kind == "int":
        yield from _INTEGERS.items()
        yield "three", 3
    elif attr.kind == "float":
        yield from _FLOATS.items()
    elif attr.kind == "bool":
        yield "flipped", not given
    elif attr.kind == "string":
        choices: Any = allowed_values(attr)
        yield from [(each.decode(), each) for each in choices] or _STRINGS.items()
    elif attr.kind == "type":
        others = [
            each for each in allowed_values(attr) or (dtypes.string, dtypes.int64) if each != given
        ]
        yield from [(str(each), each) for each in others[:2]]
    elif attr.kind == "shape":
        yield from {"scalar": [], "empty": [0], "unknown": [-1], "huge": [2**31 - 1] * 2}.items()
    elif attr.kind.startswith("list") and "func" not in attr.kind:
        given = list(given or ())
        yield from {"empty": [], "short": given[:2][: len(given) - 1], "long": given * 2}.items()
        numbers: Any = {"list(int)": _INTEGERS, "list(float)": _FLOATS}.get(attr.kind, {})
        for name, value in numbers.items():
            yield name, [value] * (len(given) or 1)
            if len(given) > 2:
                yield f"{name} inside", [given[0], *[value] * (len(given) - 2), given[-1]]
        if attr.kind == "list(shape)":
            yield from {"wrong rank": [[2, 2, 2]], "huge": [[2**31 - 1]]}.items()
        elif attr.kind == "list(type)":
            yield "strings", [dtypes.string] * len(given)


def one_at_a_time(op: OpDef, good: Arguments) -> list[Change]:
    """Each input, and each attr, spoiled in each way."""
    changes = [
        Change(f"{arg.name}: {name}", {arg.name: bad})
        for arg in op.inputs
        for name, bad in _bad_inputs(good[arg.name], arg.type)
    ]
    for attr in op.settable.values():
        if attr.name not in ("container", "shared_name", "metadata", "seed", "seed2"):
            given = op.default(attr.name) if good[attr.name] is None else good[attr.name]
            bad_values = _bad_attrs(attr, given)
            changes += [
                Change(f"{attr.name}: {name}", {attr.name: bad}) for name, bad in bad_values
            ]
    return changes


def together(op: OpDef, good: Arguments) -> list[Change]:
    """All inputs spoiled in one way, which passes the checks that they agree with each other."""
    changes: dict[str, Arguments] = {}
    for arg in op.inputs:
        for name, bad in _bad_inputs(good[arg.name], arg.type):
            changes.setdefault(name, {})[arg.name] = bad
    return [Change(f"all: {name}", each) for name, each in changes.items()]
