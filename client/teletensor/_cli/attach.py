"""`teletensor attach`, the far end of a client's ssh login, and `teletensor stop`.

The client writes a line of JSON: the `worker` that it had, or else the `port`, `args` and `keep`
for one. This answers with a greeting, and then with the worker's name, port and token. Later it
says if the worker has `ended`. A line "stop" ends the worker, unless that is kept.
"""

import json
import os
import select
import sys
from typing import Any

from teletensor._launch.hosted import HostedWorker, find_or_start, living_workers
from teletensor._launch.local import require_server
from teletensor._launch.logins import MARK
from teletensor._launch.ssh_runner import STOP
from teletensor._wire.errors import Error
from teletensor._wire.protocol import RELEASE

_POLL_SECONDS = 0.25


def _say(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def attach() -> None:
    """Serves one login, until it ends or the worker does."""
    stdin = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # `select` cannot see into a buffer.
    wish = json.loads(stdin.readline())
    _say(release=RELEASE)

    def listen(seconds: float) -> None:
        if select.select([stdin], [], [], seconds)[0]:
            # A login that was only cut says nothing, and its client will be back.
            if stdin.readline() == STOP and not worker.record.get("keep"):
                worker.stop()
            sys.exit()

    try:
        if wish["worker"] is None:
            require_server("a worker")
            worker = find_or_start(wish["port"], wish["args"], keep=wish["keep"])
            worker.await_ready(listen)
        else:
            worker = HostedWorker(wish["worker"])
    except (Error, OSError) as error:
        _say(ended=str(error))
        return
    if worker.is_alive and (record := worker.record):
        _say(worker=worker.name, port=record["port"], token=record["token"])
    while worker.is_alive:
        listen(_POLL_SECONDS)
    _say(ended=worker.post_mortem())


def stop_workers() -> None:
    """Stops every worker that ssh has started here for this user, and lists them."""
    with living_workers() as workers:
        for worker in workers:
            record = worker.record
            worker.stop()
            print(f"stopped the worker on port {record.get('port')}, pid {record.get('pid')}")
    if not workers:
        print("ssh has started no worker here that is still running")
