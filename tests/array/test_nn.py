"""The parts of networks, against TensorFlow's values and gradients."""

import inspect
import re

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import teletensor as tt
from tests.array.test_extensions import NN_CASES

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
SHAPES = {
    "x": (3, 5),
    "w": (5,),
    "line": (2, 9, 4),
    "image": (2, 9, 8, 4),
    "volume": (2, 5, 6, 4, 4),
    "f1": (3, 4, 6),
    "f2": (3, 2, 4, 6),
    "f3": (2, 3, 2, 4, 6),
    "w4": (4, 12),
    "u4": (3, 12),
    "q": (2, 5, 4, 3),
    "kv": (2, 7, 2, 3),
}
FLOATS = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
OTHERS = {"ids": np.array([2, -1, 2]), "seen": rng.random((2, 1, 5, 7)) < 0.7}
OTHERS["live"] = rng.random((2, 9)) < 0.7

# Each line is ours, and then TensorFlow's. `T` swaps a filter's last two axes.
TABLE = """
relu6(x * 5) = tf.nn.relu6(x * 5)
leaky_relu(x, 0.3) = tf.nn.leaky_relu(x, 0.3)
elu(x) = tf.nn.elu(x)
elu(x, 2) = tf.where(x > 0, x, 2 * tf.math.expm1(x))
softplus(x * 50) = tf.nn.softplus(x * 50)
silu(x) = tf.nn.silu(x)
rsqrt(x * x) = tf.math.rsqrt(x * x)
rms_norm(x, w) = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 1e-5) * w
batch_norm(x, w, w * w, w, w) = tf.nn.batch_normalization(x, w, w * w, w, w, 1e-5)
batch_norm(q, training=True, axis=1) = normalized(tf, q, (0, 2, 3))
conv1d(line, f1, 2, "same") = tf.nn.conv1d(line, f1, 2, "SAME")
conv1d(line, f1, padding=[(4, 0)], dilations=2) = tf.nn.convolution(pad(line, 4, 0), f1, dilations=2)
conv1d(line, f1[:, :1, :4], 2, groups=4) = grouped(tf, line, f1[:, :1, :4], 2, "VALID")
conv2d(image, f2, 1, "same", (2, 3)) = tf.nn.convolution(image, f2, 1, "SAME", None, (2, 3))
conv2d(image, f2, 2, dilations=2) = tf.nn.convolution(image, f2, dilations=2)[:, ::2, ::2]
conv2d(image, f2[:, :, :2], 2, "same", groups=2) = grouped(tf, image, f2[:, :, :2], 2, "SAME")
conv2d(image, f2[:, :, :1, :4], (2, 1), "same", groups=4) = grouped(tf, image, f2[:, :, :1, :4], [2, 1], "SAME")
conv3d(volume, f3, (1, 2, 1), "same") = tf.nn.conv3d(volume, f3, (1, 1, 2, 1, 1), "SAME")
conv3d(volume, f3, 1, 1) = tf.nn.conv3d(pad(volume, 1, 1), f3, [1] * 5, "VALID")
conv3d(volume, f3, dilations=2) = tf.nn.convolution(volume, f3, dilations=2)
conv_transpose1d(line, T(f1), 2) = tf.nn.conv1d_transpose(line, T(f1), (2, 19, 6), 2, "VALID")
conv_transpose2d(image, T(f2), 3, "same") = tf.nn.conv2d_transpose(image, T(f2), (2, 27, 24, 6), 3)
conv_transpose2d(image, T(f2), 2, "same") = tf.nn.conv2d_transpose(image, T(f2), (2, 18, 16, 6), 2)
conv_transpose2d(image, T(f2), 2, 1, output_padding=1) = tf.nn.conv2d_transpose(image, T(f2), (2, 19, 16, 6), 2, "VALID")[:, 1:, 1:]
conv_transpose3d(volume, T(f3), 2, "same") = tf.nn.conv3d_transpose(volume, T(f3), (2, 10, 12, 8, 6), 2)
max_pool1d(line, 3, 2, "same") = tf.nn.max_pool1d(line, 3, 2, "SAME")
max_pool3d(volume, (2, 3, 2), 2, "same") = tf.nn.max_pool3d(volume, (2, 3, 2), 2, "SAME")
avg_pool1d(line) = tf.nn.avg_pool1d(line, 2, 2, "VALID")
avg_pool2d(image, 3, 1, 1) = tf.nn.avg_pool2d(image, 3, 1, "SAME")
avg_pool3d(volume, 3, 2, "same") = tf.nn.avg_pool3d(volume, 3, 2, "SAME")
attention(q, kv, kv * 2) = attended(tf, q, kv, kv * 2, True)
attention(q, kv, kv, mask=seen, causal=True) = attended(tf, q, kv, kv, seen & np.tri(5, 7, dtype=bool))
lstm(line, w4, u4, u4[0], (x[:2, :3], x[1:, 2:]))[0] = recurred(tf, "LSTM", line, w4, u4, u4[0], [x[:2, :3], x[1:, 2:]])
gru(line, w4[:, :9], u4[:, :9], u4[:2, 3:], mask=live)[1] = recurred(tf, "GRU", line, w4[:, :9], u4[:, :9], u4[:2, 3:], None, live)[:, -1]
top_k(x, 2).values = tf.math.top_k(x, 2).values
segment_sum(x, ids, 4) = tf.math.unsorted_segment_sum(x, ids, 4)
segment_prod(x, abs(ids), 4) = tf.math.unsorted_segment_prod(x, abs(ids), 4)
segment_max(x, abs(ids) - 1, 2) = tf.math.unsorted_segment_max(x, abs(ids) - 1, 2)
segment_min(x, abs(ids) - 1, 2) = tf.math.unsorted_segment_min(x, abs(ids) - 1, 2)
cross_entropy(x, ids, ignore_index=-1) = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits([2, 2], x[::2]))
resize(image, (5, 13)) = tf.image.resize(image, (5, 13))
resize(image, (5, 13), "nearest") = tf.image.resize(image, (5, 13), "nearest")
resize(image, (5, 13), "bicubic") = tf.image.resize(image, (5, 13), "bicubic")
resize(image, 4, "lanczos3", antialias=True) = tf.image.resize(image, (4, 4), "lanczos3", antialias=True)
"""  # noqa: E501
CASES = dict(line.split(" = ") for line in TABLE.strip().splitlines())


