"""Calls of NumPy's functions, each of which is compared with NumPy on every kind of input."""

import numpy as np

_RNG = np.random.default_rng(0)
SHAPES = {"v": (7,), "w": (7,), "u": (3,), "m": (4, 5), "n": (4, 5), "s": (4, 4), "c": (2, 3, 4)}
_EMPTY = {"v": (0,), "w": (0,), "u": (3,), "m": (0, 5), "n": (0, 5), "s": (0, 0), "c": (2, 0, 4)}
# Halves, so that there are ties, zeros and numbers that round either way.
_FLOATS = {name: _RNG.integers(-6, 9, shape) / 2 for name, shape in SHAPES.items()}
_FLOATS["s"] += 4 * np.eye(4)


def _with_gaps(array):
    flat = array.flatten()
    flat[1::6] = np.nan
    return flat.reshape(array.shape)


KINDS = {
    "float64": _FLOATS,
    "float32": {name: x.astype(np.float32) for name, x in _FLOATS.items()},
    "float16": {name: x.astype(np.float16) for name, x in _FLOATS.items()},
    "nan": {name: _with_gaps(x) for name, x in _FLOATS.items()},
    "int64": {name: (2 * x).astype(np.int64) for name, x in _FLOATS.items()},
    "int16": {name: (2 * x).astype(np.int16) for name, x in _FLOATS.items()},
    "uint8": {name: abs(2 * x).astype(np.uint8) for name, x in _FLOATS.items()},
    "bool": {name: x > 0 for name, x in _FLOATS.items()},
    "empty": {name: np.ones(shape) for name, shape in _EMPTY.items()},
}
# These are the same for every kind.
FIXED = {
    "i": np.array([2, 0, 3, 2]),
    "t": np.array([0.0, 0.5, 1.5, 2, 3, 4.5, 5]),  # It rises.
    "z": np.array([1 + 2j, -3j, 2, 0, -1 - 1j]),
    "b": _RNG.random((4, 5)) < 0.6,
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-300, -27, 1e300]),
    "long": _RNG.normal(size=300),
    "byte": np.array([[3, 255], [128, 0]], np.uint8),
}

UFUNCS = sorted(n for n, f in vars(np).items() if isinstance(f, np.ufunc) and not f.signature)
UFUNCS.remove("isnat")  # Tensors have no dates.
_METHODS = [
    "linear",
    "lower",
    "higher",
    "nearest",
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "hazen",
    "weibull",
    "closest_observation",
    "interpolated_inverted_cdf",
    "median_unbiased",
    "normal_unbiased",
]
_COMBINING = [
    "add",
    "multiply",
    "maximum",
    "minimum",
    "fmax",
    "fmin",
    "subtract",
    "divide",
    "logical_and",
    "logical_or",
    "logical_xor",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "gcd",
    "hypot",
    "logaddexp",
]
_REDUCTIONS = [
    "sum",
    "prod",
    "mean",
    "std",
    "var",
    "max",
    "min",
    "amax",
    "amin",
    "all",
    "any",
    "ptp",
    "median",
    "average",
    "count_nonzero",
    "nansum",
    "nanprod",
    "nanmean",
    "nanstd",
    "nanvar",
    "nanmax",
    "nanmin",
    "nanmedian",
]
_ONE_AXIS = [
    "argmax",
    "argmin",
    "nanargmax",
    "nanargmin",
    "cumsum",
    "cumprod",
    "nancumsum",
    "nancumprod",
    "sort",
]
_PADDINGS = [
    "constant",
    "edge",
    "reflect",
    "symmetric",
    "wrap",
    "linear_ramp",
    "maximum",
    "minimum",
    "mean",
    "median",
]
_TRANSFORMS = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"


def _arguments(name, first, second):
    return first if getattr(np, name).nin == 1 else f"{first}, {second}"


