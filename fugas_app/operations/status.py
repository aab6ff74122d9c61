"""Work out where a federation stands: its model, its clients, its requests and what to do next."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, natural_order, quoted, quoted_list
from fugas_app.audit.doubts import doubts_about
from fugas_app.audit.findings import for_operator
from fugas_app.audit.readiness import advice, canary_readings, is_provable
from fugas_app.audit.receipt_text import describe_purge, subject_of
from fugas_app.audit.verification import verify
from fugas_app.certificate.case import Case, case_of
from fugas_app.certificate.issuing import CERTIFICATES
from fugas_app.store.files import WRITER_LOCK, is_locked
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, PurgeRecord
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.purge import OUT_OF_REACH, purgeable_in
from fugas_app.store.sum_files import SUMS
from strategies import RETRAIN
from strategies.core.contributions import TOLERANCE

Facts = dict[str, Any]


def _command(*words: object) -> str:
    return shlex.join(["fugas", *map(str, words)])


def _flags(request: LedgerRequest | InboxRequest) -> list[str]:
    target = request.target
    flags = [f"--client={client}" for client in target.clients]
    flags += [f"--class={name}" for name in target.classes]
    flags += [f"--samples={client}={file}" for client, file in target.sample_lists.items()]
    if flags and request.reference:
        flags.append(f"--reference={request.reference}")
    return flags


def _current_attempt(manifest: Manifest) -> LedgerRequest | None:
    """The attempt that made the current model, unless a training has followed it."""
    last = next(reversed(manifest.adopted()), None)
    return last if last and last.trainings == len(manifest.trainings) else None


def _client_states(manifest: Manifest) -> dict[str, str]:
    """Each client's state. A later group takes the place of an earlier one."""
    groups: dict[str, Iterable[str]] = {
        "taking part": manifest.clients,
        "waiting to read a list": manifest.unread_lists(),
        "left out of the current model": manifest.left_out(),
        "leaving": manifest.requested().clients,
        "left, not proven": manifest.forgotten().clients,
        "forgotten": manifest.proven().clients,
        "left, but the audit still sees its data": [
            client for request in manifest.still_seen() for client in request.unlearned.clients
        ],
    }
    return {client: state for state, clients in groups.items() for client in clients}


def _client(
    manifest: Manifest, client: str, state: str, canaries: dict[str, float | None]
) -> Facts:
    record, requested = manifest.clients[client], manifest.requested()
    return {
        "id": client,
        "state": state,
        "samples": sum(record.classes.values()) if client not in requested.clients else None,
        "samples-barred": len(requested.samples.get(client, ())),
        "tracer-z": record.trace if client not in requested.clients else None,
        "canary-z": canaries.get(client),
        "provable": is_provable(manifest, client, canaries[client])
        if client in canaries and manifest.settings.leaves_traces
        else None,
    }


def _requests(out: Path, manifest: Manifest) -> Iterator[Facts]:
    entered, forgotten = {request.notice for request in manifest.ledger}, manifest.forgotten()
    still_open, settled = manifest.open_requests(), {r.number for r in manifest.settled()}
    is_open = set(map(id, still_open))

    def common(request: LedgerRequest | InboxRequest, made: str) -> Facts:
        waits = id(request) in is_open
        days = (datetime.now(UTC) - datetime.fromisoformat(made)).days if waits else None
        facts = {"subject": subject_of(request), "reference": request.reference, "made": made}
        return facts | {"open": waits, "days-open": days}

    for request in manifest.ledger:
        is_covered = request.status == "abandoned" and not request.removal - forgotten
        case = case_of(out, manifest, request) if is_covered and request.target.person else None
        attempt = case.attempt if case and case.attempt else request
        purge = manifest.purge_of(attempt.number) if attempt.number in settled else None
        certificate = out / CERTIFICATES / f"{request.folder}.html"
        state = "honoured" if attempt is not request else "covered by another"
        yield common(request, request.requested_at) | {
            "number": request.number,
            "state": state if is_covered else request.status,
            "utility-fell": attempt.harmed,
            "method": attempt.method.label,
            "verdict": _verdict(case) if case else request.verdict,
            "receipt": str(out / attempt.receipt_file) if attempt.closed else None,
            "certificate": str(certificate) if certificate.exists() else None,
            "purged": purge and purge.finished_at,
        }
    for asked in (asked for asked in manifest.inbox if asked.name not in entered):
        state = "recorded" if id(asked) in is_open else "covered by another"
        yield common(asked, asked.made_at) | {"number": None, "id": asked.name, "state": state}


def _verdict(case: Case) -> str | None:
    try:
        return case.outcome
    except InputError:  # Its receipt is damaged, which `problems` says.
        return None


def _purge(out: Path, purge: PurgeRecord) -> Facts:
    return purge.model_dump(exclude={"receipt_sha256"}) | {
        "summary": describe_purge(purge),
        "out-of-reach": OUT_OF_REACH,
        "receipt": str(out / purge.receipt_file) if purge.closed else None,
    }


