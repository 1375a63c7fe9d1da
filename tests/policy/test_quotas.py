import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor import raw_ops as ops
from teletensor.errors import ResourceExhaustedError
from tests.support.ops import variable
from tests.support.workers import Daemon, eventually, live, run, status

pytestmark = pytest.mark.long

MIB = 1 << 20


def floats(mebibytes):
    return tt.ones(mebibytes * MIB // 4)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("quotas") / "tokens"
    tokens.write_text("ann:a\nbob:b\ncat:c\n")
    limits = ["--context-memory", "64MiB", "--user-memory", "100MiB", "--max-memory", "150MiB"]
    limits += ["--give-way-after", "2", "--max-contexts", "4", "--admin", "cat"]
    with Daemon("--token-file", tokens, *limits) as daemon:
        yield daemon.address
        assert "Traceback" not in daemon.output()


@pytest.fixture
def ctx(address):
    with tt.connect(address, token="a") as context:
        yield context


def test_each_limit_refuses_one_op_with_the_figures(address):
    def fill(context, mebibytes):
        with context.as_default():
            kept = floats(mebibytes)
        context.sync()
        return kept

    with (
        tt.connect(address, token="a") as first,
        tt.connect(address, token="a") as second,
        tt.connect(address, token="b") as third,
    ):
        kept = [fill(first, 60)]
        with pytest.raises(ResourceExhaustedError, match="needs 8.0 MiB.*60.0 MiB of the 64.0 MiB"):
            fill(first, 8)
        with pytest.raises(ResourceExhaustedError, match="'ann'.*--user-memory"):
            fill(second, 50)
        kept.append(fill(second, 40))
        with pytest.raises(
            ResourceExhaustedError, match="100.0 MiB of the 150.0 MiB.*--max-memory"
        ):
            fill(third, 60)
        assert float(tt.max(kept[0])) == 1
        first.close()
        fill(third, 60)


HUGE = 40_000
EXPANDING = {
    "zeros": lambda: tt.zeros((10**6, 10**6)),
    "fill": lambda: ops.Fill(dims=[HUGE, 8000], value=1.0),
    "broadcast": lambda: tt.ones((HUGE, 1)) + tt.ones(8000),
    "matmul": lambda: tt.ones((HUGE, 2)) @ tt.ones((2, 8000)),
    "empty matmul": lambda: tt.ones((HUGE, 0)) @ tt.ones((0, 8000)),
    "einsum": lambda: ops.Einsum(inputs=[tt.ones(HUGE), tt.ones(8000)], equation="i,j->ij"),
    "range": lambda: tt.arange(2 * 10**8),
    "tile": lambda: tt.tile(tt.ones(8000), (HUGE,)),
    "pad": lambda: ops.Pad(input=tt.ones((1, 1)), paddings=[[0, HUGE], [0, 8000]]),
    "one_hot": lambda: ops.OneHot(indices=tt.arange(HUGE), depth=8000, on_value=1.0, off_value=0.0),
    "gather": lambda: tt.take(tt.ones((2, 8000)), tt.zeros(HUGE, dtype=tt.int64), axis=0),
    "concat": lambda: tt.concat([floats(30)] * 40),
    "variable gather": lambda: ops.ResourceGather(
        resource=variable(np.ones((2, 8000), np.float32)), indices=[0] * HUGE, dtype=tt.float32
    ),
    "empty sum": lambda: tt.sum(tt.zeros((HUGE, 8000, 0)), axis=2),
    "branch": lambda: tt.function(
        lambda x: tt.cond(x[0] > 0, lambda: tt.sum(x[:, None] * x), lambda: x[0])
    )(tt.ones(20_000)),
    "diag": lambda: ops.Diag(diagonal=tt.ones(20_000)),
    "random": lambda: tt.random.default_rng(0).random((HUGE, 8000)),
    "function": lambda: tt.function(lambda x: tt.sum(x[:, None] * x))(tt.ones(20_000)),
}


@pytest.mark.linux
@pytest.mark.parametrize("name", EXPANDING)
def test_a_result_of_known_size_is_refused_before_it_is_allocated(ctx, address, name):
    with pytest.raises(ResourceExhaustedError, match="--context-memory"):
        EXPANDING[name]().numpy()
    with open(f"/proc/{status(address, 'a')['pid']}/status") as file:
        peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))
    assert peak < 1 << 20  # In KiB. Each of these results is over 1 GiB.


