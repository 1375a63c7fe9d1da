import os
import pty
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate, failing
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, live, unused_address


def traffic(ctx):
    stats = ctx.stats()
    return stats.bytes_sent + stats.bytes_received


def test_byte_counts_are_what_the_network_carries(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address) as ctx:
        assert (tt.asarray(np.ones(1 << 20)) + 1).numpy()[0] == 2
        assert ctx.stats().bytes_sent == pytest.approx(proxy.bytes_up, rel=0.01)
        assert ctx.stats().bytes_received == pytest.approx(proxy.bytes_down, rel=0.01)


def test_a_copy_between_workers_bypasses_the_client(ctx):
    x = tt.asarray(np.arange(1 << 20))
    before = traffic(ctx)
    assert int(tt.raw_ops.Max(input=x.to_device(ctx.devices[1]), axis=0)) == (1 << 20) - 1
    assert traffic(ctx) - before < x.nbytes / 100


@pytest.mark.long
def test_a_tensor_over_two_gibibytes_goes_up_across_and_down(ctx):
    array = np.arange((2**31 + 4) // 4, dtype=np.uint32)
    checksum = zlib.crc32(array)
    x = tt.asarray(array)
    del array
    x = x.to_device(ctx.devices[1])
    result = x.numpy()
    assert (result.nbytes, zlib.crc32(result)) == (2**31 + 4, checksum)


def test_a_pull_may_come_before_its_value(ctx):
    gate = Gate()
    copy = gate.block().to_device(ctx.devices[1])
    with tt.Executor():
        assert int(tt.asarray(1, device=ctx.devices[1]) + 1) == 2
    gate.open(4)
    assert float(copy) == 4


def test_a_thousand_dependent_ops_need_no_reply(cluster):
    with Proxy(cluster[0], round_trip=0.02) as proxy, tt.connect(proxy.address) as ctx:
        x = tt.asarray(np.zeros(2))
        ctx.sync()
        before = ctx.stats().round_trips
        # The worker gets through them all while not one byte comes back.
        proxy.replies_flow.clear()
        for _ in range(1000):
            x = x + 1
        marker = tt.raw_ops.Tile(input=x, multiples=[1000])
        eventually(lambda: live(cluster[:1], "live_bytes") == [16 + 16_000])
        proxy.replies_flow.set()
        assert (marker.numpy() == 1000).all()
        assert ctx.stats().round_trips == before + 1


@pytest.mark.long
@pytest.mark.parametrize("peer", ["absent", "another worker"])
def test_the_client_relays_where_a_peer_is_out_of_reach(cluster, peer):
    advertised = unused_address() if peer == "absent" else cluster[1]
    with (
        Daemon("--advertise", advertised) as hidden,
        tt.connect([hidden.address, cluster[0]]) as ctx,
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for size in (1000, 1_000_000):
                array = np.arange(size)
                np.testing.assert_array_equal(tt.asarray(array).to_device("/task:1").numpy(), array)
            with pytest.raises(tt.errors.InvalidArgumentError, match="Reshape"):
                failing().to_device("/task:1").numpy()
        assert [
            advertised in str(each.message) for each in caught if each.category is RuntimeWarning
        ] == [True]
        eventually(lambda: live(ctx.addresses) == [0, 0])


@pytest.mark.long
def test_peers_dial_the_advertised_address(cluster):
    listen = unused_address()
    with (
        Proxy(listen) as proxy,
        Daemon("--advertise", proxy.address, listen=listen) as source,
        tt.connect([source.address, cluster[0]]),
    ):
        assert tt.asarray(np.ones(100_000)).to_device("/task:1").numpy().sum() == 100_000
        assert proxy.bytes_down > 800_000


SLOW_TRANSFERS = """
import sys, numpy as np, teletensor as tt
tt.connect(sys.argv[1])
tt.asarray(np.ones(1 << 19)).numpy()
"""


@pytest.mark.long
def test_a_long_transfer_shows_a_bar_on_a_terminal_only(cluster):
    with Proxy(cluster[0], round_trip=0.6) as proxy:
        command = [sys.executable, "-c", SLOW_TRANSFERS, proxy.address]
        piped = subprocess.Popen(command, stderr=subprocess.PIPE)
        screen, terminal = pty.openpty()
        process = subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as reader, pytest.raises(OSError):
            while True:
                shown += reader.read(4096)
        assert process.wait() == 0
        assert piped.communicate()[1] == b""
    assert b"Uploading to" in shown
    assert b"Downloading from" in shown


def test_memory_is_reused_only_when_nothing_reads_it(ctx):
    kept, size = [], 1 << 20
    for number in range(12):
        x = tt.asarray(np.full(size, number, np.float32))
        # The worker's slice, reshape and variable all share the upload's memory.
        if number % 4 == 0:
            kept.append(tt.raw_ops.Slice(input=x, begin=[0], size=[16]))
        elif number % 4 == 1:
            kept.append(tt.raw_ops.Reshape(tensor=x, shape=[2, -1]))
        else:
            kept.append(tt.Variable(x) if number % 4 == 2 else x.mean())
        del x
        ctx.sync()
    assert [np.unique(each).tolist() for each in tt.fetch(kept)] == [[n] for n in range(12)]
