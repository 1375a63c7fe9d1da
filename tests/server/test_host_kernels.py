"""NumPy's kernels against TensorFlow's own, for every row of the table and every dtype."""

import numpy as np
import pytest

import teletensor as tt

DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]
UNARY = [
    "Neg",
    "Abs",
    "Sign",
    "Square",
    "Sqrt",
    "Rsqrt",
    "Reciprocal",
    "Floor",
    "Ceil",
    "Rint",
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Sin",
    "Cos",
    "Tan",
    "Sinh",
    "Cosh",
    "Tanh",
    "Asin",
    "Acos",
    "Atan",
    "Asinh",
    "Acosh",
    "Atanh",
    "IsNan",
    "IsInf",
    "IsFinite",
    "Sigmoid",
    "Erf",
    "Invert",
]
BINARY = [
    "AddV2",
    "Sub",
    "Mul",
    "RealDiv",
    "FloorDiv",
    "FloorMod",
    "Pow",
    "Maximum",
    "Minimum",
    "Equal",
    "NotEqual",
    "Less",
    "GreaterEqual",
    "BitwiseAnd",
    "BitwiseXor",
    "RightShift",
    "SquaredDifference",
]


def sample(dtype, size, seed):
    values = np.random.default_rng(seed).uniform(1, 4, size)
    if dtype._kind == "float":
        values[:6] = [np.nan, np.inf, -np.inf, 0, -1.5, 0.5]
    return values.astype(dtype.dtype)


@pytest.mark.long
@pytest.mark.parametrize("size", [50, 270_000], ids=["whole", "in blocks"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops_give_what_tensorflow_does(ctx, tf, dtype, size):
    dtype, compared = getattr(tt, dtype), 0
    arrays = {"x": sample(dtype, size, 0), "y": sample(dtype, size, 1)[::-1].copy()}
    tensors = {name: tt.asarray(array[::-1].copy())[::-1] for name, array in arrays.items()}
    tolerance = {2: 2e-2, 4: 1e-5}.get(dtype.itemsize, 1e-5 if dtype is tt.complex64 else 1e-12)
    for op, names in [*((op, "x") for op in UNARY), *((op, "xy") for op in BINARY)]:
        try:
            expected = getattr(tf.raw_ops, op)(**{name: arrays[name] for name in names}).numpy()
        except (tf.errors.OpError, TypeError):
            continue
        actual = getattr(tt.raw_ops, op)(**{name: tensors[name] for name in names}).numpy()
        assert actual.dtype == expected.dtype, op
        wide = np.complex128 if dtype is tt.complex64 else np.float64
        np.testing.assert_allclose(
            actual.astype(wide), expected.astype(wide), tolerance, tolerance, err_msg=op
        )
        compared += 1
    assert compared >= 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_views_are_numpys(ctx, dtype):
    rng = np.random.default_rng(0)
    big, vector = rng.random((2100, 2050)).astype(dtype), rng.random(2100).astype(dtype)
    programs = [
        lambda m, v: m @ v[:2050],
        lambda m, v: v @ m,
        lambda m, v: (2 * m).T @ v,
        lambda m, v: v[:2049] @ m[::-1, 1:].T,
        lambda m, v: m[:300, :400] @ m[:200, :400].T,
        lambda m, v: m.T[:300] @ m[:, :40],
        lambda m, v: m[:60, :50].reshape(3, 20, 50) @ m[:50, :7],
        lambda m, v: m[:0] @ v[:2050],
        lambda m, v: m[:3, :0] @ v[:0],
    ]
    m, v = tt.asarray(big), tt.asarray(vector)
    for program in programs:
        expected = program(big.astype("f8"), vector.astype("f8"))
        for run in (program, tt.function(program)):
            np.testing.assert_allclose(run(m, v).numpy(), expected, 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(3, 300_000), (100_000, 3), (70, 5, 900), (2, 80, 2, 1000)])
def test_reductions_of_any_axes_and_strides_are_numpys(ctx, shape):
    array = np.random.default_rng(0).normal(size=shape)
    x, rank = tt.asarray(array), len(shape)
    for view in (lambda a: a, lambda a: a.T, lambda a: a[::-1, 1:]):
        for bits in range(1, 1 << rank):
            axes = tuple(axis for axis in range(rank) if bits >> axis & 1)
            for name in ("sum", "mean", "max"):
                actual, expected = (getattr(view(each), name)(axis=axes) for each in (x, array))
                np.testing.assert_allclose(actual.numpy(), expected, 1e-9, 1e-10, strict=True)


def small_network_cases(dtype):
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 6, 5)).astype(dtype)
    odd = a.copy()
    odd[:3, 0] = np.nan, np.inf, -np.inf
    labels, loss = np.arange(6) % 5, "SparseSoftmaxCrossEntropyWithLogits"
    return [
        (loss, {"features": a * 50, "labels": labels}),
        (loss, {"features": odd, "labels": labels.astype(np.int32)}),
        (loss, {"features": a, "labels": labels + 1}),
        (loss, {"features": a, "labels": labels - 1}),
        (loss, {"features": a, "labels": labels[:1]}),
        ("ReluGrad", {"gradients": b, "features": a}),
        ("ReluGrad", {"gradients": b, "features": a[:1]}),
        ("TanhGrad", {"y": odd, "dy": b}),
        ("SigmoidGrad", {"y": odd, "dy": b}),
        ("AddN", {"inputs": [a, b, c]}),
        ("AddN", {"inputs": [a]}),
        ("AddN", {"inputs": [a, b[:1]]}),
        *(("Tile", {"input": a[:1], "multiples": n}) for n in ([3, 1], [3, 2], [0, 1], [-1, 1])),
        *(("BroadcastTo", {"input": a[:1], "shape": n}) for n in ([2, 3, 5], [5], [3, 4], [0, 5])),
        *(("Fill", {"dims": n, "value": a[0, 0]}) for n in ([2, 3], [-1, -1], [[2]], [0])),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_kernels_of_a_small_network_give_tensorflows_results_and_errors(ctx, tf, dtype):
    for op, arguments in small_network_cases(dtype):
        try:
            expected = tf.nest.flatten(getattr(tf.raw_ops, op)(**arguments))
        except tf.errors.OpError as error:
            with pytest.raises(getattr(tt.errors, type(error).__name__)):
                tt.fetch(getattr(tt.raw_ops, op)(**arguments))
            continue
        actual = tf.nest.flatten(tt.fetch(getattr(tt.raw_ops, op)(**arguments)))
        for got, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, right.numpy(), 1e-5, 1e-6, strict=True, err_msg=op)
