"""The NumPy kernels for sorting and counting, against NumPy's stable sort, bit for bit."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import teletensor as tt
from teletensor_server.engine.host import histograms, sorting
from teletensor_server.engine.host.blocks import Cores

histogram = partial(histograms.histogram, Cores(2))
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
# Each side of every threshold, lines that span several blocks, and blocks of several lines.
SHAPES = [(0,), (1,), (200,), (1025,), (70_001,), (3, 0), (300, 5), (900, 40), (2, 1100, 3)]
SHAPES += [(1, 1500, 1)]


def samples(dtype, shape):
    """Arrays of any bits, with many ties, and with values that differ only in their last bits."""
    rng, dtype, size = np.random.default_rng(0), np.dtype(dtype), int(np.prod(shape))
    if dtype.kind == "b":
        return [rng.random(shape) < 0.5, np.ones(shape, bool)]
    words = np.dtype(f"u{dtype.itemsize}")
    noise = rng.integers(0, np.iinfo(words).max, size, words, endpoint=True)
    if dtype.kind == "f":
        special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 0.1, -3], dtype)
    else:
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7], dtype)
    ties = rng.choice(special, size)
    found = [
        noise.view(dtype),
        ties,
        (ties.view(words) ^ noise % 4).view(dtype),
        np.where(rng.random(size) < 0.01, ties.view(words) ^ noise % 4, noise).view(dtype),
        rng.integers(-50, 50, size).astype(dtype),
        rng.integers(-3, 4, size).astype(dtype),
        rng.integers(252, 258, size).astype(dtype),
        (noise % 16 * 8 + 1).astype(dtype),
        np.sort(ties[ties == ties] if len(shape) == 1 else ties, kind="stable"),
    ]
    return [each if len(shape) == 1 else each.reshape(shape) for each in found]


def stable_order(array, axis, descending):
    if not descending:
        return np.argsort(array, axis, kind="stable")
    ranks = np.unique(array, return_inverse=True, equal_nan=True)[1].reshape(array.shape)
    return np.argsort(-ranks, axis, kind="stable")


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape, got.flags.c_contiguous) == (expected.dtype, expected.shape, True)
    words = f"u{got.itemsize}"
    assert np.array_equal(got.view(words), expected.view(words))


@pytest.mark.long
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts_are_stable(dtype, descending):
    for shape in SHAPES:
        for array in samples(dtype, shape):
            array.flags.writeable = False
            for axis in range(-array.ndim, 0):
                order = stable_order(array, axis, descending)
                assert_same_bits(sorting.argsort(array, axis, descending), order)
                expected = np.take_along_axis(array, order, axis)
                assert_same_bits(sorting.sort(array, axis, descending), expected)


@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_the_input_may_have_any_strides(dtype):
    for array in samples(dtype, (9, 4500)):
        for view in (array.T, array[::-2, ::2], array[0, ::-1], array[:5, :7].T):
            for axis in range(view.ndim):
                order = stable_order(view, axis, False)
                assert_same_bits(sorting.argsort(view, axis, False), order)
                expected = np.take_along_axis(view, order, axis)
                assert_same_bits(sorting.sort(view, axis, False), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unique_counts_keeps_the_first_of_equal_elements(dtype):
    for shape in [(0,), (1,), (70_001,), (30, 5)]:
        for array in samples(dtype, shape):
            array.flags.writeable = False
            expected = np.unique_all(array)
            values, counts = sorting.unique_counts(array)
            assert_same_bits(values, array.reshape(-1)[expected.indices])
            assert_same_bits(counts, expected.counts)


@pytest.mark.parametrize("descending", [False, True])
def test_the_order_is_that_of_the_clients_functions(ctx, descending):
    array = samples("float32", (2000,))[1]
    for name in ("sort", "argsort"):
        expected = getattr(tt, name)(array, descending=descending).numpy()
        assert_same_bits(getattr(sorting, name)(array, 0, descending), expected)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_histograms_are_numpys(dtype):
    rng = np.random.default_rng(0)
    array = rng.uniform(0, 100, 1_100_000).astype(dtype)
    for bins, limits in [(1, None), (37, None), (12, (10.1, 50)), (3, (200, 300))]:
        edges = np.histogram_bin_edges(array, bins, limits)
        beside = [edges, np.nextafter(edges, 0)[1:], np.nextafter(edges, 999)[:-1]]
        outside = [np.nan, np.inf, -np.inf] if limits and array.dtype.kind == "f" else []
        data = np.concatenate([array, *beside, outside]).astype(dtype)
        small = rng.integers(0, 4, data.shape)
        for weights in (None, small / 4, small.astype(np.int32), small * (1 + 2j)):
            expected, edges = np.histogram(data, bins, limits, weights=weights)
            assert_equal = np.testing.assert_array_equal
            assert_equal(histogram(data, edges, weights), expected, strict=True)
    assert histogram(array[:0], edges, None).tolist() == [0, 0, 0]


def test_bad_arguments_are_refused():
    array = np.ones(2000)
    for function in (sorting.sort, sorting.argsort):
        with pytest.raises(np.exceptions.AxisError):
            function(array, 1, False)
    with pytest.raises(ValueError, match="rising"):
        histogram(array, np.array([0, np.nan]), None)
    with pytest.raises(ValueError, match="weights"):
        histogram(array, np.arange(3.0), array[1:])


@pytest.mark.parametrize("function", [sorting.sort, sorting.argsort])
def test_temporaries_are_a_fraction_of_the_result(function):
    spread = np.random.default_rng(0).normal(size=1_000_000)
    for array in (spread, spread.round(1), spread.reshape(1000, -1)):
        tracemalloc.start()
        try:
            function(array, 0, True)
            assert tracemalloc.get_traced_memory()[1] < 1.5 * array.nbytes
        finally:
            tracemalloc.stop()
