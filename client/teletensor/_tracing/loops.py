"""`tt.fori_loop` and `tt.scan`: their arguments, nests and checks."""

from collections.abc import Callable
from typing import Any

from teletensor._array.positions import position
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import known_shape, require, signature_of
from teletensor._array.rules.shapes import count, incompatible, integer
from teletensor._array.rules.sizes import Size, sizes
from teletensor._core.convert import fits
from teletensor._core.dispatch import dispatch
from teletensor._core.nest import aligned, leaves
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._tracing.control import form_of, nest_like
from teletensor._tracing.counted import run_loop
from teletensor._tracing.trace import current_trace
from teletensor._tracing.turns import Tensors
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_NUMBERS = (bool, int, float, complex)


class _OtherDtypesError(Exception):
    """A traced turn showed which dtypes the Python numbers of the first carry should have."""


def _present_leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves(nest) if leaf is not None]


def _nest_of(like: Any, tensors: Tensors) -> Any:
    return nest_like(like, [each._handle for each in tensors])


class _Carry:
    """Holds a loop's body to the form, dtypes and shapes of its first carry."""

    def __init__(self, name: str, init: Any) -> None:
        self._name, self._init = name, init
        self._given = _present_leaves(init)
        self.first = [snapshot(as_tensor(leaf)) for leaf in self._given]
        # A Python number has no dtype of its own, and takes the one that the body gives it.
        self._untyped = {i for i, leaf in enumerate(self._given) if type(leaf) in _NUMBERS}

    def nest(self, tensors: Tensors) -> Any:
        """Puts the carry's tensors in a nest like `init`."""
        return _nest_of(self._init, tensors)

    def next(self, before: Tensors, returned: Any) -> Tensors:
        """Checks what the body `returned` against the carry `before`, and returns the next one."""
        if form_of(returned) != form_of(self._init):
            raise InvalidArgumentError(
                f"{self._name}: the body must return a carry of the same form as init, "
                f"{form_of(self._init)}, not {form_of(returned)}"
            )
        pairs = zip(before, _present_leaves(aligned(self._init, returned)), strict=True)
        after = [_typed_like(old, new) for old, new in pairs]
        changed = [i for i, new in enumerate(after) if new.dtype is not before[i].dtype]
        for i in changed:
            if i not in self._untyped or not fits(before[i].dtype._kind, after[i].dtype):
                raise InvalidTypeError(
                    f"{self._name}: the body changes the carry's dtype from {before[i].dtype} to "
                    f"{after[i].dtype}; convert its result, or init, with astype"
                )
            self._untyped.remove(i)
        if changed and current_trace() is not None:
            for i in changed:
                self.first[i] = snapshot(asarray(self._given[i], after[i].dtype))
            raise _OtherDtypesError
        return [self._shaped_like(old, new) for old, new in zip(before, after, strict=True)]

    def _shaped_like(self, old: Tensor, new: Tensor) -> Tensor:
        """Checks a new value's shape. What the client cannot tell, the worker is asked to check."""
        wanted, shape = known_shape(old), known_shape(new)
        if incompatible(wanted, shape):
            raise InvalidArgumentError(
                f"{self._name}: the body changes the carry's shape from {wanted} to {shape}"
            )
        if wanted is None or shape == wanted:
            return new
        signature = signature_of("EnsureShape", (new.dtype._code,), (("shape", wanted),))
        return wrap(dispatch(signature, (new._handle,), (wanted,))[0])


def _typed_like(old: Tensor, new: Any) -> Tensor:
    """Makes a tensor of `new`. A Python number takes the dtype of `old` if it fits that."""
    tensor = snapshot(as_tensor(new))
    if type(new) in _NUMBERS and fits(tensor.dtype._kind, old.dtype):
        return snapshot(asarray(new, old.dtype))
    return tensor


