"""`fugas certificate`: write the page for the one who asked, and tell the operator what it says."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fugas_app import terminal
from fugas_app.certificate.case import Case, find_case
from fugas_app.certificate.issuing import issue
from fugas_app.store.ledger import inbox_name_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.purge import foreign_files
from fugas_app.store.signing import PUBLIC_KEY, Document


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
