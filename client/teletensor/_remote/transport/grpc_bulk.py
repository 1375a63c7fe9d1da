"""Moves large values on a connection of their own, and goes on from where a transfer was cut."""

import _thread
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from teletensor._remote.link.link import Link
from teletensor._remote.link.reconnect import POLL_SECONDS, unreachable
from teletensor._remote.link.stalls import recorded
from teletensor._remote.link.waits import Waits, wait_on_links, wait_until
from teletensor._remote.transport.progress import ProgressBar
from teletensor._wire import chunks, codec, dtypes, packs, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error, ResourceExhaustedError, decode_error, error_class
from teletensor._wire.grpc_forks import fork_mark
from teletensor._wire.grpc_stub import LINK_FAULTS, TOO_LARGE, Stub, failure_reason

_ATTEMPTS = 12  # In a row, with no byte gained.
# A fork ends the running attempt. It also ends the link's stream, which may interrupt the next.
_ATTEMPTS_A_FORK_ENDS = 2
_TRIES_PAST_A_PROXY = 3  # Its limit on size may let each attempt gain something.


class _ContextGone(Exception):
    """The worker has lost the context. The link is about to learn that, and deals with it."""


class _Attempt:
    """One try at a transfer, on a thread of its own.

    Ctrl-C inside gRPC's Python code can leave its locks held, so the program's thread only waits.
    """

    def __init__(self, work: Callable[["_Attempt"], object]) -> None:
        self.moved = 0
        self.start: int | None = None  # How far earlier attempts got, once that is known.
        self._work = work
        self._abandoned = False
        self._outcome: list[Exception | None] = []
        self._ended = Bell()

    def run(self, poll: Callable[[int], None]) -> None:
        """Does the work and raises its error. `poll` is given the bytes moved, and may raise."""
        try:
            _thread.start_new_thread(self._run, ())  # Thread.start has locks of its own.
            wait_until(lambda: self._outcome, lambda: poll(self.moved), self._ended)
        finally:
            self._abandoned = True
        if (error := self._outcome.pop()) is not None:
            try:
                raise error
            finally:
                del error  # It would form a cycle with its traceback, and keep tensors alive.

    def _run(self) -> None:
        try:
            self._work(self)
        except Exception as error:
            self._outcome.append(error)
        else:
            del self._work  # It holds the array.
            self._outcome.append(None)
        self._ended.ring()

    def watch(self, stream: Iterator[chunks.Chunk]) -> Iterator[chunks.Chunk]:
        """Passes chunks on and counts them, until the program has stopped waiting."""
        for chunk in stream:
            if self._abandoned:
                return
            self.moved += len(chunk)
            yield chunk