def _run(carry: _Carry, loop: Callable[[Tensors], tuple[Tensors, Tensors]]) -> tuple[Any, Tensors]:
    """Runs `loop` from the first carry, starting again whenever that has changed its dtypes."""
    while True:
        try:
            last, ys = loop(list(carry.first))
        except _OtherDtypesError:
            continue
        return carry.nest(last), ys


def _check_callable(name: str, body: Any) -> None:
    if not callable(body):
        raise InvalidTypeError(f"{name}: the body must be a function, not {body!r:.60}")


def _bound(what: str, value: Any) -> Size:
    if isinstance(value, Tensor):
        return position(value, f"fori_loop: {what}")
    return integer("fori_loop", what, value)


def fori_loop(lower: Any, upper: Any, body: Callable[[Tensor, Any], Any], init: Any) -> Any:
    """Sets `value = body(i, value)` for each `i` from `lower` up to `upper`, and returns it.

    `value` starts as `init`, a nest whose form, dtypes and shapes the body must keep. `i` is an
    int64 scalar. In a trace the body is traced once, and the bounds may be traced tensors.
    """
    bounds = _bound("lower", lower), _bound("upper", upper)
    _check_callable("fori_loop", body)
    carry = _Carry("fori_loop", init)

    def step(i: Tensor, values: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        return carry.next(values, body(i, carry.nest(values))), []

    last, _ = _run(carry, lambda first: run_loop(*bounds, step, first, []))
    return last


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Sets `carry, y = f(carry, x)` for each row `x` of `xs`. Returns the carry and all the `y`s.

    `init`, `xs` and `y` are nests, and may be None. `f` must keep the carry's form, dtypes and
    shapes. With no `xs`, `length` gives the number of turns. `reverse` starts at the last row, and
    each `y` still goes in the place of its `x`.
    """
    _check_callable("scan", f)
    arrays, turns = _read_xs([snapshot(as_tensor(leaf)) for leaf in _present_leaves(xs)], length)
    carry = _Carry("scan", init)
    outputs: list[Any] = []  # The first `y`, which gives the form of all.

    def step(_: Tensor, values: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        returned = f(carry.nest(values), _nest_of(xs, rows))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise InvalidTypeError("scan: the body must return a pair, (carry, y)")
        next_carry, y = returned
        after = carry.next(values, next_carry)
        if not outputs:
            outputs.append(y)
        elif form_of(y) != form_of(outputs[0]):
            raise InvalidArgumentError(
                f"scan: the form of y changes from {form_of(outputs[0])} to {form_of(y)}"
            )
        return after, [
            snapshot(as_tensor(leaf)) for leaf in _present_leaves(aligned(outputs[0], y))
        ]

    last, ys = _run(carry, lambda first: run_loop(0, turns, step, first, arrays, reverse=reverse))
    return last, _nest_of(outputs[0], ys)


def _read_xs(arrays: Tensors, length: Any) -> tuple[Tensors, Size]:
    """Checks that the arrays have one length, and returns them with it.

    A traced array's length may be known only on the worker, which then does the check.
    """
    if any(each.ndim == 0 for each in arrays):
        raise InvalidArgumentError("scan: each tensor of xs needs an axis to scan, but one is 0-d")
    lengths = [each.shape[0] if current_trace() is None else sizes(each)[0] for each in arrays]
    if length is not None:
        lengths.append(count("scan", "length", length))
    if not lengths:
        raise InvalidArgumentError("scan: with no xs, it needs a length")
    known = list(dict.fromkeys(each for each in lengths if not isinstance(each, Tensor)))
    if len(known) > 1:
        raise InvalidArgumentError(f"scan: the lengths to scan differ: {known}")
    turns = known[0] if known else lengths[0]
    message = "scan: the lengths to scan differ"
    checked = [
        require(x, own == turns, message) if isinstance(own, Tensor) and own is not turns else x
        for x, own in zip(arrays, lengths, strict=False)
    ]
    return checked, turns