def grouped(tf, x, filters, strides, padding):
    groups = x.shape[-1] // filters.shape[-2]
    pairs = zip(tf.split(x, groups, -1), tf.split(filters, groups, -1), strict=True)
    return tf.concat([tf.nn.convolution(*pair, strides, padding) for pair in pairs], -1)


def attended(tf, query, key, value, mask):
    key, value = tf.repeat(key, 2, 2), tf.repeat(value, 2, 2)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / 3**0.5
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(tf.where(mask, scores, -1e30)), value)


def recurred(tf, kind, x, kernel, recurrent_kernel, bias, state, mask=None):
    layer = getattr(tf.keras.layers, kind)(3, return_sequences=True)
    layer.build(x.shape)
    weights, others = [kernel, recurrent_kernel, bias], layer.non_trainable_variables
    return layer.stateless_call(weights, others, x, initial_state=state, mask=mask)[0]


def normalized(tf, x, axes):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, axes, keepdims=True), None, None, 1e-5)


def names_in(case):
    return [name for name in FLOATS if name in re.findall(r"\w+", case)]


def ours(case, *tensors):
    given = dict(zip(names_in(case), tensors, strict=True))
    others = {name: tt.asarray(each) for name, each in OTHERS.items()}
    return eval(case, {**vars(tt.nn), "T": tt.matrix_transpose, **others, **given})


