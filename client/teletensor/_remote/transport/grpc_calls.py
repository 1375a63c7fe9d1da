"""The calls that need no context: opening one, and those of an operator."""

import os
import re
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from threading import Thread
from typing import Any

import grpc

from teletensor._remote.link.reconnect import Stopwatch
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
from teletensor._wire.grpc_dialling import NoDataPort
from teletensor._wire.grpc_stub import (
    LINK_FAULTS,
    NO_DESCRIPTORS,
    TLS_FAILED,
    Stub,
    close_context,
    failure_reason,
)
from teletensor._wire.http_proxies import proxy_phrase
from teletensor._wire.protocol import MAX_VERSION, MIN_VERSION, RELEASE

_RETRY_SECONDS = 0.05
_LONGEST_CALL_SECONDS = 3600.0


@dataclass(frozen=True)
class Opened:
    """A context that a worker has just made, and the connection that it was asked on."""

    address: Address
    stub: Stub
    credentials: Credentials
    request: pb.OpenRequest
    reply: pb.OpenReply
    is_proxied: bool  # The reply has a header that proxies add.


class _Opening:
    """Attempts to open contexts, each on a thread of its own."""

    def __init__(self, settings: pb.OpenRequest, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self.outcomes: dict[str, Opened | Exception] = {}
        self.is_abandoned = False

    def attempt(self, name: str, address: Address, credentials: Credentials) -> None:
        try:
            self.outcomes[name] = self._open(name, address, credentials)
        except Exception as error:
            self.outcomes[name] = error

    def _open(self, name: str, address: Address, credentials: Credentials) -> Opened:
        request = pb.OpenRequest(
            min_version=MIN_VERSION,
            max_version=MAX_VERSION,
            key=secrets.token_bytes(16),
            address_space=name,
            address=str(address),
            peer_ca=credentials.tls.ca if credentials.tls else None,
            release=f"Teletensor {RELEASE}",
            client=wire_text(f"pid {os.getpid()} on {socket.gethostname()}"),
        )
        request.MergeFrom(self._settings)
        stub = Stub(address, credentials)
        try:
            answer = self._call_until_answered(stub, request)
            if isinstance(answer, str):
                late = "" if answer.startswith(TLS_FAILED) else f" within {self._timeout:g} s"
                raise WorkerUnreachableError(
                    f"cannot reach worker {name} at {address}{late}: {answer}"
                    f"{_hint(answer, address, credentials)}",
                    str(address),
                )
            reply, is_proxied = answer
            if reply.HasField("error"):
                raise error_class(reply.error.code)(f"worker at {address}: {reply.error.message}")
        except BaseException:
            stub.close()
            raise
        return Opened(address, stub, credentials, request, reply, is_proxied)

    def _call_until_answered(
        self, stub: Stub, request: pb.OpenRequest
    ) -> tuple[pb.OpenReply, bool] | str:
        """The reply and whether a proxy passed it on, or why there is none.

        The worker may be starting, so this keeps trying.
        """
        reason, clock = "no answer", Stopwatch()
        seconds = 0.95 * self._timeout  # The error has to be raised within the timeout.
        while (left := seconds - clock.read()) > 0 and not self.is_abandoned:
            call = stub.open.future(request, timeout=min(left, _LONGEST_CALL_SECONDS))
            try:
                while not self.is_abandoned:
                    try:
                        reply: pb.OpenReply = call.result(timeout=_RETRY_SECONDS)
                        headers = dict(call.initial_metadata() or ())
                        return reply, "server" in headers or "via" in headers
                    except grpc.FutureTimeoutError:
                        clock.read()
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    continue
                reason = failure_reason(error)
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    return pb.OpenReply(error=encode_error(UnauthenticatedError(reason))), False
                if error.code() not in LINK_FAULTS or reason.startswith(TLS_FAILED):
                    break
                time.sleep(min(_RETRY_SECONDS, left))
        return reason


def open_all(
    cluster: Mapping[str, Address],
    settings: pb.OpenRequest,
    credentials: Mapping[str, Credentials],
    timeout: float,
) -> list[Opened]:
    """Opens a context on every worker at once, or on none. Each request starts from `settings`."""
    opening = _Opening(settings, timeout)
    # Not a pool: those refuse work once the main thread has ended.
    threads = [
        Thread(target=opening.attempt, args=(name, address, credentials[name]), daemon=True)
        for name, address in cluster.items()
    ]
    opened: list[Opened] = []
    try:
        for thread in threads:
            thread.start()
        for name, thread in zip(cluster, threads, strict=True):
            thread.join()
            if isinstance(outcome := opening.outcomes[name], Exception):
                raise outcome
            opened.append(outcome)
    except BaseException:
        opening.is_abandoned = True
        for thread in filter(Thread.is_alive, threads):
            thread.join()
        for each in opening.outcomes.values():
            if isinstance(each, Opened):
                close_context(each.stub, pb.ContextKey(key=each.request.key))
                each.stub.close()
        raise
    return opened


def _hint(reason: str, address: Address, credentials: Credentials) -> str:
    """What to check, as words to follow the reason that a worker could not be reached."""
    if reason.startswith((TLS_FAILED, NO_DESCRIPTORS)) or address.ssh:
        return ""
    if proxy := proxy_phrase(address):
        return f", {proxy}"
    if reason.startswith("a proxy"):
        return ""
    if not re.search("closed|reset|SETTINGS|end of|broken pipe|SSL|handshake", reason, re.I):
        return ". Is `teletensor serve` running there?"
    if credentials.tls is None:
        return ". If it uses TLS, pass tls=tt.TLS(ca=...) or set TELETENSOR_TLS_CA"
    return ". Does it use TLS, and does it want a client certificate from another authority?"


def status(address: Address, credentials: Credentials, timeout: float) -> pb.StatusReply:
    """Asks a worker what it holds."""
    reply: pb.StatusReply = _call("status", pb.StatusRequest(), address, credentials, timeout)
    return reply


def try_data_port(address: Address, credentials: Credentials, seconds: float) -> Address | str:
    """Connects to a worker's data port, and returns where that is, or why it cannot be used."""
    stub = Stub(address, credentials)
    try:
        connection = stub.data_port.dialler.dial(seconds)
        connection.close()
        return connection.address
    except NoDataPort as refusal:
        return str(refusal)
    except grpc.RpcError as error:
        return failure_reason(error)
    finally:
        stub.close()


def evict(
    request: pb.EvictRequest, address: Address, credentials: Credentials, timeout: float
) -> list[pb.ContextStatus]:
    """Has a worker end the contexts that `request` selects, and returns those."""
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
            f"cannot reach a worker at {address}: {reason}{_hint(reason, address, credentials)}",
            str(address),
        ) from None
    finally:
        stub.close()
