"""Large values, on a connection of their own."""

import _thread
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from teletensor._remote.link import Link
from teletensor._remote.patience import POLL_SECONDS, unreachable
from teletensor._remote.progress import ProgressBar
from teletensor._remote.waits import Waits
from teletensor._wire import chunks, codec, dtypes, worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error, decode_error, error_class
from teletensor._wire.grpc_stub import Stub, failure_reason

_ATTEMPTS = 10
_LINK_FAULTS = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}


class _Attempt:
    """One try at a transfer, on a thread of its own.

    Ctrl-C inside gRPC's Python code can leave its locks held, so the program's thread only waits.
    """

    def __init__(self, work: Callable[["_Attempt"], None]) -> None:
        self.moved = 0
        self._work = work
        self._abandoned = False
        self._outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def run(self, show: Callable[[int], None]) -> None:
        try:
            _thread.start_new_thread(self._run, ())  # Thread.start has locks of its own.
            while True:
                try:
                    error = self._outcome.get(timeout=POLL_SECONDS)
                    break
                except Empty:
                    show(self.moved)
        finally:
            self._abandoned = True
        if error is not None:
            try:
                raise error
            finally:
                del error  # It would form a cycle with its traceback, and keep tensors alive.

    def _run(self) -> None:
        try:
            self._work(self)
        except Exception as error:
            self._outcome.put(error)
        else:
            del self._work  # It holds the array.
            self._outcome.put(None)

    def watch(self, stream: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in stream:
            if self._abandoned:
                return
            self.moved += len(chunk)
            yield chunk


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
        def work(attempt: _Attempt) -> None:
            header = pb.Header(context=self._link.key, handle=handle, device=device)
            self._send(attempt.watch(chunks.write_value(header, array, dtype)))

        self._waits.flush()  # Frees first, so that the old value and the new are not both held.
        label = f"Uploading to {self._link.address}"
        with ProgressBar(label, codec.wire_size(array, dtype)) as bar:
            self._retry(work, bar.show)

    def download(
        self, handles: Sequence[int], total: int, check: Callable[[], None]
    ) -> list[Array]:
        """`check` is called while it waits, and may raise to give up."""
        arrays: list[Array] = []

        def work(attempt: _Attempt) -> None:
            attempt.moved = sum(array.nbytes for array in arrays)
            request = pb.DownloadRequest(context=self._link.key, handles=handles[len(arrays) :])
            with self._receiving(self._stub.download(request)) as received:
                stream = attempt.watch(received)
                for _ in request.handles:
                    value = chunks.read_header(stream).value
                    self._raise(value.error)
                    data = chunks.read_data(value, stream)
                    arrays.append(codec.decode(data, dtypes.from_code(value.dtype), value.shape))

        with ProgressBar(f"Downloading from {self._link.address}", total) as bar:

            def show(moved: int) -> None:
                check()
                bar.show(moved)

            self._retry(work, show)
        return arrays

    def relay(self, ticket: pb.Ticket, target: "Bulk", handle: int) -> None:
        """Passes an exported value on to another worker, a chunk at a time."""

        def work(_: _Attempt) -> None:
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
                header.handle, header.relayed = handle, True
                try:
                    target._send(rest(stream))
                except Error:
                    if broke:
                        raise broke[0] from None
                    raise

        self._retry(work, other=target._link)

    def fail(self, handle: int, error: pb.Error) -> None:
        """Gives an imported handle an error in place of its value."""
        header = pb.Header(context=self._link.key, handle=handle, relayed=True)
        header.value.error.CopyFrom(error)
        self._retry(lambda _: self._send(iter([chunks.header_chunk(header)])))

    def _send(self, stream: Iterator[bytes]) -> None:
        def counted() -> Iterator[bytes]:
            for chunk in stream:
                self.bytes_sent += len(chunk)
                yield chunk

        with self._running(self._stub.upload.future(counted())) as call:
            self._raise(call.result().error)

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

    def _retry(
        self,
        work: Callable[[_Attempt], None],
        show: Callable[[int], None] = lambda _: None,
        other: Link | None = None,
    ) -> None:
        links = {self._link, other or self._link}
        patience = self._waits.patience(quiet=other is not None)
        for number in range(_ATTEMPTS):
            time.sleep(number * POLL_SECONDS)
            patience.check(links)
            while any(link.down for link in links):
                time.sleep(POLL_SECONDS)
                show(0)
                patience.check(links)
            try:
                _Attempt(work).run(show)
                return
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
