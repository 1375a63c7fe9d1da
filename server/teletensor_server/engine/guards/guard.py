"""Checks one op's conditions against its attrs, and its inputs' shapes and values."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor._wire.summary import cut, format_bytes
from teletensor_server.engine import private
from teletensor_server.engine.guards.conditions import SHAPE_OF, Condition, Kind, numbers
from teletensor_server.engine.private import EagerTensor

# Both are by an input's position, with lists of inputs laid flat. A variable has its own shape.
Shapes = Mapping[int, tuple[int, ...]]
Values = Mapping[int, Any]

_MAX_REMEMBERED = 256
_SMALL = 128  # Elements of an input that the shape function is told, or a verdict is kept for.
_MODEST = 1 << 20  # Results with fewer elements are not worth asking the shape function about.


class Limit(NamedTuple):
    """The tightest of the worker's limits on memory."""

    size: float
    flag: str


class _Fact(NamedTuple):
    """Something that a condition is about: an attr, or an input's value or shape."""

    name: str
    is_shape: bool
    positions: Sequence[int]  # An attr has none.
    get: Callable[[Shapes, Values], Any]


class Check(NamedTuple):
    """A condition, and the positions of the inputs whose shapes and values it needs."""

    condition: Condition
    facts: Sequence[_Fact]
    measures: Sequence[int]
    reads: Sequence[int]


class Guard:
    """Checks the conditions of one op with its attrs. `node` is a NodeDef that has them all.

    `measures` are the positions of the inputs whose shapes it needs, and `reads` of those whose
    values it needs. `types` has each input's dtype, and `inputs` the positions of each named
    argument.
    """

    def __init__(
        self, node: Any, definition: Any, conditions: Sequence[Condition], limit: Limit
    ) -> None:
        self.node, self._limit = node, limit
        flat = private.eager_attrs(node)
        self.attrs: dict[str, Any] = dict(zip(flat[::2], flat[1::2], strict=True))
        self.inputs: dict[str, range] = {}
        self._lists = {a.name for a in definition.input_arg if a.number_attr or a.type_list_attr}
        self.types: list[int] = []
        for arg in definition.input_arg:
            first = len(self.types)
            self.types += _types_of(arg, self.attrs)
            self.inputs[arg.name] = range(first, len(self.types))
        self.checks = [check for check in map(self._bind, conditions) if check is not None]
        self.measures = sorted({n for check in self.checks for n in check.measures})
        self.reads = sorted({n for check in self.checks for n in check.reads})
        self._passed: dict[Any, int] = {}  # What `check` returned, for small inputs that passed.

    def _bind(self, condition: Condition) -> Check | None:
        """Finds a condition's facts in this op. It returns None if the condition does not apply."""
        facts = [fact for fact in map(self._fact, condition.facts) if fact is not None]
        measures = [n for fact in facts if fact.is_shape for n in fact.positions]
        reads = [n for fact in facts if not fact.is_shape for n in fact.positions]
        if condition.kind is Kind.SHAPES:
            measures = [n for n, code in enumerate(self.types) if code != dtypes.resource._code]
        elif len(facts) < len(condition.facts):
            return None
        if condition.only_if is not None:
            attr, wanted = condition.only_if
            if self.attrs.get(attr) != wanted:
                return None
        return Check(condition, facts, measures, reads)

    def _fact(self, names: str) -> _Fact | None:
        for given in names.split("|"):
            name, is_shape = given.removeprefix(SHAPE_OF), given.startswith(SHAPE_OF)
            if name in self.inputs:
                return _input_fact(name, is_shape, self.inputs[name], name in self._lists)
            if name in self.attrs and not is_shape:
                return _attr_fact(name, self.attrs[name])
        return None

    def check_tensors(self, runtime: private.Runtime, inputs: Sequence[EagerTensor]) -> int:
        """Does what `check` does, given the inputs themselves."""
        shapes = {n: measure(runtime, inputs[n]) for n in self.measures}
        return self.check(shapes, {n: np.asarray(private.view(inputs[n])) for n in self.reads})

    def check(self, shapes: Shapes, values: Values) -> int:
        """Raises unless the op may run. Returns the bytes that it is known to take."""
        key = None
        if all(each.size <= _SMALL and each.dtype != object for each in values.values()):
            key = *shapes.values(), *((each.shape, each.tobytes()) for each in values.values())
            if (size := self._passed.get(key)) is not None:
                return size
        size = max((self.apply(check, shapes, values) for check in self.checks), default=0)
        if key is not None:
            if len(self._passed) >= _MAX_REMEMBERED:
                self._passed.clear()
            self._passed[key] = size
        return size

    def apply(self, check: Check, shapes: Shapes, values: Values) -> int:
        """Does what `check` does, for one condition."""
        condition, facts = check.condition, check.facts
        if condition.kind is Kind.SHAPES:
            result = self._infer_bytes(check, shapes, values)
        else:
            try:
                with np.errstate(all="ignore"):
                    result = condition.test(*(fact.get(shapes, values) for fact in facts))
            except (ArithmeticError, IndexError, TypeError, ValueError):
                return 0  # The arguments are malformed in another way, which the kernel will name.
        if condition.kind in (Kind.RULE, Kind.SINGLE):
            if not result:
                rule = condition.rule.format(*(fact.name for fact in facts))
                raise InvalidArgumentError(rule + _quoted(facts, shapes, values))
            return 0
        if result > self._limit.size:
            raise ResourceExhaustedError(
                f"it needs {format_bytes(result)}, which is more than the "
                f"{format_bytes(self._limit.size)} that {self._limit.flag} allows"
                + _quoted(facts, shapes, values)
            )
        return int(result)

    def _infer_bytes(self, check: Check, shapes: Shapes, values: Values) -> int:
        """Runs TensorFlow's shape function, which may refuse. Returns the results' bytes."""
        told = {n: values[n] for n in check.reads if values[n].size <= _SMALL}
        if check.condition.of_sizes and told:
            largest = max(math.prod(size or 1 for size in shapes[n]) for n in check.measures)
            if largest * growth(told) < _MODEST:
                return 0
        with tf.Graph().as_default() as graph:
            try:
                inputs = [
                    tf.constant(told[n], code)
                    if n in told
                    else tf.compat.v1.placeholder(
                        code, shapes.get(n) if n in check.measures else ()
                    )
                    for n, code in enumerate(self.types)
                ]
                op = graph.create_op(self.node.op, inputs, attrs=dict(self.node.attr))
            except ValueError as error:
                if "overflow" in str(error):
                    return 1 << 63
                reason = re.sub(r" for '\{\{node .*", "", str(error), flags=re.S)
                raise InvalidArgumentError(reason) from None
            except tf.errors.UnimplementedError:  # It is deprecated, and its kernel says so.
                return 0
        return sum(
            math.prod(size or 0 for size in each.shape) * dtypes.from_code(code).itemsize
            for each in op.outputs
            if each.shape.rank is not None and dtypes.is_known(code := each.dtype.as_datatype_enum)
        )


