"""`teletensor certs`."""

import datetime
import ipaddress
import os
import re
import shlex
from pathlib import Path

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
_ALWAYS = ["localhost", "127.0.0.1", "::1"]  # So that a tunnel, or a check on the machine, works.
_Pair = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def make_certificates(folder: Path, hosts: list[str], clients: list[str], days: int) -> None:
    hosts = " ".join(hosts).replace(",", " ").split()
    names = list(dict.fromkeys(map(_host_name, [*hosts, *_ALWAYS])))
    for client in clients:
        if client in ("ca", "server") or not re.fullmatch(r"\w[\w.@-]{0,62}", client, re.ASCII):
            raise InvalidArgumentError(f"--client: {client!r} cannot be the name of a certificate")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fresh = not (folder / "ca.pem").exists()
        if fresh:
            authority = _save(folder, "ca", _issue("Teletensor CA", None, _AUTHORITY_DAYS))
        else:
            authority = _load_authority(folder)
        if hosts or fresh or not clients:
            # A worker is a client too, when it pulls from a peer.
            _save(folder, "server", _issue("worker", authority, days, names))
        for client in clients or ["client"] * fresh:
            _save(folder, client, _issue(client, authority, days))
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename}: {error.strerror}") from None
    cert, key = (shlex.quote(str(folder / name)) for name in ("server.pem", "server.key"))
    print(f"\nWorkers:  teletensor serve --tls-cert {cert} --tls-key {key}")
    print(f"Clients:  tt.connect(..., tls=tt.TLS(ca={str(folder / 'ca.pem')!r}))")
    print("Keep ca.key to yourself: it can make more certificates.")


def _host_name(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        wildcard = "*." * text.startswith("*.")
        host = parse_address(text.removeprefix(wildcard)).host
    return x509.DNSName(wildcard + host.lower()) if wildcard or host == text else _host_name(host)


def _issue(
    name: str, authority: _Pair | None, days: int, hosts: list[x509.GeneralName] | None = None
) -> _Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    now, is_authority = datetime.datetime.now(datetime.UTC), authority is None
    usage = x509.KeyUsage(
        True, False, False, False, False, is_authority, is_authority, False, False
    )
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Clocks differ.
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    if not is_authority:
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * bool(
            hosts
        )
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), False)
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), False)
    return builder.sign(signer, hashes.SHA256()), key


def _load_authority(folder: Path) -> _Pair:
    try:
        certificate = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
        if (
            isinstance(key, ec.EllipticCurvePrivateKey)
            and key.public_key() == certificate.public_key()
        ):
            return certificate, key
    except (ValueError, TypeError):
        pass
    raise InvalidArgumentError(f"{folder} has an authority that this command did not make")


def _save(folder: Path, name: str, pair: _Pair) -> _Pair:
    pem = serialization.Encoding.PEM
    key = pair[1].private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    for suffix, data, mode in (("key", key, 0o600), ("pem", pair[0].public_bytes(pem), 0o644)):
        path = folder / f"{name}.{suffix}"
        path.unlink(missing_ok=True)  # A file that is there would keep its mode.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        print(f"wrote {path}")
    return pair
