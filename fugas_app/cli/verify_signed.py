"""`fugas verify FILE --key KEY`: check a certificate, or another file that a run has signed."""

from dataclasses import asdict
from pathlib import Path

from clients.common.errors import quoted
from fugas_app import terminal
from fugas_app.certificate.checking import CERTIFICATE, check_signed
from fugas_app.errors import RunError
from fugas_app.store.signing import Document


def _show(document: Document) -> None:
    """Print what was signed, so that a printout can be compared with it."""
    terminal.say(f"\n{document['headline']}\n")
    reference = quoted(document["reference"]) if document["reference"] else "none"
    terminal.say(f"Reference: {reference}. Issued: {document['issued-at']}.")
    for section in document["sections"]:
        texts = [statement["text"] for statement in section["statements"]]
        if section["id"] == "model":
            texts += filter(None, [document["model"]["export-sha256"]])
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
