"""Comparing what was loaded with what a file's own library reads."""

import numpy as np

import teletensor as tt


def assert_same(found, expected):
    """Compares two dicts of arrays or tensors, in their names, shapes, dtypes and values."""
    assert found.keys() == expected.keys()
    for name, value in found.items():
        array = tt.fetch(value) if isinstance(value, tt.Tensor) else value
        np.testing.assert_array_equal(np.asarray(array), expected[name], name, strict=True)


def strings(*values):
    return np.array([each.encode() if isinstance(each, str) else each for each in values], object)


def nanoseconds(*times):
    return np.array(times, "datetime64[ns]").view(np.int64)


def traffic(ctx):
    """The bytes that have passed through the client."""
    stats = ctx.stats()
    return stats.bytes_sent + stats.bytes_received
