"""A model as it is exported: whole, with a signed statement of the requests that it honours.

`transformers` and timm want a model in their own layout, so those files cannot have the hash that
the receipt gives. Their bits also depend on the libraries that write them, and are known only then.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from clients.common.errors import InputError, quoted
from clients.common.text import read_bytes
from fugas_app.store.files import read_stored, sha256_of, to_json, write_whole
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.ledger import inbox_name_of
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.signing import MOST_SIGNED_BYTES, SignatureError, opened, signed, signing_key
from fugas_app.store.tensors import file_content, read_arrays, read_facts

EMPTY = hashlib.sha256().hexdigest()
"""The digest of no frozen weights, as in a model that only has tied ones."""


def whole_model(model: Path, frozen_file: Path) -> bytes:
    """Join a stored model with its frozen and tied weights, into the file that `export` writes."""
    arrays, facts = read_arrays(model)
    if "frozen" not in facts:
        return model.read_bytes()
    rest = read_arrays(frozen_file)[0] if facts["frozen"] != EMPTY else {}
    rest |= {name: arrays[owner] for name, owner in facts["tied"].items()}
    about = {k: v for k, v in facts.items() if k not in ("frozen", "frozen-from-file", "tied")}
    about |= {"layers": [*facts["layers"], *sorted(rest)], "stored-sha256": sha256_of(model)}
    return file_content(
        arrays | rest,
        about | {"trainable": [*facts["trainable"], *[False] * len(rest)]},
        plain=True,
    )


STATEMENT = "fugas statement"
"""The `kind` of the signed list of the requests that an export honours."""
_OPENING = b'{"__metadata__":{'
_ENTRY = re.compile(rb'"fugas\.statement":"([0-9a-f]*)", *')
_MOST_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""


def honoured(manifest: Manifest) -> list[LedgerRequest | InboxRequest]:
    """List the requests whose data is shown to be gone from the current model."""
    proven, in_the_model = manifest.proven(), manifest.staying() - manifest.left_out()
    still_open = {r.name for r in manifest.open_requests() if isinstance(r, InboxRequest)}
    # Until its site has looked, an id or a list may be a mistake, and the data still in use.
    doubted = still_open | {
        request.name
        for request in manifest.inbox
        if request.unread().keys() & in_the_model
        or (request.person and request.person.is_in_doubt(in_the_model))
    }
    made: list[LedgerRequest | InboxRequest] = [r for r in manifest.inbox if r.name not in doubted]
    made += [
        request for request in manifest.ledger if request.target and request.notice not in doubted
    ]
    return [request for request in made if request.removal and not request.removal - proven]


def request_token(key: Ed25519PrivateKey, request: LedgerRequest | InboxRequest) -> str:
    """Name a request so that only its certificate, or the private key, shows which it is."""
    name = inbox_name_of(request) or getattr(request, "number", "")
    return hashlib.sha256(key.sign(f"request {name}".encode())).hexdigest()[:32]


def with_statement(content: bytes, key: Ed25519PrivateKey, tokens: Iterable[str]) -> bytes:
    """Put a signed statement into a model file's metadata. All its other bytes stay as they are."""
    assert content.startswith(_OPENING, 8)
    claim = {"export-sha256": hashlib.sha256(content).hexdigest(), "requests": sorted(set(tokens))}
    entry = b'"fugas.statement":"%s",' % signed({"kind": STATEMENT, **claim}, key).hex().encode()
    entry += b" " * (-len(entry) % 8)  # The arrays stay aligned.
    length = int.from_bytes(content[:8], "little") + len(entry)
    return length.to_bytes(8, "little") + _OPENING + entry + content[8 + len(_OPENING) :]


def split_statement(file: Path) -> tuple[str, bytes | None]:
    """Return a model file's SHA-256 as it would be without its statement, and that statement."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(length) if length <= _MOST_HEADER_BYTES else b""
        entry = header.startswith(_OPENING) and _ENTRY.match(header, len(_OPENING))
        if not entry or len(entry[1]) % 2:
            return sha256_of(file), None
        start = (length - len(entry[0])).to_bytes(8, "little") + _OPENING + header[entry.end() :]
        digest = hashlib.file_digest(stream, lambda: hashlib.sha256(start))
    return digest.hexdigest(), bytes.fromhex(entry[1].decode())


def honoured_in(statement: bytes | None, digest: str, key: Ed25519PublicKey) -> list[str]:
    """Return the tokens in a statement, if this key signed it for the model with this hash."""
    with suppress(SignatureError):
        document = opened(statement or b"", key)
        if (document["kind"], document["export-sha256"]) == (STATEMENT, digest):
            return list(document["requests"])
    return []


EXPORT = "fugas export"
"""The `kind` of such a list."""
EXPORT_LIST = "fugas.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")


def _hashes_in(folder: Path) -> dict[str, str]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    named = {file.relative_to(folder).as_posix(): file for file in files}
    return {name: sha256_of(file) for name, file in named.items() if name != EXPORT_LIST}


def write_export_list(folder: Path, export: Path, run: Path | None) -> Path:
    """List the files of a folder that was made from the file `export`, signed by a `run`'s key."""
    digest, statement = split_statement(export)
    document = {
        "kind": EXPORT,
        "export-sha256": digest,
        "statement": (statement or b"").hex(),
        "files": _hashes_in(folder),
        "card": read_facts(export),
    }
    content = signed(document, signing_key(run)) if run else to_json(document, indent=1)
    write_whole(folder / EXPORT_LIST, content, shared=True)
    return folder / EXPORT_LIST


def find_export_list(model: Path) -> Path | None:
    """Return the list of an exported folder, given that folder or its file of weights."""
    listing = (model if model.is_dir() else model.parent) / EXPORT_LIST
    is_part = model.is_dir() or (model.is_file() and _WEIGHTS.fullmatch(model.name))
    return listing if is_part and listing.is_file() else None


def card_in(listing: Path) -> dict[str, Any]:
    """Read what the export says about its model, without checking the signature."""
    return read_stored(
        listing,
        lambda p: dict(json.loads(read_bytes(p, MOST_SIGNED_BYTES))["card"]),
        "Export again.",
    )


def listed_model(listing: Path, key: Ed25519PublicKey) -> tuple[set[str], list[str]]:
    """Check a folder against its signed list. Returns its model's hashes and honoured requests."""
    try:
        document = opened(read_bytes(listing, MOST_SIGNED_BYTES), key)
    except SignatureError as error:
        raise InputError(f"{listing} {error}.") from None
    if document["kind"] != EXPORT:
        raise InputError(f"{listing} is not the list of an export.")
    if differing := _hashes_in(listing.parent).items() ^ document["files"].items():
        name = min(name for name, _ in differing)
        raise InputError(f"{quoted(name)} was changed, added or removed since the export.")
    digest, statement = document["export-sha256"], bytes.fromhex(document.get("statement", ""))
    stored = filter(None, [document["card"].get("stored-sha256")])
    return {digest, *stored}, honoured_in(statement, digest, key)