class Bulk:
    """Uploads to one worker, downloads from it, and relays its values to another."""

    def __init__(self, link: Link, stub: Stub, waits: Waits, is_nearby: Callable[[], bool]) -> None:
        self._is_nearby = is_nearby
        self._link = link
        self._stub = stub
        self._waits = waits
        self._calls: set[Any] = set()

    def interrupt(self) -> None:
        """Ends the running calls, which then wait for the link and start again."""
        for call in self._calls.copy():
            call.cancel()

    def redirect(self, stub: Stub) -> None:
        """Makes later calls on another connection."""
        self._stub = stub  # The old one closes when its last call lets go of it.

    def close(self) -> None:
        self._stub.close()

    def upload(self, handle: int, device: int, array: Array, dtype: DType) -> None:
        """Gives `handle` a value on the worker, and waits until that is done."""
        header, size = pb.Header(handle=handle, device=device), codec.wire_size(array, dtype)
        write = partial(chunks.write_value, array=array, dtype=dtype)
        self._upload(header, write, size, f"{dtype} {array.shape}")

    def upload_pack(self, first: int, device: int, arrays: Sequence[tuple[Array, DType]]) -> None:
        """Does `upload` for the handles from `first` on, as one transfer."""
        header, size = pb.Header(handle=first, device=device), 0
        for array, dtype in arrays:
            header.pack.add(dtype=dtype._code, shape=array.shape)
            size += array.size * dtype.itemsize
        self._upload(
            header, partial(packs.write_pack, arrays=arrays), size, f"{len(arrays)} arrays"
        )

    def _upload(
        self,
        start: pb.Header,
        write: Callable[[pb.Header], Iterator[chunks.Chunk]],
        size: int,
        what: str,
    ) -> None:
        link, resuming = self._link, False

        def work(attempt: _Attempt) -> None:
            nonlocal resuming
            header = pb.Header(context=link.key)
            header.MergeFrom(start)
            resuming, resumed = True, resuming
            if not resumed or self._resume(header, attempt):
                self._send(attempt.watch(write(header)), size)

        self._waits.flush()  # Frees first, so that the old value and the new are not both held.
        with ProgressBar(f"Uploading to {link.address}", size) as bar:
            try:
                recorded("upload", lambda: self._retry(work, link.ask_for_context, bar.show))
            except ResourceExhaustedError as error:
                where = f"an upload of {what} to {link.name} ({link.address})"
                raise ResourceExhaustedError(f"{where}: {error}") from None
        for handle in range(start.handle, start.handle + (len(start.pack) or 1)):
            link.note_uploaded(handle)

    def _resume(self, header: pb.Header, attempt: _Attempt) -> bool:
        """Sets the header's offset. Returns whether the worker wants any more."""
        header.probe = True
        reply = self._send(iter([chunks.header_chunk(header)]))
        header.probe = False
        header.offset = attempt.moved = attempt.start = reply.received
        return not reply.complete

    def download(
        self, handles: Sequence[int], total: int, check: Callable[[], None]
    ) -> list[Array]:
        """The values of finished handles, `total` bytes in all. `check` may raise to give up."""
        arrays: list[Array] = []
        unfinished: list[chunks.Assembly] = []

        def work(attempt: _Attempt) -> None:
            offset = sum(each.received for each in unfinished)
            attempt.moved = attempt.start = sum(array.nbytes for array in arrays) + offset
            request = pb.DownloadRequest(handles=handles[len(arrays) :], offset=offset)
            with self._downloading(request, total, attempt) as stream:
                for _ in request.handles:
                    value = self._read_value(stream)
                    if not unfinished:
                        unfinished.append(chunks.Assembly(value))
                    unfinished[0].fill(stream, unfinished[0].received)
                    data = unfinished.pop().data
                    arrays.append(codec.decode(data, dtypes.from_code(value.dtype), value.shape))

        self._download(work, handles, total, check)
        return arrays

    def download_pack(
        self, handles: Sequence[int], members: Sequence[packs.Member], check: Callable[[], None]
    ) -> list[Array]:
        """Does `download` as one value, for handles whose dtypes and shapes are known."""
        pack = packs.Pack(members)

        def work(attempt: _Attempt) -> None:
            offset = attempt.moved = attempt.start = pack.received
            request = pb.DownloadRequest(handles=handles, offset=offset, packed=True)
            with self._downloading(request, pack.value.bulk_size, attempt) as stream:
                pack.check(self._read_value(stream))
                pack.fill(stream, offset)

        self._download(work, handles, pack.value.bulk_size, check)
        return pack.unpack()

    def _download(
        self,
        work: Callable[[_Attempt], None],
        handles: Sequence[int],
        total: int,
        check: Callable[[], None],
    ) -> None:
        def prepare() -> None:
            check()
            recovery = self._link.recovery
            if recovery is not None and any(map(recovery.took, handles)):
                raise self._waits.failures.see(recovery.error)

        with ProgressBar(f"Downloading from {self._link.address}", total) as bar:
            recorded("download", lambda: self._retry(work, prepare, bar.show))

    @contextmanager
    def _downloading(
        self, request: pb.DownloadRequest, size: int, attempt: _Attempt
    ) -> Iterator[Iterator[chunks.Chunk]]:
        request.context.CopyFrom(self._link.key)
        with self._receiving(self._stub.download(request, self._is_nearby(), size)) as stream:
            yield attempt.watch(stream)
            chunks.read_end(stream)

    def _read_value(self, stream: Iterator[chunks.Chunk]) -> pb.Value:
        value = chunks.read_header(stream).value
        self._raise(value.error)
        return value

    def relay(
        self,
        new_ticket: Callable[[], pb.Ticket],
        target: "Bulk",
        handle: int,
        started: Callable[[], None],
    ) -> None:
        """Passes an exported value on to another worker, a chunk at a time."""

        def work(attempt: _Attempt) -> None:
            broke: list[grpc.RpcError] = []
            header = pb.Header(context=target._link.key, handle=handle, relayed=True)

            def rest(stream: Iterator[chunks.Chunk]) -> Iterator[chunks.Chunk]:
                yield chunks.header_chunk(header)
                try:
                    yield from chunks.in_memory(stream)
                except grpc.RpcError as error:
                    broke.append(error)

            if not target._resume(header, attempt):
                return
            ticket = new_ticket()
            ticket.offset = header.offset
            try:
                with self._receiving(self._stub.pull(ticket)) as stream:
                    header.value.CopyFrom(chunks.read_header(stream).value)
                    started()
                    try:
                        target._send(rest(stream), header.value.bulk_size)
                    except Error:
                        if broke:
                            raise broke[0] from None
                        raise
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise _ContextGone from None
                raise

        self._retry(work, new_ticket, other=target._link)

    def fail(self, handle: int, error: pb.Error) -> None:
        """Gives an imported handle an error in place of its value."""
        header = pb.Header(context=self._link.key, handle=handle, relayed=True)
        header.value.error.CopyFrom(error)
        self._retry(
            lambda _: self._send(iter([chunks.header_chunk(header)])),
            lambda: self._link.check_handle(handle),
        )

    def _send(self, stream: Iterator[chunks.Chunk], size: int = 0) -> pb.UploadReply:
        def counted() -> Iterator[chunks.Chunk]:
            for chunk in stream:
                moved = len(chunk)
                self._link.traffic.bytes_sent += moved
                yield chunk

        with self._running(self._stub.upload(counted(), self._is_nearby(), size)) as call:
            reply: pb.UploadReply = call.result()
        self._raise(reply.error)
        return reply

    @staticmethod
    def _raise(error: pb.Error) -> None:
        if error.kind == pb.Error.KIND_WORKER_LOST and not error.origin:
            raise _ContextGone
        if error.code:
            raise decode_error(error)

    @contextmanager
    def _running(self, call: Any) -> Iterator[Any]:
        """Lets `interrupt` end the call, and ends it with the block."""
        self._calls.add(call)
        try:
            yield call
        finally:
            call.cancel()
            self._calls.discard(call)

    @contextmanager
    def _receiving(self, call: Any) -> Iterator[Iterator[chunks.Chunk]]:
        def counted() -> Iterator[chunks.Chunk]:
            for chunk in call:
                moved = len(chunk)
                self._link.traffic.bytes_received += moved
                yield chunk

        with self._running(call):
            yield counted()

    def _retry(
        self,
        work: Callable[[_Attempt], object],
        prepare: Callable[[], object],
        show: Callable[[int], None] = lambda _: None,
        other: Link | None = None,
    ) -> None:
        """Attempts `work` until it succeeds, or has failed too often with no byte gained.

        `prepare` is called before each attempt and all the while, and may raise to give up.
        `other` is the second link of a relay.
        """
        links = {self._link, other or self._link}
        timer = self._waits.timer(background=other is not None)
        furthest = failures = excused = 0

        def poll(moved: int) -> None:
            prepare()
            timer.check(links)
            show(moved)

        while failures < _ATTEMPTS:
            poll(furthest)
            for _ in range(failures - 1):
                time.sleep(POLL_SECONDS)
                poll(furthest)
            wait_on_links(links, lambda: not any(x.is_down for x in links), partial(poll, furthest))
            attempt, mark = _Attempt(work), fork_mark()
            try:
                attempt.run(poll)
                return
            except (grpc.FutureCancelledError, _ContextGone):
                reason = "the link broke"
            except grpc.RpcError as error:
                error.__traceback__ = None  # It is the call too: a cycle that would keep tensors.
                reason = failure_reason(error)
                if reason == TOO_LARGE:
                    if failures >= _TRIES_PAST_A_PROXY:
                        raise ResourceExhaustedError(reason) from None
                elif error.code() not in LINK_FAULTS:
                    self._link.check()
                    raise error_class(error.code().value[0])(
                        f"worker {self._link.name} at {self._link.address}: {reason}"
                    ) from None
            except ValueError:  # gRPC's error for a closed channel.
                for link in links:
                    link.check()
                raise
            if attempt.start is not None and attempt.start > furthest:
                furthest, failures = attempt.start, 0
            if fork_mark() != mark:
                excused = _ATTEMPTS_A_FORK_ENDS
            if excused:
                excused -= 1
            else:
                failures += 1
        raise unreachable(self._link, f"a transfer failed {_ATTEMPTS} times ({reason})")
