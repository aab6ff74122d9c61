"""A throwaway certificate authority and node keys, for a federation on one machine."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from fugas_app.store.files import write_whole

_VALID = timedelta(days=3650)


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    write_whole(path, key.private_bytes(Encoding.PEM, form, NoEncryption()))


def write_node_key(path: Path) -> None:
    """Write a new private key to `path`, and its public key beside it, as Flower reads them."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    write_whole(path.with_name(f"{path.name}.pub"), public, shared=True)
    _write_secret(path, key, PrivateFormat.OpenSSH)


def write_certificates(folder: Path, addresses: Sequence[str]) -> None:
    """Write server.key, server.pem and, last, ca.crt. The authority's own key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string("CN=FUGAS sandbox authority")
    start = datetime.now(UTC) - timedelta(hours=1)

    def issue(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), serial, start, start + _VALID
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    hosts = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address(a)) for a in addresses]
    )
    signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    _write_secret(folder / "server.key", server, PrivateFormat.PKCS8)
    write_whole(
        folder / "server.pem", issue(x509.Name.from_rfc4514_string("CN=SuperLink"), server, hosts)
    )
    root = issue(issuer, authority, x509.BasicConstraints(True, 0), signs)
    write_whole(folder / "ca.crt", root, shared=True)
