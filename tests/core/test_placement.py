import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import read, variable
from tests.support.workers import live

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


@pytest.mark.parametrize(
    ("name", "index"), [("/task:1", 1), ("cpu:1", 2), ("/job:worker", 0), ("/device:CPU:0", 0)]
)
@pytest.mark.cpu_only
def test_a_partial_name_selects_the_first_match(ctx, name, index):
    assert tt.asarray(1, device=name).device == ctx.devices[index]


def test_an_unknown_device_is_an_error_at_the_call(ctx):
    x = tt.asarray(1)
    for call in (tt.device, x.to_device, lambda name: tt.asarray(1, device=name)):
        with pytest.raises(ValueError, match=r"unknown device '/task:7'.*task:1/device:CPU:1"):
            call("/task:7")
        with pytest.raises(TypeError, match="not 7"):
            call(7)


def test_the_order_of_the_rules(ctx):
    first, second, _ = ctx.devices
    small, large = tt.asarray([1.0], device=first), tt.asarray([1.0, 2.0], device=second)
    assert (small + large).device == (large + small).device == second
    assert (small + tt.raw_ops.Neg(x=large)).device == first  # An unknown size counts as zero.
    assert tt.raw_ops.Neg(x=1.0).device == ctx.default_device == first
    with tt.device(second):
        resource = variable([1.0])
    with tt.device(first):
        assert (large * 2).device == first
        assert read(resource).device == second
        with tt.device(None):
            assert (large * 2).device == second
    tt.raw_ops.AssignAddVariableOp(resource=resource, value=small)
    assert float(read(resource)) == 2


def test_an_input_is_copied_once_and_the_copy_dies_with_it(ctx):
    x = tt.asarray(np.ones(1000), device=FIRST)
    with tt.device(SECOND):
        assert all(float(tt.raw_ops.Sum(input=x + n, axis=0)) == 1000 * (n + 1) for n in range(3))
    ctx.sync()
    assert live(ctx.addresses) == [1, 1]
    del x
    ctx.sync()
    assert live(ctx.addresses) == [0, 0]


def test_a_warning_for_implicit_copies(cluster):
    with tt.connect(cluster, placement="warn"):
        x = tt.asarray(1, device=FIRST)
        with pytest.warns(UserWarning, match="task:1.*task:0") as caught, tt.device(SECOND):
            assert int(x + 1) == 2
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            assert int(tt.asarray(2).to_device(SECOND) + np.array(1)) == 3


def test_explicit_placement(cluster):
    with tt.connect(cluster, placement="explicit") as ctx:
        x, y = tt.asarray(1, device=FIRST), tt.asarray(2, device=SECOND)
        with pytest.raises(tt.errors.InvalidArgumentError, match="to_device"):
            x + y
        on_host = tt.asarray(4, device=ctx.host_device)
        assert int(x.to_device(ctx.devices[2]) + y + on_host) == 7


def test_the_host_holds_data_and_runs_no_ops(ctx):
    x = tt.asarray([1, 2], device=ctx.host_device)
    assert (x.numpy().tolist(), ctx.stats().round_trips) == ([1, 2], 0)
    assert (x + x).device == ctx.default_device
    back = (x + x).to_device(ctx.host_address_space)
    assert (back.device, back.numpy().tolist()) == (ctx.host_device, [2, 4])
    with tt.device(ctx.host_device), pytest.raises(ValueError, match="runs no ops"):
        x + x


def test_tensors_of_two_contexts_do_not_mix(ctx, cluster):
    x = tt.asarray(1)
    with tt.connect(cluster[0]) as newer:
        y = tt.asarray(2)
        with pytest.raises(tt.errors.InvalidArgumentError, match="two different contexts"):
            x + y
        with tt.device(SECOND):  # Only the older context has it.
            assert int(x + 1) == 2
        with ctx.as_default():
            assert int(tt.asarray(2) + x) == 3
        assert newer.stats().ops == 0
    assert int(tt.asarray(2) + x) == 3


def test_a_scope_holds_for_one_thread_or_task(ctx):
    with tt.device(SECOND), ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: tt.asarray(1).device).result() == ctx.default_device

    async def place(device):
        with tt.device(device):
            await asyncio.sleep(0)
            return tt.asarray(1).device

    async def main():
        return await asyncio.gather(*map(place, ctx.devices))

    assert asyncio.run(main()) == ctx.devices
