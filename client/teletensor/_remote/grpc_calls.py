"""The calls that need no context: opening one, and asking for a worker's status."""

import secrets
import time
from collections.abc import Mapping
from threading import Event, Thread

import grpc

from teletensor._remote.options import Options
from teletensor._remote.worker import Opened
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.errors import WorkerUnreachableError, error_class
from teletensor._wire.grpc_stub import Stub, close_context, failure_reason
from teletensor._wire.protocol import MAX_VERSION, MIN_VERSION

_RETRY_SECONDS = 0.05
_LONGEST_CALL_SECONDS = 3600.0


def open_all(cluster: Mapping[str, Address], options: Options, catalogs: list[str]) -> list[Opened]:
    """Opens a context on every worker at once, or on none."""
    give_up = Event()
    outcomes: dict[str, Opened | Exception] = {}

    def attempt(name: str) -> None:
        try:
            outcomes[name] = _open(name, cluster[name], options, catalogs, give_up)
        except Exception as error:
            outcomes[name] = error

    # Not a pool: those refuse work once the main thread has ended.
    threads = [Thread(target=attempt, args=(name,), daemon=True) for name in cluster]
    opened: list[Opened] = []
    try:
        for thread in threads:
            thread.start()
        for name, thread in zip(cluster, threads, strict=True):
            thread.join()
            if isinstance(outcome := outcomes[name], Exception):
                raise outcome
            opened.append(outcome)
    except BaseException:
        give_up.set()
        for thread in filter(Thread.is_alive, threads):
            thread.join()
        for each in outcomes.values():
            if isinstance(each, Opened):
                close_context(each.stub, pb.ContextKey(key=each.key))
                each.stub.close()
        raise
    return opened


def _open(
    name: str, address: Address, options: Options, catalogs: list[str], give_up: Event
) -> Opened:
    request = pb.OpenRequest(
        min_version=MIN_VERSION,
        max_version=MAX_VERSION,
        key=secrets.token_bytes(16),
        lease_seconds=options.lease,
        address_space=name,
        address=str(address),
        known_catalogs=catalogs,
    )
    stub = Stub(address)
    try:
        # It may be starting, so keep trying. The error has to be raised within the timeout.
        reply = _call_until(stub, request, time.monotonic() + 0.95 * options.timeout, give_up)
        if isinstance(reply, str):
            raise WorkerUnreachableError(
                f"cannot reach worker {name} at {address} within {options.timeout:g} s: {reply}. "
                "Is `teletensor serve` running there?",
                str(address),
            )
        if reply.HasField("error"):
            raise error_class(reply.error.code)(f"worker at {address}: {reply.error.message}")
    except BaseException:
        stub.close()
        raise
    return Opened(name, address, stub, request.key, reply)


def _call_until(
    stub: Stub, request: pb.OpenRequest, deadline: float, give_up: Event
) -> pb.OpenReply | str:
    """The reply, or why there is none."""
    reason = "no answer"
    while (left := deadline - time.monotonic()) > 0 and not give_up.is_set():
        call = stub.open.future(request, timeout=min(left, _LONGEST_CALL_SECONDS))
        try:
            while not give_up.is_set():
                try:
                    reply: pb.OpenReply = call.result(timeout=_RETRY_SECONDS)
                    return reply
                except grpc.FutureTimeoutError:
                    pass
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                continue
            reason = failure_reason(error)
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                break
            give_up.wait(min(_RETRY_SECONDS, left))
    return reason


def status(address: Address, timeout: float) -> pb.StatusReply:
    stub = Stub(address)
    try:
        reply: pb.StatusReply = stub.status(pb.StatusRequest(), timeout=timeout)
        return reply
    except grpc.RpcError as error:
        raise WorkerUnreachableError(
            f"cannot reach a worker at {address}: {failure_reason(error)}", str(address)
        ) from None
    finally:
        stub.close()