def theirs(tf, case):
    """Returns the value, the weights of its elements, and the gradients with those."""
    given = {name: tf.constant(FLOATS[name]) for name in names_in(case)}
    helpers = {
        "T": tf.linalg.matrix_transpose,
        "pad": lambda x, *ends: tf.pad(x, [(0, 0), *[ends] * (x.ndim - 2), (0, 0)]),
    }
    with tf.GradientTape() as tape:
        tape.watch(given)
        value = eval(CASES[case], {**globals(), "tf": tf, **helpers, **OTHERS, **given})
    weights = np.random.default_rng(1).normal(size=value.shape).astype(np.float32)
    gradients = tape.gradient(value, list(given.values()), tf.constant(weights))
    return value.numpy(), weights, [tf.convert_to_tensor(each).numpy() for each in gradients]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_tensorflows(ctx, tf, case):
    expected, weights, gradients = theirs(tf, case)
    inputs = [tt.asarray(FLOATS[name]) for name in names_in(case)]
    value = ours(case, *inputs)
    assert (value.shape, value.dtype, ctx.stats().round_trips) == (expected.shape, tt.float32, 0)
    np.testing.assert_allclose(value.numpy(), expected, rtol=1e-4, atol=1e-5)
    taped, pullback = tt.vjp(lambda *given: ours(case, *given), *inputs)
    np.testing.assert_allclose(taped.numpy(), expected, rtol=1e-4, atol=1e-5)
    for found, wanted in zip(tt.fetch(pullback(weights)), gradients, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-4), ("float16", 2e-2), ("bfloat16", 1e-1)]
)
def test_every_float_has_a_value_and_a_gradient(case, dtype, tolerance):
    inputs = [tt.asarray(FLOATS[name], dtype) for name in names_in(case)]
    expected = ours(case, *(each.astype("float32") for each in inputs)).numpy()
    value, pullback = tt.vjp(lambda *given: ours(case, *given), *inputs)
    assert {each.dtype for each in (value, *pullback(tt.ones_like(value)))} == {inputs[0].dtype}
    assert all(np.isfinite(each).all() for each in tt.fetch(pullback(tt.ones_like(value))))
    np.testing.assert_allclose(value.numpy().astype("f"), expected, tolerance, tolerance)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_they_are_traced_for_any_batch_and_size_and_mapped(case):
    inputs = [tt.asarray(FLOATS[name]) for name in names_in(case)]
    expected = ours(case, *inputs).numpy()
    with tt.Graph() as graph:
        first = graph.placeholder("float32", [*[None] * (inputs[0].ndim - 1), inputs[0].shape[-1]])
        result = ours(case, first, *inputs[1:])
    np.testing.assert_allclose(graph.run(result, {first: inputs[0]}).numpy(), expected, 1e-4, 1e-5)
    mapped = tt.vmap(lambda x: ours(case, x, *inputs[1:]))(tt.stack([inputs[0] * 2, inputs[0]]))
    np.testing.assert_allclose(mapped[1].numpy(), expected, rtol=1e-4, atol=1e-5)


