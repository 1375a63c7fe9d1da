"""Boxes against NumPy's own indexing."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

from teletensor._array.boxes import as_key, read_box, within
from teletensor._array.slicing import Span


def taken(array, box):
    return array[tuple(slice(*item) if isinstance(item, Span) else item for item in as_key(box))]


@pytest.mark.long
@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=5))
def test_a_box_of_a_box_is_what_two_keys_give(data, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    first = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    outer, middle = read_box(shape, first)
    np.testing.assert_array_equal(taken(array, outer), array[first], strict=True)
    assert middle == array[first].shape
    second = data.draw(arrays.basic_indices(middle, allow_newaxis=True))
    expected, joined = array[first][second], within(outer, read_box(middle, second)[0])
    if joined is None:
        assert not expected.size
    else:
        np.testing.assert_array_equal(taken(array, joined), expected, strict=True)


def test_a_wrong_key_is_left_for_the_general_path_to_name():
    for key in (3, (0, 0, 0), (..., ...), slice(None, None, 0), 1.0, [0], True, slice(1.0, 2)):
        assert read_box((3, 3), key) is None
