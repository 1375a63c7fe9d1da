"""`teletensor status`."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from teletensor._remote import grpc_calls
from teletensor._remote.options import CLUSTER_VARIABLE, read_target
from teletensor._wire.addresses import Address
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.summary import format_bytes


def worker_status(address: Address, timeout: float) -> dict[str, Any]:
    try:
        reply = grpc_calls.status(address, timeout)
    except Error as error:
        return {"address": str(address), "error": str(error)}
    return {
        "address": str(address),
        "pid": reply.pid,
        "contexts": reply.contexts,
        "live_tensors": reply.live_tensors,
        "live_bytes": reply.live_bytes,
        "functions": reply.functions,
        "devices": list(reply.devices),
        "version": reply.release,
        "tensorflow": reply.tensorflow,
        "uptime_seconds": round(reply.uptime_seconds, 1),
    }


def show_status(addresses: list[str] | None, as_json: bool, timeout: float) -> bool:
    """Returns whether every worker answered."""
    if not addresses and not os.environ.get(CLUSTER_VARIABLE, "").strip():
        raise InvalidArgumentError(f"name a worker, as HOST:PORT, or set {CLUSTER_VARIABLE}")
    cluster = read_target(",".join(addresses) if addresses else None)
    with ThreadPoolExecutor(len(cluster)) as pool:
        workers = list(pool.map(lambda address: worker_status(address, timeout), cluster.values()))
    answered = [worker for worker in workers if "error" not in worker]
    if as_json:
        print(json.dumps(workers, indent=2))
    elif answered:
        table = Table("address", "pid", "contexts", "tensors", "memory", "devices", box=None)
        for worker in answered:
            cells = [str(worker[key]) for key in ("address", "pid", "contexts", "live_tensors")]
            cells += [format_bytes(worker["live_bytes"]), " ".join(worker["devices"])]
            table.add_row(*map(Text, cells))
        table.columns[0].no_wrap = True
        Console().print(table)
    for worker in workers:
        if "error" in worker:
            print(f"teletensor: {worker['error']}", file=sys.stderr)
    return len(answered) == len(workers)
