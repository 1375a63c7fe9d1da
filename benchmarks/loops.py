"""Programs that loop over elements or rows: NumPy, beside `tt.fori_loop` under `jit_compile`.

Our times include the call and the fetch of the result. The first call, which traces and compiles,
is shown by itself. Run it with `python benchmarks/loops.py`.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import teletensor as tt

REPEATS = 5
SWEEPS = 8


def relax_in_numpy(grid: Any) -> Any:
    """Gauss-Seidel sweeps. Each point takes the mean of its neighbours, two of them already new."""
    grid = grid.copy()
    rows, columns = grid.shape
    for _ in range(SWEEPS):
        for i in range(1, rows - 1):
            others = grid[i - 1, 1:-1] + grid[i + 1, 1:-1] + grid[i, 2:]
            for j in range(1, columns - 1):
                grid[i, j] = (others[j - 1] + grid[i, j - 1]) / 4
    return grid


def relax(grid: Any) -> Any:
    rows, columns = grid.shape

    def row(i: Any, grid: Any) -> Any:
        others = grid[i - 1, 1:-1] + grid[i + 1, 1:-1] + grid[i, 2:]

        def point(j: Any, grid: Any) -> Any:
            grid[i, j] = (others[j - 1] + grid[i, j - 1]) / 4
            return grid

        return tt.fori_loop(1, columns - 1, point, grid)

    return tt.fori_loop(0, SWEEPS, lambda _, grid: tt.fori_loop(1, rows - 1, row, grid), grid)


def edit_distances_in_numpy(first: Any, second: Any) -> Any:
    """The table of edit distances between all prefixes of two strings."""
    table = np.arange(len(first) + 1)[:, None] + np.arange(len(second) + 1)
    for i in range(len(first)):
        for j in range(len(second)):
            gap = min(table[i, j + 1], table[i + 1, j]) + 1
            table[i + 1, j + 1] = min(gap, table[i, j] + (first[i] != second[j]))
    return table


def edit_distances(first: Any, second: Any) -> Any:
    def row(i: Any, table: Any) -> Any:
        def cell(j: Any, table: Any) -> Any:
            gap = tt.minimum(table[i, j + 1], table[i + 1, j]) + 1
            table[i + 1, j + 1] = tt.minimum(gap, table[i, j] + (first[i] != second[j]))
            return table

        return tt.fori_loop(0, len(second), cell, table)

    table = tt.arange(len(first) + 1)[:, None] + tt.arange(len(second) + 1)
    return tt.fori_loop(0, len(first), row, table)


def cholesky_in_numpy(matrix: Any) -> Any:
    """The lower factor, one element at a time."""
    lower = np.zeros_like(matrix)
    for i in range(len(matrix)):
        for j in range(i):
            lower[i, j] = (matrix[i, j] - lower[i, :j] @ lower[j, :j]) / lower[j, j]
        lower[i, i] = np.sqrt(matrix[i, i] - lower[i, :i] @ lower[i, :i])
    return lower


def cholesky(matrix: Any) -> Any:
    # `lower[i, :j]` has a size that XLA cannot know. Whole rows do, as the rest is still zero.
    def row(i: Any, lower: Any) -> Any:
        def element(j: Any, lower: Any) -> Any:
            lower[i, j] = (matrix[i, j] - (lower[i] * lower[j]).sum()) / lower[j, j]
            return lower

        lower = tt.fori_loop(0, i, element, lower)
        lower[i, i] = tt.sqrt(matrix[i, i] - (lower[i] * lower[i]).sum())
        return lower

    return tt.fori_loop(0, len(matrix), row, tt.zeros_like(matrix))


class Case(NamedTuple):
    name: str
    in_numpy: Callable[..., Any]
    ours: Callable[..., Any]
    inputs: list[Any]


def cases() -> list[Case]:
    random = np.random.default_rng(0)
    square = random.normal(size=(200, 200))
    strings = list(random.integers(4, size=(2, 500)))
    return [
        Case("Gauss-Seidel, 200 x 200", relax_in_numpy, relax, [square]),
        Case("edit distance, 500 x 500", edit_distances_in_numpy, edit_distances, strings),
        Case("Cholesky, 200 x 200", cholesky_in_numpy, cholesky, [square @ square.T + np.eye(200)]),
    ]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """Milliseconds, and the result."""
    start = time.perf_counter()
    result = run()
    return (time.perf_counter() - start) * 1e3, result


def compare(case: Case) -> str:
    function = tt.function(case.ours, jit_compile=True)
    tensors = [tt.asarray(each) for each in case.inputs]
    runs = [lambda: case.in_numpy(*case.inputs), lambda: function(*tensors).numpy()]
    first, found = timed(runs[1])
    np.testing.assert_allclose(found, runs[0](), rtol=1e-8, atol=1e-10)
    theirs, ours = (min(timed(run)[0] for _ in range(REPEATS)) for run in runs)
    return f"| {case.name} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} | {first:.0f} |"


def main() -> None:
    print("| program | NumPy, ms | ours, ms | ours / NumPy | our first call, ms |")
    print("|---|---|---|---|---|")
    with tt.local(default_float=tt.float64):
        for case in cases():
            print(compare(case), flush=True)


if __name__ == "__main__":
    main()
