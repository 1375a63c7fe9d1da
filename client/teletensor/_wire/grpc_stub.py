"""Dials a worker, and gives a method for each of its gRPC calls.

Links and bulk data are bytes here; their callers own the encoding.
"""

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
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.grpc_data_port import DataPort
from teletensor._wire.grpc_dialling import Dialler
from teletensor._wire.grpc_forks import Channel
from teletensor._wire.grpc_shortcut import ShortcutCall
from teletensor._wire.protocol import MAX_MESSAGE_BYTES
from teletensor._wire.shortcut import WORTHWHILE_BYTES

SERVICE = "teletensor.v1.Worker"
PING_SECONDS = 4  # How long a link's ping may go unanswered.
# A call that ends with one of these may succeed if it is made again.
LINK_FAULTS = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}
# Texts from `failure_reason` that its callers look for.
TLS_FAILED = "TLS failed"
NO_DESCRIPTORS = "this process has too many open files: raise its `ulimit -n`"
NO_PING = "it stopped answering pings"
# Options for a connection that carries bulk data.
LARGE_READS = [
    ("grpc.experimental.tcp_min_read_chunk_size", 1 << 18),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
]
_SHORTCUT_PAUSE_SECONDS = 30
_NEVER_REFUSED_BYTES = 1000
_WORTH_MOVING_BYTES = 8 << 20  # A smaller transfer that has begun through gRPC ends there.
_SERVING = b"\x08\x01"  # A serialized HealthCheckResponse with the status SERVING.
_TLS_CAUSES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or is not from the given CA",
    "not in peer certificate|Hostname Verification": "its certificate is for another host name",
    "WRONG_VERSION_NUMBER": "it does not use TLS",
}
TOO_LARGE = (
    "a proxy in front of it refuses a request of this size (HTTP 413): in nginx, set "
    "`client_max_body_size 0;`"
)
_HTTP_STATUS = re.compile(r"http2 header with status: (\d+)")
_PROXY_ANSWERS = {
    "413": TOO_LARGE,
    **{n: f"a proxy in front of it cannot reach it (HTTP {n})" for n in ("502", "503", "504")},
}


