"""Calls that must give the same result in NumPy and here. `xp` is either namespace."""

import ast

import numpy as np

rng = np.random.default_rng(0)
SQUARE = rng.normal(size=(2, 3, 3))
INPUTS = {
    "x": rng.uniform(0.1, 0.9, (4, 3)),
    "y": rng.uniform(-2, 2, (4, 3)),
    "v": rng.normal(size=3),
    "t": rng.normal(size=(2, 4, 3)).astype(np.float32),
    "z": rng.normal(size=(4, 3)) + 1j * rng.normal(size=(4, 3)),
    "i": rng.integers(-3, 4, (4, 3)).astype(np.int16),
    "u": rng.integers(1, 5, (4, 3)).astype(np.uint8),
    "k": np.array([2, 0, -1, 2]),
    "b": rng.random((4, 3)) < 0.5,
    "odd": np.array([0.0, np.nan, -np.inf, 1.5, -0.0, np.inf, -2.5, np.nan, 1.5]),
    "a": SQUARE,
    "p": SQUARE @ SQUARE.mT + np.eye(3),
    "empty": np.zeros((0, 3)),
    "deep": rng.normal(size=(2, 1, 2, 1, 2, 1, 2, 1, 2)),
}

UNARY = """acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 reciprocal sin sinh
sqrt square tan tanh abs negative positive sign round conj real imag arccos arcsin arcsinh arctan
arctanh"""
BINARY = """add subtract multiply divide floor_divide remainder pow atan2 copysign hypot logaddexp
maximum minimum nextafter equal not_equal less less_equal greater greater_equal logical_and
logical_or logical_xor arctan2 power"""
REDUCTIONS = "sum prod mean std var max min argmax argmin all any count_nonzero"

