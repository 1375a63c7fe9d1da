"""`teletensor certs`: makes a certificate authority, and certificates for workers and clients."""

import datetime
import ipaddress
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from teletensor._wire.addresses import parse_address
from teletensor._wire.errors import InvalidArgumentError, MissingExtraError

try:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
except ImportError:
    raise MissingExtraError(
        "teletensor certs needs the [server] extra, or `pip install cryptography`"
    ) from None

_AUTHORITY_DAYS = 3650
# Every worker's certificate has these, so that a tunnel, or a check on the machine, works.
_LOCAL_HOSTS = ["localhost", "127.0.0.1", "::1"]


class _Identity(NamedTuple):
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def make_certificates(folder: Path, hosts: list[str], clients: list[str], days: int) -> None:
    """Writes certificates and keys into `folder`, and prints how to use them.

    An authority that is already there is kept. With one, asking only for clients leaves the
    workers' certificate as it is.
    """
    hosts = " ".join(hosts).replace(",", " ").split()
    names = list(dict.fromkeys(map(_host_name, [*hosts, *_LOCAL_HOSTS])))
    for client in clients:
        if client in ("ca", "server") or not re.fullmatch(r"\w[\w.@-]{0,62}", client, re.ASCII):
            raise InvalidArgumentError(f"--client: {client!r} cannot be the name of a certificate")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fresh = not (folder / "ca.pem").exists()
        if fresh:
            authority = _issue("Teletensor CA", None, _AUTHORITY_DAYS)
            _save(folder, "ca", authority)
        else:
            authority = _load_authority(folder)
        if hosts or fresh or not clients:
            _save(folder, "server", _issue("worker", authority, days, names))
        if fresh and not clients:
            clients = ["client"]
        for client in clients:
            _save(folder, client, _issue(client, authority, days))
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename}: {error.strerror}") from None
    cert, key = (shlex.quote(str(folder / name)) for name in ("server.pem", "server.key"))
    print(f"\nWorkers:  teletensor serve --tls-cert {cert} --tls-key {key}")
    print(f"Clients:  tt.connect(..., tls=tt.TLS(ca={str(folder / 'ca.pem')!r}))")
    print("Keep ca.key to yourself: it can make more certificates.")


def _host_name(text: str) -> x509.GeneralName:
    """Reads an IP address or a host name, which may have a port or start with `*.`."""
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        host = parse_address(text.removeprefix("*.")).host
    if text.startswith("*."):
        return x509.DNSName(f"*.{host.lower()}")
    if host == text:
        return x509.DNSName(host.lower())
    return _host_name(host)  # Without its port or brackets, it may be an IP address.


def _issue(
    name: str, authority: _Identity | None, days: int, hosts: list[x509.GeneralName] | None = None
) -> _Identity:
    """Makes a key and a certificate that `authority` signs. With none, it makes an authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority.certificate.subject, authority.key) if authority else (subject, key)
    now = datetime.datetime.now(datetime.UTC)
    is_authority = authority is None
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Clocks differ.
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if not is_authority:
        # A worker is a client too, when it pulls from a peer.
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if hosts:
            purposes.append(ExtendedKeyUsageOID.SERVER_AUTH)
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    return _Identity(builder.sign(signer, hashes.SHA256()), key)


def _load_authority(folder: Path) -> _Identity:
    try:
        certificate = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
        if (
            isinstance(key, ec.EllipticCurvePrivateKey)
            and key.public_key() == certificate.public_key()
        ):
            return _Identity(certificate, key)
    except (ValueError, TypeError):
        pass
    raise InvalidArgumentError(f"{folder} has an authority that this command did not make")


def _save(folder: Path, name: str, identity: _Identity) -> None:
    """Writes NAME.pem, and NAME.key, which only its owner can read."""
    pem = serialization.Encoding.PEM
    key = identity.key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    certificate = identity.certificate.public_bytes(pem)
    for suffix, data, mode in (("key", key, 0o600), ("pem", certificate, 0o644)):
        path = folder / f"{name}.{suffix}"
        path.unlink(missing_ok=True)  # A file that is there would keep its mode.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        print(f"wrote {path}")
