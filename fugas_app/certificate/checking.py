"""Check a signed file with nothing but a public key, and a model against a certificate."""

from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from clients.common.errors import InputError
from fugas_app.store.export import (
    EXPORT,
    EXPORT_LIST,
    find_export_list,
    honoured_in,
    listed_model,
    split_statement,
)
from fugas_app.store.files import DamageError, sha256_of
from fugas_app.store.signing import (
    MOST_SIGNED_BYTES,
    Document,
    SignatureError,
    opened,
    read_public_key,
)
from fugas_app.store.tensors import read_facts

CERTIFICATE = "fugas certificate"
"""The `kind` of a certificate."""


@dataclass
class Findings:
    """What `fugas verify` found of a signed file."""

    document: Document | None = None
    """Its content, if the signature holds."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    model_is_certified: bool | None = None


def _check_page(file: Path, document: Document, found: Findings) -> None:
    if not (page := file.with_suffix(".html")).is_file():
        found.notes.append(f"There is no {page.name} beside it, so no page was checked.")
    elif sha256_of(page) == document["page-sha256"]:
        found.notes.append(f"{page} is the page that was issued with it.")
    else:
        found.problems.append(f"{page} is not the page that was issued with this certificate.")


def _claimed_source(model: Path) -> str | None:
    """An export with frozen weights names its stored model. That is fit only for a hint."""
    try:
        facts = read_facts(model)
    except DamageError:
        return None
    return facts.get("stored-sha256") if isinstance(facts, dict) else None


def _check_model(model: Path, key: Ed25519PublicKey, document: Document, found: Findings) -> None:
    found.model_is_certified, hashes = False, document["model"]
    digests, tokens = set[str](), list[str]()
    if model.is_file():
        digest, statement = split_statement(model)
        digests, tokens = {digest}, honoured_in(statement, digest, key)
    certified = {hashes["sha256"], hashes["export-sha256"]} - {None}
    if not (digests & certified or tokens) and (listing := find_export_list(model)):
        try:
            digests, tokens = listed_model(listing, key)
        except InputError as error:
            found.problems.append(f"{model} is not the certified model: {error}")
            return
    if digests & certified or document.get("token") in tokens:
        found.model_is_certified = True
        is_later = "a later model, and its signed statement says that it honours this request"
        found.notes.append(
            f"{model} is {'the certified model' if digests & certified else is_later}."
        )
        return
    hints = {*digests, _claimed_source(model)} - {None}
    why = "" if certified else " This certificate vouches for no model."
    if hashes["before-sha256"] in hints:
        why += " It matches the model from before the request."
    elif certified and hashes["current-sha256"] in hints - certified:
        why += " It matches a later model, which was in use when the certificate was issued."
    elif not digests:
        why += f" It is a folder without the {EXPORT_LIST} that fugas export writes."
    found.problems.append(
        f"{model} is not the certified model, and does not state that it honours this request.{why}"
    )


def _check_folder(listing: Path, key: Ed25519PublicKey, found: Findings) -> None:
    try:
        listed_model(listing, key)
    except InputError as error:
        found.problems.append(str(error))
    else:
        found.notes.append("Its folder holds just the files that were exported.")


def check_signed(file: Path, key: Path, model: Path | None = None) -> Findings:
    """Check a signed file, the page beside a certificate, and whether `model` is its model."""
    for path in (file, key, model):
        if path and not path.exists():
            raise InputError(f"{path} does not exist.")
    if not file.is_file():
        raise InputError(f"--key goes with a certificate's .json file, and {file} is a folder.")
    if file.suffix == ".html":
        raise InputError(f"the signature is in {file.with_suffix('.json')}. Give that file.")
    public, found = read_public_key(key), Findings()
    try:
        with file.open("rb") as stream:
            found.document = document = opened(stream.read(MOST_SIGNED_BYTES), public)
    except SignatureError as error:
        found.problems.append(f"{file} {error}.")
        return found
    if document["kind"] == CERTIFICATE:
        _check_page(file, document, found)
        if model:
            _check_model(model, public, document, found)
    elif model:
        raise InputError(f"--model goes with a certificate, and {file} is none.")
    elif document["kind"] == EXPORT:
        _check_folder(file, public, found)
    if document["kind"] != CERTIFICATE:
        found.notes.append(f"It is no certificate, but a record that {document['kind']} wrote.")
    return found