CASES = [
    *(f"xp.{f}({x})" for f in UNARY.split() for x in "xz"),
    *(f"xp.{f}(x, y), xp.{f}(x, 2), xp.{f}(0.5, v)" for f in BINARY.split()),
    *(f"xp.bitwise_{f}(i, u)" for f in ("and", "or", "xor", "left_shift", "right_shift")),
    *(
        f"xp.{f}(odd), xp.{f}(i)"
        for f in ("ceil", "floor", "trunc", "isnan", "isinf", "isfinite", "signbit", "logical_not")
    ),
    *(f"xp.{f}(y), xp.{f}(t, axis=-2, keepdims=True), y.{f}(0)" for f in REDUCTIONS.split()[:-1]),
    *(f"xp.{f}(odd), xp.{f}(deep, axis=2), xp.{f}(b, axis=0)" for f in ("max", "argmax", "argmin")),
    *(
        f"xp.{f}(z), xp.{f}(t, axis=(0, 2))"
        for f in ("sum", "prod", "mean", "var", "count_nonzero")
    ),
    *"""
xp.acosh(x + 1), xp.bitwise_invert(i), xp.round(y, 1), xp.round(i * 40, -2), xp.round(odd)
xp.log2(2.0 ** xp.arange(60, dtype=xp.float64)) == xp.arange(60), (x * 0 + 1) // 0.1, (y * 0) % -2
xp.nextafter(xp.astype(y, xp.float16), xp.astype(x, xp.float16))
xp.clip(y, -1, x), xp.clip(u, -5, 3), xp.clip(odd, max=1), y.clip(0, None)
xp.where(b, x, 0), xp.where(b[0], i, y), deep + xp.permute_dims(deep, (1, 0, 3, 2, 5, 4, 7, 6, 8))
xp.sum(i), xp.sum(u, axis=0), xp.sum(b), xp.sum(i, dtype=xp.int8), xp.sum(empty, axis=0)
xp.var(x, correction=1), x.std(axis=0, ddof=1), np.sum(x), np.mean(x, axis=0), np.max(i)
xp.cumulative_sum(i, axis=0, include_initial=True), xp.cumulative_prod(v), xp.cumsum(x)
xp.diff(x, axis=0, n=2), xp.diff(v, prepend=v, append=0), xp.diff(b)
xp.zeros((2, 0), dtype=xp.int8), xp.ones([2], dtype=xp.bool), xp.full(3, 7)
xp.empty(0, dtype=xp.int8)
xp.zeros_like(i), xp.ones_like(x, dtype=xp.int32), xp.full_like(z, 2), xp.empty_like(empty)
xp.arange(5), xp.arange(9, 2, -3, dtype=xp.uint8), xp.arange(0, 1, 0.3, dtype=xp.float64)
xp.arange(2**64 - 3, 2**64, dtype=xp.uint64), xp.eye(2, 3, k=1, dtype=xp.float64)
xp.linspace(1, 2, 5, dtype=xp.float64), xp.linspace(0, 1j, 3, endpoint=False, dtype=xp.complex128)
xp.tril(t), xp.triu(b, k=1), xp.meshgrid(v, k, v[:2]), xp.meshgrid(v, k, indexing="ij")
xp.asarray(i, dtype=xp.float32), xp.astype(y, xp.int8), z.astype(xp.bool), xp.from_dlpack(x)
xp.reshape(t, (3, -1)), t.reshape(-1), t.reshape([4, 6]), t.reshape(4, 6), t.flatten()
xp.ravel(t.T)
xp.expand_dims(x, axis=(0, -1)), xp.squeeze(t[:1], axis=0), xp.flip(t, axis=1), xp.flip(deep)
xp.permute_dims(t, (2, 0, 1)), t.T, t.mT, xp.transpose(x), xp.matrix_transpose(t)
t.transpose(1, 0, 2)
xp.moveaxis(t, (0, 1), (-1, 0)), xp.swapaxes(t, 0, 2), x.copy()
xp.concat([x, y]), xp.concatenate((i, x), axis=-1), xp.concat([x, v], axis=None)
xp.stack([x, y], axis=1)
xp.broadcast_to(v, (2, 3)), xp.broadcast_arrays(t, v), xp.broadcast_to(deep, (2,) * 9)
xp.tile(v, (2, 2))
xp.repeat(x, 2), xp.repeat(x, [1, 0, 3], axis=1), xp.roll(x, 5), xp.roll(t, (1, -4), axis=(0, 2))
xp.pad(x, 1), xp.pad(i, ((0, 1), (2, 0)), constant_values=(7, 8)), xp.pad(deep, (0, 1))
[xp.pad(x, (5, 7), mode=mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
xp.take(x, k, axis=1), xp.take(x, k), xp.take_along_axis(x, xp.argsort(y, axis=0), axis=0)
x[1], x[-1, ::-2], t[..., None, 1:], x[k], x[k, k], t[0, :, k], x[:, [True, False, True]]
deep[1, ..., ::-1]
xp.sort(odd), xp.argsort(odd, stable=True), xp.argsort(i, axis=0, stable=True), xp.sort(z)
xp.sort(b)
xp.searchsorted(xp.sort(odd), odd), xp.searchsorted(v, 0.0, side="right", sorter=xp.argsort(v))
xp.isin(i, k), xp.isin(odd, odd[:4], invert=True), xp.isin(z, z[0]), xp.isin(x, empty)
xp.matmul(t, v), xp.tensordot(t, x), xp.tensordot(x, y, axes=([0], [0])), xp.vecdot(z, x)
xp.dot(x, a)
xp.einsum("ij,kj", x, y), xp.einsum("...ii->...", a), xp.einsum("bij,jk,lk->bl", t, a[0], x)
xp.einsum("...j,...j", t, v), xp.einsum("ij->", i.astype(xp.int64))
xp.linalg.cholesky(p), xp.linalg.cholesky(p, upper=True), xp.linalg.det(a), xp.linalg.slogdet(a)
xp.linalg.inv(a), xp.linalg.solve(a, v), xp.linalg.solve(a[0], t.mT), xp.linalg.pinv(z)
xp.linalg.eigvalsh(p), abs(xp.linalg.eigh(p).eigenvectors), xp.sort(abs(xp.linalg.eigvals(a)))
xp.sort(abs(xp.linalg.eig(a).eigenvalues)), xp.matmul(*xp.linalg.qr(z))
abs(xp.linalg.qr(x, mode="complete").R)
xp.linalg.svdvals(z), abs(xp.linalg.svd(z, full_matrices=False).U), abs(xp.linalg.svd(x).Vh)
xp.linalg.matrix_rank(xp.linalg.outer(v, v)), xp.linalg.matrix_rank(a, rtol=0.5)
xp.linalg.matrix_power(a, 5), xp.linalg.matrix_power(p, -2), xp.linalg.cross(x, v)
xp.linalg.diagonal(t, offset=-1), xp.linalg.diagonal(x, offset=5), xp.linalg.trace(i, offset=1)
[xp.linalg.vector_norm(z, axis=0, ord=n) for n in (0, 1, 2, 3, xp.inf, -xp.inf)]
[xp.linalg.matrix_norm(a, ord=n) for n in ("fro", "nuc", 1, -1, 2, -2, xp.inf, -xp.inf)]
xp.linalg.norm(t), xp.linalg.norm(t, 1, (2, 0), True), xp.linalg.vecdot(x, v)
xp.linalg.matmul(x, v)
xp.linalg.tensordot(v, v, axes=0), xp.linalg.matrix_transpose(x)
xp.fft.fft(z, n=5), xp.fft.ifft(x, axis=0, n=3, norm="ortho"), xp.fft.rfft(t, n=4, norm="forward")
xp.fft.irfft(z, n=7), xp.fft.hfft(z, n=4, norm="ortho"), xp.fft.ihfft(x, n=3)
xp.fft.fftn(t, s=(3, 2), axes=(0, 2)), xp.fft.ifftn(z, s=(4, 3), axes=(0, 1))
xp.fft.rfftn(x, s=(3, 4), axes=(1, 0)), xp.fft.irfftn(z, s=(4, 5), axes=(0, 1))
xp.fft.fftfreq(5, d=2).astype(xp.float32), xp.fft.rfftfreq(4).astype(xp.float32)
xp.arccosh(x + 1), xp.outer(x, v), xp.outer(k, z[0, 0]), xp.outer(empty, v), xp.outer(b, b)
xp.add.outer(v, x), xp.less.outer(k, u), xp.power.outer(x, 2), np.subtract.outer(v, k)
xp.multiply.outer(t, x), xp.maximum.outer([1, 2], v), xp.hypot.outer(x[0, 0], empty)
xp.hstack((x, i)), xp.hstack([v, 2, k]), xp.hstack([t, t[:, :1]]), xp.hstack([b[0, 0]])
xp.vstack((v, x, empty)), xp.vstack([t, t]), xp.vstack([k[0], k[1]], dtype=xp.float32)
xp.column_stack((k, x)), xp.column_stack([v, v]), xp.column_stack([v[0], 2])
xp.histogram(y), xp.histogram(i, 4, weights=y), xp.histogram(odd, 3, (-3, 2), density=True)
xp.histogram(y, [-1, 0.1, 3], weights=z), xp.histogram(empty)
np.exp(x), np.float64(2) * t, np.ones(3) + x, np.maximum(x, y), np.add.reduce(x), np.ones(4) @ x
""".strip().splitlines(),
]

