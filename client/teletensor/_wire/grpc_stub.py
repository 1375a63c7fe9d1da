"""How to dial a worker. Links and bulk data are bytes here; their callers own the encoding."""

import contextlib
import re
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.protocol import MAX_MESSAGE_BYTES

SERVICE = "teletensor.v1.Worker"


def link_options(keepalive_seconds: float, timeout_seconds: float) -> list[tuple[str, Any]]:
    """Options for either end. gRPC's defaults would leave a dead link unnoticed for hours."""
    return [
        ("grpc.keepalive_time_ms", int(keepalive_seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(timeout_seconds * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]


class Stub:
    """One connection to a worker, shared with no other stub."""

    def __init__(self, address: Address, *, bulk: bool = False) -> None:
        options = [
            # A ping on a bulk connection queues behind data, so it gets longer to come back.
            *link_options(2, 20 if bulk else 5),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Despite its name, this is how long one attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", 5000),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", int(not address.is_loopback)),
        ]
        # With the scheme spelt out, a host called "unix" is a host.
        self._channel = channel = grpc.insecure_channel(f"dns:///{address}", options)
        self.open = self._unary("Open", pb.OpenRequest, pb.OpenReply)
        self.close_context = self._unary("Close", pb.ContextKey, pb.CloseReply)
        self.status = self._unary("Status", pb.StatusRequest, pb.StatusReply)
        self.link: Any = channel.stream_stream(f"/{SERVICE}/Link")
        self.upload: Any = channel.stream_unary(
            f"/{SERVICE}/Upload", response_deserializer=pb.UploadReply.FromString
        )
        self.download: Any = channel.unary_stream(
            f"/{SERVICE}/Download", pb.DownloadRequest.SerializeToString
        )
        self.pull: Any = channel.unary_stream(f"/{SERVICE}/Pull", pb.Ticket.SerializeToString)

    def _unary(self, method: str, request: Any, reply: Any) -> Any:
        return self._channel.unary_unary(
            f"/{SERVICE}/{method}", request.SerializeToString, reply.FromString
        )

    def close(self) -> None:
        self._channel.close()


def failure_reason(error: grpc.RpcError) -> str:
    """Why a call failed, without gRPC's wrapping."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "what listens there is not a Teletensor worker"
    details = error.details() or error.code().name
    if re.search("resolv|DNS", details):
        return "the host name does not resolve"
    if "Connection refused" in details:
        return "connection refused"
    return details.rpartition("last error: ")[2]


def close_context(stub: Stub, key: pb.ContextKey) -> None:
    """Tries briefly. If the worker does not answer, the lease frees the context instead."""
    with contextlib.suppress(grpc.RpcError):
        stub.close_context(key, timeout=2)
