"""The Worker service's methods for large values. Each can go on where a broken call stopped."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.errors import Error, InvalidArgumentError, encode_error
from teletensor._wire.packs import MAX_MEMBERS
from teletensor_server.engine.engine import explain
from teletensor_server.frontends.native.grpc_access import Call, caller_of
from teletensor_server.peers.streams import (
    IncomingPack,
    IncomingValue,
    error_chunk,
    write_slot,
    write_slots,
)
from teletensor_server.policy.access import Access
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.worker import Worker


class Transfers:
    """Serves uploads, downloads and pulls, each on the thread of its call."""

    def __init__(self, worker: Worker, access: Access) -> None:
        self._worker = worker
        self._access = access
        self._running: set[object] = set()

    @property
    def idle(self) -> bool:
        return not self._running

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        """Counts a transfer as running until the block ends, so that a shutdown waits for it."""
        self._running.add(mark := object())
        try:
            yield
        finally:
            self._running.discard(mark)

    def _counted(self, route: str, stream: Iterator[chunks.Chunk]) -> Iterator[chunks.Chunk]:
        return self._worker.activity.counted(route, stream)

    def upload(self, stream: Iterator[chunks.Chunk], call: Call) -> pb.UploadReply:
        """Receives a large value for a handle, or tells a probe how much of it has come."""
        caller, stream = caller_of(self._access, call), self._counted("upload", stream)
        try:
            header = chunks.read_header(stream)
            context = self._worker.find(header.context, caller)
            if not 0 < header.handle < (1 << 63) - len(header.pack):
                raise InvalidArgumentError("an upload needs a handle")
            with self._transfer():
                return self._receive(context, header, stream)
        except grpc.RpcError as error:
            raise error.with_traceback(None) from None  # gRPC keeps it, and it would keep the data.
        except Exception as error:
            return pb.UploadReply(error=explain(error))

    def _receive(
        self, context: Context, header: pb.Header, stream: Iterator[chunks.Chunk]
    ) -> pb.UploadReply:
        handles = context.handles
        handle, relayed = key = header.handle, header.relayed
        with context.lock:
            if not handles.wants_upload(handle, relayed=relayed):  # A repeat, or it was freed.
                handles.uploads.pop(key, None)
                return pb.UploadReply(complete=True)
            incoming: IncomingValue | IncomingPack | None = handles.uploads.get(key)
            if header.probe:
                return pb.UploadReply(received=incoming.received if incoming else 0)
            if incoming is None or incoming.value != header.value:
                handles.uploads.pop(key, None)
                if self._worker.engine.has_gpu:  # So that a full one refuses before the transfer.
                    context.meter.staging.check_upload(header)
                incoming = handles.uploads[key] = (
                    IncomingPack(context, header)
                    if header.pack
                    else IncomingValue.admit(context, header.value)
                )
        incoming.fill(stream, header.offset if header.value.bulk_size else 0)
        try:
            chunks.read_end(stream)
            arrived = incoming.slots(self._worker.engine.device(header.device))
            context.finish_upload(handle, arrived, relayed=relayed)
        except grpc.RpcError:
            raise  # Only its end was cut, so the data is kept for the next try.
        except Exception:
            handles.uploads.pop(key, None)
            raise
        return pb.UploadReply(complete=True)

    def download(self, request: pb.DownloadRequest, call: Call) -> Iterator[chunks.Chunk]:
        """Sends the values of finished handles to their client."""
        try:
            context = self._worker.find(request.context, caller_of(self._access, call))
        except Error as error:
            yield error_chunk(encode_error(error))
            return
        engine, find = self._worker.engine, context.to_download
        with self._transfer():
            if request.packed:
                slots = [*map(find, request.handles[:MAX_MEMBERS])]
                yield from self._counted("download", write_slots(engine, slots, request.offset))
                return
            for index, handle in enumerate(request.handles):
                offset = 0 if index else request.offset
                yield from self._counted("download", write_slot(engine, find(handle), offset))

    def pull(self, ticket: pb.Ticket, call: Call) -> Iterator[chunks.Chunk]:
        """Sends an exported value to a peer, once it has been exported and computed."""
        try:
            context = self._worker.find_exporter(ticket)
        except Error as error:
            call.abort(error.code, str(error))
        token = CancelToken()
        if not call.add_callback(token.cancel):
            return
        with context.lifetime.interrupting(token.cancel):
            slot = context.handles.await_export(ticket.secret, token)
        if slot is None or context.ended is not None:  # Its client is the one to say why.
            call.abort(grpc.StatusCode.FAILED_PRECONDITION, "the ticket is no longer valid")
        part = ticket.part if ticket.HasField("part") else None
        with self._transfer():
            stream = write_slot(self._worker.engine, slot, ticket.offset, part)
            yield from self._counted("peer_out", stream)