# These need to know a size, so they wait if the client does not.
SIZED_CASES = [
    "xp.unstack(x, axis=1), list(x), x.squeeze(), xp.linalg.matrix_power(a, 0)",
    "xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=1), xp.fft.fftn(z), xp.fft.irfftn(z)",
    "xp.cov(x), xp.cov(v), xp.cov(x, y, rowvar=False), xp.cov(z, bias=True), xp.cov(v, x, ddof=2)",
    "xp.cov(y, fweights=u[0]), xp.cov(z, aweights=x[0])",
    "xp.cov(y.T, None, False, True, 1, u[0], x[0])",
    "xp.cov(i, dtype=xp.float64), xp.cov(empty), xp.hstack(x)",
    "xp.corrcoef(y), xp.corrcoef(z, rowvar=False), xp.corrcoef(v, x[0]), xp.corrcoef(v)",
]

# The sizes of these results depend on the data, so `.shape` waits.
DATA_DEPENDENT_CASES = [
    "x[b], t[:, b], x[b[:, 0], 1:], xp.nonzero(i), xp.repeat(v, (u[0] * 1).astype(xp.int64))",
    "xp.unique_all(i), xp.unique_all(empty), xp.unique_counts(odd[1:]), xp.unique_inverse(z)",
    "xp.sort(xp.unique_values(b))",
]


def single_calls():
    for case in CASES + SIZED_CASES + DATA_DEPENDENT_CASES:
        parsed = ast.parse(case, mode="eval").body
        yield from map(ast.unparse, parsed.elts if isinstance(parsed, ast.Tuple) else [parsed])
