"""Factorisations and Fourier transforms. A stack of them is split by its leading dimensions."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from teletensor._array.rules.ops import constant, op, ops
from teletensor._array.rules.sizes import filled, iota, transposed, with_axis
from teletensor._array.slicing import Span, along, with_slice
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once, whole_on
from teletensor._sharding.labels import Term, by_labels, from_the_end
from teletensor._sharding.parts import (
    built,
    nothing,
    parts_of,
    spec_of,
    tiling_of,
)
from teletensor._sharding.regions import Region, bounds_of, replaced, shape_of
from teletensor._sharding.resharding import Blocks, replicated, retiled
from teletensor._sharding.tilings import Tiling
from teletensor._wire import dtypes


def _is_known(shape: Any) -> bool:
    return shape is not None and None not in shape


def _batched(call: Call, inner: Sequence[int]) -> list[Tensor]:
    """Runs an op whose first inputs need their last `inner` dimensions whole."""
    terms: list[Term] = [
        [*from_the_end(x.ndim - count), *[None] * count]
        for x, count in zip(call.inputs, inner, strict=False)
    ]
    batch = max(len(term) - count for term, count in zip(terms, inner, strict=True))
    has_vectors = call.attr("compute_uv", call.attr("compute_v", True))
    shapes = cast(list[tuple[int, ...]], call.shapes if has_vectors else call.shapes[:1])
    if not (batch and all(map(_is_known, shapes))):
        return once(call)
    results = [([*from_the_end(batch), *[None] * (len(each) - batch)], each) for each in shapes]
    unused = call.signature.outputs[len(shapes) :]

    def block(_: int, inputs: list[Tensor], own: list[tuple[int, ...]]) -> list[Tensor]:
        return call.run(inputs, *own, *[None] * len(unused))[: len(own)]

    made = by_labels(call, terms, *results, local=block)
    return [*made, *(replicated(call.grid, nothing([0], dtype)) for dtype in unused)]


@rule("Cholesky MatrixInverse MatrixDeterminant LogMatrixDeterminant MatrixExponential Lu")
@rule("MatrixSquareRoot SelfAdjointEigV2 Eig")
def _of_matrices(call: Call) -> list[Tensor]:
    return _batched(call, [2])


@rule("FFT IFFT RFFT IRFFT FFT2D IFFT2D RFFT2D IRFFT2D FFT3D IFFT3D RFFT3D IRFFT3D")
def _fourier(call: Call) -> list[Tensor]:
    return _batched(call, [int(call.op[-2]) if call.op.endswith("D") else 1])


@rule("MatrixSolve MatrixTriangularSolve")
def _solve(call: Call) -> list[Tensor]:
    """Each column on the right is solved by itself, so those may be split too."""
    a, b = call.inputs
    if a.shape[:-2] != b.shape[:-2] or min(a.ndim, b.ndim) < 2:
        return once(call)
    batch = from_the_end(a.ndim - 2)
    right = [*batch, None, "column"]
    return by_labels(call, [[*batch, None, None], right], (right, b.shape))


def _is_main_diagonal(call: Call) -> bool:
    """Whether an op that can take any band of diagonals takes only the main one."""
    return not call.op.endswith("V3") or call.ints(2 if "Set" in call.op else 1) in ([0], [0, 0])


def _with_diagonal(values: Tensor, rest: Tensor, rows: int, columns: int) -> Tensor:
    """Returns matrices that have `values` on their diagonal, and `rest` elsewhere."""
    is_diagonal = with_axis(iota(rows), 1) == iota(columns)
    spread = with_axis(values, -1 if rows <= columns else -2)
    return op("SelectV2", is_diagonal, spread, rest, shape=(*values.shape[:-1], rows, columns))


@rule("MatrixDiagPart")
@rule("MatrixDiagPartV3", static=(1,))
def _diagonal(call: Call) -> Tensor | list[Tensor]:
    x = call.inputs[0]
    if x.ndim < 2 or not _is_main_diagonal(call):
        return once(call)
    size = min(x.shape[-2:])
    call.inputs[0] = along(along(x, -1, 0, size), -2, 0, size)
    term = [*from_the_end(x.ndim - 2), "diagonal"]
    return by_labels(call, [[*term, "diagonal"]], (term, (*x.shape[:-2], size)))


@rule("MatrixDiag")
@rule("MatrixDiagV3", static=(1, 2, 3))
def _from_diagonal(call: Call) -> Tensor | list[Tensor]:
    x, sizes = call.inputs[0], [call.ints(index)[0] for index in range(2, len(call.inputs) - 1)]
    rows, columns = (x.shape[-1] if size < 0 else size for size in sizes or (-1, -1))
    if not _is_main_diagonal(call) or min(rows, columns) != x.shape[-1]:
        return once(call)
    return _with_diagonal(x, call.inputs[4] if sizes else constant(0, x.dtype), rows, columns)


@rule("MatrixSetDiag")
@rule("MatrixSetDiagV3", static=(2,))
def _set_diagonal(call: Call) -> Tensor | list[Tensor]:
    x, values = call.inputs[:2]
    if not _is_main_diagonal(call) or values.shape != (*x.shape[:-2], min(x.shape[-2:])):
        return once(call)
    return _with_diagonal(values, x, *x.shape[-2:])


@rule("MatrixBandPart", static=(1, 2))
def _band(call: Call) -> Tensor:
    x, (below,), (above,) = call.inputs[0], call.ints(1), call.ints(2)
    rows, columns = x.shape[-2:]
    down, across = with_axis(iota(rows), 1), iota(columns)
    below, above = rows if below < 0 else below, columns if above < 0 else above
    is_inside = (down - below <= across) & (across <= down + above)
    return op("SelectV2", is_inside, x, constant(0, x.dtype), shape=x.shape)


def _is_tall_and_split(x: Tensor) -> bool:
    return x.ndim >= 2 and x.shape[-2] > x.shape[-1] > 0 and any(spec_of(x)[-2:]) and x.size > 0


class _TallQr:
    """The first step of a tall matrix's factorisation: each device takes the QR of its own rows.

    Stacked, those R are a small matrix that has the R and the singular values of the whole. `left`
    turns that one's orthonormal factor into the whole's.
    """

    def __init__(self, x: Tensor, *, full: bool) -> None:
        given, self._dim = cast(Tiling, tiling_of(x)), x.ndim - 2
        grid, dim, columns = given._grid, self._dim, x.shape[-1]
        if given.spec[-1]:
            given = given.with_dim(dim + 1, ()).with_dim(dim, given.spec[dim] + given.spec[-1])
        self._rows, self._full = given, full
        self._bases: dict[int, Tensor] = {}  # Each device's own Q.
        parts, bounds = parts_of(retiled(x, given)), given.bounds[dim]
        heights = [min(stop - start, columns) for start, stop in itertools.pairwise(bounds)]
        self._stacked = given.with_dim(dim, given.spec[dim], bounds_of(heights))

        def triangle(rank: int, region: Region) -> Tensor:
            *batch, rows, _ = parts[rank].shape
            width = rows if full else min(rows, columns)
            shapes = [(*batch, rows, width), (*batch, width, columns)]
            self._bases[rank], upper = ops("Qr", parts[rank], shapes=shapes, full_matrices=full)
            return along(upper, -2, 0, columns)

        stack = built(self._stacked, x.dtype, triangle)
        self.stack = whole_on(
            grid, stack, 0
        )  # It is factored on one device, so all agree on signs.

    def left(self, small: Tensor) -> Tensor:
        """Returns the whole's left factor, given that of `stack`."""
        grid, dim, rows = self._rows._grid, self._dim, self._rows.shape[self._dim]
        inner, blocks = small.shape[-1], Blocks.of(grid, small)
        tiling = self._rows.with_dim(dim + 1, (), (0, rows if self._full else inner))

        def block(rank: int, region: Region) -> Tensor:
            own = replaced(self._stacked.regions[rank], dim + 1, (0, inner))
            (first, last), basis = own[dim], self._bases[rank]
            shape = replaced(shape_of(region), dim + 1, inner)
            made = op(
                "BatchMatMulV2",
                along(basis, -1, 0, last - first),
                blocks.on(rank, own),
                shape=shape,
            )
            if not self._full:
                return made
            # The rest of each device's basis is orthogonal to all else, so it gets its own columns.
            rest, start = along(basis, -1, last - first), inner + region[dim][0] - first
            result = with_slice(
                filled(shape_of(region), 0, made.dtype), (..., Span(0, inner)), made
            )
            return (
                with_slice(result, (..., Span(start, start + rest.shape[-1])), rest)
                if rest.size
                else result
            )

        return built(tiling, small.dtype, block)


