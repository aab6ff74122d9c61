"""`fugas forget --dry-run`: what a request would do, from the folder alone. It records nothing."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from clients.common.errors import quoted, quoted_list
from clients.data.preview import row_line
from clients.protocol.instructions import Removal
from fugas_app import terminal
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.probes.tracer import CLEAR
from fugas_app.cli.dry_run_exact import exact_plan, exact_sentences
from fugas_app.jobs.method_choice import choose_method, expected_rounds, is_repeat
from fugas_app.operations import preflight
from fugas_app.rounds.phases import method_phases
from fugas_app.settings.job import Job
from fugas_app.settings.methods import Method
from fugas_app.settings.name_checks import unknown_ids
from fugas_app.store.attempts import still_seen
from fugas_app.store.ledger import check_request, method_for, rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.training_history import training_behind
from strategies import EXACT, RETRAININGS

_SAMPLES_SHOWN = 20


def _covered(manifest: Manifest, removal: Removal) -> Counter[str]:
    """Count the training samples that `removal` covers, as each client last reported them."""
    left = manifest.forgotten().clients
    counts = {
        client: sum(
            n
            for name, n in r.classes.items()
            if client in removal.clients or name in removal.classes
        )
        for client, r in manifest.clients.items()
        if client not in left
    }
    return +Counter(counts)


def _expected_z(manifest: Manifest, covered: Counter[str]) -> float | None:
    """Each sample adds alike to the score and its variance, so z grows with the root of a share."""
    records = {client: manifest.clients[client] for client in covered}
    per_sample = {
        client: record.trace / math.sqrt(sum(record.classes.values()))
        for client, record in records.items()
        if record.trace is not None and record.classes
    }
    if not covered or per_sample.keys() != covered.keys():
        return None
    return sum(per_sample[c] * count for c, count in covered.items()) / math.sqrt(covered.total())


def _expected_canary_z(manifest: Manifest, removal: Removal) -> float | None:
    """The leaving clients' canaries, pooled; or the weakest's, if that one bars a verdict."""
    found = [manifest.clients[client].canary_z for client in removal.clients]
    known = [z for z in found if z is not None]
    if removal.classes or removal.samples or not known or len(known) < len(found):
        return None
    return sum(known) / math.sqrt(len(known)) if min(known) > CLEAR else min(known)


def _cost(out: Path, manifest: Manifest, job: Job, method: Method, new: Removal) -> dict[str, Any]:
    training = training_behind(out, manifest, job.settings, method, new)
    phases = method_phases(method, out, job.settings, training, "", PhaseFolder(out), new)
    rounds = {phase.title.rpartition(": ")[2]: phase.rounds for phase in phases}
    # Besides the clients' rounds, one may only edit the model.
    rounds["unlearn"] = min(rounds["unlearn"], 1 + expected_rounds(out, manifest, job, method, new))
    rows = [row for t in manifest.trainings for row in PhaseFolder(out / t.folder).rows()]
    each = fmean(row["seconds"] + row["audit_seconds"] for row in rows) if rows else None
    return {
        "most-rounds": rounds,
        "rounds-trained": rounds_trained(out, manifest),
        "seconds": each and round(each * sum(rounds.values()), 1),
        "has-record": bool(training.sums) if "sums" in method.strategy.needs_records else None,
    }


def preview(job: Job) -> dict[str, Any]:
    """Work out what the job's request would cover and cost, and what its audit could show."""
    out = Path(str(job.settings.out))
    manifest = load_manifest(out, "federation")
    method = method_for(manifest, job.target, job.method, job.settings)
    named = check_request(out, manifest, job.settings, job.target, method)
    new = (named if job.target else manifest.requested()) - manifest.forgotten()
    covered = _covered(manifest, new)
    # A request that is made again means the samples that its lists named the first time.
    again = [r.removal for r in still_seen(out, manifest) if r.target == job.target]
    named, lists = (again[-1], {}) if again and job.target else (named, job.target.sample_lists)
    if job.superlink is None:
        preflight.check_ids(job, manifest)
    listed = preflight.preview_lists(job, manifest) if lists and job.superlink is None else {}
    covered += Counter({client: found["training-samples"] for client, found in listed.items()})
    unread = sorted(lists.keys() - listed.keys())
    data = {
        "clients": new.clients,
        "classes": new.classes,
        "training-samples": dict(covered),
        "listed": listed,
        "unread-lists": {client: lists[client] for client in unread},
        "unknown-ids": unknown_ids(job, manifest.clients) if job.superlink else [],
    }
    if manifest.settings.is_exact:
        return data | exact_plan(out, manifest, job, named)
    whole = new | Removal(samples=dict.fromkeys(lists, ("unread",)))
    repeat = is_repeat(out, manifest, job, named)
    method, reason = choose_method(out, manifest, job, named | whole if repeat else whole)
    return data | {
        "already-forgotten": not (whole or repeat),
        "repeats-a-request": repeat,
        "method": method.label,
        "method-reason": reason,
        "may-go-on-to-retrain": job.until_forgotten and method.name not in RETRAININGS,
        "needs-the-holders": method.strategy.needs_forgetting_clients,
        **_cost(out, manifest, job, method, named | whole if repeat else whole),
        "tracer": bool(job.settings.tracer.strength),
        "expected-tracer-z": None if unread else _expected_z(manifest, covered),
        "needed-tracer-z": CLEAR,
        "canaries": bool(job.settings.canaries.count),
        "expected-canary-z": _expected_canary_z(manifest, whole),
        "canaries-apply": not (whole.classes or whole.samples)
        and trusts_canaries([method.name])
        and job.settings.starts_clean,
    }


