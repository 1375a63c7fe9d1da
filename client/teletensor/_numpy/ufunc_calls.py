"""Gives an elementwise function the keywords and the methods of NumPy's ufuncs."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

from teletensor._array import elementwise as ew, reductions
from teletensor._array.destinations import into
from teletensor._array.joining import concat, stack
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, colocated, op
from teletensor._array.rules.promotion import complex_of, is_scalar, operands
from teletensor._array.rules.shapes import Axes, read_axis
from teletensor._array.rules.sizes import (
    expanded,
    filled,
    flattened,
    iota,
    moved,
    reshaped,
    scalar,
    sizes,
)
from teletensor._array.slicing import along
from teletensor._array.sorting import argsort, searchsorted
from teletensor._core.tensor import Tensor, snapshot
from teletensor._numpy.keywords import (
    ANY_ORDER,
    cast_operand,
    check_casting,
    check_choice,
    is_complex,
    merged_last,
    on_host,
    operand,
    unsupported,
)
from teletensor._numpy.reducing import DIRECT_REDUCTIONS, cumprod, stored
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError

# Their operands can be grouped in any way, so a reduction takes log(n) steps.
_ASSOCIATIVE = {
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin", "gcd", "lcm", "hypot"),
    *("logaddexp", "logaddexp2", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("logical_and", "logical_or", "logical_xor"),
}


class Ufunc(Protocol):
    """An elementwise function. It takes its operands, and then `out`, `where` and `dtype`."""

    def __call__(
        self,
        *operands: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str | None = None,
    ) -> Tensor: ...
    def outer(self, x1: Any, x2: Any, /, **keywords: Any) -> Tensor: ...
    def reduce(
        self,
        array: Any,
        /,
        axis: Axes | None = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor: ...
    def accumulate(
        self, array: Any, /, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Tensor: ...
    def reduceat(
        self, array: Any, /, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Tensor: ...
    def at(self, a: Tensor, indices: Any, b: Any = None, /) -> None: ...


@dataclass(frozen=True)
class _Calls:
    """The ways to call `function`, which is NumPy's ufunc `theirs` for plain operands."""

    function: Callable[..., Any]
    theirs: np.ufunc

    @property
    def name(self) -> str:
        return self.theirs.__name__

    def call(
        self,
        *args: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: Any = None,
        order: Any = "K",
        subok: bool = True,
    ) -> Any:
        count = self.theirs.nin
        inputs, outs = list(args[:count]), args[count:] or (out if type(out) is tuple else (out,))
        if (
            len(inputs) < count
            or len(outs) > self.theirs.nout
            or (args[count:] and out is not None)
        ):
            raise InvalidTypeError(f"{self.name}: takes {count} operands, and then out")
        check_choice(self.name, "order", order, ANY_ORDER)
        if dtype is not None:
            inputs = self._in_dtype(inputs, dtype, casting)
        if where is not True:
            where = cast(as_tensor(where), dtypes.bool)
            # What is left out must not fail, as a division by zero would, nor spoil a gradient.
            inputs = [x if is_scalar(x) else select(where, as_tensor(x), 1) for x in inputs]
        results = self.function(*inputs)
        results = results if self.theirs.nout > 1 else (results,)
        targets = (*outs, None)[: len(results)]
        done = [self._store(*pair, where, casting) for pair in zip(targets, results, strict=True)]
        return tuple(done) if len(done) > 1 else done[0]

    def _in_dtype(self, inputs: list[Any], dtype: Any, casting: Any) -> list[Any]:
        """Casts the operands so that the result has `dtype`."""
        wanted = as_dtype(dtype)
        if wanted is dtypes.bool and all(x.endswith(("?", "O")) for x in self.theirs.types):
            return inputs  # A comparison gives booleans as it is.
        kept = 1 if self.name == "ldexp" else len(inputs)  # Its exponent stays an integer.
        if self.name == "absolute" and is_complex(as_tensor(inputs[0])) and wanted._kind == "float":
            wanted = complex_of(wanted)
        return [
            *(cast_operand(self.name, x, wanted, casting) for x in inputs[:kept]),
            *inputs[kept:],
        ]

    def _store(self, out: Any, result: Tensor, where: Any, casting: Any) -> Tensor:
        if isinstance(out, Tensor | np.ndarray):
            if casting not in (None, "same_kind"):
                check_casting(self.name, result.dtype, as_dtype(out.dtype), casting)
                result = cast(result, as_dtype(out.dtype))
            if where is not True and np.can_cast(result.dtype.dtype, out.dtype, "same_kind"):
                result = select(where, cast(result, as_dtype(out.dtype)), as_tensor(out))
            elif where is not True:
                result = ew.where(where, result, out)
        return into(self.name, out, result)

    def outer(self, x1: Any, x2: Any, /, **keywords: Any) -> Any:
        """Applies the function to each element of `x1` with each of `x2`."""
        if not (is_scalar(x1) or is_scalar(x2)):
            (x1, x2), _ = operands(self.name, x1, x2)
            with colocated(self.name, x1, x2):
                x1 = reshaped(x1, sizes(x1) + [1] * x2.ndim)
        return self.call(x1, x2, **keywords)

    def _to_combine(self, array: Any, dtype: Any) -> Tensor:
        """Returns the operand of a reduction, in the dtype that the result will have."""
        if (self.theirs.nin, self.theirs.nout) != (2, 1) or self.theirs.signature:
            raise InvalidArgumentError(f"{self.name}: only a function of two numbers can reduce")
        x = as_tensor(array)
        if dtype is not None:
            return cast(x, as_dtype(dtype))
        if self.name in ("add", "multiply"):
            return cast(x, reductions.total_dtype(self.name, x, None))
        one = filled([], 1, x.dtype)
        return cast(x, self.function(one, one).dtype)

    def reduce(
        self,
        array: Any,
        /,
        axis: Axes | None = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        """Combines the elements along `axis`, from the first to the last."""
        x = as_tensor(array)
        axis = None if x.ndim == 0 and axis in (0, -1) else axis
        if direct := DIRECT_REDUCTIONS.get(self.name):
            return stored(self.name, out, direct(x, axis, dtype, keepdims, initial, where))
        with colocated(self.name, x):
            x = self._to_combine(x, dtype)
            identity = self.theirs.identity
            if where is not True:
                if identity is None:
                    raise unsupported(self.name, "reduce with where=")
                x = select(as_tensor(where), x, as_tensor(np.array(identity).astype(x.dtype.dtype)))
            x, kept = merged_last(self.name, x, axis)
            if initial is None and x.shape[-1] == 0 and (initial := identity) is None:
                raise InvalidArgumentError(f"{self.name}: there is no element to reduce")
            if initial is not None:
                first = cast(as_tensor(initial), x.dtype)
                x = concat([expanded(first, [*sizes(x)[:-1], 1]), x], -1)
            result = self._fold(x)
            return stored(self.name, out, snapshot(reshaped(result, kept) if keepdims else result))

    def _fold(self, x: Tensor) -> Tensor:
        """Reduces the last axis, which is not empty."""
        if self.name not in _ASSOCIATIVE:
            return self._in_turn(moved(x, -1, 0))[-1]
        while (half := x.shape[-1] // 2) > 0:
            pairs = self.function(along(x, -1, 0, half), along(x, -1, half, 2 * half))
            x = concat([pairs, along(x, -1, 2 * half)], -1)
        return x[..., 0]

    def _in_turn(self, x: Tensor) -> list[Tensor]:
        """Returns the running results along the first axis, with an op for each."""
        results = [x[0]]
        for index in range(1, len(x)):
            results.append(self.function(results[-1], x[index]))
        return results

    def _scan(self, x: Tensor, groups: Tensor | None = None) -> Tensor:
        """Returns the running results along the first axis. They start anew with each group."""
        for step in (2**power for power in range(max(len(x) - 1, 0).bit_length())):
            later = along(x, 0, step)
            combined = self.function(along(x, 0, None, -step), later)
            if groups is not None:
                combined = select(groups[:-step] == groups[step:], combined, later)
            x = concat([along(x, 0, None, step), combined])
        return x

    def accumulate(
        self, array: Any, /, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Tensor:
        """Returns the running results of `reduce` along `axis`."""
        with colocated(self.name, x := as_tensor(array)):
            x, axis = self._to_combine(x, dtype), read_axis(self.name, axis, x.ndim)
            if self.name in ("add", "multiply"):
                running = reductions.cumsum if self.name == "add" else cumprod
                return stored(self.name, out, running(x, axis, x.dtype))
            x = moved(x, axis, 0)
            if self.name in _ASSOCIATIVE or not len(x):
                x = self._scan(x)
            else:
                x = stack(self._in_turn(x))
            return stored(self.name, out, snapshot(moved(x, 0, axis)))

    def reduceat(
        self, array: Any, /, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Tensor:
        """Reduces from each of the `indices` along `axis` up to the next."""
        x = self._to_combine(array, dtype)
        axis, starts = read_axis(self.name, axis, x.ndim), np.ravel(on_host(indices)).tolist()
        if not all(0 <= start < x.shape[axis] for start in starts):
            raise InvalidIndexError(f"{self.name}: an index is out of range for {x.shape}")
        parts = [
            self.reduce(along(x, axis, start, max(stop, start + 1)), axis, x.dtype, keepdims=True)
            for start, stop in zip(starts, [*starts[1:], x.shape[axis]], strict=False)
        ]
        return stored(self.name, out, concat([along(x, axis, 0, 0), *parts], axis))

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """Does `a[indices] = f(a[indices], b)` in place, and again for each repeated index."""
        if not isinstance(a, Tensor):
            raise unsupported(self.name, "at on an array that is not a tensor")
        if (b is None) != (self.theirs.nin == 1):
            raise InvalidArgumentError(
                f"{self.name}.at: the function has {self.theirs.nin} operands"
            )
        with colocated(self.name, a):
            picked = reshaped(iota(math.prod(sizes(a))), sizes(a))[indices]
            places, flat = flattened(picked), flattened(snapshot(a)).copy()
            values = None
            if b is not None:
                (_, given), dtype = operands(self.name, a, operand(b))
                values = flattened(expanded(cast(given, dtype), sizes(picked)))
            if (
                self.name in ("add", "subtract")
                and values is not None
                and a.dtype is values.dtype is not dtypes.bool
            ):
                sums = op("UnsortedSegmentSum", values, places, scalar(a.size), shape=(a.size,))
                flat = self.function(flat, sums)
            else:
                self._apply_at(flat, places, values)
            a[...] = reshaped(flat, sizes(a))

    def _apply_at(self, flat: Tensor, places: Tensor, values: Tensor | None) -> None:
        order = argsort(places)
        places, values = places[order], None if values is None else values[order]
        can_scan = values is not None and self.name in _ASSOCIATIVE and values.dtype is flat.dtype
        if (
            values is not None
            and can_scan
            and self.function(flat[:0], flat[:0]).dtype is flat.dtype
        ):
            # Of the writes to one place, the last stays, and that has its whole group's result.
            flat[places] = self.function(flat[places], self._scan(values, places))
            return
        turns = iota(len(places)) - searchsorted(places, places)
        for turn in range(int(reductions.max(turns)) + 1 if len(places) else 0):
            now = places[turns == turn]
            flat[now] = self.function(
                flat[now], *([] if values is None else [values[turns == turn]])
            )


@cache
def ufunc(function: Any, doc: str | None = None, theirs: np.ufunc | None = None) -> Ufunc:
    """Makes a ufunc of a function, or of an entry like those in `kernels`, which then needs `doc`.

    `theirs`, or else NumPy's ufunc of the same name, gives its number of operands and its identity.
    """
    name = getattr(function, "name", None) or function.__name__
    plain = getattr(function, "apply", function)
    calls = _Calls(plain, theirs or getattr(np, name))
    count, general = calls.theirs.nin, calls.call

    def call(*args: Any, **kwargs: Any) -> Any:
        return general(*args, **kwargs) if kwargs or len(args) != count else plain(*args)

    names = ["x"] if count == 1 else ["x1", "x2"]
    _, out, *keywords = inspect.signature(general).parameters.values()
    parameters = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in names]
    parameters += [out.replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD), *keywords]
    call.__name__, call.__qualname__, call.__doc__ = name, name, doc or function.__doc__
    call.__module__ = (
        "teletensor"  # So that it can be pickled, as a function that is defined there.
    )
    vars(call).update(
        {
            each: getattr(calls, each)
            for each in ("outer", "reduce", "accumulate", "reduceat", "at")
        },
        __signature__=inspect.Signature(parameters),
    )
    return call  # type: ignore[return-value]