def test_an_upload_is_refused_before_it_is_sent(ctx):
    with pytest.raises(ResourceExhaustedError, match="upload.*1.0 GiB"):
        tt.asarray(np.zeros(1 << 30, np.uint8))
    assert ctx.stats().bytes_sent < 200 * MIB
    small = [tt.asarray(np.zeros(MIB, np.uint8)) for _ in range(70)]
    with pytest.raises(ResourceExhaustedError):
        small[-1].numpy()


def test_what_is_freed_or_shared_is_not_counted(ctx):
    array = np.ones(40 * MIB, np.uint8)
    for _ in range(8):
        x = None
        x = tt.asarray(array)
        x = None
        x = floats(40)
    ctx.sync()
    flat = tt.reshape(x, (1024, -1))
    assert float(tt.max(flat[1:])) == 1
    assert float(tt.function(lambda x: tt.max(x[16:]))(x)) == 1
    weights = tt.Variable(x)
    del x, flat
    for _ in range(3):
        assert float(tt.max(weights)) == 1
    with pytest.raises(ResourceExhaustedError):
        floats(40).numpy()
    del weights
    y = floats(20)
    for _ in range(50):
        y = y + 1
    assert float(y[0]) == 51


@pytest.mark.filterwarnings("ignore:the context closed")
def test_what_hides_in_slices_variables_queues_and_tables_is_counted(address):
    def slices(kept):
        kept.append(tt.ones((1024, 4096))[0])

    def variables(kept):
        if not kept:
            kept.append(floats(16))
        kept.append(tt.Variable(kept[0]))
        kept[-1].assign_add(kept[0])

    def queue(kept):
        kept[:] = kept or [ops.FIFOQueueV2(component_types=[tt.float32])]
        ops.QueueEnqueueV2(handle=kept[0], components=[floats(16)])

    def table(kept):
        kinds = {"key_dtype": tt.int64, "value_dtype": tt.float32, "value_shape": [4 * MIB]}
        kept.append(kept[0] if kept else ops.MutableHashTableOfTensorsV2(**kinds))
        ops.LookupTableInsertV2(table_handle=kept[0], keys=[len(kept)], values=floats(16)[None])

    def strings(kept):
        kept.append(ops.Fill(dims=[16 * 1024], value="x" * 1000))

    def scalars(kept):
        kept += [tt.ones(()) + 1 for _ in range(8000)]

    for grow in (slices, variables, queue, table, strings, scalars):
        with tt.connect(address, token="a") as ctx, pytest.raises(ResourceExhaustedError):
            kept = []
            for _ in range(10):
                grow(kept)
                ctx.sync()


