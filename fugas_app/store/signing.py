"""A run's Ed25519 key pair, and the JSON documents that it signs.

A document's second line is its signature, of all its other bytes. So no change to the file goes
unnoticed, and OpenSSL alone can check it.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from clients.common.text import read_bytes
from fugas_app.store.files import locked, read_stored, to_json, write_whole

PRIVATE_KEY, PUBLIC_KEY, KEY_LOCK = "signing.key", "signing.pub", ".signing.lock"
MOST_SIGNED_BYTES = 64 << 20
_SIGNED = re.compile(rb'\{\n "signature": "([0-9a-f]{128})",\n(.*)', re.DOTALL)

Document = dict[str, Any]


class SignatureError(ValueError):
    """A document is not one that this key signed. The message completes "The file ..."."""


def _as_pem(key: Ed25519PublicKey) -> bytes:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form)


def fingerprint(key: Ed25519PublicKey) -> str:
    """Name a key by the SHA-256 of its file signing.pub."""
    return hashlib.sha256(_as_pem(key)).hexdigest()


def read_public_key(file: Path) -> Ed25519PublicKey:
    """Read a file such as signing.pub."""

    def parse(path: Path) -> Ed25519PublicKey:
        content = read_bytes(path, 1 << 20)
        if b"BEGIN PUBLIC KEY" not in content:
            raise ValueError("it holds no public key")
        if not isinstance(key := serialization.load_pem_public_key(content), Ed25519PublicKey):
            raise ValueError("it is not an Ed25519 key")
        return key

    return read_stored(file, parse, f"The key is the file {PUBLIC_KEY} of the run's folder.")


def create_keys(out: Path) -> None:
    """Give a run its key pair, unless it has or had one."""
    if (out / PUBLIC_KEY).exists():
        return
    with locked(out, KEY_LOCK, patience=10):
        if not ((out / PRIVATE_KEY).exists() or (out / PUBLIC_KEY).exists()):
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
            secret = Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption())
            write_whole(out / PRIVATE_KEY, secret)
        write_whole(out / PUBLIC_KEY, _as_pem(_read_private_key(out).public_key()), shared=True)


def _read_private_key(out: Path) -> Ed25519PrivateKey:
    def parse(path: Path) -> Ed25519PrivateKey:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("it is not an Ed25519 key")
        return key

    advice = (
        f"Restore it from a backup. Or move {PRIVATE_KEY} and {PUBLIC_KEY} out of the folder, and "
        "a new pair is made. Keep the old public key, for what was signed before."
    )
    return read_stored(out / PRIVATE_KEY, parse, advice)


def signing_key(out: Path) -> Ed25519PrivateKey:
    """Return a run's private key. A run of an earlier release gets its pair on first use."""
    create_keys(out)
    key = _read_private_key(out)

    def compare(path: Path) -> None:
        if path.read_bytes() != _as_pem(key.public_key()):
            raise ValueError(f"it does not belong to {PRIVATE_KEY}")

    read_stored(out / PUBLIC_KEY, compare, "Delete it, and it is written anew.")
    return key


def signed(document: Document, key: Ed25519PrivateKey) -> bytes:
    """Return the content of a signed file. The document's `kind` must say what it is."""
    named = document | {"key-sha256": fingerprint(key.public_key())}
    message = to_json(named, indent=1).encode(errors="replace")
    return b'{\n "signature": "%s",\n%s' % (key.sign(message).hex().encode(), message[2:])


def opened(content: bytes, key: Ed25519PublicKey) -> Document:
    """Return the document in a signed file, or raise a `SignatureError`."""
    if not (parts := _SIGNED.fullmatch(content)):
        raise SignatureError(
            "has no signature in its second line. It is not a signed file, or has been changed, "
            "if only in its spaces or line ends"
        )
    message = b"{\n" + parts[2]
    try:
        key.verify(bytes.fromhex(parts[1].decode()), message)
    except InvalidSignature:
        if fingerprint(key).encode() in message:
            raise SignatureError("has been changed since it was signed") from None
        raise SignatureError("was not signed with this key, or has been changed") from None
    return dict(json.loads(message))
