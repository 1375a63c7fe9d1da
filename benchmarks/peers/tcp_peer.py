"""Raw TCP and NumPy: the limit for a design that sends one request per op.

It knows only float32 vectors, and has no errors, authentication or flow control to pay for. Given
a folder from `teletensor certs`, it has TLS.
"""

import itertools
import socket
import ssl
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from teletensor._cli.bench.cases import Contestant, compete
from teletensor._wire.codec import Array

# An op, the handle that it makes or reads, two arguments, and a handle to free (0 for none).
_REQUEST = struct.Struct("<5q")
_PUT, _ADD, _GET, _LAST, _PUSH, _PULL, _FREE = range(7)


class _Link:
    def __init__(self, connection: socket.socket, certs: str, *, is_server: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if certs and is_server:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(f"{certs}/server.pem", f"{certs}/server.key")
            connection = context.wrap_socket(connection, server_side=True)
        elif certs:
            context = ssl.create_default_context(cafile=f"{certs}/ca.pem")
            connection = context.wrap_socket(connection, server_hostname="localhost")
        self._socket, self._flags = connection, 0 if certs else socket.MSG_WAITALL
        self.close = connection.close
        self.dropped: list[int] = []

    def request(self, op: int, handle: int, first: int = 0, second: int = 0) -> None:
        # Frees ride on other requests, or each op of a chain would cost two.
        dropped = self.dropped.pop() if self.dropped else 0
        self._socket.sendall(_REQUEST.pack(op, handle, first, second, dropped))
        while len(self.dropped) > 1:
            self._socket.sendall(_REQUEST.pack(_FREE, 0, 0, 0, self.dropped.pop()))

    def requests(self) -> Iterator[tuple[int, ...]]:
        while request := self._socket.recv(_REQUEST.size, self._flags):
            yield _REQUEST.unpack(request)

    def send(self, array: Array) -> None:
        self._socket.sendall(array.data.cast("B"))

    def receive(self, size: int) -> Array:
        array = np.empty(size, np.float32)
        rest = array.data.cast("B")
        while rest:
            if not (count := self._socket.recv_into(rest, len(rest), self._flags)):
                raise ConnectionError("the other end closed the connection")
            rest = rest[count:]
        return array


class _Vector:
    _handles = itertools.count(1)

    def __init__(self, link: _Link, size: int) -> None:
        self.link, self.size, self.handle = link, size, next(self._handles)

    def __del__(self) -> None:
        self.link.dropped.append(self.handle)


def _add(x: _Vector, y: _Vector) -> _Vector:
    result = _Vector(x.link, x.size)
    x.link.request(_ADD, result.handle, x.handle, y.handle)
    return result


class RawTcp(Contestant):
    def __init__(self, links: list[_Link], name: str) -> None:
        self.name = name
        self.add = _add
        self._links = links

    def put(self, array: Array, worker: int) -> _Vector:
        x = _Vector(self._links[worker], array.size)
        x.link.request(_PUT, x.handle, x.size)
        x.link.send(array)
        return x

    def get(self, x: _Vector) -> Array:
        x.link.request(_GET, x.handle)
        return x.link.receive(x.size)

    def move(self, x: _Vector, worker: int) -> _Vector:
        moved = _Vector(self._links[worker], x.size)
        x.link.request(_PUSH, x.handle)
        moved.link.request(_PULL, moved.handle, moved.size)
        return moved

    def last(self, x: _Vector, worker: int) -> float:
        x.link.request(_LAST, x.handle)
        return float(x.link.receive(1)[0])


def _serve(client: _Link, other_worker: _Link) -> None:
    """It ends when the client does, which closes the connection."""
    vectors: dict[int, Array] = {}
    for op, handle, first, second, dropped in client.requests():
        vectors.pop(dropped, None)
        if op == _ADD:
            vectors[handle] = vectors[first] + vectors[second]
        elif op == _GET:
            client.send(vectors[handle])
        elif op == _LAST:
            client.send(vectors[handle][-1:])
        elif op == _PUT:
            vectors[handle] = client.receive(first)
        elif op == _PUSH:
            other_worker.send(vectors[handle])
        elif op == _PULL:
            vectors[handle] = other_worker.receive(first)


def _connected_pair() -> tuple[socket.socket, socket.socket]:
    """Like `socket.socketpair`, which would give Unix sockets."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@contextmanager
def _start(certs: str = "") -> Iterator[Contestant]:
    with ExitStack() as stack:
        links = []
        for number, between_workers in enumerate(_connected_pair()):
            ours, theirs = _connected_pair()
            with theirs, between_workers:
                fds = theirs.fileno(), between_workers.fileno()
                command = [sys.executable, "-P", __file__, certs, *map(str, (number, *fds))]
                stack.enter_context(subprocess.Popen(command, pass_fds=fds))
            links.append(_Link(ours, certs, is_server=False))
            stack.callback(links[-1].close)
        yield RawTcp(links, "raw TLS" if certs else "raw TCP")


def _worker(certs: str, number: str, *fds: str) -> None:
    client, other = (socket.socket(fileno=int(fd)) for fd in fds)
    _serve(_Link(client, certs, is_server=True), _Link(other, certs, is_server=number == "0"))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        _worker(*sys.argv[1:])
    else:
        compete(lambda: _start(*sys.argv[1:]))
