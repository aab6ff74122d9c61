"""`fugas verify` and `fugas certificate`: check a folder or a signed file, and issue one."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from clients.common.errors import quoted
from fugas_app import terminal
from fugas_app.audit.verification import Verification, verify
from fugas_app.certificate.case import Case, find_case
from fugas_app.certificate.checking import CERTIFICATE, check_signed
from fugas_app.certificate.issuing import issue
from fugas_app.errors import RunError
from fugas_app.store.files import DamageError
from fugas_app.store.ledger import inbox_name_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.purge import foreign_files
from fugas_app.store.signing import PUBLIC_KEY, Document


def verify_folder(out: Path, as_json: bool) -> None:
    """Print what was verified in a federation's folder, and raise if anything does not hold."""
    try:
        found = verify(out, load_manifest(out, "federation"))
    except DamageError as error:
        found = Verification([str(error)])
    if as_json:
        terminal.emit({"holds": not found.problems, **asdict(found)})
    else:
        for note in found.notes:
            terminal.say(note)
    if found.problems:
        raise RunError("\n  ".join([f"{out} does not verify:", *found.problems]))
    if not as_json:
        purges = f"signed purges ({found.purges}), " if found.purges else ""
        terminal.say(
            f"All holds: model files ({found.models}), receipts ({found.receipts}), {purges}the "
            "ledger."
        )
        if found.head:
            terminal.say(f"The last receipt's SHA-256 is {found.head}. Keep it elsewhere too.")
        if found.purge_head:
            terminal.say(f"That of the last purge's receipt is {found.purge_head}.")


def _show(document: Document) -> None:
    """Print what was signed, so that a printout can be compared with it."""
    terminal.say(f"\n{document['headline']}\n")
    reference = quoted(document["reference"]) if document["reference"] else "none"
    terminal.say(f"Reference: {reference}. Issued: {document['issued-at']}.")
    for section in document["sections"]:
        texts = [statement["text"] for statement in section["statements"]]
        terminal.say("\n  ".join([f"{section['title']}:", *texts]))
    terminal.say("")


def verify_signed(file: Path, key: Path, model: Path | None, as_json: bool) -> None:
    """Print what holds of a signed file, and raise if it, its page or the `model` does not."""
    found = check_signed(file, key, model)
    if as_json:
        facts = {name.replace("_", "-"): value for name, value in asdict(found).items()}
        terminal.emit({"holds": not found.problems, **facts})
    elif found.document:
        if found.document["kind"] == CERTIFICATE and not found.problems:
            _show(found.document)
        signer = found.document["key-sha256"]
        terminal.say(f"{file} is unchanged, and was signed with the key {signer}.")
        for note in found.notes:
            terminal.say(note)
    if found.problems:
        raise RunError("\n".join(found.problems))


def _warnings(case: Case, document: Document) -> Iterator[str]:
    """Say how the operator could come to send a better certificate."""
    codes = {s["code"] for section in document["sections"] for s in section["statements"]}
    if "not-purged" in codes:
        purge = shlex.join(["fugas", "purge", str(case.out)])
        yield (
            f"it says that files which may carry the data are still kept. Give {purge}, and then "
            "this command again."
        )
    if "foreign-files" in codes:
        first = foreign_files(case.out, case.manifest)[0]
        yield f"it says that files such as {first} may be earlier models. Delete them if they are."
    own, number = inbox_name_of(case.asked), case.attempt.number if case.attempt else 0
    if later := [r for r in case.manifest.ledger[number:] if own and r.notice == own]:
        yield f"there was a later attempt at it. For that, give --request {later[-1].number}."


def write_certificate(out: Path, request: str, name: Path) -> None:
    """Write NAME.html and NAME.json for a request of the federation in `out`."""
    case = find_case(out, load_manifest(out, "federation"), request.strip())
    document, page, original = issue(case, name)
    terminal.say(document["headline"])
    for warning in _warnings(case, document):
        terminal.warn(warning)
    check = shlex.join(["fugas", "verify", str(original), "--key", str(out / PUBLIC_KEY)])
    terminal.say(f"Wrote {page} and {original}. Send both. To check them: {check}")
