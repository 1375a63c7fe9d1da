"""The calls that need no context: opening one, and those of an operator."""

import os
import re
import secrets
import socket
from collections.abc import Mapping
from threading import Event, Thread
from typing import Any

import grpc

from teletensor._remote.cluster.options import Options
from teletensor._remote.link.reconnect import Stopwatch
from teletensor._remote.tensors.worker import Opened
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import (
    UnauthenticatedError,
    WorkerUnreachableError,
    encode_error,
    error_class,
    wire_text,
)
from teletensor._wire.grpc_stub import (
    LINK_FAULTS,
    NO_DESCRIPTORS,
    TLS_FAILED,
    Stub,
    close_context,
    failure_reason,
)
from teletensor._wire.protocol import MAX_VERSION, MIN_VERSION, RELEASE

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
                close_context(each.stub, pb.ContextKey(key=each.request.key))
                each.stub.close()
        raise
    return opened


def _open(
    name: str, address: Address, options: Options, catalogs: list[str], give_up: Event
) -> Opened:
    tls = options.credentials.tls
    request = pb.OpenRequest(
        min_version=MIN_VERSION,
        max_version=MAX_VERSION,
        key=secrets.token_bytes(16),
        lease_seconds=options.lease,
        address_space=name,
        address=str(address),
        known_catalogs=catalogs,
        peer_ca=tls.ca if tls else None,
        release=f"Teletensor {RELEASE}",
        client=wire_text(f"pid {os.getpid()} on {socket.gethostname()}"),
        compile=options.compile,
    )
    stub = Stub(address, options.credentials)
    try:
        # It may be starting, so keep trying. The error has to be raised within the timeout.
        reply = _call_until(stub, request, 0.95 * options.timeout, give_up)
        if isinstance(reply, str):
            late = "" if reply.startswith(TLS_FAILED) else f" within {options.timeout:g} s"
            raise WorkerUnreachableError(
                f"cannot reach worker {name} at {address}{late}: {reply}"
                f"{_hint(reply, options.credentials)}",
                str(address),
            )
        if reply.HasField("error"):
            raise error_class(reply.error.code)(f"worker at {address}: {reply.error.message}")
    except BaseException:
        stub.close()
        raise
    return Opened(name, address, stub, options.credentials, request, reply, options.shared_memory)


def _hint(reason: str, credentials: Credentials) -> str:
    if reason.startswith((TLS_FAILED, NO_DESCRIPTORS)):
        return ""
    if not re.search("closed|reset|SETTINGS|end of|broken pipe|SSL|handshake", reason, re.I):
        return ". Is `teletensor serve` running there?"
    if credentials.tls is None:
        return ". If it uses TLS, pass tls=tt.TLS(ca=...) or set TELETENSOR_TLS_CA"
    return ". Does it use TLS, and does it want a client certificate from another authority?"


def _call_until(
    stub: Stub, request: pb.OpenRequest, seconds: float, give_up: Event
) -> pb.OpenReply | str:
    """The reply, or why there is none."""
    reason, clock = "no answer", Stopwatch()
    while (left := seconds - clock.read()) > 0 and not give_up.is_set():
        call = stub.open.future(request, timeout=min(left, _LONGEST_CALL_SECONDS))
        try:
            while not give_up.is_set():
                try:
                    reply: pb.OpenReply = call.result(timeout=_RETRY_SECONDS)
                    return reply
                except grpc.FutureTimeoutError:
                    clock.read()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                continue
            reason = failure_reason(error)
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                return pb.OpenReply(error=encode_error(UnauthenticatedError(reason)))
            if error.code() not in LINK_FAULTS or reason.startswith(TLS_FAILED):
                break
            give_up.wait(min(_RETRY_SECONDS, left))
    return reason


def status(address: Address, credentials: Credentials, timeout: float) -> pb.StatusReply:
    reply: pb.StatusReply = _call("status", pb.StatusRequest(), address, credentials, timeout)
    return reply


def evict(
    request: pb.EvictRequest, address: Address, credentials: Credentials, timeout: float
) -> list[pb.ContextStatus]:
    return list(_call("evict", request, address, credentials, timeout).evicted)


def _call(
    method: str, request: object, address: Address, credentials: Credentials, timeout: float
) -> Any:
    stub = Stub(address, credentials)
    try:
        return getattr(stub, method)(request, timeout=timeout)
    except grpc.RpcError as error:
        reason = failure_reason(error)
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise UnauthenticatedError(f"worker at {address}: {reason}") from None
        raise WorkerUnreachableError(
            f"cannot reach a worker at {address}: {reason}{_hint(reason, credentials)}",
            str(address),
        ) from None
    finally:
        stub.close()
