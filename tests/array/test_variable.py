import copy

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import live

pytestmark = pytest.mark.usefixtures("ctx")


def test_updates_and_snapshots(ctx):
    v = alias = tt.Variable([1.0, 2.0], device=ctx.devices[1])
    snapshots = [
        v.read_value(),
        v.copy(),
        v.T,
        tt.concat([v]),
        v.to_device(v.device),
        copy.deepcopy(v),
    ]
    with tt.device(ctx.devices[0]):
        v.assign_add(tt.ones(2))
        v -= 0.5
        v *= 2
        v[0] = 7
        v[1:][0] += 1
    assert ctx.stats().round_trips == 0
    assert (v is alias, v.device, v.tolist()) == (True, ctx.devices[1], [7, 6])
    assert [each.tolist() for each in snapshots] == [[1, 2]] * 6
    assert tt.fetch([v.assign([0, 3]), v.sum(), np.exp(v)[0]])[1:] == [3, 1]
    assert repr(v).startswith("Variable([0., 3.], shape=(2,)")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.assign([1, 2, 3]), r"assign: shapes differ: \(2,\) and \(3,\)"),
        (lambda v: v.assign_add(tt.ones((2, 2), tt.int64)), "cannot broadcast"),
        (lambda v: v.assign_sub(0.5), "cannot store float32 in a int64 variable"),
    ],
)
def test_mistakes_are_raised_at_the_call(call, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message):
        call(tt.Variable([1, 2]))


def test_it_is_counted_and_dies_with_its_last_reference(ctx):
    v = tt.Variable(tt.zeros(1000))
    ctx.sync()
    assert live(ctx.addresses, "live_bytes") == [4000, 0]
    del v
    ctx.sync()
    assert live(ctx.addresses) == [0, 0]