def test_the_tables_cover_nn():
    names = {name for name, each in vars(tt.nn).items() if inspect.isfunction(each)}
    tested = {case[0] for case in NN_CASES} | {case.partition("(")[0] for case in CASES}
    assert names - tested == {"dropout"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask(dtype):
    generator, x = tt.random.default_rng(0), tt.ones(1_000_000, dtype)
    value, pullback = tt.vjp(lambda x: tt.nn.dropout(x, 0.001, generator), x)
    assert 850 < int((value == 0).sum()) < 1150
    assert bool((pullback(x)[0] == value).all())
    step = tt.function(lambda: tt.nn.dropout(x, tt.asarray(0.75), generator))
    first, second = tt.fetch([step(), step()])
    assert set(np.unique(first.astype("f"))) == {0, 4}
    assert (first != second).any()
    assert bool((tt.nn.dropout(x, 0.5, generator, training=False) == 1).all())
    assert not tt.nn.dropout(x, 1, generator).any()
    rows = tt.nn.dropout(tt.ones((100, 7)), 0.5, generator, noise_shape=(100, 1)).numpy()
    assert (rows == rows[:, :1]).all()


def test_batch_norm_keeps_running_averages():
    x, mean, variance = FLOATS["x"], tt.Variable(np.zeros(5, "f")), tt.Variable(np.ones(5, "f"))
    tt.nn.batch_norm(x, mean, variance, training=True, momentum=0.9)
    np.testing.assert_allclose(mean.numpy(), 0.1 * x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(variance.numpy(), 0.9 + 0.1 * x.var(0), rtol=1e-5)


def test_top_k_is_stable_and_takes_nan_for_the_largest():
    values, indices = tt.nn.top_k(tt.asarray([[1.0], [np.nan], [3], [3], [-np.inf]]), 3, axis=0)
    assert (indices.tolist(), indices.dtype) == ([[1], [2], [3]], tt.int64)
    np.testing.assert_array_equal(values.numpy(), [[np.nan], [3], [3]])


def test_ignored_labels_spoil_nothing():
    logits = tt.asarray([[0.0, 1], [np.nan, np.inf]])
    loss = tt.value_and_grad(lambda x, y: tt.nn.cross_entropy(x, y, ignore_index=-100))
    value, gradient = tt.fetch(loss(logits, tt.asarray([1, -100])))
    assert value == pytest.approx(np.log1p(np.exp(-1)))
    assert gradient[1].tolist() == [0, 0]
    assert float(loss(logits, tt.asarray([-100, -100]))[0]) == 0


def test_an_empty_segment_gives_the_identity():
    data = tt.asarray([-np.inf, 1.0])
    assert tt.nn.segment_max(data, [0, 1], 3).tolist() == [-np.inf, 1, -np.inf]
    assert tt.nn.segment_min(-data, [0, 1], 3).tolist() == [np.inf, -1, np.inf]


def test_the_other_new_functions_are_scipys_and_numpys():
    x = FLOATS["x"] * 1000
    found = tt.special.logsumexp(x, 1, keepdims=True).numpy()
    np.testing.assert_allclose(found, scipy.special.logsumexp(x, 1, keepdims=True), rtol=1e-6)
    assert tt.special.logsumexp([[-np.inf] * 2, [np.inf, 0]], 1).tolist() == [-np.inf, np.inf]
    for lower in (False, True):
        found = tt.linalg.solve_triangular(x[:, :3], x[:, 3], lower=lower).numpy()
        np.testing.assert_allclose(
            found, scipy.linalg.solve_triangular(x[:, :3], x[:, 3], lower=lower), 1e-4
        )
    for dtype in ("uint8", "int32", "float64", "complex64"):
        four = np.ascontiguousarray(x[:, :4])
        np.testing.assert_array_equal(tt.bitcast(four, dtype).numpy(), four.view(dtype))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("conv1d(image, f1)", r"conv1d: needs the three axes \(batch, length, channels\)"),
        ("conv2d(image, f2, groups=2)", "channels differ: .* in 2 groups"),
        ("conv2d(image, f2[:, :, :1], groups=4)", "4 groups do not divide 6 outputs"),
        ("conv3d(volume, f3, (1, 2))", "strides must be one or three positive integers"),
        ("conv_transpose2d(image, f2)", "channels differ"),
        ("avg_pool3d(volume, 5)", "the window .* is larger"),
        ("attention(q[:, :, :3], kv, kv)", "heads do not divide"),
        ("attention(q, kv, kv, mask=x)", "mask must be bool"),
        ("batch_norm(x)", "give mean and variance"),
        ("batch_norm(x, w, w, training=True)", "mean and variance are variables"),
        ("batch_norm(x, w, w, axis=0)", r"mean has shape \(5,\), for 3 channels"),
        ("dropout(x, 0.5, 0)", "rng must be from tt.random.default_rng"),
        ("top_k(x, 6)", "k is 6, and the axis has 5"),
        ("cross_entropy(x, x, ignore_index=0)", "needs class numbers"),
        ("resize(image, 3, 'area')", "method must be one of"),
    ],
)
def test_bad_arguments_are_named(case, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ours(case, *(tt.asarray(FLOATS[name]) for name in names_in(case)))
