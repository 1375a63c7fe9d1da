"""The Worker service's methods."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkerLostError,
    encode_error,
    wire_text,
)
from teletensor._wire.grpc_stub import SERVICE
from teletensor._wire.protocol import MAX_VERSION, MIN_VERSION, RELEASE
from teletensor._wire.shortcut import machine
from teletensor._wire.summary import printable
from teletensor_server.engine.host.blocks import prepare_thread
from teletensor_server.frontends.native.feeds import FeedServer
from teletensor_server.frontends.native.grpc_access import Call, caller_of
from teletensor_server.frontends.native.grpc_data_port import DataPortServer
from teletensor_server.frontends.native.grpc_shortcut import serve_shortcut
from teletensor_server.frontends.native.grpc_transfers import Transfers
from teletensor_server.frontends.native.link import Link, Stream
from teletensor_server.policy.access import Access
from teletensor_server.policy.limits import CREDIT, MAX_NAME, MIN_SECRET_BYTES
from teletensor_server.state.context import Context
from teletensor_server.state.worker import Worker

_log = logging.getLogger(__name__)

Send = Callable[[chunks.Chunk | None], object]


class Service:
    """Implements the Worker service, and keeps each context's link."""

    def __init__(
        self,
        worker: Worker,
        access: Access,
        address: Address,
        data_address: Address | None,
        link_for: Callable[[Context], Link],
    ) -> None:
        self._address = address
        self._worker = worker
        self._access = access
        self._engine = worker.engine
        self._link_for = link_for
        self._transfers = Transfers(worker, access)
        self._links: dict[Context, Link] = {}
        self._feeds: set[FeedServer] = set()
        streams = self._streams("data port") | {"feed": self.feed}
        self._data_port = DataPortServer(data_address, address, access, worker.descriptors, streams)

    def _streams(self, path: str) -> dict[str, Callable[..., Any]]:
        """Returns the methods that a path beside gRPC serves, by `ShortcutRequest`'s fields."""
        streams = {name: getattr(self._transfers, name) for name in ("upload", "download", "pull")}
        return streams | {"link": partial(self.link, path=path)}

    @property
    def idle(self) -> bool:
        """Whether there is nothing left to tell or send to any client."""
        return self._transfers.idle and all(link.idle for link in list(self._links.values()))

    def end_standing_calls(self) -> None:
        """Ends feeds and idle connections, which would only delay a stop."""
        self._data_port.close_idle()
        for feed in self._feeds.copy():
            feed.end()

    def drop_revoked(self) -> None:
        """Ends the streams that were let in by a token that is no longer good."""
        for context, link in list(self._links.items()):
            try:
                if self._access.identify(context.token).name == context.identity.user:
                    continue
            except Error:
                pass
            link.detach()

    def handler(self) -> grpc.GenericRpcHandler:
        """Returns the table of methods, for a gRPC server."""

        def unary(method: Any, request: Any, reply: Any) -> Any:
            return grpc.unary_unary_rpc_method_handler(
                method, request.FromString, reply.SerializeToString
            )

        methods: dict[str, Any] = {
            "Open": unary(self.open, pb.OpenRequest, pb.OpenReply),
            "Close": unary(self.close, pb.ContextKey, pb.CloseReply),
            "Status": unary(self.status, pb.StatusRequest, pb.StatusReply),
            "Evict": unary(self.evict, pb.EvictRequest, pb.EvictReply),
            "Link": grpc.stream_stream_rpc_method_handler(self.link),
            "Upload": grpc.stream_unary_rpc_method_handler(
                self._transfers.upload, response_serializer=pb.UploadReply.SerializeToString
            ),
            "Download": grpc.unary_stream_rpc_method_handler(
                self._transfers.download, pb.DownloadRequest.FromString, chunks.serialize
            ),
            "Pull": grpc.unary_stream_rpc_method_handler(
                self._transfers.pull, pb.Ticket.FromString, chunks.serialize
            ),
            "Shortcut": grpc.unary_stream_rpc_method_handler(
                partial(serve_shortcut, self._streams("shared memory"), self._worker.descriptors),
                pb.ShortcutRequest.FromString,
                pb.ShortcutReply.SerializeToString,
            ),
            "Connect": grpc.unary_stream_rpc_method_handler(
                self._data_port.connect,
                pb.ConnectRequest.FromString,
                pb.ConnectReply.SerializeToString,
            ),
            "Feed": grpc.stream_stream_rpc_method_handler(self.feed, None, chunks.serialize),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def open(self, request: pb.OpenRequest, call: grpc.ServicerContext) -> pb.OpenReply:
        """Agrees on a protocol version, opens a context, and describes the worker."""
        version = min(request.max_version, MAX_VERSION)
        if version < max(request.min_version, MIN_VERSION):
            release = f" ({printable(request.release)})" if request.release else ""
            mismatch = FailedPreconditionError(
                f"the client{release} speaks protocol versions {request.min_version} to "
                f"{request.max_version}, and the worker (Teletensor {RELEASE}) "
                f"{MIN_VERSION} to {MAX_VERSION}: upgrade the older one"
            )
            return pb.OpenReply(error=encode_error(mismatch))
        caller = caller_of(self._access, call)
        try:
            if not MIN_SECRET_BYTES <= len(request.key) <= MAX_NAME:
                raise InvalidArgumentError(
                    f"a context's key needs {MIN_SECRET_BYTES} to {MAX_NAME} bytes"
                )
            context = self._worker.open(request, caller, can_be_restored=True)
        except UnavailableError as error:
            call.abort(error.code, str(error))  # So that the client tries again.
        except Error as error:
            return pb.OpenReply(error=encode_error(error))
        catalog = self._engine.catalog
        return pb.OpenReply(
            version=version,
            incarnation=self._worker.incarnation,
            context=context.identity.number,
            lease_seconds=context.lease.seconds,
            give_way_seconds=self._worker.settings.give_way_after if context.lease.gives_way else 0,
            devices=self._engine.device_names,
            advertised_address=str(self._worker.settings.advertise or ""),
            memory_limit=context.meter.account.limit,
            machine=machine(),
            listen=wire_text(str(self._address)),
            credit=CREDIT,
            catalog_hash=catalog.hash,
            catalog=b"" if catalog.hash in request.known_catalogs else catalog.serialized,
        )

    def close(self, key: pb.ContextKey, call: grpc.ServicerContext) -> pb.CloseReply:
        self._worker.close(key.key, caller_of(self._access, call))
        return pb.CloseReply()

    def status(self, request: pb.StatusRequest, call: grpc.ServicerContext) -> pb.StatusReply:
        reply = self._worker.status(caller_of(self._access, call))
        reply.machine, reply.listen = machine(), wire_text(str(self._address))
        return reply

    def evict(self, request: pb.EvictRequest, call: grpc.ServicerContext) -> pb.EvictReply:
        return pb.EvictReply(evicted=self._worker.evict(request, caller_of(self._access, call)))

    def feed(self, messages: Iterator[bytes], call: Call, send: Send) -> None:
        """Serves a peer's feed. `send` is as for `link`."""
        caller_of(self._access, call)
        self._feeds.add(feed := FeedServer(self._worker, send))
        try:
            feed.serve(messages)
        finally:
            self._feeds.discard(feed)
        send(None)

    def link(self, messages: Iterator[bytes], call: Call, send: Send, path: str = "gRPC") -> None:
        """Serves one stream of a link: this thread writes replies, and a new one reads batches.

        `send` takes each reply, from any one thread at a time, and then None.
        """
        first = next(messages, b"")
        try:
            attach = pb.Batch.FromString(first).attach
        except DecodeError:
            attach = pb.Attach()
        if not attach.epoch:
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream must start with an attach")
        caller = caller_of(self._access, call)
        if self._worker.is_restoring(attach.context, caller):  # That may take longer than it waits.
            send(pb.Reply(restoring=True).SerializeToString())
        try:
            link = self._link_of(context := self._worker.find(attach.context, caller))
        except WorkerLostError as error:
            send(pb.Reply(lost=encode_error(error)).SerializeToString())
        except Error as error:
            call.abort(error.code, str(error))
        else:
            if not link.attach(stream := Stream(attach.epoch, send, path)):
                call.abort(grpc.StatusCode.ABORTED, "a later stream has replaced this one")
            arguments = (link, stream, context, itertools.chain([first], messages))
            threading.Thread(target=self._read, args=arguments, name="reader", daemon=True).start()
            link.write(stream)
        send(None)

    # It makes gRPC pass `send`, as it does for its own health service.
    link.experimental_non_blocking = feed.experimental_non_blocking = True  # type: ignore[attr-defined]

    def _link_of(self, context: Context) -> Link:
        """Returns the context's link, which its first stream makes."""
        with context.lock:
            if context.ended is not None:
                return self._link_for(context)  # All it will do is say so.
            if context not in self._links:
                self._links[context] = self._link_for(context)
                context.on_end.append(lambda: self._links.__delitem__(context))
            return self._links[context]

    def _read(
        self, link: Link, stream: Stream, context: Context, messages: Iterator[bytes]
    ) -> None:
        """The body of a stream's reader thread. A batch that cannot be applied ends the context."""
        prepare_thread()  # It runs some small ops itself.
        try:
            for message in messages:
                link.receive(stream, message)
        except grpc.RpcError:
            pass  # The client will be back, or its lease will run out.
        except WorkerLostError as error:
            self._worker.end(context, str(error))
        except Exception as error:
            # Part of the batch has run, so the context cannot go on.
            if not isinstance(error, Error | DecodeError):
                _log.exception("a batch failed")
            is_over_limit = isinstance(error, MemoryError)
            why = "it ended the context" if is_over_limit else "it could not read a batch"
            self._worker.end(context, f"{why}: {error}")
        finally:
            link.detach(stream)