def _listed_samples(client: str, found: dict[str, Any]) -> Iterator[str]:
    samples = found["samples"]
    yield (
        f"At client {quoted(client)}, the list names {len(samples):,} samples by "
        f"{found['named-by']}, held-out ones included:"
    )
    yield from (f"  {row_line(row)}" for row in samples[:_SAMPLES_SHOWN])
    if len(samples) > _SAMPLES_SHOWN:
        yield f"  ... and {len(samples) - _SAMPLES_SHOWN:,} more, which --json shows."
    if found["absent"]:
        yield f"{found['absent']:,} listed names match no sample, and would be taken as deleted."


def _on_evidence(facts: dict[str, Any]) -> Iterator[str]:
    def power(z: float) -> str:
        enough = "enough for a verdict" if z > CLEAR else "too little for the verdict forgotten"
        return f"z ≈ {z:.1f}: {enough} (over {CLEAR:g})."

    has_canaries = facts["canaries"] and facts["canaries-apply"]
    if facts["canaries"] and not has_canaries:
        yield (
            "Canaries would not count: they speak only for whole clients, under some methods, and "
            "if the starting weights never saw the data."
        )
    elif has_canaries and (z := facts["expected-canary-z"]) is not None:
        yield f"The canaries would show {power(z)}"
    if facts["tracer"] and (z := facts["expected-tracer-z"]) is not None:
        yield f"By the last training, the tracer would see {power(z)}"
    elif facts["tracer"]:
        yield "What the tracer can see of this data will show when the request begins."
    elif not has_canaries:
        yield "There is no tracer, so the verdict would usually be inconclusive."


def _sentences(facts: dict[str, Any]) -> Iterator[str]:
    if facts["already-forgotten"]:
        yield "That names nothing that is not forgotten already."
    if facts["repeats-a-request"]:
        yield "That has been unlearned, but the audit was not content. It would be tried again."
    for word, key in (("client", "clients"), ("class", "classes")):
        if facts[key]:
            yield f"It would remove {word} {quoted_list(facts[key])}."
    if counts := facts["training-samples"]:
        yield (
            f"It covers {sum(counts.values()):,} training samples, at client {quoted_list(counts)}."
        )
    for client, found in facts["listed"].items():
        yield from _listed_samples(client, found)
    for client, file in facts["unread-lists"].items():
        yield f"It would remove what {quoted(file)} lists. Only {quoted(client)} can read that."
    for flag, client in facts["unknown-ids"]:
        yield (
            f"{flag} names {quoted(client)}, which is not yet a client of this run. The request "
            "would be refused, unless a new node with that id is connected."
        )
    yield from (exact_sentences if facts["method"] == EXACT else _method_sentences)(facts)
    yield "Nothing was recorded or changed."


def _method_sentences(facts: dict[str, Any]) -> Iterator[str]:
    needs = "must stay connected" if facts["needs-the-holders"] else "are needed only for the audit"
    yield f"Method: {facts['method']}. The clients that hold the data {needs}."
    if facts["method-reason"]:
        yield facts["method-reason"]
    if facts["has-record"] is False:
        yield "There is no record of what each client added, so it would take its costlier way."
    rounds = ", ".join(f"{count} to {name}" for name, count in facts["most-rounds"].items())
    time = f": about {timedelta(seconds=math.ceil(facts['seconds']))}" if facts["seconds"] else ""
    yield f"Rounds, at most: {rounds}{time}. Training took {facts['rounds-trained']}."
    if facts["may-go-on-to-retrain"]:
        yield "That is the first attempt. Shrinking the model, and then Retrain, may follow."
    yield from _on_evidence(facts)


def show_dry_run(job: Job, as_json: bool) -> None:
    """Print the preview of the job's request, in sentences or as JSON."""
    facts = preview(job)
    if as_json:
        terminal.emit(facts)
    else:
        terminal.say("\n".join(_sentences(facts)))
        for client, found in facts["listed"].items():
            for warning in found["warnings"]:
                terminal.warn(f"client {quoted(client)}: {warning}")
