"""Decides who may call a worker, from tokens and TLS certificates."""

import base64
import hashlib
import hmac
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field

from teletensor._wire.credentials import TLS, Certificates, wire_token
from teletensor._wire.errors import InvalidArgumentError, UnauthenticatedError
from teletensor._wire.summary import printable
from teletensor._wire.text_files import read_text
from teletensor_server.policy.settings import Settings

DEFAULT_NAME = "default"
_COMMENT = re.compile(r"^\s*#.*|\s+#(\s.*)?$")
_QUOTED = re.compile(r"""(["'])([^"']*)\1""")

# The name for each token's digest. None: no token is needed.
Tokens = dict[str, str] | None


@dataclass(frozen=True)
class Caller:
    """Someone who has been let in, by the name of their token or certificate."""

    name: str
    is_admin: bool
    token: str | None = field(default=None, repr=False)  # Shown to peers, on pulls for this caller.

    def may_see(self, name: str) -> bool:
        """Returns whether this caller may see what belongs to the user `name`."""
        return self.is_admin or name == self.name


class Access:
    """Holds the worker's tokens and certificates, and identifies callers by them.

    `tls` is for gRPC, `data_tls` for the data port and `https` for the status page. `refusals`
    counts calls with a wrong token.
    """

    def __init__(self, settings: Settings) -> None:
        self.tokens = read_tokens(settings)
        self.tls: Certificates | None = None
        self.https: ssl.SSLContext | None = None
        self.data_tls: ssl.SSLContext | None = None
        self.certificate_digest = b""
        self.refusals = 0
        if settings.tls_cert:
            self.tls = Certificates.read(
                TLS(settings.tls_client_ca, settings.tls_cert, settings.tls_key)
            )
            # It asks for no certificate, as gRPC has checked that before it gives out a secret.
            self.data_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.data_tls.load_cert_chain(settings.tls_cert, settings.tls_key)
            self.data_tls.num_tickets = 0
            self.certificate_digest = _digest_of_first_certificate(self.tls.cert or b"")
            self.https = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.https.load_cert_chain(settings.tls_cert, settings.tls_key)
            if self.tls.ca is not None:
                self.https.load_verify_locations(cadata=self.tls.ca.decode("ascii", "ignore"))
                self.https.verify_mode = ssl.CERT_OPTIONAL  # A health check has none.
        self._admins = settings.admin

    def identify(self, token: str | None, certified_name: str | None = None) -> Caller:
        """Returns who is calling, or raises if they may not.

        `certified_name` is from a client certificate that has been verified.
        """
        if self.tokens is None:
            name = printable(certified_name or DEFAULT_NAME)
        elif not token:
            raise UnauthenticatedError(
                "it needs a token: pass token= to connect, or set TELETENSOR_TOKEN"
            )
        else:
            shown = _digest(token)
            names = [name for each, name in self.tokens.items() if hmac.compare_digest(each, shown)]
            if not names:
                self.refusals += 1
                raise UnauthenticatedError("it does not accept this token")
            name = names[0]
        return Caller(name, name in self._admins, token)


def _digest_of_first_certificate(pem: bytes) -> bytes:
    body = re.split(rb"-----(?:BEGIN|END)[A-Z0-9 ]* CERTIFICATE-----", pem)[1]
    return hashlib.sha256(base64.b64decode(body)).digest()


def bearer_token(header: str) -> str | None:
    """Returns the token in an Authorization header, if it has the Bearer scheme."""
    scheme, _, token = header.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def read_tokens(settings: Settings) -> Tokens:
    """Reads the tokens that `--token` and `--token-file` give."""
    if not settings.has_tokens:
        return None
    lines = [("the token", settings.token)] if settings.token else []
    if (file := settings.token_file) is not None:
        for number, line in enumerate(read_text(file, "the token file").split("\n"), 1):
            lines.append((f"{file}, line {number}", _COMMENT.sub("", line)))
    return _names_by_digest(lines)


def _names_by_digest(lines: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Parses tokens. Each of `lines` has where it came from, for errors, and its text."""
    tokens: dict[str, str] = {}
    for where, line in lines:
        line = line.replace("\ufeff", "").strip()
        if not line:
            continue
        name, colon, secret = map(_unquoted, _unquoted(line).partition(":"))
        if not colon:
            name, secret = DEFAULT_NAME, name
        if not (name and secret and name.isprintable()):
            raise InvalidArgumentError(f"{where}: write name:secret, or a secret alone")
        # A client may be given the whole line, as when one variable serves both sides.
        for form in (secret, line, f"{name}:{secret}"):
            if tokens.setdefault(_digest(wire_token(form)), name) != name:
                raise InvalidArgumentError(f"{where}: another name has the same secret")
    return tokens


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text.strip())
    return quoted[2] if quoted else text.strip()


def _digest(token: str) -> str:
    """Hashes a token to a fixed length, so that comparing does not tell a secret's length."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
