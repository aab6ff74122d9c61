"""Check a federation's folder against itself: the hashes, the chain of receipts, and the ledger."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from clients.common.errors import InputError
from fugas_app.audit.exact_head import check_sums, recompute
from fugas_app.audit.receipt_text import Receipt, describe_purge
from fugas_app.store.files import require_hash, sha256_of
from fugas_app.store.integrity import (
    checked,
    current_phase,
    out_of_date,
    read_receipt,
    receipt_path,
    unknown_entries,
)
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import RETRAINED, LedgerRequest, PurgeRecord
from fugas_app.store.phase import FROZEN, INITIAL, PhaseFolder
from fugas_app.store.purge import folders_up_to
from fugas_app.store.signing import PUBLIC_KEY, SignatureError, fingerprint, opened, read_public_key
from fugas_app.store.sum_files import damaged_sums
from fugas_app.store.tensors import read_arrays

T = TypeVar("T")


@dataclass
class Verification:
    """What `fugas verify` found: the problems, and how much it checked."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be checked, and how an exact head compared with its sums."""
    models: int = 0
    receipts: int = 0
    head: str | None = None
    """The last receipt's SHA-256, which covers all before it."""
    purges: int = 0
    purge_head: str | None = None
    """The SHA-256 of the last purge's receipt."""

    def attempt(self, check: Callable[..., T], *arguments: object) -> T | None:
        """Call `check` and return its result. If it refuses, note the problem and return None."""
        try:
            return check(*arguments)
        except InputError as error:
            self.problems.append(str(error))
            return None


def _disagreements(manifest: Manifest, request: LedgerRequest, receipt: Receipt) -> Iterator[str]:
    removal, said = request.removal, receipt["forgotten"]
    counts = {client: len(marks) for client, marks in removal.samples.items()}
    pairs = {
        "its number": (receipt["request"], request.number),
        "its outcome": (receipt["status"], request.status),
        "its verdict": (receipt["audit"][-1]["verdict"], request.verdict),
        "its method": (
            (receipt["method"]["label"], receipt["method"]["name"]),
            (request.method.label, request.method.name),
        ),
        "its reference": (receipt.get("reference"), request.reference),
        "its time": (receipt["requested-at"], request.requested_at),
        "the model that it began with": (receipt["model-before"]["folder"], request.before),
        "what was forgotten": (
            (said["clients"], said["classes"], said["samples"], receipt.get("removal-sha256")),
            (
                *(list(removal.clients), list(removal.classes), counts),
                request.removal_digest if "removal-sha256" in receipt else None,
            ),
        ),
    }
    for key in ("model-before", "model-after"):
        recorded = manifest.hashes.get(f"{receipt[key]['folder']}/model.safetensors")
        pairs[f"the hash of its {key}"] = receipt[key]["sha256"], recorded
    return (what for what, (first, second) in pairs.items() if first != second)


def history_of(
    out: Path, manifest: Manifest, request: LedgerRequest, stages: Mapping[str, PhaseFolder]
) -> dict[str, Any]:
    """Describe how a retrained model was made: from which weights, and by whose rounds."""
    first = manifest.start_file(out, INITIAL, request)
    rows = [row for phase in stages.values() for row in phase.rows()]
    return {
        "first-weights": first.relative_to(out).as_posix(),
        # A purge may have deleted the run's copy of imported weights.
        "first-weights-sha256": sha256_of(checked(out, manifest, first))
        if first.exists()
        else None,
        "rounds": len(rows),
        "rounds-sha256": {stage: sha256_of(phase.rounds_file) for stage, phase in stages.items()},
        "clients": sorted({client for row in rows for client in row.get("clients", ())}),
    }


def _check_history(out: Path, manifest: Manifest, request: LedgerRequest, receipt: Receipt) -> None:
    """The verdict `retrained` rests on clean first weights, and on rounds without the leavers."""
    history, lead = receipt.get("history"), f"receipt {request.number} says retrained, but"
    if not (history and request.clean and request.started_over):
        raise InputError(f"{lead} the ledger records no retraining from clean weights.")
    if history["first-weights-sha256"] not in (None, manifest.hashes.get(history["first-weights"])):
        raise InputError(f"{lead} the run records other first weights.")
    left = {client for r in manifest.ledger[: request.number] for client in r.removal.clients}
    for stage, digest in history["rounds-sha256"].items():
        require_hash((phase := PhaseFolder(out / request.folder / stage)).rounds_file, digest)
        if any(left & set(row.get("clients", ())) for row in phase.rows()):
            raise InputError(f"{lead} a client that had asked to leave took part in its rounds.")


