"""The HTTP server, which lets in whom gRPC would."""

import base64
import contextlib
import ipaddress
import logging
import socket
import socketserver
import ssl
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from teletensor._wire.addresses import Address, parse_address
from teletensor._wire.credentials import wire_token
from teletensor._wire.errors import Error, UnauthenticatedError, UnavailableError
from teletensor_server.frontends.http import metrics, page
from teletensor_server.policy.access import Access, Caller, bearer_token
from teletensor_server.state.worker import Worker

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 64
_TEXT = "text/plain; charset=utf-8"


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves the status page, `/metrics` and `/healthz`, on threads that it starts at once."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, worker: Worker, access: Access, address: Address, title: str) -> None:
        self.worker = worker
        self.access = access
        self.title = title
        self.registry = metrics.registry(worker, access)
        self._open: dict[Any, None] = {}
        try:
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            self.address_family, *_, target = found[0]
            super().__init__(target, _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from None
        threading.Thread(target=self.serve_forever, args=(60,), name="http", daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        if self.access.https is not None:  # Its own thread shakes hands, at its first read.
            request = self.access.https.wrap_socket(request, True, do_handshake_on_connect=False)
        self._open[request] = None
        # The oldest go, so that idle connections cannot keep a health check out.
        for oldest in list(self._open)[:-_MAX_CONNECTIONS]:
            self._open.pop(oldest, None)
            with contextlib.suppress(OSError):
                socket.socket.shutdown(oldest, socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._open.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A peer that hangs up is no news.
            _log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def version_string(self) -> str:
        return "Teletensor"

    def log_message(self, format: str, *args: Any) -> None:
        pass  # Scrapes and probes would drown the log.

    def do_GET(self) -> None:
        server, path = self.server, self.path.partition("?")[0]
        if path == "/healthz":
            if server.worker.stopping:
                return self._send(HTTPStatus.SERVICE_UNAVAILABLE, "stopping\n")
            return self._send(HTTPStatus.OK, "ok\n")
        try:
            caller = self._caller()
        except UnauthenticatedError:
            return self._send(
                HTTPStatus.UNAUTHORIZED,
                "This worker needs a token: as the password, or a bearer.\n",
            )
        except PermissionError as error:
            return self._send(HTTPStatus.FORBIDDEN, f"{error}\n")
        if path == "/metrics":
            self._send(
                HTTPStatus.OK, generate_latest(server.registry).decode(), CONTENT_TYPE_LATEST
            )
        elif path == "/":
            html = page.render(server.worker, caller, server.title)
            self._send(HTTPStatus.OK, html, "text/html; charset=utf-8")
        else:
            self._send(HTTPStatus.NOT_FOUND, "There are /, /metrics and /healthz.\n")

    do_HEAD = do_GET

    def _caller(self) -> Caller:
        """Identifies the caller by certificate or token, and raises if they may not come in."""
        access, name = self.server.access, None
        if access.https is not None and access.https.verify_mode != ssl.CERT_NONE:
            certificate = self.connection.getpeercert()
            if not certificate:
                raise PermissionError("This worker needs a client certificate.")
            name = dict(each[0] for each in certificate["subject"]).get("commonName")
        elif access.tokens is None and not self.server.worker.settings.insecure:
            self._check_host()
        return access.identify(_token(self.headers.get("Authorization", "")), name)

    def _check_host(self) -> None:
        """Refuses a request for any host but localhost or an IP address.

        A web site could point its own name at loopback, and so read a page that has no token.
        """
        with contextlib.suppress(Error, ValueError):
            host = parse_address(self.headers.get("Host", "localhost")).host
            if host.lower() == "localhost" or ipaddress.ip_address(host):
                return
        raise PermissionError("With no token, this worker answers only to localhost or an IP.")

    def _send(self, status: HTTPStatus, text: str, kind: str = _TEXT) -> None:
        body = text.encode()
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="Teletensor", charset="UTF-8"')
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", page.POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _token(header: str) -> str | None:
    """Takes the token from an Authorization header. A browser can only send it as a password."""
    scheme, _, rest = header.strip().partition(" ")
    if scheme.lower() != "basic":
        return bearer_token(header)
    try:
        name, _, password = base64.b64decode(rest).decode().partition(":")
    except ValueError:
        return None
    return wire_token(password or name)
