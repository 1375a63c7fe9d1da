"""The programs that `programs.py` times. `xp` is NumPy, or a library that stands in for it.

JAX's arrays cannot be written to, so a program that writes has a second form, as JAX's users
would write it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Program = Callable[..., Any]
STENCIL_STEPS, MEANS_STEPS, ROWS = 10, 5, 300


class Case(NamedTuple):
    about: str
    inputs: Callable[[np.random.Generator], list[Any]]
    program: Program
    in_jax: Program | None = None
    can_jit: bool = True  # JAX cannot compile a result whose size depends on the data.
    tolerance: float = 1e-8  # Of a result's largest element.


def stencil(xp: Any, grid: Any) -> Any:
    for _ in range(STENCIL_STEPS):
        grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
    return grid


def stencil_in_jax(xp: Any, grid: Any) -> Any:
    from jax import lax

    def step(_: Any, grid: Any) -> Any:
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        return grid.at[1:-1, 1:-1].set(around / 4)

    return lax.fori_loop(0, STENCIL_STEPS, step, grid)


def haversine(xp: Any, north1: Any, east1: Any, north2: Any, east2: Any) -> Any:
    across = xp.cos(north1) * xp.cos(north2) * xp.sin((east2 - east1) / 2) ** 2
    return 2 * 6371 * xp.arcsin(xp.sqrt(xp.sin((north2 - north1) / 2) ** 2 + across))


def k_means(xp: Any, points: Any, centres: Any) -> Any:
    for _ in range(MEANS_STEPS):
        nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        members = xp.astype(nearest[:, None] == xp.arange(len(centres)), points.dtype)
        centres = members.T @ points / members.sum(axis=0)[:, None]
    return centres


def covariance(xp: Any, table: Any) -> Any:
    scores = (table - table.mean(axis=0)) / xp.std(table, axis=0, correction=1)
    return scores.T @ scores / (len(table) - 1)


def least_squares(xp: Any, features: Any, targets: Any) -> Any:
    slopes = xp.linalg.solve(features.T @ features, features.T @ targets)
    return slopes, xp.sqrt(((features @ slopes - targets) ** 2).mean())


def attention(xp: Any, queries: Any, keys: Any, values: Any) -> Any:
    scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
    shares = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True) @ values


def fill_rows(xp: Any, row: Any) -> Any:
    out = xp.zeros((ROWS, len(row)))
    for i in range(ROWS):
        out[i] = row
    return out


def fill_rows_in_jax(xp: Any, row: Any) -> Any:
    from jax import lax

    return lax.fori_loop(0, ROWS, lambda i, out: out.at[i].set(row), xp.zeros((ROWS, len(row))))


def smooth(xp: Any, series: Any) -> Any:
    for i in range(1, len(series)):
        series[i] = 0.9 * series[i - 1] + 0.1 * series[i]
    return series


def smooth_in_jax(xp: Any, series: Any) -> Any:
    from jax import lax

    def step(i: Any, series: Any) -> Any:
        return series.at[i].set(0.9 * series[i - 1] + 0.1 * series[i])

    return lax.fori_loop(1, len(series), step, series)


def svd(xp: Any, matrix: Any) -> Any:
    left, values, right = xp.linalg.svd(matrix, full_matrices=False)
    return abs(left), values, abs(right)  # Each vector's sign is arbitrary.


def _uniform(*shapes: int | tuple[int, ...]) -> Callable[[np.random.Generator], list[Any]]:
    return lambda rng: [rng.random(shape) - 0.5 for shape in shapes]


CASES = {
    "stencil": Case("10 steps on 1500 x 1500", _uniform((1500, 1500)), stencil, stencil_in_jax),
    "haversine": Case("2M pairs", _uniform(*[2_000_000] * 4), haversine),
    "k-means": Case("5 steps, 50,000 x 8, 16 means", _uniform((50_000, 8), (16, 8)), k_means),
    "covariance": Case("standardised, 100,000 x 64", _uniform((100_000, 64)), covariance),
    "least-squares": Case("100,000 x 100", _uniform((100_000, 100), 100_000), least_squares),
    "attention": Case(
        "8 heads of 1024 x 64, float32",
        lambda rng: list(rng.standard_normal((3, 8, 1024, 64), np.float32)),
        attention,
        tolerance=1e-4,
    ),
    "fill-rows": Case(
        "`out[i] = row`, 300 x 50,000", _uniform(50_000), fill_rows, fill_rows_in_jax
    ),
    "sort": Case("2M", _uniform(2_000_000), lambda xp, x: xp.sort(x)),
    "argsort": Case("2M", _uniform(2_000_000), lambda xp, x: xp.argsort(x)),
    "unique-counts": Case(
        "2M integers, 100,000 distinct",
        lambda rng: [rng.integers(0, 100_000, 2_000_000)],
        lambda xp, x: tuple(xp.unique_counts(x)),
        can_jit=False,
    ),
    "matmul": Case("1500 x 1500", _uniform((1500, 1500), (1500, 1500)), lambda xp, a, b: a @ b),
    "solve": Case(
        "1500 x 1500", _uniform((1500, 1500), (1500, 10)), lambda xp, a, b: xp.linalg.solve(a, b)
    ),
    "svd": Case("500 x 500", _uniform((500, 500)), svd),
    "element-loop": Case("a moving average of 5,000", _uniform(5000), smooth, smooth_in_jax),
}
