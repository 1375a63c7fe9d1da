"""The Worker service's methods."""

import itertools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    encode_error,
)
from teletensor._wire.grpc_stub import SERVICE
from teletensor._wire.protocol import MAX_VERSION, MIN_VERSION, RELEASE
from teletensor_server.engine.engine import explain
from teletensor_server.frontends.native.link import Link
from teletensor_server.peers.pulls import Peers
from teletensor_server.peers.streams import read_slot, write_slot
from teletensor_server.policy.limits import CREDIT, MIN_SECRET_BYTES
from teletensor_server.state.context import Context
from teletensor_server.state.slots import CancelToken, Slot
from teletensor_server.state.worker import Worker

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._engine = worker.engine
        self._peers = Peers(worker.engine)
        self._links: dict[Context, Link] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        def unary(method: Any, request: Any, reply: Any) -> Any:
            return grpc.unary_unary_rpc_method_handler(
                method, request.FromString, reply.SerializeToString
            )

        methods: dict[str, Any] = {
            "Open": unary(self.open, pb.OpenRequest, pb.OpenReply),
            "Close": unary(self.close, pb.ContextKey, pb.CloseReply),
            "Status": unary(self.status, pb.StatusRequest, pb.StatusReply),
            "Link": grpc.stream_stream_rpc_method_handler(self.link),
            "Upload": grpc.stream_unary_rpc_method_handler(
                self.upload, response_serializer=pb.UploadReply.SerializeToString
            ),
            "Download": grpc.unary_stream_rpc_method_handler(
                self.download, pb.DownloadRequest.FromString
            ),
            "Pull": grpc.unary_stream_rpc_method_handler(self.pull, pb.Ticket.FromString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def open(self, request: pb.OpenRequest, call: grpc.ServicerContext) -> pb.OpenReply:
        version = min(request.max_version, MAX_VERSION)
        if version < max(request.min_version, MIN_VERSION):
            mismatch = FailedPreconditionError(
                f"the client speaks protocol versions {request.min_version} to "
                f"{request.max_version}, and the worker (Teletensor {RELEASE}) "
                f"{MIN_VERSION} to {MAX_VERSION}: upgrade the older one"
            )
            return pb.OpenReply(error=encode_error(mismatch))
        if len(request.key) < MIN_SECRET_BYTES:
            short = InvalidArgumentError(f"a context's key needs {MIN_SECRET_BYTES} bytes")
            return pb.OpenReply(error=encode_error(short))
        context = self._worker.open(
            request.key, request.address_space, request.address, request.lease_seconds
        )
        catalog = self._engine.catalog
        return pb.OpenReply(
            version=version,
            incarnation=self._worker.incarnation,
            context=context.identity.number,
            lease_seconds=context.lease,
            devices=self._engine.device_names,
            advertised_address=str(self._worker.settings.advertise or ""),
            credit=CREDIT,
            catalog_hash=catalog.hash,
            catalog=b"" if catalog.hash in request.known_catalogs else catalog.serialized,
        )

    def close(self, key: pb.ContextKey, call: grpc.ServicerContext) -> pb.CloseReply:
        self._worker.end(key.key, "the context was closed")
        return pb.CloseReply()

    def status(self, request: pb.StatusRequest, call: grpc.ServicerContext) -> pb.StatusReply:
        return self._worker.status()

    def link(self, messages: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        first = next(messages, b"")
        try:
            attach = pb.Batch.FromString(first).attach
        except DecodeError:
            attach = pb.Attach()
        if not attach.epoch:
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream must start with an attach")
        try:
            link = self._link_of(self._worker.find(attach.context))
        except Error as error:
            yield pb.Reply(lost=encode_error(error)).SerializeToString()
            return
        if not link.attach(attach.epoch):
            call.abort(grpc.StatusCode.ABORTED, "a later stream has replaced this one")
        arguments = (link, attach, itertools.chain([first], messages))
        threading.Thread(target=self._read, args=arguments, name="reader", daemon=True).start()
        yield from link.replies(attach.epoch)

    def _link_of(self, context: Context) -> Link:
        with context.lock:
            if context.ended is not None:
                return Link(context, self._peers)  # All it will do is say so.
            if context not in self._links:
                self._links[context] = Link(context, self._peers)
                context.on_end.append(lambda: self._links.__delitem__(context))
            return self._links[context]

    def _read(self, link: Link, attach: pb.Attach, messages: Iterator[bytes]) -> None:
        try:
            for message in messages:
                link.receive(attach.epoch, pb.Batch.FromString(message), len(message))
        except grpc.RpcError:
            pass  # The client will be back, or its lease will run out.
        except Exception as error:
            # Part of the batch has run, so the context cannot go on.
            if not isinstance(error, Error | DecodeError):
                _log.exception("a batch failed")
            self._worker.end(attach.context.key, f"it could not read a batch: {error}")
        finally:
            link.detach(attach.epoch)

    def upload(self, stream: Iterator[bytes], call: grpc.ServicerContext) -> pb.UploadReply:
        try:
            header = chunks.read_header(stream)
            context = self._worker.find(header.context)
            if not 0 < header.handle < 1 << 63:
                raise InvalidArgumentError("an upload needs a handle")
            arrived = Slot()
            device = self._engine.device(header.device)
            read_slot(self._engine, arrived, header.value, stream, device)
            if next(stream, None) is not None:
                raise InvalidArgumentError("more was sent than the tensor holds")
        except grpc.RpcError:
            raise
        except Exception as error:
            return pb.UploadReply(error=explain(error))
        target = context.upload_target(header.handle, relayed=header.relayed)
        if target.done:
            pass  # A repeat, after the first reply was lost.
        elif arrived.error is not None:
            target.fail(arrived.error)
        else:
            target.succeed(arrived.value)
        return pb.UploadReply()

    def download(self, request: pb.DownloadRequest, call: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            context = self._worker.find(request.context)
        except Error as error:
            yield chunks.header_chunk(pb.Header(value=pb.Value(error=encode_error(error))))
            return
        for handle in request.handles:
            yield from write_slot(self._engine, context.slot(handle))

    def pull(self, ticket: pb.Ticket, call: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            context = self._worker.find_exporter(ticket)
        except Error as error:
            call.abort(error.code, str(error))
        token = CancelToken()
        if not call.add_callback(token.cancel):
            return
        with context.lifetime.interrupting(token.cancel):
            slot = context.find_export(ticket.secret, token)
        if slot is None:
            call.abort(grpc.StatusCode.FAILED_PRECONDITION, "the ticket is no longer valid")
        yield from write_slot(self._engine, slot)