# A case with "then" runs its statement first. `out` is a tensor of zeros that it can write to.
_GENERATED = [
    *(f"np.{f}({_arguments(f, 'm', 'n')})" for f in UFUNCS),
    *(f"np.{f}({_arguments(f, 'odd', 'odd[:, None]')})" for f in UFUNCS),
    *(f"np.{f}(m, 2), np.{f}(m, np.int64(3))" for f in UFUNCS if getattr(np, f).nin == 2),
    *(f"np.{f}.reduce(m), np.{f}.reduce(c, 2, keepdims=True, initial=1)" for f in _COMBINING),
    *(
        f"np.{f}.accumulate(m, 1), np.{f}.outer(v, u), np.{f}.reduceat(v, [0, 4, 2])"
        for f in _COMBINING
    ),
    *(f"np.{f}.at(v, i, w[:4]) then v" for f in _COMBINING),
    *(f"np.{f}(m), np.{f}(m, 0), np.{f}(c, axis=(0, 2), keepdims=True)" for f in _REDUCTIONS),
    *(f"np.{f}(m, axis=1)" for f in _REDUCTIONS + _ONE_AXIS),
    *(f"np.{f}(m, None), np.{f}(c, -2)" for f in _ONE_AXIS),
    *(
        f"np.{f}(m, 1, where=b)"
        for f in ["sum", "prod", "mean", "std", "var", "all", "any", "nansum", "nanmean", "nanvar"]
    ),
    *(
        f"np.{f}(m, 0, initial=2)"
        for f in ["sum", "prod", "max", "min", "nansum", "nanmax", "nanmin"]
    ),
    *(f"np.{f}(m, 1, initial=1, where=b[0])" for f in ["max", "min", "nanmax"]),
    *(
        f"np.{f}(m, 1, out=out[:4]) then out"
        for f in ["sum", "mean", "max", "std", "nansum", "median"]
    ),
    *(
        f"np.{f}(m, 0, np.float32)"
        for f in ["sum", "prod", "mean", "std", "var", "cumsum", "cumprod", "nanmean"]
    ),
    *(f"np.{f}(m, axis=0, ddof=3)" for f in ["std", "var", "nanstd", "nanvar"]),
    *(f"np.quantile(m, [0, .1, .5, .75, 1], 1, method={x!r})" for x in _METHODS),
    *(f"np.nanpercentile(c, 30, (0, 2), method={x!r}, keepdims=True)" for x in _METHODS),
    *(
        f"np.histogram(long, {x!r}), np.histogram_bin_edges(m, {x!r})"
        for x in ["auto", "fd", "scott", "sqrt", "sturges", "rice", "doane"]
    ),
    *(f"np.pad(m, ((1, 2), (3, 0)), {x!r})" for x in _PADDINGS),
    *(f"np.fft.{f}(m), np.fft.{f}(c, norm='ortho')" for f in _TRANSFORMS.split()),
    *(
        f"np.{f}(v, u, {x!r}), np.{f}(u[:2], v, {x!r})"
        for f in ("convolve", "correlate")
        for x in ("full", "same", "valid")
    ),
]
WRITTEN_OUT = """
np.add(m, n, dtype=np.float32)
np.less(m, n, dtype=bool)
np.divide(m, 32768, dtype=np.float32), np.multiply(m, 0.1, dtype=float), np.abs(z, dtype=float)
np.multiply(m, 300, dtype=int), np.add(m, -1, dtype=np.int32)
np.median(v[t > 9]), np.nanmedian(m[t[:4] > 9], 0), np.nanpercentile(v[t > 9] * 1, 5)
np.median(v[t > 1]), np.quantile(m[t[:4] > 0], [0.2, 1], 0)
m.dtype == float, m.dtype == int, m.dtype == bool
np.sqrt(v, dtype=np.float64)
np.divide(v, w, out=out, where=w != 0) then out
np.floor_divide(v, w, out, where=w != 0) then out
np.negative(v, out=out, casting="unsafe") then out
np.multiply(t, 2.6, out=v, casting="unsafe") then v
np.divmod(v, 2, out=(out, None)), out
np.negative.at(v, i) then v
np.add.at(m, (i, i), 1) then m
np.add.reduce(m, (0, 1)), np.add.reduce(m, None, where=b), np.bitwise_or.reduce(m, 1, where=b)
np.ldexp(m, i[0]), np.ldexp(odd, 100), np.ldexp(odd, -30)
m // n, m % n, m / n, m ** 3, m * np.float32(2), m + np.int64(4), m * 1.5, 7 // m
np.matmul(s, m), np.matvec(s, m[:, 0]), np.vecmat(m[:, 0], s), np.vecdot(m, n), np.vecdot(z, z)
np.matmul(m, n.T, dtype=np.float64)
np.dot(m, n.T), np.dot(v, 2), np.vdot(m, n), np.vdot(z, z), np.inner(m, n), np.outer(v, u)
np.kron(m, u), np.kron(u, c), np.tensordot(m, n, 2)
np.cross(u, c[..., :3]), np.cross(c, c[::-1], axis=1)
np.einsum("ij,kj->ik", m, n), np.einsum(m, [0, 1], n, [2, 1], [2, 0])
np.einsum("ij->j", m, dtype=np.float64), np.einsum_path("ij,kj", m, n)[0][1]
np.quantile(v, 0.3), np.percentile(m, [[10, 20]]), np.nanquantile(m, t / 5, 0), np.quantile(v, 1)
np.percentile(m, 50, axis=0), np.nanpercentile(v, [5, 95])
np.quantile(v, [0, 0.4, 1], method="inverted_cdf", weights=t)
np.nanquantile(m, 0.5, 1, method="inverted_cdf", weights=b + 1)
np.median(odd[1:]), np.quantile(odd[1:], [0.1, 0.5, 1]), np.nanmax(odd), np.nanmedian(odd[:1])
np.average(v, weights=t), np.average(m, 1, t[:5], True), np.average(m, returned=True)
np.std(m, 1, mean=np.mean(m, 1, keepdims=True)), np.var(m, correction=1)
np.cumulative_sum(m, axis=1, include_initial=True), np.cumulative_prod(v)
np.cov(m), np.cov(v, w, ddof=0), np.corrcoef(m, rowvar=False)
np.histogram(m, 4), np.histogram(v, [0, 1, 3], weights=t), np.histogram(m, 3, (0, 2), density=True)
np.histogram2d(v, w, 3), np.histogram2d(v, w, [2, [0, 1, 4]], weights=abs(w), density=True)
np.histogramdd(m[:, :3], 2), np.histogramdd([v, w], (2, 3), [(0, 2), (-1, 3)])
np.bincount(i), np.bincount(i, t[:4], minlength=6), np.bincount(i[:0], minlength=2)
np.bincount(abs(v))
np.digitize(m, t), np.digitize(v, t[::-1], right=True), np.digitize(v, [0.1, 1])
np.searchsorted(t, m), np.searchsorted(v, w, "right", np.argsort(v))
np.argsort(m, kind="stable"), np.sort(v, kind="heapsort"), np.lexsort((v, w)), np.lexsort(c)
np.partition(m, 2)[:, 2], np.take_along_axis(m, np.argpartition(m, [1, 3]), 1)[:, 1::2]
np.sort_complex(v), np.sort_complex(z)
np.unique(m), np.unique(m, True, True, True), np.unique(v, equal_nan=False), np.unique(z)
np.unique(m > 0, True, True, True, axis=1), np.unique(np.vstack([m, m]), axis=0)
np.unique_all(m), np.unique_counts(m), np.unique_inverse(m), np.sort(np.unique_values(m))
np.union1d(m, v), np.intersect1d(m, v), np.setdiff1d(m, v), np.setxor1d(m, v)
np.intersect1d(v, t, return_indices=True), np.setdiff1d(t, v, assume_unique=True)
np.isin(m, v), np.isin(m, [1, 2], invert=True, assume_unique=False)
np.reshape(m, (5, -1)), np.reshape(m, (2, 10), order="F"), np.ravel(m, "F"), np.ravel(m.T, "K")
np.atleast_1d(v.sum()), np.atleast_2d(v, m), np.atleast_3d(v), np.atleast_3d(m), np.squeeze(m[:1])
np.flip(m), np.fliplr(m), np.flipud(m), np.rot90(m), np.rot90(c, 2), np.rot90(c, -1, (2, 0))
np.rollaxis(c, 2), np.rollaxis(c, 0, 3), np.moveaxis(c, source=0, destination=2), np.roll(m, 2, 1)
np.swapaxes(c, axis1=0, axis2=1), np.transpose(c), np.permute_dims(c), np.matrix_transpose(c)
np.expand_dims(m, (0, 2)), np.broadcast_to(u, (2, 3)), np.broadcast_arrays(u, m[:, :1])
np.split(m, 2), np.split(m, [1, 3], 1), np.array_split(v, 3), np.unstack(m, axis=1)
np.hsplit(m, [2]), np.vsplit(m, 2), np.dsplit(c, 2)
np.trim_zeros(np.pad(v, 2)), np.trim_zeros(np.pad(v, 2), "f"), np.trim_zeros(v * 0)
np.lib.stride_tricks.sliding_window_view(v, 3), np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.lib.stride_tricks.sliding_window_view(long.reshape(-1, 2), 100, 0)
np.concatenate([m, n], 1), np.concat((m, v), axis=None), np.stack([m, n], -1, dtype=np.float64)
np.concatenate([v[:3], w[:4]], out=out) then out
np.hstack([v, u]), np.vstack([v, w]), np.dstack([m, n]), np.column_stack([v, w])
np.block([[s, m], [m.T, np.ones((5, 5))]]), np.block([v, u])
np.append(m, v), np.append(m, n, 0), np.append(v, 1.5), np.append(v, [1, 2])
np.delete(m, 1, 1), np.delete(m, np.s_[::2], 1), np.delete(v, i), np.delete(v, [0, -1])
np.delete(m, b[0], 1)
np.insert(v, 2, 9), np.insert(m, 1, 7, 1), np.insert(m, [1], [[1], [2], [3], [4]], 1)
np.insert(v, [3, 1, 3], u), np.insert(m, 2, [1, 2, 3, 4, 5], 0), np.insert(v, -1, [1, 2])
np.resize(m, (3, 9)), np.tile(u, reps=(2, 2)), np.repeat(m, 2, 0), np.repeat(v[:4], i)
np.pad(v, 2, constant_values=(1, 2)), np.pad(v, 3, "linear_ramp", end_values=5)
np.pad(v, 2, "mean", stat_length=(2, 3))
np.take(m, i, 1), np.take(m, [25, -40], mode="wrap"), np.take(v, [9, -1], mode="clip")
np.take_along_axis(m, i[:, None], 1), np.take_along_axis(m, i, None)
np.choose(i[:, None], [m, n, m, n]), np.choose(i, [1, 2], mode="clip")
np.compress([1, 0, 1], m, 1), np.compress(v > 0, w), np.extract(m > 0, n)
np.select([m > 1, m < 0], [m, n], 7), np.where(m > 0, m, 0), np.where(m), np.where(m > 0, 1, 2.5)
np.piecewise(v, [v < 1, v > 2], [lambda x: x + x, 1, abs])
np.nonzero(m), np.flatnonzero(m), np.argwhere(m), np.argwhere(v.sum())
np.put(m, i, u) then m
np.put(v, [-1, 20], 1, mode="clip") then v
np.putmask(m, b, u) then m
np.place(m, b, u) then m
np.put_along_axis(m, i[:, None], 1, 1) then m
np.copyto(m, n, where=b) then m
np.copyto(m, 1, casting="unsafe") then m
np.fill_diagonal(m, u) then m
np.fill_diagonal(m.T[:, :2], 1, wrap=True) then m
np.ix_(i, b[0]), np.unravel_index(i, (2, 2)), np.unravel_index(i, (2, 3), order="F")
np.ravel_multi_index((i, i), (4, 5)), np.ravel_multi_index((i, i), (2, 3), ("wrap", "clip"), "F")
np.diag(v), np.diag(u, -2), np.diag(m, 1), np.diagflat(m[:2, :2], 1), np.diagonal(c, 1, 2, 1)
np.trace(m), np.trace(c, -1, 1, 2), np.tril(m), np.triu(m, 1), np.tril(u)
np.diag_indices_from(s), np.tril_indices_from(m, 1), np.triu_indices_from(m, k=1)
np.zeros_like(m), np.ones_like(m, shape=(2,)), np.full_like(m, 3, np.int8), np.empty_like(m).shape
np.copy(m), np.astype(m, np.float32), np.zeros(2, like=m), np.array([1, 2], like=m)
np.meshgrid(v, u), np.meshgrid(v, u, sparse=True), np.meshgrid(v, u, i, indexing="ij")
np.linspace(u[0], u[2], 4), np.linspace(u, 9, 3, axis=1), np.linspace(u, 2, 4, False, True)
np.logspace(u[0], 2, 3), np.logspace(u, 1, 3, base=2), np.geomspace(t[1], t[4], 4)
np.geomspace(-t[1:3], -100, 3, endpoint=False, axis=1), np.geomspace(z[0], z[1], 3)
np.diff(m, 2), np.diff(v, prepend=0), np.ediff1d(m), np.ediff1d(v, u, u[0])
np.gradient(v), np.gradient(m), np.gradient(m, 2, axis=1, edge_order=2)
np.gradient(v, t), np.gradient(m, t[:4], 0.5, edge_order=2)
np.trapezoid(m), np.trapezoid(v, t), np.trapezoid(m, n, axis=0), np.trapezoid(v, dx=0.1)
np.unwrap(v * 2), np.unwrap(m, axis=0, period=4)
np.interp(m, t, t**2), np.interp(t + 0.25, t, v, -1, 9), np.interp(v, t, t, period=3)
np.interp(odd, t[:5], z), np.interp(2.2, t, v), np.interp(t, t + 0.1, odd[1:])
np.interp(t, [1], [2])
np.convolve(np.tile(long, 3), np.tile(long, 2)), np.correlate(long, long[:70], "same")
np.correlate(z, z[:2], "full")
np.convolve(t, odd[1:5]), np.convolve(odd, t[:4], "same")
np.vander(v), np.vander(v, 3, True), np.polyval(u, m), np.polyval([1, 2], v)
np.polyadd(u, v), np.polysub(u, v), np.polymul(u, v), np.polydiv(v, u)
np.polyder(v), np.polyder(v, 2), np.polyint(v), np.polyint(v, 2, [1, 2])
np.poly(u), np.poly(z), np.poly(t[:0])
np.poly(s)
np.sort(np.roots(np.poly(t[:4]))), np.sort(abs(np.roots(u)))
np.polyfit(t, v, 2), np.polyfit(t, v, 1, full=True), np.polyfit(t, v, 1, w=t + 1, cov=True)
np.polyfit(t[:4], m, 1, cov="unscaled")
np.isclose(m, n), np.isclose(m, m + 1e-3, atol=0.01, equal_nan=True), np.isclose(odd, odd[:, None])
np.allclose(m, m), np.array_equal(m, m), np.array_equal(m, m, True), np.array_equal(m, v)
np.array_equiv(m[:1], m[0]), np.array_equiv(m, v)
np.clip(m, 0, 2), np.clip(m, n, None), np.clip(m, a_min=0.5, a_max=t[:5]), np.clip(m, max=1)
np.round(m), np.around(m, 1), np.round(m, -1), np.fix(m)
np.nan_to_num(m), np.nan_to_num(odd, nan=1, posinf=2), np.nan_to_num(z * odd[:5].real.sum())
np.nan_to_num(m, copy=False) then m
np.isposinf(odd), np.isneginf(m), np.isreal(z), np.iscomplex(m), np.real(z), np.imag(z), np.imag(m)
np.real_if_close(z), np.real_if_close(z.real + 1e-20j), np.angle(z), np.angle(m, deg=True)
np.sinc(m), np.i0(m)
np.packbits(b), np.packbits(b, 1, bitorder="little"), np.packbits(m, 0)
np.unpackbits(byte), np.unpackbits(byte, 0, count=-3), np.unpackbits(byte, 1, 20, "little")
np.apply_along_axis(np.sort, 0, m), np.apply_along_axis(np.sum, 1, c), np.sum(c)
np.apply_along_axis(np.diag, 1, c), np.apply_over_axes(np.sum, c, [0, 2])
np.shape(m), np.ndim(m), np.size(m), np.size(m, 1), np.iscomplexobj(z), np.isrealobj(m)
np.result_type(m, 1.0).name, np.can_cast(m, "f4"), np.min_scalar_type(m).name
np.common_type(m, t).__name__
np.shares_memory(m, m[1]), np.shares_memory(v[::2], v[1::2]), np.may_share_memory(m, n)
np.linalg.det(s), np.linalg.slogdet(s), np.linalg.inv(s), np.linalg.solve(s, m)
np.linalg.cholesky(s @ s.T + np.eye(len(s))), np.linalg.matrix_power(s, 3)
np.linalg.eigvalsh(s), np.linalg.eigvalsh(s, "U"), abs(np.linalg.eigh(s, UPLO="U").eigenvectors)
np.sort(abs(np.linalg.eigvals(s))), np.sort(np.linalg.eig(s + s.T).eigenvalues)
abs(np.linalg.qr(m).R), abs(np.linalg.qr(m, "r")), np.linalg.svdvals(m)
np.linalg.svd(m).S, np.linalg.svd(m, compute_uv=False), np.linalg.svd(s, False, False, True)
np.linalg.pinv(m), np.linalg.pinv(m, 0.3), np.linalg.pinv(m, rtol=0.3)
np.linalg.matrix_rank(m), np.linalg.matrix_rank(m, 3), np.linalg.matrix_rank(v)
np.linalg.lstsq(m.T, t[:5]), np.linalg.lstsq(m, s, rcond=None), np.linalg.lstsq(m.T, n.T, 0.5)
np.linalg.cond(m), np.linalg.cond(s, 1), np.linalg.cond(s, "fro"), np.linalg.cond(s, -2)
np.linalg.tensorinv(s.reshape(2, 2, 4)), np.linalg.tensorsolve(s.reshape(4, 2, 2), t[:4])
np.linalg.multi_dot([s, m, n.T, s[0]]), np.linalg.matmul(s, m), np.linalg.vecdot(m, n)
np.linalg.norm(m), np.linalg.norm(m, 1), np.linalg.norm(m, 3, 1, True)
np.linalg.vector_norm(m, axis=0, ord=1), np.linalg.matrix_norm(m), np.linalg.matrix_transpose(m)
np.linalg.trace(c), np.linalg.diagonal(c, offset=1), np.linalg.outer(v, u)
np.linalg.cross(u, u[::-1]), np.linalg.tensordot(m, n, axes=2)
np.fft.fftshift(m), np.fft.ifftshift(m, 1), np.fft.fft2(m, (3, 6)), np.fft.irfft2(m, s=(4, 7))
m.cumprod(1), m.trace(), m.diagonal(), m.flatten("F"), m.conjugate(), t.searchsorted(v)
m.compress([0, 1], 1), i.choose([1, 2, 3, 4]), m.sum(0, where=b), m.astype("f8", casting="safe")
m.sort(0), n.fill(1), v.put(0, 1) then m, n, v
z.real[1:] += 1; z.imag = 5 then z
m.real[...] = 1 then m
""".strip().splitlines()
CASES = [*_GENERATED, *WRITTEN_OUT]