def link_options(keepalive_seconds: float, timeout_seconds: float) -> list[tuple[str, Any]]:
    """Returns gRPC's options for either end of a link, with pings at the given pace.

    Its defaults would leave a dead link unnoticed for hours.
    """
    return [
        ("grpc.keepalive_time_ms", int(keepalive_seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]


class _Method:
    """One gRPC method. It is bound anew for each call, as a fork may replace the channel."""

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
    """One connection to a worker, shared with no other stub.

    Its streams take the best path that is known to work: the shortcut, if they are given `nearby`,
    and otherwise the data port, or else gRPC. Those that move a value are given its `size`.

    Args:
        bulk: Tunes it for large transfers.
        data_port: Another stub's, to share.
        permit: Returns what to dial for a data port's address, or None if that is forbidden.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        *,
        bulk: bool = False,
        data_port: DataPort | None = None,
        permit: Callable[[Address], Address | None] = lambda address: address,
    ) -> None:
        if not address.host:
            raise InvalidArgumentError(
                f"{address} names a machine and not a worker: tt.connect and tt.cluster.ssh start "
                "one there, and `teletensor doctor` checks one"
            )
        self.address = address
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
        if bulk:
            options += LARGE_READS
        target = dial_target(address)
        if (tls := credentials.tls) is None:
            self._channel = Channel(partial(grpc.insecure_channel, target, options))
        else:
            if address.name or address.is_unix:
                options.append(("grpc.ssl_target_name_override", address.name or "localhost"))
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
        self._raw_status = method("unary_unary", "Status")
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
        self._feed = method("stream_stream", "Feed")
        connect = method("unary_stream", "Connect", pb.ConnectRequest, pb.ConnectReply)
        self._owns_data_port = data_port is None
        self.data_port = data_port or DataPort(Dialler(address, connect, tls is not None, permit))

    def link(self, messages: Iterator[bytes], nearby: bool = False) -> Any:
        """Starts a link's stream. The call that it returns yields the serialized replies."""
        return self._start(partial(self._link, messages), messages, nearby, None, link=True)

    def feed(self, wants: Iterator[bytes]) -> Any:
        """Starts a feed, for a peer. The call that it returns yields the serialized replies."""
        return self._start(partial(self._feed, wants), wants, False, None, feed=True)

    def upload(self, stream: Iterator[Chunk], nearby: bool = False, size: int = 0) -> Any:
        """Starts to send a value, and returns a future of the worker's reply."""
        return self._start(partial(self._upload.future, stream), stream, nearby, size, upload=True)

    def download(self, request: pb.DownloadRequest, nearby: bool = False, size: int = 0) -> Any:
        """Starts to fetch a value. The call that it returns yields the chunks."""
        return self._start(partial(self._download, request), None, nearby, size, download=request)

    def pull(self, ticket: pb.Ticket, size: int | None = None) -> Any:
        """Starts to fetch the value that `ticket` names, for a peer. The call yields the chunks."""
        return self._start(partial(self._pull, ticket), None, ticket.nearby, size, pull=ticket)

    def _start(
        self,
        through_grpc: Callable[[], Any],
        outgoing: Iterator[Chunk] | None,
        nearby: bool,
        size: int | None,
        **method: Any,
    ) -> Any:
        """Starts `method` on the best path. A `size` of None may be any."""
        request = pb.ShortcutRequest(**method)
        is_worthwhile = size is None or size >= WORTHWHILE_BYTES
        if nearby and is_worthwhile and time.monotonic() >= self._shortcut_paused_until:
            return ShortcutCall(self._shortcut(request), self._pause_shortcut, outgoing)
        if call := self.data_port.start(request, outgoing):
            return call
        call = through_grpc()
        self.data_port.seek(call if size is None or size >= _WORTH_MOVING_BYTES else None)
        return call

    def is_too_large(self, error: grpc.RpcError, size: int) -> bool:
        """Whether a stream ended with `error` because a proxy refuses a message of `size` bytes.

        Once it has passed on a reply, nginx can only reset the stream. A new call gets its reason.
        """
        if failure_reason(error) == TOO_LARGE:
            return True
        if size < _NEVER_REFUSED_BYTES or "RST_STREAM" not in (error.details() or ""):
            return False
        try:
            # A worker skips the field, which StatusRequest does not have.
            self._raw_status(pb.Ticket(secret=bytes(size)).SerializeToString(), PING_SECONDS)
        except grpc.RpcError as answer:
            return failure_reason(answer) == TOO_LARGE
        return False

    def _pause_shortcut(self) -> None:
        """Avoids the shortcut for a while, as a cause such as a lack of descriptors may pass."""
        self._shortcut_paused_until = time.monotonic() + _SHORTCUT_PAUSE_SECONDS

    def close(self) -> None:
        if self._owns_data_port:
            self.data_port.close()
        self._channel.close()


def dial_target(address: Address) -> str:
    """Returns gRPC's name for an address to dial.

    The scheme is spelt out, so that a host called "unix" is taken for a host.
    """
    if address.is_unix:
        return socket_target(address)
    return f"dns:///{quote(str(address._replace(ssh=None)), '[]:')}"


def socket_target(address: Address) -> str:
    """Returns gRPC's name for a Unix socket, to dial or to listen on."""
    return "unix:" + quote(os.fsencode(address.host))


def failure_reason(error: grpc.RpcError) -> str:
    """Says why a call failed, in plain words and without gRPC's wrapping."""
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
    if (status := _HTTP_STATUS.search(details)) and status[1] in _PROXY_ANSWERS:
        return _PROXY_ANSWERS[status[1]]
    for pattern, cause in _TLS_CAUSES.items():
        if re.search(pattern, details):
            return f"{TLS_FAILED}: {cause}"
    return details.rpartition("last error: ")[2]


def close_context(stub: Stub, key: pb.ContextKey, timeout: float = 2) -> None:
    """Asks a worker to free a context, and waits only briefly. If it fails, the lease frees it."""
    with contextlib.suppress(grpc.RpcError):
        stub.close_context(key, timeout=timeout)


def is_serving(stub: Stub, timeout: float) -> bool:
    """Whether the worker answers gRPC's health check, and says that it is serving."""
    try:
        return bool(stub.health(b"", timeout=timeout) == _SERVING)
    except grpc.RpcError:
        return False