def _next_steps(out: Path, manifest: Manifest, requests: list[Facts], sound: bool) -> Iterator[str]:
    if is_locked(out, WRITER_LOCK):
        yield "Wait: a command is working in the folder."
        return
    if not sound:
        yield f"Mend the folder: {_command('verify', out)}"
        return
    yield from _steps_in_app(out, manifest) if manifest.app else _commands(out, manifest)
    again = (
        'forget(..., method="retrain")'
        if manifest.app
        else _command("forget", out, "--method", RETRAIN)
    )
    if away := manifest.left_out():
        again = _command("train", "--out", out) if manifest.settings.is_exact else again
        yield f"The model lacks client {quoted_list(away)}. Once it is back, retrain: {again}"
    elif (
        (last := _current_attempt(manifest)) and last.harmed and not manifest.purge_of(last.number)
    ):
        yield f"Utility fell with request {last.number}. Before you purge, consider: {again}"
    if manifest.unfinished_purge():
        yield f"Finish the purge that was cut short: {_command('purge', out)}"
    elif any(facts["state"] == "done" for facts in requests) and any(purgeable_in(out, manifest)):
        yield f"Delete what still carries forgotten data: {_command('purge', out)}"


def _unproven(manifest: Manifest) -> list[LedgerRequest]:
    """The latest attempt of each request that is no longer open, but not shown to be honoured."""
    proven, still_open = manifest.proven(), set(map(id, manifest.open_requests()))
    latest = {request.notice: request for request in manifest.ledger if request.target}
    return [r for r in latest.values() if r.removal - proven and id(r) not in still_open]


def _steps_in_app(out: Path, manifest: Manifest) -> Iterator[str]:
    if not manifest.trainings[-1].done:
        yield "Finish the training: run your app again."
    for request in [*manifest.open_requests(), *_unproven(manifest)]:
        sites = f", {list(request.removal.clients)!r}" if request.removal.clients else ""
        yield f"Call in your app: Forgettable(...).forget(grid{sites})"


def _sums_fall_short(out: Path, manifest: Manifest) -> bool:
    """Whether `fugas-undo` would give way in a user's own app, by the last round's record."""
    last = manifest.trainings[-1]
    phase = PhaseFolder(out / (manifest.current if manifest.current and last.done else last.folder))
    rows = phase.rows()
    # Only a training's rows count. A request's sums are balanced at its end.
    gap = next((row.get("unattributed", 0) for row in reversed(rows) if "decay" in row), 0)
    return bool(rows) and (gap > TOLERANCE or not (phase.path / SUMS).is_dir())


def _commands(out: Path, manifest: Manifest) -> Iterator[str]:
    if not manifest.trainings[-1].done:
        yield f"Finish the training: {_command('train', '--out', out)}"
    for request in manifest.open_requests():
        if isinstance(request, InboxRequest) and request.person and request.person.problem:
            name = quoted(request.reference) if request.reference else request.name
            way = f"To withdraw it, delete {request.path(out)}."
            yield f"The request {name} cannot be met: {request.person.problem} {way}"
        else:
            yield f"Honour the open request: {_command('forget', out, *_flags(request))}"
    for request in _unproven(manifest):
        again = _command("forget", out, *_flags(request))
        doubts = doubts_about(manifest, request.removal, request.removal)
        causes = "".join(f" {for_operator(doubt)} Mend that first." for doubt in doubts)
        yield f"Request {request.number} is not proven.{causes} To make it certain: {again}"


def _app(out: Path, manifest: Manifest, sound: bool) -> Facts:
    assert manifest.app is not None
    must_retrain = _sums_fall_short(out, manifest) if sound else None
    return {"strategy": manifest.app.strategy, "must-retrain": must_retrain}


def status_of(out: Path) -> Facts:
    """Gather the facts that `fugas status` shows about the federation in `out`."""
    manifest = load_manifest(out, "federation")
    requests = list(_requests(out, manifest))
    problems = verify(out, manifest, solve=False).problems
    states = _client_states(manifest)
    canaries = {} if manifest.app else canary_readings(out, manifest)
    trained = None
    with suppress(InputError):
        trained = rounds_trained(out, manifest)
    return {
        "current": manifest.current,
        "sha256": manifest.hashes.get(f"{manifest.current}/model.safetensors"),
        "mode": manifest.settings.train.mode,
        "rounds-trained": trained,
        "training-finished": manifest.trainings[-1].done,
        "superlink": manifest.superlink,
        "app": manifest.app and _app(out, manifest, sound=not problems),
        "clients": [
            _client(manifest, c, states[c], canaries)
            for c in sorted(manifest.clients, key=natural_order)
        ],
        "requests": requests,
        "purges": [_purge(out, purge) for purge in manifest.purges],
        "problems": problems,
        "advice": list(advice(out, manifest, trained or 0))
        if manifest.settings.leaves_traces
        else [],
        "next": list(dict.fromkeys(_next_steps(out, manifest, requests, not problems))),
    }