# The kinds of input on which a function differs from NumPy's. docs/numpy.md has each.
DIFFERENT = {
    "np.fft.irfft(": "float16",  # It gives `float32`.
    "np.fft.hfft(": "float16",
    "np.unique_inverse(": "nan",  # NumPy numbers the NaNs in no set order.
    "np.linalg.slogdet(": "nan",  # The sign is NaN, and in NumPy 1.
    "np.linalg.cholesky(": "nan",  # It is an error.
}

# These take no array, so only a program that imports teletensor as np can reach ours.
OWN_CASES = """
np.array([[1, 2]], ndmin=3), np.array(m), np.asanyarray([1.5]), np.ascontiguousarray(m.T)
np.identity(3), np.tri(3, 4, 1), np.diag_indices(2, 3), np.tril_indices(3), np.triu_indices(3, 1, 4)
np.indices((2, 3)), np.indices((2, 3), sparse=True), np.fromfunction(np.add, (2, 3))
np.hanning(5), np.hamming(4), np.blackman(6), np.hanning(1), np.zeros(2, np.bool_, order="C")
np.linspace(0, 1, 3), np.logspace(0, 2, 3), np.geomspace(1, 8, 4), np.linspace([0, 1], 2, 3)
np.median([1, 2]), np.interp([0.5], [0, 1], [2, 4]), np.ones(2) * np.float32(0.1), np.ptp([1, 4])
""".strip().splitlines()
