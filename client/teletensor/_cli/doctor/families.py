"""A few ops of each family, written once for NumPy and for tensors."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import teletensor as tt
from teletensor._wire.codec import Array

_SIZE = 12  # Of the square operands. Their sums of products stay exact in every dtype.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_SINGLE_UP, _COMPLEX = ["float32", "float64"], ["complex64", "complex128"]
_FLOATS = ["float16", "bfloat16", *_SINGLE_UP]
_REALS = [*_INTEGERS, *_FLOATS]
_NUMBERS = [*_REALS, *_COMPLEX]
DTYPES = ["bool", *_NUMBERS]
_TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float64": 1e-11, "complex128": 1e-11}
_USUAL_TOLERANCE, _TF32_TOLERANCE = 2e-5, 5e-3

# Takes `np` or `tt`, and two matrices, of which the second has no zero. Gives results by name.
Ops = Callable[[Any, Any, Any], dict[str, Any]]


def _layout(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {
        "copy": a,
        "transpose": xp.reshape(a.T, (-1,)),
        "slice": a[1::3, ::-1],
        "concat": xp.concat([a, b], axis=1),
        "where": xp.where(a == b, a, b),
    }


def _indexing(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    rows, written = xp.asarray([7, 0, -1]), xp.asarray(a, copy=True)
    written[rows] = b[:3]
    return {"gather": a[rows], "mask": b[a != b], "scatter": written}


def _casts(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {name: xp.astype(a, getattr(xp, name)) for name in ("bool", "int64", "float32")}


def _arithmetic(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"add": a + b, "multiply": a * b, "divide": a / b, "abs": abs(a)}


def _ordering(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"less": a < b, "maximum": xp.maximum(a, b), "floor_divide": a // b, "remainder": a % b}


def _bits(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"and": a & b, "xor": a ^ b, "invert": ~a}


def _functions(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"exp": xp.exp(a), "log": xp.log(b), "sqrt": xp.sqrt(b), "tanh": xp.tanh(a)}


def _reductions(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {
        "sum": xp.sum(a, axis=0),
        "mean": xp.mean(b, axis=1),
        "any": xp.any(a == b, axis=0),
        "cumulative_sum": xp.cumsum(a, axis=1),
    }


def _sorting(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {
        "max": xp.max(a, axis=1),
        "argmax": xp.argmax(a, axis=1),
        "sort": xp.sort(a),
        "argsort": xp.argsort(a, stable=True),
        "searchsorted": xp.searchsorted(xp.sort(a[0]), b[0]),
    }


def _products(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"matmul": a @ b, "einsum": xp.einsum("ij,kj->ik", a, b)}


def _linear_algebra(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    definite = a @ xp.conj(a).T + 100 * xp.eye(_SIZE, dtype=a.dtype)
    return {
        "solve": xp.linalg.solve(definite, b),
        "cholesky": xp.linalg.cholesky(definite),
        "svdvals": xp.linalg.svdvals(a),
    }


def _fourier(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    return {"fft": xp.fft.fft(a)}


def _networks(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    if xp is tt:
        image, filters = tt.reshape(a, (1, _SIZE, _SIZE, 1)), tt.reshape(b[:3, :3], (3, 3, 1, 1))
        return {"softmax": tt.nn.softmax(a), "conv2d": tt.nn.conv2d(image, filters)[0, :, :, 0]}
    windows = np.lib.stride_tricks.sliding_window_view(a, (3, 3))
    return {
        "softmax": np.exp(a) / np.exp(a).sum(axis=-1, keepdims=True),
        "conv2d": (windows * b[:3, :3]).sum(axis=(2, 3)),
    }


def _gradients(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    if xp is tt:
        gradient = tt.grad(lambda a: ((a @ b) * a).sum())
        return {"grad": gradient(a), "traced grad": tt.function(gradient)(a)}
    return dict.fromkeys(("grad", "traced grad"), a @ b + a @ b.T)


FAMILIES: dict[str, tuple[Ops, list[str]]] = {
    "layout": (_layout, DTYPES),
    "indexing": (_indexing, DTYPES),
    "casts": (_casts, ["bool", *_REALS]),
    "arithmetic": (_arithmetic, _NUMBERS),
    "ordering": (_ordering, _REALS),
    "bits": (_bits, ["bool", *_INTEGERS]),
    "functions": (_functions, [*_FLOATS, *_COMPLEX]),
    "reductions": (_reductions, _NUMBERS),
    "sorting": (_sorting, _REALS),
    "products": (_products, _NUMBERS),
    "linear algebra": (_linear_algebra, [*_SINGLE_UP, *_COMPLEX]),
    "Fourier": (_fourier, _COMPLEX),
    "networks": (_networks, _FLOATS),
    "gradients": (_gradients, _FLOATS),
}


class Case(NamedTuple):
    """One family's ops in one dtype."""

    ops: Ops
    dtype: str

    def run(self, xp: ModuleType) -> dict[str, Any]:
        """Gives NumPy's results, or queues the ops on the current device."""
        rng = np.random.default_rng(0)
        lowest = 0 if self.dtype[0] in "ub" and self.dtype != "bfloat16" else -3
        a, b = rng.integers(lowest, 4, (2, _SIZE, _SIZE))
        b = b % 3 + 1
        operands = [a + 1j * b.T, b + 1j * a] if self.dtype in _COMPLEX else [a, b]
        if xp is tt:
            return self.ops(
                tt, *(tt.asarray(x.astype(getattr(tt, self.dtype).dtype)) for x in operands)
            )
        wide = "float64" if self.dtype in _FLOATS else self.dtype
        return self.ops(np, *(x.astype(wide) for x in operands))

    def faults(self, results: dict[str, Array], *, tf32: bool) -> Iterator[str]:
        """Says which of the results differ from NumPy's."""
        tolerance = _TOLERANCES.get(self.dtype, _TF32_TOLERANCE if tf32 else _USUAL_TOLERANCE)
        for name, wanted in self.run(np).items():
            if problem := difference(results[name], wanted, tolerance):
                yield f"{name} of {self.dtype} {problem}"


def difference(got: Any, wanted: Any, tolerance: float = 0) -> str:
    """Says how a result differs, or returns "". `tolerance` is a share of the largest value."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, and should have {wanted.shape}"
    if wanted.dtype.kind in "biu":
        is_right = got == wanted
    else:
        is_right = abs(got.astype(wanted.dtype) - wanted) <= tolerance * abs(wanted).max(initial=0)
    if np.all(is_right):
        return ""
    first = np.argmin(is_right)
    return f"gives {got.flat[first]} in place of {wanted.flat[first]}"
