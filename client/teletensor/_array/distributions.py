"""A generator's distributions that are made from others, or have a kernel with parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from teletensor._array import elementwise as ew, reductions
from teletensor._array.creation import DeviceLike, Dimensions
from teletensor._array.joining import stack
from teletensor._array.linalg.factorisations import eigh
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.ops import cast, known_shape, op, require
from teletensor._array.rules.promotion import is_scalar
from teletensor._array.rules.shapes import broadcast, check_broadcasts_to, read_shape
from teletensor._array.rules.sizes import Size, common_sizes, expanded, static, vector
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError

Shape = Dimensions | None

# What a parameter must satisfy, by the words that an error has for it.
_RULES: dict[str, Callable[[Any], Any]] = {
    "a number": lambda x: x == x,
    "positive": lambda x: x > 0,
    "at least 0": lambda x: x >= 0,
    "from 0 to 1": lambda x: (x >= 0) & (x <= 1),
    "above 0, and at most 1": lambda x: (x > 0) & (x <= 1),
}


def dimensions(name: str, size: Shape, *parameters: Any) -> list[Size]:
    """Returns the sizes of a draw: `size`, or else those that its parameters broadcast to."""
    tensors = [each for each in parameters if isinstance(each, Tensor)]
    if size is None:
        return common_sizes(name, tensors) if tensors else []
    dims = read_shape(name, size)
    check_broadcasts_to(name, broadcast(name, *map(known_shape, tensors)), dims)
    return list(dims)


def parameter(name: str, what: str, value: Any, rule: str) -> Tensor:
    """Returns a parameter as `float64`. A number is checked at once, and a tensor on the worker."""
    holds, message = _RULES[rule], f"{name}: {what} must be {rule}"
    if is_scalar(value) and not holds(value):
        raise InvalidArgumentError(f"{message}, not {value}")
    x = asarray(value, dtypes.float64)
    return x if is_scalar(value) else require(x, holds(x), message)


class _Draws:
    """The basic draws from which one call's result is made. All are `float64`, of its shape."""

    def __init__(self, generator: "Distributions", dims: list[Size]) -> None:
        self._generator, self._dims = generator, dims

    def uniform(self) -> Tensor:
        """Draws numbers between 0 and 1, and never either."""
        values = self._generator._draw("StatelessRandomUniform", self._dims, dtypes.float64)
        return values + 2.0**-53

    def normal(self) -> Tensor:
        return self._generator._draw("StatelessRandomNormal", self._dims, dtypes.float64)

    def exponential(self) -> Tensor:
        return -ew.log(self.uniform())

    def _with_parameters(self, kernel: str, *parameters: Tensor, **attrs: Any) -> Tensor:
        dims, seed = self._dims, self._generator._seed()
        inputs = [each if each.ndim == 0 else expanded(each, dims) for each in parameters]
        if not dims:  # The kernels want an axis.
            return _Draws(self._generator, [1])._with_parameters(kernel, *inputs, **attrs)[0]
        return op(kernel, vector(dims), seed, *inputs, shape=static(dims), **attrs)

    def gamma(self, shape: Tensor) -> Tensor:
        values = self._with_parameters("StatelessRandomGammaV2", select(shape > 0, shape, 1))
        return select(shape > 0, values, 0)

    def chisquare(self, df: Tensor) -> Tensor:
        return 2 * self.gamma(df / 2)

    def poisson(self, mean: Tensor) -> Tensor:
        return self._with_parameters("StatelessRandomPoisson", mean, dtype=dtypes.int64)

    def binomial(self, n: Tensor, p: Tensor) -> Tensor:
        n, p = expanded(ew.floor(n), self._dims), expanded(p, self._dims)
        return self._with_parameters("StatelessRandomBinomial", n, p, dtype=dtypes.int64)


