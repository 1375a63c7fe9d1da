"""Each scenario must give on our workers what it gives on `tf.distribute.Server`."""

import ast
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.workers import Daemon, eventually, live, unused_address

PROGRAM = Path(__file__).with_name("scenarios.py")
NAMES = [
    node.name
    for node in ast.parse(PROGRAM.read_text()).body
    if [getattr(each, "id", "") for each in getattr(node, "decorator_list", ())] == ["scenario"]
]
MIXED = [name for name in NAMES if any(word in name for word in ("tasks", "variable", "cop"))]
STRATEGY = "parameter_server_strategy"
SERVERS = """
import json, os, sys
os.environ["TF_NUM_INTEROP_THREADS"] = "64"  # They share one pool, and calls block in it.
import tensorflow as tf
servers = [
    tf.distribute.Server(cluster, job, task)
    for cluster in map(json.loads, sys.argv[1:])
    for job in cluster
    for task in range(len(cluster[job]))
]
print(flush=True)
sys.stdin.read()
"""

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def outcomes():
    """By kind of cluster, and by scenario. The five clients run at once."""
    # Each client has its own stock servers, and shares ours.
    theirs = [
        {"worker": [unused_address(), unused_address()], "ps": [unused_address()]} for _ in "abc"
    ]
    with ExitStack() as stack:

        def start(*arguments):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], **pipes))
            stack.callback(process.kill)
            return process, log

        servers, _ = start("-c", SERVERS, *map(json.dumps, theirs))
        daemons = [stack.enter_context(Daemon("--tf-listen", "127.0.0.1:0")) for _ in range(3)]
        native = [each.address for each in daemons]
        first, second, third = (each.tf_address for each in daemons)
        assert servers.stdout.readline()
        ours = {"worker": [first, second], "ps": [third]}
        runs = [
            ("stock", theirs[0], NAMES),
            ("stock", theirs[1], [STRATEGY]),
            ("ours", ours, NAMES),
            ("ours", ours, [STRATEGY]),
            ("mixed", ours | {"worker": [first, theirs[2]["worker"][1]]}, MIXED),
        ]
        clients = [start(PROGRAM, json.dumps(cluster), *names) for _, cluster, names in runs]
        found = {"stock": {}, "ours": {}, "mixed": {}}
        for (kind, _, _), (client, log) in zip(runs, clients, strict=True):
            found[kind] |= {line["name"]: line for line in map(json.loads, client.stdout)}
            log.seek(0)
            assert client.wait() == 0, (kind, list(found[kind])[-1:], log.read()[-3000:])
        yield found
        eventually(lambda: live(native, "contexts") == [0] * 3)  # None of them said goodbye.
        assert live(native, "live_bytes") == [0] * 3
        assert not any("Traceback" in each.output() for each in daemons)


def test_there_are_enough():
    assert len(NAMES) >= 30


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("ours", name) for name in (*NAMES, STRATEGY)), *(("mixed", name) for name in MIXED)],
)
def test_the_result_is_that_of_stock_servers(outcomes, kind, name):
    assert "result" in outcomes["stock"][name], outcomes["stock"][name]
    assert outcomes[kind][name] == outcomes["stock"][name]
