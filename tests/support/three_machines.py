"""Runs a client and two workers, each in a network namespace of its own, joined by a bridge.

Start it in a new namespace, which is the client's. The second worker drops packets to its data
port. Each worker's firewall counts the bytes that pass on each port.
"""

import json
import subprocess
import warnings
from contextlib import ExitStack

import numpy as np

import teletensor as tt
from tests.support.workers import Daemon, eventually, run, status

DATA = np.random.default_rng(0).random(8 << 20, np.float32)
TOKEN = "three"


def sh(script, *under):
    return subprocess.check_output([*under, "sh", "-ec", script], text=True)


class Machine:
    def __init__(self, stack, number, *, is_filtered):
        self.host = f"10.77.0.{number}"
        # It holds the namespace, and says when that is there.
        holder = ["unshare", "-n", "sh", "-c", "echo; exec cat"]
        holder = stack.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        holder.stdout.readline()
        self.inside = ["nsenter", "-n", "-t", str(holder.pid)]
        sh(f"""ip link add name to{number} type veth peer name eth netns {holder.pid}
            ip link set to{number} master switch up""")
        sh(
            f"""ip link set lo up; ip addr add {self.host}/24 dev eth; ip link set eth up
            iptables -N count7100; iptables -N count7110
            for port in 7100 7110; do
                iptables -A INPUT -p tcp --dport $port -j count$port
                iptables -A OUTPUT -p tcp --sport $port -j count$port
            done
            iptables -A count7100 -j ACCEPT
            iptables -A count7110 -j {"DROP" if is_filtered else "ACCEPT"}""",
            *self.inside,
        )
        flags = "--token", TOKEN, "--data-listen", "0.0.0.0:7110"
        self.worker = stack.enter_context(Daemon(*flags, listen="0.0.0.0:7100", under=self.inside))
        self.address = f"{self.host}:7100"

    def counts(self):
        """The bytes through gRPC's port and through the data port, in sizes of `DATA`."""
        rules = (
            sh(f"iptables -nvxL count{port}", *self.inside).splitlines()[-1]
            for port in (7100, 7110)
        )
        return np.array([int(rule.split()[1]) for rule in rules]) / DATA.nbytes


def main():
    warnings.simplefilter("error")
    sh("""ip link set lo up; ip link add name switch type bridge
        ip addr add 10.77.0.9/24 dev switch; ip link set switch up""")
    with ExitStack() as stack:
        machines = [Machine(stack, number, is_filtered=number == 2) for number in (1, 2)]
        addresses = [each.address for each in machines if each.worker.address]
        ctx = stack.enter_context(tt.connect(addresses, token=TOKEN))
        eventually(lambda: status(addresses[0], TOKEN)["context_list"][0]["path"] == "data port")
        for _ in range(2):  # The first time, a peer may begin through gRPC.
            before = [each.counts() for each in machines]
            for source, target in (ctx.devices, ctx.devices[::-1]):
                x = tt.asarray(DATA, device=source)
                np.testing.assert_array_equal(x.to_device(target).numpy(), DATA)
        carried = [
            (each.counts() - was).round().tolist()
            for each, was in zip(machines, before, strict=True)
        ]
        assert carried == [[0, 3], [3, 0]], carried

        parallel = tt.ParallelDevice(ctx.devices)
        for size in (10, DATA.size):
            total = tt.collective.all_reduce(parallel.pack([DATA[:size], 2 * DATA[:size]]))
            np.testing.assert_array_equal(tt.fetch(parallel.unpack(total)), [3 * DATA[:size]] * 2)

        found = json.loads(run("status", "--json", "--token", TOKEN, *addresses).stdout)
        assert [each["path"] for each in found] == ["data port", "gRPC"], found
        assert found[1]["no_data_port"] == "cannot reach 10.77.0.2:7110: no answer", found

        sh("iptables -I count7110 -m length --length 1000: -j DROP", *machines[0].inside)
        assert "large packets" in run("status", "--token", TOKEN, addresses[0]).stdout

        # A firewall that starts to drop packets in the middle of the work.
        x = tt.asarray(DATA)
        sh("iptables -I count7110 -j DROP", *machines[0].inside)
        np.testing.assert_array_equal(x.to_device(ctx.devices[1]).numpy(), DATA)
        np.testing.assert_array_equal(x.numpy(), DATA)
        assert not any("Traceback" in each.worker.output() for each in machines)
    print("done")


if __name__ == "__main__":
    main()
