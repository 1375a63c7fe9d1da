import json
import threading

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate, failing, this_line


def test_ops_are_listed_in_order_with_their_worker_line_and_bytes(ctx):
    a = tt.ones((300, 300))
    with tt.profile() as p:
        line = this_line() + 1
        b = a @ a
        with tt.device("/task:1"), tt.Executor():
            c = tt.exp(-b)
        c.to_device("/task:0") + a
    (a - a).numpy()
    assert p.op_names == ["MatMul", "Neg", "Exp", "Identity", "AddV2"]
    first, second, *_ = p.ops
    assert (first.file, first.line, first.bytes) == (__file__, line, a.nbytes)
    assert [op.worker for op in p.ops[:2]] == [each.address_space for each in ctx.devices[:2]]
    assert second.device == str(ctx.devices[1])
    assert 0 < first.seconds < p.seconds
    assert second.waited > 0
    assert p.waits == []


def test_the_table_names_the_lines_that_waited(ctx):
    with tt.profile() as p:
        x = tt.asarray(np.ones(1 << 18))
        line = this_line() + 2
        for _ in range(3):
            float(tt.sum(x))
        assert tt.unique_values(x).shape == (1,)
        x.numpy()
        ctx.sync()
    kinds = ["upload", "fetch", "fetch", "fetch", "shape", "fetch", "download", "sync"]
    assert [wait.kind for wait in p.waits] == kinds
    row = next(row for row in str(p).splitlines() if row.startswith(f"test_profile.py:{line} "))
    assert (row.split()[1], *row.split()[-2:]) == ("3", "fetch", "float(tt.sum(x))")
    by_op = str(p).split("\n\n")[2].splitlines()
    assert (by_op[0].split()[0], by_op[1].split()[0] in p.op_names) == ("op", True)


def test_the_trace_has_a_track_for_each_worker(ctx, tmp_path):
    with tt.profile() as p:
        float(tt.sum(tt.ones(3).to_device("/task:1")))
    p.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    ran = [(e["name"], tracks[e["pid"]]) for e in events if e.get("cat") == "op"]
    assert ran == [(op.name, op.worker) for op in p.ops]
    assert set(tracks.values()) == {"client", *(each.address_space for each in ctx.devices)}


def test_profiles_nest_and_take_in_threads_and_new_contexts(cluster):
    with tt.profile() as outer, tt.connect(cluster[0]):
        x = tt.asarray(1.0)
        with tt.profile() as inner:
            thread = threading.Thread(target=lambda: tt.sin(x))
            thread.start()
            thread.join()
        for _ in range(2000):
            x = tt.cos(x)
    assert (inner.op_names, outer.op_names) == (["Sin"], ["Sin"] + ["Cos"] * 2000)


def test_leaving_the_block_neither_raises_nor_hangs(ctx, monkeypatch):
    monkeypatch.setattr("teletensor._remote.profiling.profile._BLOCKED_SECONDS", 0.3)
    gate = Gate()
    with tt.profile() as p:
        bad = failing() + 1
        blocked = gate.block() + 1
    assert [(op.name, op.failed) for op in p.ops] == [("Reshape", True)]
    assert "blocked" in str(p)
    with pytest.raises(tt.errors.InvalidArgumentError):
        bad.numpy()
    gate.open()
    assert float(blocked) == 2


def test_nothing_is_sent_once_it_is_off(ctx):
    def received():
        before, x = ctx.stats().bytes_received, tt.asarray(0)
        for _ in range(1000):
            x = x + 1
        ctx.sync()
        return ctx.stats().bytes_received - before

    with tt.profile():
        assert received() > 10_000
    assert received() < 500


def test_a_wait_inside_a_library_or_on_a_future_is_the_callers(ctx):
    gate, x = Gate(), tt.ones(3)
    with tt.Executor():
        blocked = gate.block()  # It is no part of the profile, and does not hold up its end.
    with tt.profile() as p:
        line = this_line() + 1
        np.testing.assert_allclose(x + 1, 2)
        assert p.op_names[0] == "AddV2"
    assert {(wait.file, wait.line) for wait in p.waits} == {(__file__, line)}
    assert "missing" not in str(p)
    with tt.profile() as p:
        threading.Timer(0.3, gate.open).start()
        tt.fetch_async(blocked).result()
    assert [(wait.kind, wait.line) for wait in p.waits] == [("fetch", this_line() - 1)]
