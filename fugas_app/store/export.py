"""A model as it is exported: whole, with its frozen weights, and with a signed list of its files.

`transformers` and timm want a model in their own layout, so those files cannot have the hash that
the receipt gives. Their bits also depend on the libraries that write them, and are known only then.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from clients.common.errors import InputError, quoted
from fugas_app.store.files import read_stored, sha256_of, to_json, write_whole
from fugas_app.store.signing import SignatureError, opened, signed, signing_key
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
    document = {
        "kind": EXPORT,
        "export-sha256": sha256_of(export),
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
    return read_stored(listing, lambda p: dict(json.loads(p.read_bytes())["card"]), "Export again.")


def listed_model(listing: Path, key: Ed25519PublicKey) -> set[str]:
    """Check a folder against its signed list, and return the hashes of the model it came from."""
    try:
        document = opened(listing.read_bytes(), key)
    except SignatureError as error:
        raise InputError(f"{listing} {error}.") from None
    if document["kind"] != EXPORT:
        raise InputError(f"{listing} is not the list of an export.")
    if differing := _hashes_in(listing.parent).items() ^ document["files"].items():
        name = min(name for name, _ in differing)
        raise InputError(f"{quoted(name)} was changed, added or removed since the export.")
    return {document["export-sha256"], *filter(None, [document["card"].get("stored-sha256")])}
