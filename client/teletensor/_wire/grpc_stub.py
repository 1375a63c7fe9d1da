"""How to dial a worker. Links and bulk data are bytes here; their callers own the encoding."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any
from urllib.parse import quote

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.chunks import Chunk, serialize
from teletensor._wire.credentials import Credentials
from teletensor._wire.grpc_forks import Channel
from teletensor._wire.grpc_shortcut import ShortcutCall
from teletensor._wire.protocol import MAX_MESSAGE_BYTES

SERVICE = "teletensor.v1.Worker"
PING_SECONDS = 4  # How long a link's ping may go unanswered.
# A call that ends with one of these may succeed if it is made again.
LINK_FAULTS = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}
TLS_FAILED = "TLS failed"
NO_DESCRIPTORS = "this process has too many open files: raise its `ulimit -n`"
NO_PING = "it stopped answering pings"
LARGE_READS = [
    ("grpc.experimental.tcp_min_read_chunk_size", 1 << 18),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
]
_SHORTCUT_PAUSE_SECONDS = 30
_TLS_CAUSES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or is not from the given CA",
    "not in peer certificate|Hostname Verification": "its certificate is for another host name",
    "WRONG_VERSION_NUMBER": "it does not use TLS",
}


def link_options(keepalive_seconds: float, timeout_seconds: float) -> list[tuple[str, Any]]:
    """Options for either end. gRPC's defaults would leave a dead link unnoticed for hours."""
    return [
        ("grpc.keepalive_time_ms", int(keepalive_seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]


class _Method:
    def __init__(
        self, channel: Channel, bind: Callable[[grpc.Channel], Any], token: str | None = None
    ) -> None:
        self._channel = channel
        self._bind = bind
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None

    def __call__(self, request: Any, timeout: float | None = None) -> Any:
        return self._channel.start_call(
            lambda channel: self._bind(channel)(request, timeout, self._metadata)
        )

    def future(self, request: Any, timeout: float | None = None) -> Any:
        return self._channel.start_call(
            lambda channel: self._bind(channel).future(request, timeout, self._metadata)
        )


class Stub:
    """One connection to a worker, shared with no other stub."""

    def __init__(self, address: Address, credentials: Credentials, *, bulk: bool = False) -> None:
        options = [
            # A ping on a bulk connection queues behind data, so it gets longer to come back.
            *link_options(1, 20 if bulk else PING_SECONDS),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Despite its name, this is how long one attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", 5000),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", int(not address.is_loopback)),
            # A restarted container has a new IP address, and the default is to ask every 30 s.
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ]
        options += LARGE_READS * bulk
        target = dial_target(address)
        name = address.name or "localhost" * address.is_unix
        if (tls := credentials.tls) is None:
            self._channel = Channel(partial(grpc.insecure_channel, target, options))
        else:
            options += [("grpc.ssl_target_name_override", name)] * bool(name)
            trust = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
            self._channel = Channel(partial(grpc.secure_channel, target, trust, options))

        def method(kind: str, name: str, request: Any = None, reply: Any = None) -> _Method:
            bind = methodcaller(
                kind,
                f"/{SERVICE}/{name}",
                request and request.SerializeToString,
                reply and reply.FromString,
            )
            return _Method(self._channel, bind, credentials.token)

        self.open = method("unary_unary", "Open", pb.OpenRequest, pb.OpenReply)
        self.close_context = method("unary_unary", "Close", pb.ContextKey, pb.CloseReply)
        self.status = method("unary_unary", "Status", pb.StatusRequest, pb.StatusReply)
        self.evict = method("unary_unary", "Evict", pb.EvictRequest, pb.EvictReply)
        self.health = _Method(
            self._channel, methodcaller("unary_unary", "/grpc.health.v1.Health/Check")
        )
        self._link = method("stream_stream", "Link")
        upload = methodcaller(
            "stream_unary", f"/{SERVICE}/Upload", serialize, pb.UploadReply.FromString
        )
        self._upload = _Method(self._channel, upload, credentials.token)
        self._download = method("unary_stream", "Download", pb.DownloadRequest)
        self._pull = method("unary_stream", "Pull", pb.Ticket)
        self._shortcut = method("unary_stream", "Shortcut", pb.ShortcutRequest, pb.ShortcutReply)
        self._shortcut_paused_until = 0.0

    # With `nearby`, these take the shortcut.

    def link(self, messages: Iterator[bytes], nearby: bool = False) -> Any:
        return self._short(nearby, messages, link=True) or self._link(messages)

    def upload(self, stream: Iterator[Chunk], nearby: bool = False) -> Any:
        """A future."""
        return self._short(nearby, stream, upload=True) or self._upload.future(stream)

    def download(self, request: pb.DownloadRequest, nearby: bool = False) -> Any:
        return self._short(nearby, None, download=request) or self._download(request)

    def pull(self, ticket: pb.Ticket) -> Any:
        return self._short(ticket.nearby, None, pull=ticket) or self._pull(ticket)

    def _short(
        self, nearby: bool, outgoing: Iterator[Chunk] | None, **method: Any
    ) -> ShortcutCall | None:
        if not nearby or time.monotonic() < self._shortcut_paused_until:
            return None
        call = self._shortcut(pb.ShortcutRequest(**method))
        return ShortcutCall(call, self._pause_shortcut, outgoing)

    def _pause_shortcut(self) -> None:
        """Not for good, as the cause may pass: a shortage of file descriptors does."""
        self._shortcut_paused_until = time.monotonic() + _SHORTCUT_PAUSE_SECONDS

    def close(self) -> None:
        self._channel.close()


def dial_target(address: Address) -> str:
    """With the scheme spelt out, a host called "unix" is a host."""
    return socket_target(address) if address.is_unix else f"dns:///{quote(str(address), '[]:')}"


def socket_target(address: Address) -> str:
    return "unix:" + quote(os.fsencode(address.host))


def failure_reason(error: grpc.RpcError) -> str:
    """Why a call failed, without gRPC's wrapping."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "what listens there is not a Teletensor worker"
    details = error.details() or error.code().name
    if "Too many open files" in details:
        return NO_DESCRIPTORS
    if re.search("resolv|DNS", details):
        return "the host name does not resolve"
    if "Connection refused" in details:
        return "connection refused"
    if "No such file" in details:
        return "there is no such socket"
    if re.search("ping timeout|keepalive", details, re.I):
        return NO_PING
    for pattern, cause in _TLS_CAUSES.items():
        if re.search(pattern, details):
            return f"{TLS_FAILED}: {cause}"
    return details.rpartition("last error: ")[2]


def close_context(stub: Stub, key: pb.ContextKey, timeout: float = 2) -> None:
    """Tries briefly. If the worker does not answer, the lease frees the context instead."""
    with contextlib.suppress(grpc.RpcError):
        stub.close_context(key, timeout=timeout)


def is_serving(stub: Stub, timeout: float) -> bool:
    try:
        return bool(stub.health(b"", timeout=timeout) == b"\x08\x01")  # status: SERVING
    except grpc.RpcError:
        return False