class Distributions(ABC):
    """The methods of `Generator` that have the names and the parameters of NumPy's."""

    @abstractmethod
    def _seed(self) -> Tensor:
        """Advances the state, and returns a seed for a stateless random op."""

    @abstractmethod
    def _draw(self, kernel: str, dims: list[Size], dtype: DType) -> Tensor:
        """Runs a stateless random op that has no parameters."""

    @abstractmethod
    def _create(self, device: DeviceLike, make: Callable[[DType], Tensor], *given: Any) -> Tensor:
        """Calls `make` with the default float, on the device that the result is for."""

    def _sample(
        self, name: str, size: Shape, formula: Callable[..., Tensor], **given: tuple[Any, str]
    ) -> Tensor:
        """Calls `formula` with `_Draws` and the parameters. Each is given with its rule."""

        def make(default_float: DType) -> Tensor:
            parameters = [parameter(name, what, *each) for what, each in given.items()]
            values = formula(_Draws(self, dimensions(name, size, *parameters)), *parameters)
            return cast(values, default_float) if values.dtype._kind == "float" else values

        return self._create(None, make, *(value for value, _ in given.values()))

    def _scaled(
        self, name: str, loc: Any, scale: Any, size: Shape, unit: Callable[[_Draws], Tensor]
    ) -> Tensor:
        return self._sample(
            name,
            size,
            lambda draw, m, s: unit(draw) * s + m,
            loc=(loc, "a number"),
            scale=(scale, "at least 0"),
        )

    def exponential(self, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws exponential numbers with mean `scale`."""
        return self._scaled("exponential", 0, scale, size, _Draws.exponential)

    def standard_exponential(self, size: Shape = None, dtype: Any = None) -> Tensor:
        """Draws exponential numbers with mean 1."""
        return _in_dtype(self.exponential(1, size), dtype)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws from the gamma distribution."""
        return self._sample(
            "gamma",
            size,
            lambda draw, k, s: draw.gamma(k) * s,
            shape=(shape, "at least 0"),
            scale=(scale, "at least 0"),
        )

    def standard_gamma(self, shape: Any, size: Shape = None, dtype: Any = None) -> Tensor:
        """Draws from the gamma distribution with scale 1."""
        return _in_dtype(self.gamma(shape, 1, size), dtype)

    def beta(self, a: Any, b: Any, size: Shape = None) -> Tensor:
        """Draws from the beta distribution."""

        def formula(draw: _Draws, a: Tensor, b: Tensor) -> Tensor:
            return 1 / (1 + ew.exp(_log_gamma(draw, b) - _log_gamma(draw, a)))

        return self._sample("beta", size, formula, a=(a, "positive"), b=(b, "positive"))

    def chisquare(self, df: Any, size: Shape = None) -> Tensor:
        """Draws from the chi-squared distribution with `df` degrees of freedom."""
        return self._sample("chisquare", size, _Draws.chisquare, df=(df, "positive"))

    def f(self, dfnum: Any, dfden: Any, size: Shape = None) -> Tensor:
        """Draws from the F distribution."""
        return self._sample(
            "f",
            size,
            lambda draw, m, n: (draw.chisquare(m) / m) / (draw.chisquare(n) / n),
            dfnum=(dfnum, "positive"),
            dfden=(dfden, "positive"),
        )

    def standard_t(self, df: Any, size: Shape = None) -> Tensor:
        """Draws from Student's t distribution with `df` degrees of freedom."""
        return self._sample(
            "standard_t",
            size,
            lambda draw, n: draw.normal() / ew.sqrt(draw.chisquare(n) / n),
            df=(df, "positive"),
        )

    def standard_cauchy(self, size: Shape = None) -> Tensor:
        """Draws from the Cauchy distribution with median 0 and scale 1."""
        return self._sample("standard_cauchy", size, lambda draw: draw.normal() / draw.normal())

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws numbers whose logarithms are normal."""
        return self._sample(
            "lognormal",
            size,
            lambda draw, m, s: ew.exp(draw.normal() * s + m),
            mean=(mean, "a number"),
            sigma=(sigma, "at least 0"),
        )

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws from the Laplace distribution."""
        return self._scaled(
            "laplace", loc, scale, size, lambda x: x.exponential() - x.exponential()
        )

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws from the logistic distribution."""
        return self._scaled("logistic", loc, scale, size, lambda x: ew.log(1 / x.uniform() - 1))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws from the Gumbel distribution of maxima."""
        return self._scaled("gumbel", loc, scale, size, lambda x: -ew.log(x.exponential()))

    def rayleigh(self, scale: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws from the Rayleigh distribution."""
        return self._scaled("rayleigh", 0, scale, size, lambda x: ew.sqrt(2 * x.exponential()))

    def weibull(self, a: Any, size: Shape = None) -> Tensor:
        """Draws from the Weibull distribution with shape `a` and scale 1."""
        return self._sample(
            "weibull", size, lambda draw, a: draw.exponential() ** (1 / a), a=(a, "positive")
        )

    def pareto(self, a: Any, size: Shape = None) -> Tensor:
        """Draws from the Lomax distribution, which is Pareto's less 1, as NumPy does."""
        return self._sample(
            "pareto", size, lambda draw, a: ew.expm1(draw.exponential() / a), a=(a, "positive")
        )

    def power(self, a: Any, size: Shape = None) -> Tensor:
        """Draws numbers from 0 to 1 whose density is `a * x ** (a - 1)`."""
        return self._sample(
            "power", size, lambda draw, a: draw.uniform() ** (1 / a), a=(a, "positive")
        )

    def triangular(self, left: Any, mode: Any, right: Any, size: Shape = None) -> Tensor:
        """Draws from the triangular distribution."""

        def formula(draw: _Draws, left: Tensor, mode: Tensor, right: Tensor) -> Tensor:
            is_sound = (left <= mode) & (mode <= right) & (left < right)
            width = require(right - left, is_sound, "triangular: needs left <= mode <= right")
            share = draw.uniform()
            rising = left + ew.sqrt(share * width * (mode - left))
            falling = right - ew.sqrt((1 - share) * width * (right - mode))
            return select(share * width <= mode - left, rising, falling)

        given = {"left": left, "mode": mode, "right": right}
        return self._sample(
            "triangular", size, formula, **{what: (x, "a number") for what, x in given.items()}
        )

    def poisson(self, lam: Any = 1.0, size: Shape = None) -> Tensor:
        """Draws counts of events whose mean is `lam`."""
        return self._sample("poisson", size, _Draws.poisson, lam=(lam, "at least 0"))

    def binomial(self, n: Any, p: Any, size: Shape = None) -> Tensor:
        """Draws how many of `n` trials succeed, if each does with probability `p`."""
        return self._sample(
            "binomial", size, _Draws.binomial, n=(n, "at least 0"), p=(p, "from 0 to 1")
        )

    def negative_binomial(self, n: Any, p: Any, size: Shape = None) -> Tensor:
        """Draws how many trials fail before `n` succeed."""
        return self._sample(
            "negative_binomial",
            size,
            lambda draw, n, p: draw.poisson(draw.gamma(n) * (1 - p) / p),
            n=(n, "positive"),
            p=(p, "above 0, and at most 1"),
        )

    def geometric(self, p: Any, size: Shape = None) -> Tensor:
        """Draws how many trials it takes until one succeeds."""

        def formula(draw: _Draws, p: Tensor) -> Tensor:
            return cast(ew.floor(draw.exponential() / -ew.log1p(-p)), dtypes.int64) + 1

        return self._sample("geometric", size, formula, p=(p, "above 0, and at most 1"))

    def dirichlet(self, alpha: Any, size: Shape = None) -> Tensor:
        """Draws vectors of shares that add up to 1."""

        def formula(draw: _Draws, alpha: Tensor) -> Tensor:
            logs = _log_gamma(draw, alpha)
            parts = ew.exp(logs - reductions.max(logs, -1, keepdims=True))
            return parts / reductions.sum(parts, -1, keepdims=True)

        return self._sample(
            "dirichlet",
            _with_last("dirichlet", size, len(alpha)),
            formula,
            alpha=(alpha, "positive"),
        )

    def multinomial(self, n: Any, pvals: Any, size: Shape = None) -> Tensor:
        """Draws how many of `n` trials have each outcome. The last takes what chance is left."""

        def make(_: DType) -> Tensor:
            left = parameter("multinomial", "n", n, "at least 0")
            chances = parameter("multinomial", "pvals", pvals, "from 0 to 1")
            before = reductions.cumsum(chances, -1) - chances
            before = require(before, before <= 1 + 1e-6, "multinomial: pvals add up to over 1")
            shares = ew.clip(select(before < 1, chances / (1 - before), 0), 0, 1)
            draw = _Draws(self, dims := dimensions("multinomial", size, left, shares[..., 0]))
            counts = []
            for outcome in range(chances.shape[-1] - 1):
                counts.append(draw.binomial(left, shares[..., outcome]))
                left = left - counts[-1]
            return stack([*counts, expanded(cast(left, dtypes.int64), dims)], -1)

        return self._create(None, make, n, pvals)

    def multivariate_normal(self, mean: Any, cov: Any, size: Shape = None) -> Tensor:
        """Draws normal vectors with this mean and covariance matrix."""
        name = "multivariate_normal"

        def make(default_float: DType) -> Tensor:
            middle, spread = asarray(mean, dtypes.float64), asarray(cov, dtypes.float64)
            if middle.ndim != 1 or spread.shape != middle.shape * 2:
                raise InvalidArgumentError(
                    f"{name}: shapes {middle.shape} and {spread.shape} do not fit"
                )
            values, axes = eigh(spread)
            is_sound = values >= -1e-6 * reductions.max(abs(values))
            values = require(values, is_sound, f"{name}: cov is not positive semidefinite")
            units = _Draws(self, list(_with_last(name, size, len(middle)))).normal()
            return cast(units @ (axes * ew.sqrt(ew.maximum(values, 0))).T + middle, default_float)

        return self._create(None, make, mean, cov)


def _log_gamma(draw: _Draws, shape: Tensor) -> Tensor:
    """Draws the logarithms of gamma numbers, which for a small shape would themselves be 0."""
    return ew.log(draw.gamma(shape + 1)) - draw.exponential() / shape


def _with_last(name: str, size: Shape, length: int) -> tuple[int, ...]:
    return *(() if size is None else read_shape(name, size)), length


def _in_dtype(values: Tensor, dtype: Any) -> Tensor:
    return values if dtype is None else cast(values, as_dtype(dtype))