def _check_receipts(out: Path, manifest: Manifest, found: Verification) -> None:
    """Check each receipt, and replay the ledger to find which model must be current."""
    done = [t.folder for t in manifest.trainings if t.done]
    current = None
    trained = 0
    for number, request in enumerate(manifest.ledger, start=1):
        if request.trainings > trained:
            trained, current = request.trainings, manifest.trainings[request.trainings - 1].folder
        if request.number != number or current not in (None, request.before):
            found.problems.append(f"the ledger is out of order at request {request.number}.")
        if not request.closed:
            if (out / request.receipt_file).exists():
                found.problems.append(f"{out / request.receipt_file} is for an unfinished request.")
            continue
        previous, found.head = found.head, request.receipt_sha256
        if (receipt := found.attempt(read_receipt, out, request)) is None:
            current = None
            continue
        found.receipts += 1
        if "previous-receipt-sha256" not in receipt:
            found.notes.append(f"Receipt {number} is of format 1, which had no chain.")
        elif receipt["previous-receipt-sha256"] != previous:
            found.problems.append(f"the chain is broken before receipt {number}.")
        purges = {purge.receipt_sha256 for purge in manifest.purges}
        if any(p["receipt-sha256"] not in purges for p in receipt.get("earlier-purges", ())):
            found.problems.append(f"receipt {number} names a purge that is no longer on record.")
        for what in _disagreements(manifest, request, receipt):
            found.problems.append(f"receipt {number} and the ledger disagree on {what}.")
        if request.verdict == RETRAINED:
            found.attempt(_check_history, out, manifest, request, receipt)
        current = receipt["model-after"]["folder"] if request.status == "done" else current
    if (expected := done[-1] if len(done) > trained else current) not in (None, manifest.current):
        found.problems.append(f"the current model should be in {expected}, by the ledger.")


def _check_signature(out: Path, purge: PurgeRecord, receipt: Receipt, found: Verification) -> None:
    if (key := found.attempt(read_public_key, out / PUBLIC_KEY)) is None:
        return
    if receipt.get("key-sha256") != fingerprint(key):
        found.notes.append(
            f"Purge {purge.number} was signed with another key than {PUBLIC_KEY}. Check its "
            "receipt with that key, by fugas verify FILE --key KEY."
        )
        return
    try:
        opened(receipt_path(out, purge).read_bytes(), key)
    except SignatureError as error:
        found.problems.append(f"the receipt of purge {purge.number} {error}.")


def _check_purges(out: Path, manifest: Manifest, found: Verification) -> None:
    """Check each purge's signed receipt, and that the chain which it signed for is still there."""
    chain = {None, *(request.receipt_sha256 for request in manifest.ledger)}
    for purge in manifest.purges:
        if not purge.closed:
            found.notes.append(f"{describe_purge(purge)} Give fugas purge again.")
            continue
        previous, found.purge_head = found.purge_head, purge.receipt_sha256
        if (receipt := found.attempt(read_receipt, out, purge)) is None:
            continue
        found.purges += 1
        _check_signature(out, purge, receipt, found)
        noted = purge.model_dump(exclude={"receipt_sha256"}) | {"previous-purge-sha256": previous}
        if any(receipt.get(key) != value for key, value in noted.items()):
            found.problems.append(f"the receipt of purge {purge.number} and the manifest disagree.")
        if receipt.get("last-receipt-sha256") not in chain:
            found.problems.append(f"purge {purge.number} was signed for other receipts than these.")


def _check_files(out: Path, manifest: Manifest, found: Verification) -> None:
    purged = set(folders_up_to(manifest, manifest.purged))
    needed = {manifest.start_file(out, name) for name in (INITIAL, FROZEN)}
    if manifest.purged:
        purged |= {INITIAL, FROZEN}
        needed -= {out / INITIAL} if manifest.settings.weights else set()
    current = PhaseFolder(out / (manifest.current or ""))
    expected: dict[Path, str | None] = {out / INITIAL: None}
    for summary in sorted(
        [*out.glob("training-*/phase.json"), *out.glob("request-*/*/phase.json")]
    ):
        phase = PhaseFolder(summary.parent)
        expected[phase.model] = read.sha256 if (read := found.attempt(phase.summary)) else None
    expected |= {out / name: digest for name, digest in manifest.hashes.items()}
    for file, digest in expected.items():
        may_be_gone = file.relative_to(out).parts[0] in purged and file not in {
            current.model,
            *needed,
        }
        if not file.exists() and (may_be_gone or not (digest or manifest.current)):
            continue
        if digest:
            found.models += 1
            found.attempt(require_hash, file, digest)
        elif found.attempt(read_arrays, file):
            found.notes.append(f"No hash of {file} was recorded.")
    histories = [PhaseFolder(out / t.folder).history for t in manifest.trainings if t.done]
    for file in histories:
        found.attempt(read_arrays, file)
    found.problems += damaged_sums(current.path)
    if manifest.current and not current.done:
        found.attempt(current.summary)
    elif not found.problems:
        found.attempt(current.sums)


def _check_head(out: Path, manifest: Manifest, found: Verification, solve: bool) -> None:
    if not (manifest.current and found.attempt(current_phase, out, manifest)):
        return
    found.models += 1
    if (sums := found.attempt(check_sums, out, manifest)) and solve:
        found.notes += filter(None, [found.attempt(recompute, out, manifest, sums)])


def verify_record(out: Path, manifest: Manifest) -> Verification:
    """Check the ledger and the receipts of requests and purges against each other."""
    found = Verification()
    if warning := out_of_date(manifest):
        found.problems.append(warning)
    found.problems += [f"{path} is not in the manifest." for path in unknown_entries(out, manifest)]
    _check_receipts(out, manifest, found)
    _check_purges(out, manifest, found)
    return found


def verify(out: Path, manifest: Manifest, solve: bool = True) -> Verification:
    """Check a federation's receipts and files against its manifest. It changes no file.

    With `solve`, an exact head is also solved anew from its sums.
    """
    found = verify_record(out, manifest)
    if manifest.settings.is_exact:
        _check_head(out, manifest, found, solve)
    else:
        _check_files(out, manifest, found)
    return found