def test_uploads_do_not_run_ahead_into_the_limit(ctx):
    kept, batch, busy = floats(40), np.ones(MIB // 8, np.float32), tt.ones((500, 500))
    total = sum(tt.max(tt.asarray(batch)) + tt.min(busy @ busy) for _ in range(150))
    assert float(total + kept[0]) == 150 * 501 + 1


@pytest.mark.linux
def test_resources_of_functions_are_distinct_and_end_with_their_context(address):
    @tt.function
    def stash(x):
        kept, other = (ops.FIFOQueueV2(component_types=[tt.float32]) for _ in range(2))
        ops.QueueEnqueueV2(handle=kept, components=[tt.tile(x, (3,))])
        return ops.QueueSizeV2(handle=kept), ops.QueueSizeV2(handle=other)

    worker = psutil.Process(status(address, "a")["pid"])
    with tt.connect(address, token="a"):
        # The C library may keep any block of up to 32 MiB for reuse.
        assert [tt.fetch(stash(floats(11))) for _ in range(5)][-1] == (5, 0)
        full = worker.memory_info().rss
    eventually(lambda: worker.memory_info().rss < full - 140 * MIB)


def test_a_queue_gives_back_what_leaves_it(ctx):
    queue = ops.FIFOQueueV2(component_types=[tt.float32])
    for _ in range(10):
        ops.QueueEnqueueV2(handle=queue, components=[floats(16)])
        ops.QueueDequeueV2(handle=queue, component_types=[tt.float32])
    assert int(ops.QueueSizeV2(handle=queue)) == 0


def test_a_refused_copy_is_tried_again(address, cluster):
    with tt.connect([address, cluster[0]], token="a"):
        near, far = floats(40), tt.ones(10 * MIB, device="/task:1")
        with tt.device("/task:0"):
            with pytest.raises(ResourceExhaustedError):
                tt.max(far).numpy()
            del near
            eventually(lambda: "Tensor(1." in repr(tt.max(far)))


def test_the_number_of_contexts_is_limited(address):
    contexts = [tt.connect(address, token="a") for _ in range(4)]
    with pytest.raises(ResourceExhaustedError, match="4 contexts.*--max-contexts"):
        tt.connect(address, token="a")
    for context in contexts:
        context.close()


HOLDER = """
import sys, teletensor as tt
tt.connect(sys.argv[1], token=sys.argv[2], lease=float(sys.argv[3]) or None)
x = tt.ones(15 << 20)
print(float(x[0]), flush=True)
input()
"""


def kill_a_holder(address, token, lease=0):
    """It leaves 60 MiB behind."""
    command = [sys.executable, "-c", HOLDER, address, token, str(lease)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"1.0\n"
        holder.send_signal(signal.SIGKILL)


@pytest.mark.linux
def test_a_killed_client_gives_way_or_is_evicted(ctx, address):
    worker = psutil.Process(status(address, "a")["pid"])
    time.sleep(0.5)
    before = worker.memory_info().rss
    kill_a_holder(address, "b", lease=600)
    kill_a_holder(address, "c")
    time.sleep(2.1)
    assert live([address], "contexts", "a") == [3]
    assert float(floats(60)[0]) == 1
    users = [each["user"] for each in status(address, "c")["context_list"]]
    assert users == ["ann", "bob"]  # A fixed lease does not give way.

    assert [each["user"] for each in status(address, "a")["context_list"]] == ["ann"]
    number = str(status(address, "b")["context_list"][0]["context"])
    assert run("evict", address, "--token", "a", "--context", number).returncode == 1
    assert "gone for" in run("status", address, "--token", "c", "--contexts").stdout
    assert "freed 60.0 MiB" in run("evict", address, "--token", "c").stdout
    assert live([address], "contexts", "a") == [1]
    eventually(lambda: worker.memory_info().rss < before + 30 * MIB)


def test_a_live_client_never_gives_way(address):
    with tt.connect(address, token="a") as first, tt.connect(address, token="a"):
        with first.as_default():
            kept = floats(60)
        time.sleep(3)
        with pytest.raises(ResourceExhaustedError):
            floats(60).numpy()
        assert float(kept[0]) == 1


def test_what_is_shared_is_private_to_its_name_and_counts_toward_it(address):
    with tt.connect(address, token="a") as ctx:
        ctx.publish("w", tt.Variable(floats(45)))
        ctx.kv.set("key", 1)
    with tt.connect(address, token="a") as ctx:
        ctx.lookup("w").assign(floats(45))
        ctx.sync()
    with tt.connect(address, token="b") as ctx:
        assert ctx.published() == []
        with pytest.raises(TimeoutError):
            ctx.kv.get("key", timeout=0)
    with tt.connect(address, token="a") as ctx:
        with pytest.raises(ResourceExhaustedError, match="holds 45.0 MiB.*--user-memory"):
            floats(60).numpy()
        ctx.unpublish("w")
        assert float(floats(60)[0]) == 1
