import asyncio
import threading

import pytest

import teletensor as tt
from tests.support.ops import Gate, failing
from tests.support.proxy import Proxy

pytestmark = pytest.mark.usefixtures("ctx")


def test_awaiting_blocks_no_other_task_and_needs_no_thread_each():
    gate = Gate()
    blocked = gate.block()

    async def add(number):
        return await (blocked + number)

    async def main():
        with tt.Executor():
            assert await asyncio.gather(tt.ones(()), tt.zeros(())) == [1, 0]
        before = threading.active_count()
        tasks = [asyncio.create_task(add(number)) for number in range(200)]
        with tt.Executor():
            assert (await tt.ones(1 << 20)).sum() == 1 << 20
        assert threading.active_count() - before < 10
        tasks.pop().cancel()
        gate.open(0)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == list(range(199))


def test_a_timeout_or_a_cancel_affects_no_other_fetch():
    gate = Gate()
    x = gate.block()
    kept, cancelled, late = (
        tt.fetch_async({"x": x}),
        tt.fetch_async(x),
        tt.fetch_async(x, timeout=0.1),
    )
    assert cancelled.cancel()
    for wait in (late.result, lambda: x.numpy(timeout=0.1), lambda: tt.fetch([x], timeout=0)):
        with pytest.raises(tt.errors.DeadlineExceededError):
            wait()
    gate.open(4)
    assert kept.result() == {"x": 4}
    assert float(x) == 4


def test_a_timeout_covers_the_download(cluster):
    with Proxy(cluster[0], round_trip=0.5) as proxy, tt.connect(proxy.address):
        x = tt.ones(1 << 20)
        with pytest.raises(TimeoutError):
            x.numpy(timeout=0.9)


def test_a_future_has_the_value_of_when_it_was_asked_for():
    x = tt.zeros(())
    future = tt.fetch_async([x, "text"])
    x += 1
    assert future.result() == [0, "text"]
    assert tt.fetch_async({}).result() == {}


def test_errors_reach_the_future(ctx):
    with pytest.raises(tt.errors.InvalidArgumentError, match="Reshape"):
        tt.fetch_async(failing()).result()
    future = tt.fetch_async(Gate().block())
    ctx.close()
    with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
        future.result()
