"""The token and certificates that a caller shows to a worker, and the authority that it trusts."""

import os
import ssl
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor._wire.text_files import PathLike, read_text

TOKEN_VARIABLE = "TELETENSOR_TOKEN"


@dataclass(frozen=True)
class TLS:
    """How to secure the connections to workers. Each field is the path of a PEM file.

    Args:
        ca: The authority that signed the workers' certificates. `None` trusts the public ones.
        cert: This client's certificate, for workers that have `--tls-client-ca`.
        key: That certificate's private key.
    """

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None

    def __post_init__(self) -> None:
        for name, path in vars(self).items():
            if not isinstance(path, str | os.PathLike | None) or "-----BEGIN" in str(path):
                raise InvalidTypeError(f"TLS: {name} must be the path of a PEM file")
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS: a certificate and its key go together")


@dataclass(frozen=True)
class Certificates:
    """The contents of a `TLS`'s files."""

    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, tls: TLS) -> Self:
        """Reads and checks the files.

        gRPC would take a wrong file, and then fail each connection with no reason.
        """
        ca = _read_pem(tls.ca, "the CA certificate", "CERTIFICATE")
        cert = _read_pem(tls.cert, "the certificate", "CERTIFICATE")
        key = _read_pem(tls.key, "the key", "PRIVATE KEY")
        checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if ca is not None:
                checker.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
        except ssl.SSLError:
            raise InvalidArgumentError(f"the CA certificate {tls.ca} is damaged") from None
        try:
            if tls.cert is not None and tls.key is not None:
                checker.load_cert_chain(
                    Path(tls.cert).expanduser(), Path(tls.key).expanduser(), password=""
                )
        except ssl.SSLError as error:
            mismatch = "MISMATCH" in str(error)
            problem = "do not belong together" if mismatch else "are damaged or have a passphrase"
            raise InvalidArgumentError(
                f"the certificate {tls.cert} and the key {tls.key} {problem}"
            ) from None
        return cls(ca, cert, key)


def _read_pem(path: PathLike | None, what: str, label: str) -> bytes | None:
    """Reads a file that must have a PEM block with `label`. `what` names it in errors."""
    if path is None:
        return None
    text = read_text(path, what)
    if f"{label}-----" not in text:
        raise InvalidArgumentError(f"{what} {path} has no {label} in PEM format")
    return text.encode()


@dataclass(frozen=True)
class Credentials:
    """What a connection to a worker needs: a token, certificates, both or neither."""

    token: str | None = field(default=None, repr=False)  # As `wire_token` gives it.
    tls: Certificates | None = None

    @classmethod
    def find(cls, token: str | None = None, tls: TLS | None = None) -> Self:
        """Makes credentials from the arguments, or else from the environment's variables."""
        if not isinstance(token, str | None):
            raise InvalidTypeError(f"token must be a str, not {type(token).__name__}")
        if not isinstance(tls, TLS | None):
            raise InvalidTypeError(f"tls must be a tt.TLS, not {type(tls).__name__}")
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE, "")
        if tls is None and _tls_variable("CA"):
            tls = TLS(_tls_variable("CA"), _tls_variable("CERT"), _tls_variable("KEY"))
        return cls(wire_token(token) or None, None if tls is None else Certificates.read(tls))


def _tls_variable(name: str) -> str | None:
    return os.environ.get(f"TELETENSOR_TLS_{name}", "").strip() or None


def wire_token(token: str) -> str:
    """Returns `token` in the ASCII that a header takes, less what a file or a paste adds to it."""
    return quote(token.lstrip("\ufeff").strip(), string.punctuation + " ", errors="surrogateescape")
