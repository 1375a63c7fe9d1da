"""Iterating over a tensor."""

import numpy as np
import pytest

import teletensor as tt


@pytest.mark.parametrize("on_mesh", [False, True])
def test_elements_are_fetched_in_blocks(ctx, on_mesh):
    x = tt.arange(30_000, device=tt.Mesh(ctx.devices) if on_mesh else None)
    assert [int(each) for each in x] == list(range(30_000))
    assert ctx.stats().round_trips < 10 and ctx.stats().ops < 200


def test_rows_are_fetched_in_blocks_and_stay_views(ctx):
    x = tt.asarray(values := np.arange(2000).reshape(-1, 2))
    assert [[int(a), int(b)] for a, b in x] == [row.tolist() for row in x] == values.tolist()
    assert ctx.stats().round_trips < 20
    first, second, *_ = x
    assert first.tolist() == [0, 1]
    second += 1
    x[0] = 7
    assert (first.tolist(), second.tolist(), x[1].tolist()) == ([7, 7], [3, 4], [3, 4])


def test_elements_are_tensors_that_act_as_scalars(ctx):
    first, second = tt.asarray(np.array([1.5, 2], np.float16))
    assert isinstance(first, tt.Tensor) and (first.shape, first.dtype) == ((), tt.float16)
    alias = first
    first += second
    assert ctx.stats().round_trips == 0
    assert (float(first), float(alias), np.asarray(second).dtype) == (3.5, 1.5, np.float16)
    assert [each.item() for each in tt.asarray(["a", "b"])] == [b"a", b"b"]


def test_each_element_has_the_value_of_its_moment(ctx):
    def running(x):
        seen = []
        for index, each in enumerate(x[:-1]):
            x[index + 1] += each
            x[index] = 0
            seen.append(each)
        return [int(each) for each in seen]

    assert running(tt.arange(9)) == running(np.arange(9))


def test_gradients_flow_through_elements(ctx):
    assert tt.grad(lambda x: sum(each * each for each in x))(tt.arange(3.0)).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "name", ["bool", "uint64", "bfloat16", "float8_e5m2", "complex64", "qint8"]
)
def test_every_kind_of_dtype(ctx, name):
    x = tt.asarray([0, 1], name)
    assert [each.item() for each in x] == [x[0].item(), x[1].item()] == [0, 1]
