"""`keras.ops` gives the values, dtypes and gradients of the TensorFlow backend.

Keras's own suite is the thorough test. This keeps each family of ops checked here.
"""

import os
import re

import numpy as np
import pytest

from tests.support.workers import run_python

rng = np.random.default_rng(0)
FLOATS = {
    "x": rng.normal(size=(4, 6)),
    "square": rng.normal(size=(3, 3)),
    "images": rng.random((2, 6, 8, 3)),
    "kernel": rng.normal(size=(3, 3, 3, 3)),
    "logits": rng.normal(size=(2, 7, 4)),
}
FLOATS = {name: each.astype(np.float32) for name, each in FLOATS.items()}
OTHERS = {
    "i": np.array([2, 0, 1, 2], np.int32),
    "small": np.array([[100, -100]], np.int8),
    "wide": np.array([2**40, 1]),
    "corners": np.array([[0, 0], [7, 0], [0, 5], [7, 5]], np.float32),
}
ACTIVATIONS = """relu relu6 sigmoid softplus softsign silu selu elu celu gelu glu leaky_relu softmax
log_softmax log_sigmoid hard_sigmoid hard_silu hard_tanh hard_shrink soft_shrink tanh_shrink
sparse_plus sparse_sigmoid sparsemax erf logsumexp"""
CASES = [
    *(f"{name}(x * 2)" for name in ACTIVATIONS.split()),
    *"""
add(i, 1.5), divide(i, 2), sum(small), mean(i), sqrt(i), add(wide, 1), multiply(cast(x, "float64"), 2)
matmul(small, transpose(small)), cumsum(i > 0), argmax(x, 1), where(x > 0, x, 0), view(i, "uint8")
bincount(stack([i, i * 0]), minlength=4), unique(i, return_counts=True, size=5), cross(x[:, :2], x[:, 3:])
pad(x, [(1, 2), (0, 1)], "reflect"), take(x, i, 1), average(x, 0, i), linspace(0, 1, 4), tril(x)
associative_scan(add, x, reverse=True, axis=1), scan(lambda c, r: (c * r, c + r), x[0], x)
vectorized_map(lambda r: outer(r, r), x), map(lambda r: r[::-1], x), switch(i[0], [sin, cos, exp], x)
fori_loop(0, 3, lambda n, v: v * x, x), while_loop(lambda v: sum(v) < 99, lambda v: v * 2, abs(x))
slice(x, i[1:3], (2, 3)), slice_update(stop_gradient(x), [1, 2], ones((2, 2))), scatter(i[:, None], x, (3, 6))
scatter_update(x, [[1], [1]], x[:2], "add"), segment_sum(x, i, 4), top_k(x, 2), in_top_k(i, x, 2)
stft(x, 4, 2, 4), istft(stft(x, 4, 2, 4), 4, 2, 4), fft((x, x)), cdist(x, x + 1)
solve(square, x[0, :3]), inv(square), linalg.lstsq(x[:, :3], x), norm(x, axis=0)
solve_triangular(square, square, lower=True), cholesky(square @ transpose(square) + eye(3))
conv(images, kernel, 2, "same"), depthwise_conv(images, kernel, dilation_rate=2)
conv_transpose(images, kernel, 2, "same", 1), conv_transpose(images, kernel, 4), max_pool(images, 3, 2, "same")
average_pool(transpose(images, (0, 3, 1, 2)), 2, 1, "same", "channels_first"), moments(images, [0, 1])
adaptive_average_pool(images, (4, 3)), fold(unfold(images, 2, padding=1), (8, 3), 2, padding=1)
depth_to_space(space_to_depth(images, 2)[..., ::-1], 2), dot_product_attention(images, images, images, is_causal=True)
binary_crossentropy(x > 0, sigmoid(x * 30)), sparse_categorical_crossentropy(i, softmax(x * 30))
categorical_crossentropy(one_hot(i, 6), abs(x)), multi_hot(stack([i, i * 0]), 3)
ctc_loss(reshape(i + 1, (2, 2)), logits, array([2, 1]), array([7, 5])), ctc_decode(stop_gradient(logits), [7, 5])
ctc_decode(stop_gradient(logits), [7, 5], "beam_search", top_paths=2)
image.resize(images, (3, 9), crop_to_aspect_ratio=True), image.rgb_to_grayscale(images), image.sobel_edges(images)
image.hsv_to_rgb(stop_gradient(images)), image.rgb_to_hsv(stop_gradient(images)), image.gaussian_blur(images)
image.affine_transform(stop_gradient(images), array([1, 0.2, 1, -0.1, 0.9, 0, 0, 0]), fill_mode="reflect")
image.perspective_transform(stop_gradient(images), corners, corners * 0.9), image.map_coordinates(x, x[:2] * 3, 1, "mirror")
random.normal((3,), seed=1), random.uniform((3,), -1, seed=2), random.truncated_normal((3,), seed=3)
random.dropout(x, 0.5, seed=4), random.shuffle(x, seed=5)
""".strip().splitlines(),  # noqa: E501
]


def evaluate(case):
    """Returns a case's results, and the gradient of their squares for each float input."""
    import keras

    ops, names = keras.ops, [name for name in FLOATS if name in re.findall(r"\w+", case)]

    def run(*tensors):
        given = dict(zip(names, tensors, strict=True))
        given |= {name: ops.convert_to_tensor(each) for name, each in OTHERS.items()}
        return keras.tree.flatten(eval(case, {**vars(ops), "random": keras.random, **given}))

    def total(*tensors):
        results = (ops.cast(each, "float32") for each in run(*tensors))
        return sum(ops.sum(ops.square(each)) for each in results)

    inputs = [ops.convert_to_tensor(FLOATS[name]) for name in names]
    gradients = ops.grad(total, tuple(range(len(names))))(*inputs) if names else ()
    return [ops.convert_to_numpy(each) for each in (*run(*inputs), *gradients)]


def evaluate_all():
    found = {}
    for case in CASES:
        try:
            found[case] = evaluate(case)
        except Exception as error:
            found[case] = repr(error)
    return found


@pytest.fixture(scope="module")
def ours(on_backend):
    return on_backend(evaluate_all)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:40])
def test_ops_are_tensorflows(ours, tf, case):
    assert not isinstance(ours[case], str), ours[case]
    for number, (found, expected) in enumerate(zip(ours[case], evaluate(case), strict=True)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), number
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-4, err_msg=str(number))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("tt.keras.use(); import keras; sys.exit(keras.backend.backend())", "teletensor"),
        ("import keras; tt.keras.use()", "imported already, with the tensorflow backend"),
        ("metadata.version = lambda _: '3.15.1'; tt.keras.use()", "Keras 3.16, and this is 3.15.1"),
        (
            "tt.keras.use(); sys.modules['keras.src.version'] = types.SimpleNamespace("
            "__version__='3.17.0', version=None); import keras",
            'and this is 3.17.0: pip install "keras==3.16.*"',
        ),
        ("tt.keras.use(); import keras; keras.ops.ones(1)", "or set TELETENSOR_CLUSTER"),
    ],
)
@pytest.mark.long
def test_choosing_the_backend(tmp_path, program, message):
    imports = "import sys, types, teletensor as tt; from importlib import metadata; "
    done = run_python(imports + program, env=os.environ | {"KERAS_HOME": str(tmp_path)})
    assert message in done.stderr.splitlines()[-1]
