"""Tensors that do not fit in memory go to the state folder, and come back."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.errors import CancelledError, ResourceExhaustedError
from tests.support.durable import MARKS, connect
from tests.support.proxy import Proxy
from tests.support.web import get
from tests.support.workers import eventually, run

pytestmark = MARKS
MIB = 1 << 20


def filled(value, mebibytes=8):
    return tt.full(mebibytes * MIB // 8, float(value), dtype=tt.float64) + 0


def peak_memory(worker):
    with open(f"/proc/{worker.status()['pid']}/status") as file:
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", file.read())[1])


def test_three_times_the_limit_fits_and_freed_tensors_give_their_disk_back(start):
    worker = start("--max-memory", "256MiB", "--http", "127.0.0.1:0")
    with connect(worker):
        assert sum([filled(1, 1)] * 3).max() == 3  # So that its code has been loaded.
        before = psutil.Process(worker.status()["pid"]).memory_info().rss
        tensors = [filled(number, 32) for number in range(24)]
        for _ in range(2):
            for x in tensors:
                x += 1
                x[5] = -1
        total = sum(tensors)
        assert (total[0], total[5]) == (sum(range(2, 26)), -24)
        for number, x in enumerate(tensors):
            assert x.numpy()[-1] == number + 2
        assert peak_memory(worker) - before < 256 * MIB + 64 * MIB

        worker.await_snapshot()
        status = worker.status()
        assert status["live_bytes"] == 25 * 32 * MIB
        assert (
            17 * 32 * MIB <= status["spilled_bytes"] == status["context_list"][0]["spilled_bytes"]
        )
        assert status["snapshot_age_seconds"] < 100
        assert re.search(
            r"MiB spilled, .* on disk, last snapshot", run("status", worker.address).stdout
        )
        url = re.search(r"status page on (\S+)", worker.output())[1]
        assert re.search(r'id="spilled">\d+(\.\d+)? MiB<.*last snapshot', get(url)[1])
        metrics = dict(re.findall(r"^teletensor_(\w+) (\S+)", get(url + "metrics")[1], re.M))
        assert float(metrics["spilled_bytes"]) == status["spilled_bytes"]
        assert float(metrics["memory_bytes"]) <= 256 * MIB
        assert 0 <= float(metrics["snapshot_age_seconds"]) < 100

        del tensors, x, total
        eventually(lambda: not worker.blocks() and worker.status()["disk_bytes"] < MIB, 60)


def test_every_kind_of_holder_spills_and_only_what_cannot_fit_is_refused(start):
    worker, other = start("--max-memory", "32MiB"), start()
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(1000, 1000)) for _ in range(6)]
    with connect(worker, other) as ctx:
        uploaded = [tt.asarray(each) for each in arrays]
        views = [each.T[::2] for each in uploaded]
        variables = [tt.Variable(each) for each in arrays]
        halves = [each.astype(tt.bfloat16) for each in uploaded]
        small = [tt.full(1000, float(number)) + 0 for number in range(3000)]
        texts = tt.asarray(np.array([b"%d" % n * 100 for n in range(9000)], object))
        queue = tt.Queue("spilled", 9)
        for number, x in enumerate(uploaded):
            ctx.publish(str(number), (x + 1, variables[number]))
            queue.put(x * 2)
            variables[number].assign_add(1)
        step = tt.function(lambda variable: variable.assign(variable * 2)[0, 0])
        for number, array in enumerate(arrays):
            assert step(variables[number]) == (array[0, 0] + 1) * 2
        for number, array in enumerate(arrays):
            plus, shared = ctx.lookup(str(number))
            np.testing.assert_array_equal(plus.numpy() * 2, shared.numpy())
            np.testing.assert_array_equal(queue.get().numpy(), array * 2)
            np.testing.assert_array_equal((views[number] + 0).numpy(), array.T[::2])
            np.testing.assert_array_equal(uploaded[number].to_device(ctx.devices[1]).numpy(), array)
            assert (
                halves[number].numpy().tobytes()
                == (uploaded[number].astype(tt.bfloat16)).numpy().tobytes()
            )
            assert "shape=(1000, 1000)" in repr(uploaded[number - 3])
        assert [each[0] for each in tt.fetch(small)] == [*range(3000)]
        assert tt.raw_ops.StringLength(input=texts).numpy()[-1] == 400
        with pytest.raises(ResourceExhaustedError, match="--max-memory.* must fit together"):
            tt.stack(uploaded[:3]).numpy()
        np.testing.assert_array_equal((uploaded[0] + uploaded[1]).numpy(), arrays[0] + arrays[1])


def test_a_tensor_of_most_of_the_limit_is_still_updated_in_place(start):
    worker = start("--context-memory", "64MiB")
    with connect(worker):
        first, second = filled(1, 48), filled(2, 48)
        for _ in range(3):
            first -= 1
            second *= 2
            assert first[0] < second[0]
            worker.await_snapshot()
        assert (first.max(), second.min()) == (-2, 16)


def test_clients_whose_ops_fit_only_one_at_a_time_all_finish(start):
    worker = start("--max-memory", "32MiB")

    def program(number):
        with connect(worker) as ctx, ctx.as_default():
            x, y = filled(number), filled(1)
            for _ in range(25):
                x, y = y, tt.flip(x + y)
            return float(y[0])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(program, range(3))) == [121_393 + 75_025 * n for n in range(3)]


@pytest.mark.parametrize("kind", ["tensors", "variables", "new tensors"])
def test_a_large_op_gets_its_turn_beside_a_client_that_never_pauses(start, kind):
    worker, has_stepped, is_over = start("--max-memory", "512MiB"), Event(), Event()

    def keep_busy():
        with connect(worker) as ctx, ctx.as_default():
            held, steps = [filled(0, 32) for _ in range(4)], 0
            if kind == "variables":
                held = list(map(tt.Variable, held))
            while not is_over.is_set():
                steps += 1
                for number, x in enumerate(held):
                    if kind == "tensors":
                        x += 1
                    elif kind == "variables":
                        x.assign_add(filled(1, 32))
                    else:
                        held[number] = filled(steps, 32)
                assert held[-1][0] == steps
                has_stepped.set()

    with ThreadPoolExecutor(1) as pool, connect(worker) as ctx, ctx.as_default():
        busy = pool.submit(keep_busy)
        try:
            assert has_stepped.wait(60)
            for count in [400 * MIB // 8] + [500 * MIB // 8] * 4:
                assert tt.arange(count)[-1].numpy(timeout=100) == count - 1
                has_stepped.clear()
                assert has_stepped.wait(60) or busy.result()
        finally:
            is_over.set()
        busy.result()


def test_a_silent_client_spills_and_is_not_dropped(start):
    worker = start("--max-memory", "32MiB", "--give-way-after", "1")
    with Proxy(worker.address) as proxy, tt.connect(proxy.address, reconnect_timeout=150) as silent:
        kept = [filled(3), tt.Variable(filled(4))]
        silent.sync()
        proxy.refusing = True
        proxy.cut()
        time.sleep(2)
        with connect(worker):
            assert tt.ones(7 * MIB).max() == 1
        proxy.refusing = False
        assert [float(each.max()) for each in kept] == [3, 4]


def test_a_full_disk_refuses_and_loses_nothing_while_the_worker_runs(start):
    worker = start("--max-memory", "32MiB", "--max-disk", "48MiB")
    with connect(worker):
        tensors = []
        with pytest.raises(ResourceExhaustedError, match="--max-memory.*--max-disk"):
            for number in range(20):
                x = filled(number)
                assert x[0] == number
                tensors.append(x)
        assert len(tensors) >= 6
        assert "--max-disk" in worker.status()["state_problem"]
        assert sum(x.stat().st_size for x in worker.folder.rglob("*") if x.is_file()) <= 48 * MIB
        assert [each.numpy()[-1] for each in tensors] == [*range(len(tensors))]
        del tensors[2:], x
        tensors += [filled(number) for number in range(2, 6)]
        assert [each.max() for each in tensors] == [*range(6)]


@pytest.mark.parametrize("file", ["all.safetensors", "all.npz", "checkpoint"])
def test_a_nest_beyond_the_limit_is_saved_loaded_and_shared(start, tmp_path, file):
    (root := tmp_path / "root").mkdir()
    worker = start("--max-memory", "32MiB", "--data-root", root)
    with connect(worker) as ctx:
        tt.save(file, {f"w{n}": tt.Variable(filled(n, 4)) for n in range(24)}, remote=True)
        ctx.publish("all", tt.load(file, remote=True))
    if file == "checkpoint":
        worker.kill_engine()
    with connect(worker) as ctx:
        found = ctx.lookup("all")
        assert [found[f"w{n}"].max() for n in range(24)] == [*range(24)]
        # They come back within the limit, although the context that spilled them has gone.
        assert worker.status()["spilled_bytes"] >= 64 * MIB


def test_sharded_tensors_beyond_the_limit_are_saved_and_loaded(start, tmp_path):
    (root := tmp_path / "root").mkdir()
    with connect(start("--max-memory", "32MiB", "--data-root", root, "--cpu-devices", 2)) as ctx:
        rows = tt.Mesh(ctx.devices).layout("x")
        tensors = {f"w{n}": filled(n, 4).to_device(rows) + 0 for n in range(24)}
        tt.save("all.safetensors", tensors, remote=True)
        found = tt.load("all.safetensors", remote=True, device=rows)
        assert [float(found[name].mean()) for name in tensors] == [*range(24)]


def test_too_many_small_tensors_are_refused_with_the_reason(start):
    with connect(start("--context-memory", "8MiB")) as ctx:
        base = tt.zeros(200)
        kept = [base + number for number in range(16_000)]
        with pytest.raises(ResourceExhaustedError, match="1 KiB even when it is spilled"):
            ctx.sync()
        assert kept[5].numpy()[0] == 5


def test_a_clean_stop_needs_room_for_only_one_copy(start):
    worker = start("--max-disk", "64MiB")
    with connect(worker) as ctx:
        variables = [tt.Variable(filled(number, 4)) for number in range(12)]
        ctx.sync()
        worker.await_snapshot()
        for each in variables:
            each.assign_add(1)
        ctx.sync()
        worker.restart("stop")
        assert [each.min() for each in variables] == [*range(1, 13)]


def test_a_long_loop_keeps_no_files_of_a_client_that_only_uses_keys(start):
    worker = start()
    with connect(worker) as looping, connect(worker) as ctx:
        with looping.as_default():
            looping.publish("x", tt.arange(3) + 1)
            endless = tt.function(lambda: tt.while_loop(lambda i: i >= 0, lambda i: i * 1, (0,)))()
        eventually(lambda: worker.status()["functions"], 60)
        found = ctx.lookup("x")
        for number in range(10):
            ctx.kv.set("last", number)
            x = tt.asarray(np.full(MIB, number))
            assert x[0] == number
        eventually(lambda: len(worker.blocks()) == 1, 60)
        worker.kill_engine()
        assert (x[-1], found[-1], ctx.kv.get("last")) == (9, 3, 9)
        looping.cancel()
        with pytest.raises(CancelledError):
            tt.fetch(endless)
