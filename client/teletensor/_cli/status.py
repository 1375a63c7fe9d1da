"""`teletensor status`: shows what workers hold."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from teletensor._remote.cluster.targets import CLUSTER_VARIABLE, read_target
from teletensor._remote.transport import grpc_calls
from teletensor._remote.transport.grpc_link import is_on_this_machine
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.summary import format_bytes, printable

_DIAL_SECONDS = 1.0  # A firewall that drops packets gives no other sign.


def named_workers(addresses: list[str] | None, variables: list[str]) -> list[Address]:
    """Returns the workers that the command line names, or else those that the environment does.

    With no address, one of `variables` must be set.
    """
    if addresses:
        return list(read_target(",".join(addresses)).values())
    if not any(os.environ.get(name, "").strip() for name in variables):
        raise InvalidArgumentError(f"name a worker, as HOST:PORT, or set {' or '.join(variables)}")
    return list(read_target(None).values())


def worker_status(
    address: Address, credentials: Credentials, timeout: float, *, with_path: bool = False
) -> dict[str, Any]:
    """Asks a worker for its status, and returns that, or the error, as `--json` prints it.

    `with_path` also tries its data port, to tell how data would travel from here.
    """
    try:
        reply = grpc_calls.status(address, credentials, timeout)
    except Error as error:
        return {"address": str(address), "error": str(error)}
    path = _path_to(address, credentials, reply, timeout) if with_path else {}
    return {"address": str(address), **path, **status_fields(reply)}


def status_fields(reply: pb.StatusReply) -> dict[str, Any]:
    """Returns what a worker has said of itself, by the names that `--json` prints."""
    state = reply.state
    has_snapshot = state.HasField("snapshot_age_seconds")
    return {
        "pid": reply.pid,
        "contexts": reply.contexts,
        "live_tensors": reply.live_tensors,
        "live_bytes": reply.live_bytes,
        "functions": reply.functions,
        "fused_ops": reply.fused_ops,
        "failed_fusions": reply.failed_fusions,
        "devices": list(reply.devices),
        "version": reply.release,
        "tensorflow": reply.tensorflow,
        "uptime_seconds": round(reply.uptime_seconds, 1),
        "max_memory": reply.max_memory,
        "gpus": [
            {"device": x.device, "model": x.model, "used_bytes": x.used_bytes, "limit": x.limit}
            for x in reply.gpus
        ],
        "gpu_problem": reply.gpu_problem or None,
        "restarts": reply.restarts,
        "state_dir": reply.HasField("state"),
        "spilled_bytes": state.spilled_bytes,
        "disk_bytes": state.disk_bytes,
        "max_disk": state.max_disk,
        "snapshot_age_seconds": round(state.snapshot_age_seconds, 1) if has_snapshot else None,
        "recovering": state.recovering,
        "state_problem": state.problem or None,
        "state_problem_age_seconds": round(state.problem_age_seconds, 1) if state.problem else None,
        "context_list": [
            {
                "context": each.context,
                "user": each.user,
                "client": each.client,
                "live_tensors": each.live_tensors,
                "live_bytes": each.live_bytes,
                "spilled_bytes": each.spilled_bytes,
                "connected": each.connected,
                "path": each.path or "unknown",
                "silent_seconds": round(each.silent_seconds, 1),
            }
            for each in reply.context_list
        ],
    }


def _path_to(
    address: Address, credentials: Credentials, reply: pb.StatusReply, timeout: float
) -> dict[str, Any]:
    found = grpc_calls.try_data_port(address, credentials, min(timeout, _DIAL_SECONDS))
    is_open = isinstance(found, Address)
    return {
        "path": "data port" if is_open else "gRPC",
        "data_port": str(found) if is_open else None,
        "no_data_port": None if is_open else found,
        "shared_memory": is_on_this_machine(str(address), reply),
    }


def _print_table(columns: list[str], rows: list[list[Any]]) -> None:
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    table.columns[0].no_wrap = True
    Console().print(table)


def _in_memory(holder: dict[str, Any]) -> str:
    return format_bytes(max(holder["live_bytes"] - holder["spilled_bytes"], 0))


def _print_workers(workers: list[dict[str, Any]]) -> None:
    rows = [
        [
            worker["address"],
            worker["pid"],
            worker["contexts"],
            worker["live_tensors"],
            _in_memory(worker),
            " ".join(worker["devices"]),
        ]
        for worker in workers
    ]
    _print_table(["address", "pid", "contexts", "tensors", "memory", "devices"], rows)
    print()
    for worker in workers:
        print(printable(f"{worker['address']}: data goes through {_describe_path(worker)}"))
        for line in (*describe_gpus(worker), *_describe_state(worker)):
            print(printable(f"{worker['address']}: {line}"))


def describe_gpus(worker: dict[str, Any]) -> list[str]:
    """Returns a line for each GPU of a worker, or the reason that it has none."""
    lines = [
        f"{gpu['device']} ({gpu['model']}) holds {format_bytes(gpu['used_bytes'])}"
        + (f" of {format_bytes(gpu['limit'])}" if gpu["limit"] else ", with no limit")
        for gpu in worker["gpus"]
    ]
    return lines or list(filter(None, [worker["gpu_problem"]]))


def _describe_state(worker: dict[str, Any]) -> list[str]:
    """Returns the lines about a worker's state folder, if it has one."""
    if not worker["state_dir"]:
        return []
    age, limit = worker["snapshot_age_seconds"], worker["max_disk"]
    parts = [
        f"{format_bytes(worker['spilled_bytes'])} spilled",
        format_bytes(worker["disk_bytes"])
        + (f" of {format_bytes(limit)}" if limit else "")
        + " on disk",
        "no snapshot yet" if age is None else f"last snapshot {age:.0f} s ago",
        *(["recovering"] if worker["recovering"] else []),
    ]
    lines = [", ".join(parts)]
    if problem := worker["state_problem"]:
        lines.append(f"{worker['state_problem_age_seconds']:.0f} s ago, {problem}")
    return lines


def _describe_path(worker: dict[str, Any]) -> str:
    path = f"the data port {worker['data_port']}"
    if worker["data_port"] is None:
        path = f"gRPC ({worker['no_data_port']})"
    return f"shared memory, or else {path}" if worker["shared_memory"] else path


def _print_contexts(workers: list[dict[str, Any]]) -> None:
    rows = [
        [
            worker["address"],
            each["context"],
            each["user"],
            each["client"],
            _in_memory(each),
            "connected" if each["connected"] else f"gone for {each['silent_seconds']:.0f} s",
            each["path"] if each["connected"] else "",
        ]
        for worker in workers
        for each in worker["context_list"]
    ]
    _print_table(["address", "context", "user", "client", "memory", "state", "path"], rows)


def show_status(
    addresses: list[str] | None,
    credentials: Credentials,
    timeout: float,
    as_json: bool,
    contexts: bool,
) -> bool:
    """Asks all the workers at once, and prints their status. Returns whether every one answered."""
    cluster = named_workers(addresses, [CLUSTER_VARIABLE, "TF_CONFIG"])
    with ThreadPoolExecutor(len(cluster)) as pool:
        ask = partial(worker_status, credentials=credentials, timeout=timeout, with_path=True)
        workers = list(pool.map(ask, cluster))
    answered = [worker for worker in workers if "error" not in worker]
    if as_json:
        print(json.dumps(workers, indent=2))
    elif answered:
        _print_workers(answered)
        if contexts:
            print()
            _print_contexts(answered)
    for worker in workers:
        if "error" in worker:
            print(f"teletensor: {worker['error']}", file=sys.stderr)
    return len(answered) == len(workers)
