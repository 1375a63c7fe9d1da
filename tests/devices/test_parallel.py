import numpy as np
import pytest

import teletensor as tt
from teletensor import collective
from teletensor.errors import InvalidArgumentError
from tests.support.ops import Gate
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, live, unused_address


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
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 4), (1, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_collectives_and_their_gradients(cluster, name, order, rows, traced):
    """Devices 1 and 2 share a worker. They are next to each other, one is left out, or neither."""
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

    with tt.connect([*cluster, cluster[0], cluster[0]], placement="explicit") as ctx:
        parallel = tt.ParallelDevice([ctx.devices[each] for each in order])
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


@pytest.mark.parametrize("name", REFERENCES)
def test_the_clients_work_grows_as_the_number_of_workers(cluster, name):
    def cost(workers):
        with tt.connect([cluster[0]] * workers) as ctx:
            x = tt.ones(12 * 1024, device=tt.ParallelDevice(ctx.devices))
            for _ in range(2):  # The first time sends definitions.
                before = ctx.stats()
                results = [REFERENCES[name][0](x) for _ in range(10)]
                values(results[-1][:1])
            after = ctx.stats()
            return (
                np.array([after.ops - before.ops, after.bytes_sent - before.bytes_sent]) / workers
            )

    assert (cost(12) < 1.5 * cost(3)).all()


@pytest.mark.parametrize(
    "dtype",
    [tt.bool, tt.int8, tt.uint16, tt.uint64, tt.bfloat16, tt.float16, tt.complex64],
    ids=str,
)
@pytest.mark.parametrize("columns", [2, 20_001])
def test_collectives_in_every_dtype(cluster, dtype, columns):
    xs = list(np.random.default_rng(0).integers(0, 3, (3, 2, columns)).astype(dtype.dtype))
    with tt.connect([cluster[0]] * 3) as ctx:
        x = tt.ParallelDevice(ctx.devices).pack(xs)
        total = xs[0] + xs[1] + xs[2]
        cases = [
            (collective.all_reduce(x), [total] * 3),
            (collective.reduce_scatter(x, axis=-1), np.array_split(total, 3, -1)),
            (collective.all_gather(x, 1), [np.concatenate(xs, 1)] * 3),
            (collective.broadcast(x, 2), [xs[2]] * 3),
        ]
        if dtype is not tt.complex64:
            cases.append((collective.all_reduce(x, "max"), [np.max(xs, 0)] * 3))
        for found, expected in cases:
            for ours, theirs in zip(values(found), expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.cpu_only
def test_a_broadcast_sends_nothing_back_to_its_root(cluster):
    size = 4 << 20
    with Proxy(cluster[1]) as proxy, tt.connect([cluster[0], proxy.address, proxy.address]) as ctx:
        parallel = tt.ParallelDevice([each for each in ctx.devices if "CPU:0" in str(each)])
        values(tt.max(collective.broadcast(tt.ones(size // 4, device=parallel))))
        assert 0.9 * size < proxy.bytes_down < 1.1 * size  # The two others swap their halves.


@pytest.mark.long
@pytest.mark.cpu_only
def test_a_collective_that_fails_on_one_worker_stops_an_executor_on_all(cluster):
    with (
        Daemon("--context-memory", "8MiB") as small,
        tt.connect([small.address, cluster[0]]) as ctx,
    ):
        x = tt.ones(3 << 18, device=tt.ParallelDevice(ctx.devices))
        with tt.Executor(stop_on_error=True):
            collective.all_gather(x)
            later = tt.ones((), device="/task:1") + 1
        with pytest.raises(tt.errors.ResourceExhaustedError):
            later.numpy()


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("how", ["plain", "cut", "late", "transposed"])
def test_a_large_all_reduce_of_two_leaves_its_input_as_it_was(cluster, dtype, how):
    rng = np.random.default_rng(0)
    xs = list((rng.normal(size=(2, 1501, 1001)) * 50).astype(dtype))
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]]) as ctx:
        x = tt.ParallelDevice(ctx.devices[:2]).pack(xs)
        with tt.device("/task:1"):
            gate = Gate()
            if how == "late":  # The other's array has come before this worker's own exists.
                gate.block()
        if how == "cut":
            proxy.cut_after = xs[0].nbytes * 3 // 4
        x, expected = x * 1, xs[0] + xs[1]
        if how == "transposed":
            x, expected = x.T, expected.T
        total = collective.all_reduce(x)
        eventually(lambda: proxy.bytes_down > xs[0].nbytes * 3 // 4)
        gate.open()
        np.testing.assert_array_equal(values(total), [expected] * 2, strict=True)
        np.testing.assert_array_equal(
            values(x * 1)[0].T if how == "transposed" else values(x)[0], xs[0]
        )


def test_collectives_of_strings(cluster):
    with tt.connect([cluster[0]] * 3) as ctx:
        x = tt.ParallelDevice(ctx.devices).pack([[b"a", b"b", b"c"], [b"d"] * 3, [b""] * 3])
        assert values(collective.all_gather(x))[1].tolist()[2:4] == [b"c", b"d"]
        assert [each.tolist() for each in values(collective.reduce_scatter(x))] == [
            [b"ad"],
            [b"bd"],
            [b"cd"],
        ]


@pytest.mark.parametrize("traced", [False, True])
def test_the_gradient_of_a_gather_whose_sizes_only_the_workers_know(ctx, traced):
    parallel = tt.ParallelDevice(ctx.devices[:2])

    def gradient(x):
        with tt.GradientTape() as tape:
            tape.watch(x)
            y = collective.all_gather(x[x > 0])
            loss = tt.sum(y * y * tt.cumsum(tt.ones_like(y)))
        return tape.gradient(loss, x)

    x = parallel.pack([[1.0, 0.0, 0.0], [2.0, 0.0, 3.0]])
    found = values((tt.function(gradient) if traced else gradient)(x))
    assert [each.tolist() for each in found] == [[4, 0, 0], [16, 0, 36]]


@pytest.mark.long
@pytest.mark.parametrize("name", REFERENCES)
def test_collectives_are_relayed_where_a_worker_is_out_of_reach(cluster, name):
    xs = list(np.random.default_rng(0).normal(size=(3, 300_000)))
    with tt.connect([cluster[0]] * 3) as ctx, pytest.warns(RuntimeWarning, match="relays"):
        ctx._backend.members.workers[1].link.opened.advertised_address = unused_address()
        x = tt.ParallelDevice(ctx.devices).pack(xs)
        for _ in range(2):
            for found, expected in zip(
                values(REFERENCES[name][0](x)), REFERENCES[name][1](xs), strict=True
            ):
                np.testing.assert_allclose(found, expected, atol=1e-12)
        del x
        eventually(lambda: live(cluster[:1]) == [0])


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
