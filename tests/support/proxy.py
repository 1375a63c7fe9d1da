"""A TCP proxy on loopback that can delay, hold and cut connections."""

import contextlib
import socket
import threading
import time
from queue import SimpleQueue


class Proxy:
    def __init__(self, target, round_trip=0.0, *, same_port=False):
        """With `same_port` it differs from its target only by its host, so nothing shows it up."""
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._delay = round_trip / 2
        self._listener = socket.create_server(
            ("127.0.0.2", int(port)) if same_port else ("127.0.0.1", 0)
        )
        self.address = "{}:{}".format(*self._listener.getsockname())
        self.refusing = False
        self.requests_flow, self.replies_flow = threading.Event(), threading.Event()
        self.requests_flow.set()
        self.replies_flow.set()
        self.connections = 0
        self.bytes_up = self.bytes_down = 0
        self.cut_after = None  # Cut once, when this many more bytes have passed.
        self.cut_every = None  # Gives the next `cut_after`.
        self.cuts = 0
        self._lock = threading.Lock()
        self._sockets = []
        _spawn(self._accept)

    def cut(self):
        self.cuts += 1
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            _shut(each)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _shut(self._listener)
        self.requests_flow.set()
        self.replies_flow.set()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(self._target)
                except OSError:
                    _shut(client)
                    continue
                self.connections += 1
                for each in (client, server):  # Before a cut can close them, and so end this loop.
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                for source, sink, up in ((client, server, True), (server, client, False)):
                    queue = SimpleQueue()
                    _spawn(self._read, source, queue)
                    _spawn(self._write, queue, source, sink, up)

    def _read(self, source, queue):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                queue.put((time.monotonic() + self._delay, data))
        queue.put(None)

    def _write(self, queue, source, sink, up):
        with contextlib.suppress(OSError):
            for due, data in iter(queue.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                if up:
                    self.requests_flow.wait()
                    self.bytes_up += len(data)
                else:
                    self.replies_flow.wait()
                    self.bytes_down += len(data)
                with self._lock:
                    left = self.cut_after or (self.cut_every and self.cut_every())
                    if left is not None:
                        self.cut_after = left - len(data) if left > len(data) else None
                if left is not None and left <= len(data):
                    sink.sendall(data[:left])
                    self.cut()
                    break
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
