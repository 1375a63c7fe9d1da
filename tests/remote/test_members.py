import operator
from dataclasses import astuple

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors
from tests.support.proxy import Proxy
from tests.support.workers import eventually, live, unused_address


def test_workers_join_leave_and_are_replaced(cluster):
    shift = tt.function(lambda x: x + tt.asarray([1.0]))
    with tt.connect(cluster[0]) as ctx:
        old = shift(tt.ones(1 << 18))
        ctx.update_cluster(cluster)
        assert ctx.addresses == cluster
        moved = shift(old.to_device("/task:1"))
        ctx.update_cluster(cluster[1:])  # The copy is still queued.
        assert (float(moved[0]), moved.device) == (3, ctx.default_device)
        assert str(moved.device) == "/job:worker/replica:0/task:0/device:CPU:0"
        with pytest.raises(errors.WorkerLostError, match="removed by update_cluster"):
            old.numpy()
        with pytest.raises(errors.NotFoundError, match="unknown device"):
            tt.device("/task:1")
        assert float(shift(tt.ones(1 << 18))[0]) == 2
        ctx.sync()
        eventually(lambda: live(cluster, "contexts") == [0, 1])

        ctx.update_cluster({"worker": cluster[0], "ps": cluster[1]})
        assert float(shift(moved.to_device("/job:worker"))[0]) == 4
        assert "/job:ps" in str(moved.device)
    assert live(cluster, "contexts") == [0, 0]


def test_stats_keep_what_a_removed_worker_did(cluster):
    with tt.connect(cluster) as ctx:
        (tt.asarray(np.ones(1 << 18), device="/task:1") + 1).numpy()
        before = ctx.stats()
        ctx.update_cluster(cluster[0])
        after = ctx.stats()
    assert min(before.bytes_sent, before.bytes_received) > 2 << 20
    assert all(map(operator.le, astuple(before), astuple(after)))


def test_a_failed_update_changes_nothing(cluster):
    with tt.connect(cluster[0]) as ctx:
        x = tt.ones(())
        for target in ([cluster[1], unused_address()], [], "no:port"):
            with pytest.raises(errors.Error):
                ctx.update_cluster(target, timeout=0.5)
        assert (ctx.addresses, float(x)) == (cluster[:1], 1)
        assert live(cluster, "contexts") == [1, 0]


def test_check_alive(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]]) as ctx:
        both = tt.ParallelDevice(ctx.devices)
        assert all(map(ctx.check_alive, ["/task:0", both, ctx.host_device]))
        proxy.replies_flow.clear()
        assert [ctx.check_alive(each, timeout=1) for each in ("/task:0", both)] == [False, False]
        assert ctx.check_alive("/task:1")
        proxy.replies_flow.set()
        assert ctx.check_alive("/task:0")
