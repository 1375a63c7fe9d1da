"""Large values, on a connection of their own."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from teletensor._remote.link import Link
from teletensor._remote.patience import POLL_SECONDS, unreachable
from teletensor._remote.progress import ProgressBar
from teletensor._remote.waits import Waits
from teletensor._wire import chunks, codec, dtypes
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error, decode_error, error_class
from teletensor._wire.grpc_stub import Stub, failure_reason

T = TypeVar("T")

_ATTEMPTS = 10
_LINK_FAULTS = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}


class Bulk:
    def __init__(self, link: Link, stub: Stub, waits: Waits) -> None:
        self.bytes_sent = self.bytes_received = 0
        self._link = link
        self._stub = stub
        self._waits = waits
        self._calls: set[Any] = set()

    def interrupt(self) -> None:
        """Ends the running calls, which then wait for the link and start again."""
        for call in self._calls.copy():
            call.cancel()

    def close(self) -> None:
        self._stub.close()

    def upload(self, handle: int, device: int, array: Array, dtype: DType) -> None:
        header = pb.Header(context=self._link.key, handle=handle, device=device)
        self._waits.flush()  # Frees first, so that the old value and the new are not both held.
        label = f"Uploading to {self._link.address}"
        with ProgressBar(label, codec.wire_size(array, dtype)) as bar:
            self._retry(lambda: self._send(chunks.write_value(header, array, dtype), bar.show))

    def download(self, handles: Sequence[int], total: int) -> list[Array]:
        arrays: list[Array] = []
        finished = 0

        def attempt() -> None:
            nonlocal finished
            received = finished

            def advance(size: int) -> None:
                nonlocal received
                received += size
                bar.show(received)

            request = pb.DownloadRequest(context=self._link.key, handles=handles[len(arrays) :])
            with self._receiving(self._stub.download(request)) as stream:
                for _ in request.handles:
                    value = chunks.read_header(stream).value
                    self._raise(value.error)
                    data = chunks.read_data(value, stream, advance)
                    arrays.append(codec.decode(data, dtypes.from_code(value.dtype), value.shape))
                    finished = received

        with ProgressBar(f"Downloading from {self._link.address}", total) as bar:
            self._retry(attempt)
        return arrays

    def relay(self, ticket: pb.Ticket, target: "Bulk", handle: int) -> None:
        """Passes an exported value on to another worker, a chunk at a time."""

        def attempt() -> None:
            broke: list[grpc.RpcError] = []

            def rest(stream: Iterator[bytes]) -> Iterator[bytes]:
                yield chunks.header_chunk(header)
                try:
                    yield from stream
                except grpc.RpcError as error:
                    broke.append(error)

            with self._receiving(self._stub.pull(ticket)) as stream:
                header = chunks.read_header(stream)
                header.context.CopyFrom(target._link.key)
                header.handle = handle
                try:
                    target._send(rest(stream))
                except Error:
                    if broke:
                        raise broke[0] from None
                    raise

        self._retry(attempt, target._link)

    def fail(self, handle: int, error: pb.Error) -> None:
        """Gives an imported handle an error in place of its value."""
        header = pb.Header(context=self._link.key, handle=handle, value=pb.Value(error=error))
        self._retry(lambda: self._send(iter([chunks.header_chunk(header)])))

    def _send(self, stream: Iterator[bytes], show: Callable[[int], None] | None = None) -> None:
        sent = 0

        def counted() -> Iterator[bytes]:
            nonlocal sent
            for chunk in stream:
                sent += len(chunk)
                self.bytes_sent += len(chunk)
                yield chunk

        with self._running(self._stub.upload.future(counted())) as call:
            while True:
                try:
                    reply = call.result(timeout=POLL_SECONDS)
                    break
                except grpc.FutureTimeoutError:
                    if show is not None:
                        show(sent)
        self._raise(reply.error)

    def _raise(self, error: pb.Error) -> None:
        if error.kind == pb.Error.KIND_WORKER_LOST:
            self._link.lose(error.message)
            self._link.check()
        if error.code:
            raise decode_error(error)

    @contextmanager
    def _running(self, call: Any) -> Iterator[Any]:
        self._calls.add(call)
        try:
            yield call
        finally:
            call.cancel()
            self._calls.discard(call)

    @contextmanager
    def _receiving(self, call: Any) -> Iterator[Iterator[bytes]]:
        def counted() -> Iterator[bytes]:
            for chunk in call:
                self.bytes_received += len(chunk)
                yield chunk

        with self._running(call):
            yield counted()

    def _retry(self, attempt: Callable[[], T], *others: Link) -> T:
        links = (self._link, *others)
        patience = self._waits.patience()
        for number in range(_ATTEMPTS):
            time.sleep(number * POLL_SECONDS)
            patience.check(links)
            while any(link.down for link in links):
                time.sleep(POLL_SECONDS)
                patience.check(links)
            try:
                return attempt()
            except grpc.FutureCancelledError:
                reason = "the link broke"
            except grpc.RpcError as error:
                reason = failure_reason(error)
                if error.code() not in _LINK_FAULTS:
                    self._link.check()
                    raise error_class(error.code().value[0])(
                        f"worker {self._link.name} at {self._link.address}: {reason}"
                    ) from None
            except ValueError:  # gRPC's error for a closed channel.
                for link in links:
                    link.check()
                raise
        raise unreachable(self._link, f"a transfer failed {_ATTEMPTS} times ({reason})")
