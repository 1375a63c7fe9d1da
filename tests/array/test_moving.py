"""`tt.to_device`, and fetching many tensors at once."""

import dataclasses

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import failing
from tests.support.workers import Daemon, eventually, live

DTYPES = [
    tt.bool,
    tt.int8,
    tt.uint16,
    tt.bfloat16,
    tt.float16,
    tt.float32,
    tt.uint64,
    tt.complex128,
]


@dataclasses.dataclass
class Layer:
    weight: object
    name: str


def many_arrays():
    rng = np.random.default_rng(0)
    shapes = [(), (0, 4), (7,), (33, 65), (301, 301), (700, 1001)]
    arrays = [
        rng.integers(0, 99, shape).astype(dtype.dtype) for dtype in DTYPES for shape in shapes
    ]
    arrays = [np.asarray(each) for each in arrays]
    return [*arrays, arrays[-1].T, arrays[-2][::-2], np.array([b"a", b"x" * 2_000_000], object)]


def test_arrays_of_every_kind_go_up_across_and_down(ctx):
    arrays = many_arrays()
    nest = {"arrays": arrays, "swapped": np.arange(9000, dtype=">i4")}
    for device in (ctx.devices[0], ctx.devices[2], ctx.host_device, ctx.devices[1]):
        before = ctx.stats().round_trips
        nest = tt.to_device(nest, device)
        assert ctx.stats().round_trips - before <= 2  # The large string goes by itself.
        assert {each.device for each in nest["arrays"]} == {device}
        found = tt.fetch(nest)
        for ours, array in zip(found["arrays"], arrays, strict=True):
            np.testing.assert_array_equal(ours, array, strict=True)
        assert found["swapped"].tolist() == list(range(9000))


@pytest.mark.cpu_only
def test_the_structure_and_other_leaves_stay(ctx):
    tied, there, variable = np.ones(3), tt.ones(2, device="/task:1"), tt.Variable([1.0, 2.0])
    nest = (
        [Layer(tied, "a"), Layer(tied, "b")],
        {"step": 3, "there": there, "v": variable},
        None,
        np.float32(2),
    )
    (first, second), rest, nothing, scalar = tt.to_device(nest, "/task:1")
    assert (first.name, rest["step"], nothing, float(scalar)) == ("a", 3, None, 2)
    assert first.weight is second.weight and rest["there"] is there
    assert (rest["v"].tolist(), rest["v"].device) == ([1, 2], ctx.devices[1])
    assert tt.to_device(tied, "/task:1").tolist() == [1, 1, 1]
    assert tt.to_device([], "/task:1") == []
    with pytest.raises(TypeError, match=r"nest\['a'\]\[1\]: .*datetime"):
        tt.to_device({"a": [tied, np.zeros(2, "M8[D]")]}, "/task:1")
    with pytest.raises(tt.errors.Error, match="unknown device"):
        tt.to_device([tied], "/task:7")


def test_members_are_snapshots_that_are_written_and_freed_one_by_one(ctx):
    arrays = [np.full(100_001, n, np.float32) for n in range(20)]
    tensors = tt.to_device(arrays, ctx.devices[0])
    arrays[3][:] = -1
    tensors[4] += 100
    tensors[5][:] = 0
    kept, fetched = tensors[3:7], tt.fetch(tensors)[3:7]
    del tensors
    eventually(lambda: live(ctx.addresses[:1], "live_bytes") == [4 * 400_004])
    for each in (tt.fetch(kept), fetched):
        assert [np.unique(x).tolist() for x in each] == [[3], [104], [0], [6]]


def test_an_error_among_many_is_raised(ctx):
    tensors = [tt.ones(100_000) for _ in range(20)]
    with pytest.raises(tt.errors.InvalidArgumentError, match="Gather"):
        tt.fetch([*tensors, tt.take(tensors[0], tt.arange(100_000) + 5)])
    with pytest.raises(tt.errors.InvalidArgumentError, match="Reshape"):
        tt.to_device([*tensors, failing()], ctx.host_device)
    assert sum(x.sum() for x in tt.fetch_async(tensors).result()) == 2_000_000


def test_more_arrays_than_a_pack_holds(ctx):
    arrays = list(np.arange(17_000 * 300, dtype=np.int32).reshape(17_000, 300))
    np.testing.assert_array_equal(
        np.array(tt.fetch(tt.to_device(arrays, "/task:0"))), np.array(arrays)
    )


def test_tapes_traces_and_the_parallel_device_follow_it(ctx):
    def loss(nest):
        moved = tt.to_device(nest, "/task:1")
        return (moved["a"] * moved["b"]).sum()

    nest = tt.to_device({"a": np.array([1.0, 2.0]), "b": np.array([3.0, 4.0])}, "/task:0")
    for function in (tt.grad(loss), tt.function(tt.grad(loss))):
        assert {k: v.tolist() for k, v in function(nest).items()} == {"a": [3, 4], "b": [1, 2]}
    parallel = tt.ParallelDevice(ctx.devices)
    (spread,) = tt.to_device([np.arange(2)], parallel)
    assert [each.tolist() for each in parallel.unpack(spread)] == [[0, 1]] * 3


@pytest.mark.long
def test_a_nest_over_the_limit_is_refused_whole():
    with Daemon("--context-memory", "16MiB") as worker, tt.connect(worker.address) as ctx:
        with pytest.raises(tt.errors.ResourceExhaustedError, match="20 arrays.* needs 20.* MiB"):
            tt.to_device([np.ones(1 << 17) for _ in range(20)], ctx.devices[0])
        assert (
            len(tt.fetch(tt.to_device([np.ones(1 << 17) for _ in range(15)], ctx.devices[0]))) == 15
        )
