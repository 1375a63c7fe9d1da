"""Keeps a gRPC stream under a link, and replaces it when it ends."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from teletensor._remote.link import Link
from teletensor._wire.grpc_stub import Stub, failure_reason

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5


class Stream:
    def __init__(self, link: Link, stub: Stub, on_break: Callable[[], None]) -> None:
        self._link = link
        self._stub = stub
        self._on_break = on_break
        self._call: Any = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="teletensor-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._call is not None:
            self._call.cancel()
        self._stub.close()
        self._thread.join(timeout=1)

    def _run(self) -> None:
        link, pause = self._link, _FIRST_PAUSE_SECONDS
        while link.ended is None:
            reason = "the stream ended"
            try:
                self._call = self._stub.link(link.new_stream())
                for message in self._call:
                    link.receive(message)
                    pause = _FIRST_PAUSE_SECONDS
            except grpc.RpcError as error:
                reason = failure_reason(error)
            except Exception as error:
                link.lose(f"the client could not read a reply: {error!r}")
            link.stream_ended(reason)
            self._on_break()
            self._stopped.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
