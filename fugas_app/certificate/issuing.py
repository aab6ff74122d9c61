"""Put a certificate together, sign it, and write its two files."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clients.common.errors import InputError
from fugas_app import __version__
from fugas_app.audit.verification import verify_record
from fugas_app.certificate import evidence, outcome
from fugas_app.certificate.case import Case, Statement, case_of
from fugas_app.certificate.checking import CERTIFICATE
from fugas_app.certificate.holdings import deleted_and_kept
from fugas_app.certificate.page import render
from fugas_app.events import append_to_log, printable
from fugas_app.store.export import request_token
from fugas_app.store.files import LOG, make_folder, write_whole
from fugas_app.store.inbox import INBOX, InboxRequest
from fugas_app.store.integrity import current_phase
from fugas_app.store.manifest import FORMAT_VERSION, Manifest
from fugas_app.store.manifest_entries import CERTAIN, LedgerRequest, now
from fugas_app.store.signing import Document, fingerprint, signed, signing_key

CERTIFICATES = "certificates"
_RESERVED = re.compile(rf"report|(request|training|purge)-\d+(/.*)?|({INBOX}|receipts)/.*")


def _section(name: str, title: str, statements: Iterable[Statement]) -> Document:
    listed = [{"code": code, "text": printable(text)} for code, text in statements]
    return {"id": name, "title": title, "statements": listed}


def _account(case: Case) -> Document:
    """All of a certificate but what was asked."""
    deleted, kept = deleted_and_kept(case)
    reservations = list(evidence.not_shown(case))
    sections = [
        _section("done", "What was done", outcome.done(case)),
        _section("model", "The model that results", outcome.resulting_model(case)),
        _section("evidence", "What the evidence shows", evidence.shown(case)),
        _section("limits", "What it does not show", reservations),
        _section("deleted", "What was deleted", deleted),
        _section("kept", "What is still kept", kept),
    ]
    purge = case.manifest.purge_of(case.honoured_by.number) if case.honoured_by else None
    return {
        "outcome": case.outcome,
        "headline": outcome.headline(case, reservations),
        "sections": [section for section in sections if section["statements"]],
        "model": outcome.model_hashes(case),
        "receipt-sha256": case.attempt.receipt_sha256 if case.attempt else None,
        "purge-sha256": purge.receipt_sha256 if purge else None,
    }


def _document(case: Case, account: Document) -> Document:
    asked = case.asked
    return {
        "kind": CERTIFICATE,
        "format-version": FORMAT_VERSION,
        "request": asked.name if isinstance(asked, InboxRequest) else asked.number,
        "reference": asked.reference,
        "issued-at": now(),
        **account,
        "sections": [
            _section("asked", "What was asked", outcome.asked(case)),
            *account["sections"],
        ],
        "fugas": __version__,
    }


def _files_for(out: Path, name: Path) -> tuple[Path, Path]:
    if name.name in ("", "..") or name.is_dir():
        raise InputError(f"--out is {name}, which is a folder. Give a name for the two files.")
    stem = name.stem if name.suffix in (".html", ".json") else name.name
    within = os.path.relpath(name.parent.resolve() / stem, out.resolve())
    if _RESERVED.fullmatch(within):
        raise InputError(f"{name} is a name for the run's own records. Choose another --out.")
    return name.with_name(f"{stem}.html"), name.with_name(f"{stem}.json")


def _require_free(page: Path, original: Path, document: Document, key: str) -> None:
    """A certificate may replace only an earlier one for the same request of the same run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        old = json.loads(original.read_bytes())
        if (old["kind"], old["request"], old["key-sha256"]) == (
            CERTIFICATE,
            document["request"],
            key,
        ):
            return
    for file in (original, page):
        if file.exists():
            raise InputError(
                f"{file} exists, and is no certificate for this request. Choose another --out."
            )


def _require_sound_record(out: Path, manifest: Manifest) -> None:
    found = verify_record(out, manifest)
    if manifest.current:
        found.attempt(current_phase, out, manifest)
    if found.problems:
        lead = f"the record in {out} does not verify, so nothing is signed:"
        raise InputError("\n  ".join([lead, *found.problems]))


def _write(
    case: Case, document: Document, key: Ed25519PrivateKey, page: Path, original: Path
) -> None:
    html = render(document, fingerprint(key.public_key())).encode(errors="replace")
    shared = page.parent != case.out / CERTIFICATES  # All in the run's folder is private.
    document["token"] = request_token(key, case.asked)
    document["page-sha256"] = hashlib.sha256(html).hexdigest()
    # The JSON file goes first, since it is what lets the same command replace both.
    write_whole(original, signed(document, key), shared)
    write_whole(page, html, shared)


def issue(case: Case, name: Path) -> tuple[Document, Path, Path]:
    """Write NAME.html and NAME.json for a request. Returns the certificate and the two files."""
    page, original = _files_for(case.out, name)
    _require_sound_record(case.out, case.manifest)
    document, key = _document(case, _account(case)), signing_key(case.out)
    _require_free(page, original, document, fingerprint(key.public_key()))
    _write(case, document, key, page, original)
    append_to_log(
        case.out / LOG, "done", f"Certificate for request {document['request']}: {original}"
    )
    return document, page, original


def _due(manifest: Manifest) -> list[LedgerRequest]:
    """The latest entry of each request that the model has unlearned, unless it is certified."""
    forgotten = manifest.forgotten()
    latest = {r.notice or r.number: r for r in manifest.ledger if r.target}
    return [r for r in latest.values() if not (r.certified or r.removal - forgotten)]


def _kind_of(case: Case) -> object:
    """The people whom one attempt has removed from a site get one account, unless any is odd."""
    person = case.person
    if not (person and person.rows and case.is_person_removed and case.attempt):
        return None
    has_look_alikes = any(seen.look_alikes for seen in person.sightings.values())
    return case.attempt.number, *case.removal.people, has_look_alikes


def issue_due(out: Path, manifest: Manifest, warn: Callable[[str], None]) -> list[str]:
    """Write into `certificates/` each certificate that is missing, or may have improved."""
    if not (due := _due(manifest)):
        return []
    try:
        _require_sound_record(out, manifest)
        key = signing_key(out)
    except InputError as error:
        warn(f"no certificate was written: {error}")
        return []
    make_folder(folder := out / CERTIFICATES)
    accounts: dict[object, Document] = {}
    for request in due:
        case = case_of(out, manifest, request)
        if (kind := _kind_of(case) or request.number) not in accounts:
            accounts[kind] = _account(case)
        document, name = _document(case, accounts[kind]), folder / request.folder
        _write(case, document, key, name.with_suffix(".html"), name.with_suffix(".json"))
        codes = {s["code"] for section in document["sections"] for s in section["statements"]}
        is_doubted = case.verdict not in CERTAIN or (case.person and case.person.problem)
        request.certified = not (is_doubted or codes & {"not-purged", "unchecked"})
    manifest.save(out)
    if len(due) == 1:
        return [f"Certificate: {folder / due[0].folder}.html, and its signed copy in .json."]
    return [f"{len(due):,} certificates are in {folder}. fugas status gives each one's reference."]
