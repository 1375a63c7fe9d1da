"""Random numbers, made on the worker."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._array import compiled_random, elementwise, reductions
from teletensor._array.creation import DeviceLike, Dimensions, create
from teletensor._array.distributions import Distributions, dimensions, parameter
from teletensor._array.indexing import take, take_along_axis
from teletensor._array.rules.conversion import as_tensor, compute_device, target_device
from teletensor._array.rules.ops import cast, constant, goes_to_xla, known_shape, op, require
from teletensor._array.rules.promotion import is_scalar
from teletensor._array.rules.shapes import (
    count,
    incompatible,
    integer,
    read_axis,
)
from teletensor._array.rules.sizes import (
    Size,
    flattened,
    iota,
    reshaped,
    sizes,
    static,
    vector,
)
from teletensor._array.slicing import Span, sliced
from teletensor._array.sorting import argsort, searchsorted
from teletensor._array.variable import Variable
from teletensor._core.placement import resolve
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_FLOAT_KERNELS = {
    "normal": "StatelessRandomNormal",
    "truncated_normal": "StatelessTruncatedNormal",
    "uniform": "StatelessRandomUniform",
}
_KEY_STEP = 0x1E3779B97F4A7C15  # Far from any difference between keys that a program would pick.


class Generator(Distributions):
    """A stream of random tensors. `default_rng` makes one.

    Its state is a variable on the worker, which no other generator or client shares. A seed gives
    the same stream each time, but not NumPy's.
    """

    def __init__(self, seed: Any = None, *, device: DeviceLike = None) -> None:
        try:
            sequence = (
                seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
            )
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                f"a seed is None or integers from 0, not {seed!r:.60}"
            ) from None
        target = target_device(None) if device is None else resolve(device)
        self._device = compute_device(target._as_scope())
        # A mesh draws from one seed, which its first device keeps.
        home = self._device._members()[0] if self._device._divides_work else self._device
        # A 128-bit counter and a key. Each draw is seeded by the key and the lower half.
        start, key = sequence.generate_state(2, np.uint64).view(np.int64)
        self._state = Variable(np.array([start, 0, key]), home, trainable=False)

    @property
    def state(self) -> Variable:
        """The variable that decides the rest of the stream.

        Save it, and assign it later, to go on from a checkpoint.
        """
        return self._state

    def __deepcopy__(self, memo: object) -> "Generator":
        twin = copy.copy(self)
        twin._state = copy.deepcopy(self._state)
        return twin

    def _seed(self) -> Tensor:
        step = constant(compiled_random.PHILOX, dtypes.int32), constant(1, dtypes.uint64)
        state = op("RngReadAndSkip", self._state._resource, *step, shape=(3,))
        return sliced(state, (Span(step=2),))

    def _draw(self, kernel: str, dims: list[Size], dtype: DType) -> Tensor:
        seed = self._seed()
        if goes_to_xla():
            return compiled_random.KERNELS[kernel](dims, seed, dtype)
        return op(kernel, vector(dims), seed, shape=static(dims), dtype=dtype)

    def _create(self, device: DeviceLike, make: Callable[[DType], Tensor], *given: Any) -> Tensor:
        """Calls `make` for a result on `device`, else on the scope's, else on the generator's.

        If one of the `given` parameters is on a mesh, that comes before the generator's.
        """
        homes = (x._handle.home for x in given if isinstance(x, Tensor) and x.device._divides_work)
        wanted = device or current_scope().device or next(homes, self._device)
        return create(resolve(wanted, self._device._context), make)

    def _floats(
        self,
        name: str,
        size: Dimensions | None,
        dtype: Any,
        device: DeviceLike,
        offset: Any,
        other: Any,
    ) -> Tensor:
        """Draws numbers for the method `name`, and scales and shifts them.

        `offset` and `other` are the mean and the deviation, or the low and the high end.
        """

        def make(default_float: DType) -> Tensor:
            wanted = default_float if dtype is None else as_dtype(dtype)
            if wanted._kind != "float":
                raise InvalidTypeError(f"{name}: the dtype must be real floating, not {wanted}")
            first, second = (
                each if is_scalar(each) else cast(as_tensor(each), wanted)
                for each in (offset, other)
            )
            dims = dimensions(name, size, first, second)
            scale = second - first if name == "uniform" else second
            values = self._draw(_FLOAT_KERNELS[name], dims, dtype=wanted)
            values = values if is_scalar(scale) and scale == 1 else values * scale
            return values if is_scalar(first) and first == 0 else values + first

        return self._create(device, make, offset, other)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Dimensions | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Draws normal numbers with mean `loc` and standard deviation `scale`."""
        if is_scalar(scale) and scale < 0:
            raise InvalidArgumentError(f"normal: scale cannot be negative, but is {scale}")
        return self._floats("normal", size, dtype, device, loc, scale)

    def truncated_normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Dimensions | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Draws as `normal` does, but only within two `scale`s of `loc`."""
        return self._floats("truncated_normal", size, dtype, device, loc, scale)

    def standard_normal(
        self, size: Dimensions | None = None, dtype: Any = None, *, device: DeviceLike = None
    ) -> Tensor:
        """Draws normal numbers with mean 0 and standard deviation 1."""
        return self._floats("normal", size, dtype, device, 0, 1)

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Dimensions | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Draws numbers spread evenly from `low` up to `high`."""
        return self._floats("uniform", size, dtype, device, low, high)

    def random(
        self, size: Dimensions | None = None, dtype: Any = None, *, device: DeviceLike = None
    ) -> Tensor:
        """Draws numbers spread evenly from 0 up to 1."""
        return self._floats("uniform", size, dtype, device, 0, 1)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Dimensions | None = None,
        dtype: Any = dtypes.int64,
        endpoint: bool = False,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """Draws integers from `low` up to `high`, or from 0 up to `low`.

        The top is left out, unless `endpoint` is true.
        """
        wanted = as_dtype(dtype)
        if wanted._kind not in ("bool", "int", "uint"):
            raise InvalidTypeError(f"integers: the dtype must be an integer, not {wanted}")
        low, high = (0, low) if high is None else (low, high)

        def make(_: DType) -> Tensor:
            if is_scalar(low) and is_scalar(high):
                least, span = _checked_range(low, high, endpoint, wanted)
                first, width = (constant(each % 2**64, dtypes.uint64) for each in (least, span))
            else:
                first, last = (cast(as_tensor(each), dtypes.int64) for each in (low, high))
                width = last - first + int(endpoint)
                width = require(width, width > 0, "integers: high must be above low")
                first, width, span = cast(first, dtypes.uint64), cast(width, dtypes.uint64), 0
            values = self._bits(dimensions("integers", size, first, width))
            if span == 2**64:
                return cast(values + first, wanted)
            if span > 2**48:  # Here the remainder would visibly favour the low values.
                limit = 2**64 - 2**64 % span - 1
                for _attempt in range(16):
                    values = elementwise.where(values > limit, self._bits(sizes(values)), values)
            return cast(values % width + first, wanted)

        return self._create(device, make, low, high)

    def _bits(self, dims: list[Size]) -> Tensor:
        return self._draw("StatelessRandomUniformFullInt", dims, dtype=dtypes.uint64)

    def permutation(self, x: Any, axis: int = 0, *, device: DeviceLike = None) -> Tensor:
        """Returns a shuffled copy of `x` along `axis`, or of `arange(x)` for an integer."""

        def make(_: DType) -> Tensor:
            source = iota(count("permutation", "x", x)) if is_scalar(x) else as_tensor(x)
            along = read_axis("permutation", axis, source.ndim)
            return take(source, argsort(self._bits([sizes(source)[along]])), along)

        return self._create(device or current_scope().device or _home_of(x), make)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Shuffles a tensor along `axis`, or a list, in place."""
        if isinstance(x, Tensor):
            x[...] = self.permutation(x, axis)
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self.permutation(x.shape[axis]).numpy(), axis)
        else:
            x[:] = [x[index] for index in self.permutation(len(x)).tolist()]

    def permuted(self, x: Any, *, axis: int | None = None) -> Tensor:
        """Returns a copy with each vector along `axis` shuffled on its own, or else the whole."""
        x = as_tensor(x)
        if axis is None:
            return reshaped(self.permutation(flattened(x)), sizes(x))
        return self._create(
            current_scope().device or _home_of(x),
            lambda _: take_along_axis(x, argsort(self._bits(sizes(x)), axis), axis),
        )

    def choice(
        self,
        a: Any,
        size: Dimensions | None = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        """Draws from the slices of `a` along `axis`, or from `arange(a)` for an integer.

        `p` has the probability of each. Without `replace`, none is drawn twice.
        """
        source = None if is_scalar(a) or getattr(a, "ndim", 1) == 0 else as_tensor(a)
        options = (
            count("choice", "a", a)
            if source is None
            else source.shape[read_axis("choice", axis, source.ndim)]
        )
        dims = dimensions("choice", size)
        if (number := math.prod(dims)) > (options if not replace or not options else number):
            raise InvalidArgumentError(f"choice: cannot draw {number} of {options}")

        def make(_: DType) -> Tensor:
            picks = reshaped(self._picks(options, number, replace, p), dims)
            return picks if source is None else take(source, picks, axis)

        return self._create(current_scope().device or _home_of(a), make)

    def _picks(self, options: int, number: int, replace: bool, p: Any) -> Tensor:
        """Draws a vector of `number` integers below `options`, for `choice`."""
        if p is None:
            return (
                self.integers(max(options, 1), size=number)
                if replace
                else self.permutation(options)[:number]
            )
        chances = parameter("choice", "p", p, "at least 0")
        if chances.shape != (options,):
            raise InvalidArgumentError(f"choice: p has shape {chances.shape}, and not ({options},)")
        running = reductions.cumsum(chances)
        total = require(running[-1], abs(running[-1] - 1) < 1e-3, "choice: p does not add up to 1")
        if replace:
            return searchsorted(running / total, self.random(number, dtypes.float64), "right")
        # The first in a race, in which each runs for an exponential time over its probability.
        times = -elementwise.log1p(-self.random(options, dtypes.float64)) / (chances / total)
        is_enough = reductions.count_nonzero(chances) >= number
        return require(argsort(times)[:number], is_enough, "choice: too few have a probability")


class _KeyedGenerator(Generator):
    """A generator with no variable. It counts its draws here, and adds that to its key."""

    def __init__(self, key: Tensor, device: DeviceLike) -> None:
        self._key, self._draws = key, 0
        self._device = compute_device(key.device if device is None else resolve(device)._as_scope())

    @property
    def state(self) -> Variable:
        raise AttributeError("a generator made from a key has no state; keep its key")

    def __deepcopy__(self, memo: object) -> "Generator":
        return copy.copy(self)

    def _seed(self) -> Tensor:
        offset, self._draws = self._draws * _KEY_STEP % 2**63, self._draws + 1
        return self._key + constant([offset, 0], dtypes.int64) if offset else self._key


def from_key(key: Any, *, device: DeviceLike = None) -> Generator:
    """Makes a generator whose stream follows from `key` alone, which is two integers.

    It keeps nothing on a worker, so the key may be an argument of a traced or mapped function.
    Make it inside such a function, or each call will repeat the first one's numbers.
    """
    key = as_tensor(key)
    if key.dtype._kind not in ("int", "uint") or incompatible(known_shape(key), (2,)):
        raise InvalidArgumentError(
            f"from_key: a key is two integers, not {key.dtype} of shape {known_shape(key)}"
        )
    return _KeyedGenerator(snapshot(cast(key, dtypes.int64)), device)


def _home_of(x: Any) -> DeviceLike:
    return x.device if isinstance(x, Tensor) and x.device._runs_ops else None


def _checked_range(low: Any, high: Any, endpoint: bool, dtype: DType) -> tuple[int, int]:
    """Checks the bounds of `integers`, and returns the least value and how many there are."""
    least = integer("integers", "low", low)
    most = integer("integers", "high", high)
    if not endpoint:
        most -= 1
    if most < least:
        raise InvalidArgumentError(f"integers: high must be above low: {low} and {high}")
    info = None if dtype is dtypes.bool else np.iinfo(dtype.dtype)
    if least < (info.min if info else 0) or most > (info.max if info else 1):
        raise InvalidArgumentError(f"integers: {low} to {high} does not fit in {dtype}")
    return least, most - least + 1


def default_rng(seed: Any = None, *, device: DeviceLike = None) -> Generator:
    """Makes a generator, whose state lives on `device`. With no seed it is unpredictable."""
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)


__all__ = ["Generator", "default_rng", "from_key"]
