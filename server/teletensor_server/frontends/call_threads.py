"""The threads that serve gRPC calls."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

_Job = Callable[[], None]


class CallThreads(ThreadPoolExecutor):
    """Gives each call a thread at once, and ends a thread that has been idle for `idle_seconds`.

    Links and early pulls hold a thread each, so there is no limit. The base class is only the type
    that gRPC asks for: its own threads would never end, and would keep their memory.
    """

    def __init__(self, name: str, idle_seconds: float = 2.0) -> None:
        super().__init__()
        self._name = name
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        # The inbox of each idle thread. The newest is used first, so that spare threads end.
        self._idle: list[SimpleQueue[_Job]] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls `function` on an idle thread, or else on a new one."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name=self._name, daemon=True).start()
        future: Future[Any] = Future()
        inbox.put(partial(_run, future, partial(function, *args, **kwargs)))
        return future

    def _serve(self, inbox: SimpleQueue[_Job]) -> None:
        while True:
            try:
                job = inbox.get(timeout=self._idle_seconds)
            except Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
                continue  # `submit` has just chosen this thread.
            job()
            del job  # An idle thread must not keep a call's tensors.
            with self._lock:
                self._idle.append(inbox)


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    """Gives `future` the result or the error of `call`, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback has this frame, which would make a cycle.