def growth(values: Values) -> float:
    """Returns a bound on how many times larger than its inputs these sizes can make a result."""
    return float(math.prod(abs(float(n)) + 1 for each in values.values() for n in numbers(each)))


def measure(runtime: private.Runtime, tensor: EagerTensor) -> tuple[int, ...]:
    """Returns a tensor's shape, or for a handle, the shape of its variable."""
    if private.dtype_code(tensor) != dtypes.resource._code:
        return private.shape_of(tensor)
    attrs = ("out_type", dtypes.int64._code)
    (shape,) = runtime.execute(tensor.device, "VariableShape", [tensor], attrs, 1)
    return tuple(private.view(shape).tolist())


def _types_of(arg: Any, attrs: Mapping[str, Any]) -> list[int]:
    if arg.type_list_attr:
        return list(attrs.get(arg.type_list_attr, ()))
    count = min(attrs.get(arg.number_attr, 1), 1 << 20)
    return [attrs.get(arg.type_attr, arg.type)] * count


def _input_fact(name: str, is_shape: bool, positions: range, is_list: bool) -> _Fact:
    def get(shapes: Shapes, values: Values) -> Any:
        found = [shapes[n] if is_shape else values[n] for n in positions]
        return found if is_list else found[0]

    return _Fact(name, is_shape, positions, get)


def _attr_fact(name: str, value: Any) -> _Fact:
    return _Fact(name, False, (), lambda shapes, values: value)


def _quoted(facts: Sequence[_Fact], shapes: Shapes, values: Values) -> str:
    """Returns the facts' values as text, to end a message with."""

    def quote(fact: _Fact) -> str:
        value = fact.get(shapes, values)
        if fact.is_shape:
            return f"{fact.name} has shape {value}"
        if isinstance(value, np.ndarray):
            value = np.array2string(value, threshold=12, separator=", ")
        return f"{fact.name} is {cut(' '.join(str(value).split()), 200)}"

    return f" ({', '.join(map(quote, facts))})" if facts else ""