@rule("Qr")
def _qr(call: Call) -> Sequence[Tensor]:
    (x,), full = call.inputs, call.attr("full_matrices", False)
    if not _is_tall_and_split(x):
        return _batched(call, [2])
    tall = _TallQr(x, full=full)
    *batch, rows, columns = tall.stack.shape
    width = rows if full else columns
    with DeviceScope(tall.stack.device):
        small, upper = call.run([tall.stack], (*batch, rows, width), (*batch, width, columns))
    upper = replicated(call.grid, upper)
    if full:
        margins = constant([*[(0, 0)] * len(batch), (0, x.shape[-2] - rows), (0, 0)], dtypes.int64)
        upper = op("Pad", upper, margins, shape=x.shape)
    return tall.left(small), upper


@rule("Svd")
def _svd(call: Call) -> Sequence[Tensor]:
    (x,), full, with_vectors = (
        call.inputs,
        call.attr("full_matrices", False),
        call.attr("compute_uv", True),
    )
    is_wide = x.ndim >= 2 and x.shape[-2] < x.shape[-1]
    if is_wide:  # Its adjoint has the same factors, in the other order.
        x = transposed(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
        x = op("Conj", x, shape=x.shape) if x.dtype._kind == "complex" else x
    if not _is_tall_and_split(x):
        return _batched(call, [2])
    tall = _TallQr(x, full=full and with_vectors)
    *batch, rows, columns = tall.stack.shape
    shapes = [(*batch, rows, rows if full else columns), (*batch, columns, columns)]
    with DeviceScope(tall.stack.device):
        values, left, right = call.run(
            [tall.stack], (*batch, columns), *(shapes if with_vectors else [None] * 2)
        )
    if with_vectors:
        factors = [tall.left(left), replicated(call.grid, right)]
    else:
        factors = [replicated(call.grid, nothing([0], x.dtype))] * 2
    return replicated(call.grid, values), *(factors[::-1] if is_wide else factors)
