import numpy as np
import pytest

import teletensor as tt
from teletensor import collective
from teletensor.errors import InvalidArgumentError
from tests.support.ops import Gate
from tests.support.proxy import Proxy


@pytest.fixture
def parallel(ctx):
    return tt.ParallelDevice(ctx.devices)  # Two of the three share a worker.


def values(x):
    return tt.fetch(x.device.unpack(x))


def test_each_op_runs_on_every_component(ctx, parallel):
    x = parallel.split(np.arange(7.0))
    with parallel:
        y = tt.sum(x * 2) + parallel.replica_id() + tt.ones(())
    assert values(y) == [7, 16, 25]
    assert [each.device for each in parallel.unpack(y)] == ctx.devices
    assert (x.shape, y.shape, y.device) == ((None,), (), parallel)
    assert values(tt.mean(parallel.split(tt.arange(7.0)))) == [1, 3.5, 5.5]
    assert all(f'"{device}": ' in repr(y) for device in ctx.devices)
    assert tt.unique_values(parallel.replicate([1, 1, 2])).shape == (2,)


def test_tensors_come_and_go_only_by_the_named_calls(ctx, parallel):
    x, plain = parallel.replicate(1.0), tt.ones(())
    for attempt in (lambda: x + plain, lambda: plain.to_device(parallel)):
        with pytest.raises(InvalidArgumentError, match="parallel.replicate"):
            attempt()
    for attempt in (x.numpy, lambda: x.to_device(ctx.devices[0]), lambda: bool(x)):
        with pytest.raises(InvalidArgumentError, match="parallel.unpack"):
            attempt()
    with pytest.raises(InvalidArgumentError, match="2 tensors for 3"):
        parallel.pack([plain, plain])


def test_a_blocked_component_holds_up_no_other_worker(ctx):
    parallel, gate = tt.ParallelDevice(ctx.devices[:2]), Gate()
    slow, quick = parallel.unpack(parallel.pack([gate.block(), 5.0]) + 1)
    assert float(quick) == 6
    gate.open()
    assert float(slow) == 2


REFERENCES = {
    "sum": (collective.all_reduce, lambda xs: [sum(xs)] * len(xs)),
    "mean": (lambda x: collective.all_reduce(x, "mean"), lambda xs: [sum(xs) / len(xs)] * len(xs)),
    "min": (lambda x: collective.all_reduce(x, "min"), lambda xs: [np.min(xs, 0)] * len(xs)),
    "max": (lambda x: collective.all_reduce(x, op="max"), lambda xs: [np.max(xs, 0)] * len(xs)),
    "gather": (collective.all_gather, lambda xs: [np.concatenate(xs)] * len(xs)),
    "scatter": (collective.reduce_scatter, lambda xs: np.array_split(sum(xs), len(xs))),
    "broadcast": (lambda x: collective.broadcast(x, 1), lambda xs: [xs[1]] * len(xs)),
}


@pytest.mark.long
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("rows", [5, 1001])
@pytest.mark.parametrize("name", REFERENCES)
def test_collectives_and_their_gradients(cluster, name, rows, traced):
    function, reference = REFERENCES[name]
    rng = np.random.default_rng(0)
    xs, directions = rng.normal(size=(2, 4, rows, 3))

    def forward_and_back(x):
        with tt.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tt.sum(tt.sin(y) * (parallel.replica_id() + 1))
        return y, tape.gradient(loss, x)

    def total(xs):
        return sum(np.sin(y).sum() * n for n, y in enumerate(reference(list(xs)), 1))

    with tt.connect([*cluster, cluster[0]], placement="explicit") as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        run = tt.function(forward_and_back) if traced else forward_and_back
        y, gradient = run(parallel.pack(list(xs)))
        for found, expected in zip(values(y), reference(list(xs)), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-12)
        slope = (total(xs + 1e-7 * directions) - total(xs - 1e-7 * directions)) / 2e-7
        assert np.sum(np.array(values(gradient)) * directions) == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("function", [collective.all_reduce, collective.broadcast])
def test_the_bytes_of_a_worker_do_not_grow_with_their_number(cluster, function):
    size = 4 << 20
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, *cluster[1:] * 5]) as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        values(tt.max(function(tt.ones(size // 4, device=parallel))))
        assert 0.9 * size < proxy.bytes_down < 2 * size
        assert ctx.stats().bytes_received < size / 4


@pytest.mark.parametrize("name", REFERENCES)
def test_a_failed_or_lost_member_fails_the_others(cluster, name):
    with tt.connect(cluster) as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        good = tt.ones(2, device="/task:1")
        x = parallel.pack([tt.take(tt.ones(2), tt.arange(2) + 5), good, good])
        for part in parallel.unpack(REFERENCES[name][0](x))[1:2]:
            with pytest.raises(InvalidArgumentError, match="Gather"):
                part.numpy()
        x = parallel.replicate([1.0, 2.0, 3.0])
        values(x)
        ctx._backend.members.workers[0].transport.stub.close_context(
            ctx._backend.members.workers[0].link.key
        )
        for part in parallel.unpack(REFERENCES[name][0](x)):
            with pytest.raises(tt.errors.WorkerLostError):
                part.numpy()


def test_shapes_that_differ(parallel):
    x = parallel.split(np.arange(7))
    assert values(collective.all_gather(x))[2].tolist() == list(range(7))
    assert values(collective.all_gather(parallel.replica_id()))[0].tolist() == [0, 1, 2]
    with pytest.raises(InvalidArgumentError, match=r"differ: \[\(3,\), \(2,\), \(2,\)\]"):
        collective.all_reduce(x)


def test_gradients_pass_through_replicate_split_and_unpack(parallel):
    w, x = tt.Variable(2.0), tt.arange(6.0)
    with tt.GradientTape() as tape:
        tape.watch(x)
        first, _, last = parallel.unpack(tt.sum(parallel.replicate(w) * parallel.split(x)))
        loss = first + 10 * last
    dw, dx = tt.fetch(tape.gradient(loss, [w, x]))
    assert (dw, dx.tolist()) == (91, [2, 2, 0, 0, 20, 20])


def test_a_trace_checks_the_shapes_too(ctx):
    x = tt.ParallelDevice(ctx.devices[:2]).split(np.arange(3.0))
    with pytest.raises(InvalidArgumentError, match="shapes differ"):
        values(tt.function(collective.all_reduce)(x))
    positive = tt.function(lambda x: collective.all_reduce(x[x > 0]))
    assert values(positive(x.device.replicate([0.0, 2.0]))) == [4, 4]


@pytest.mark.parametrize("value", [np.uint8(200), np.int32(2**31 - 1), np.float16(40000)])
def test_a_mean_does_not_overflow(parallel, value):
    assert (
        values(collective.all_reduce(parallel.replicate(value), "mean")) == [np.float32(value)] * 3
    )
