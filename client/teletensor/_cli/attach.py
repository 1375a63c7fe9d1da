"""`teletensor attach`, the far end of a client's ssh login, and `teletensor stop`.

The client writes a `Wish` as a line of JSON. This answers with the `worker`'s name, and once that
is ready, with its `port` and `token`. At any point it may say that the worker has `ended`. A line
"ping" gets an empty answer, and "stop" ends the worker, unless that is kept.
"""

import json
import os
import select
import sys
from typing import Any

from teletensor._launch.hosted import HostedWorker, Wish, find_or_start, living_workers
from teletensor._launch.local import require_server
from teletensor._launch.logins import MARK, PING
from teletensor._launch.ssh_runner import STOP
from teletensor._wire.errors import Error
from teletensor._wire.protocol import RELEASE

_POLL_SECONDS = 0.25


def _say(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def attach() -> None:
    """Serves one login, until it ends or the worker does."""
    stdin = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # `select` cannot see into a buffer.
    if not (line := stdin.readline()):
        _say(ended="ssh passes no input on to it: take out `-n`, or `StdinNull yes`")
        return
    wish = Wish(**json.loads(line))
    is_known = bool(wish.worker)  # The client has its token, and could come back to it.

    def listen(seconds: float) -> None:
        if not select.select([stdin], [], [], seconds)[0]:
            return
        if (line := stdin.readline()) == PING:
            _say()
            return
        # A login that was only cut says nothing.
        if (line == STOP or not is_known) and not worker.record.get("keep"):
            worker.stop()
        sys.exit()

    try:
        require_server("a worker")
        worker = HostedWorker(wish.worker) if is_known else find_or_start(wish)
        _say(release=RELEASE, worker=worker.name)
        if not is_known:
            worker.await_ready(listen)
    except (Error, OSError) as error:
        _say(ended=str(error))
        return
    if worker.is_alive and (record := worker.record):
        _say(port=record["port"], token=record["token"])
        is_known = True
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
