"""`fugas forget --dry-run`: what a request would do, from the folder alone. It records nothing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from clients.common.errors import quoted, quoted_list, raise_all
from clients.data.preview import row_line
from clients.protocol.instructions import Removal
from fugas_app import terminal
from fugas_app.audit.doubts import doubts_about
from fugas_app.audit.findings import for_operator
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.probes.tracer import CLEAR
from fugas_app.events import Reporter
from fugas_app.operations import preflight
from fugas_app.operations.people import Batch
from fugas_app.pipeline.choice import choose_method, is_needed, is_repeat, retained_counts
from fugas_app.pipeline.run import Run
from fugas_app.rounds.first_weights import origin_of
from fugas_app.rounds.phases import method_phases
from fugas_app.settings.job import Job
from fugas_app.settings.methods import Method
from fugas_app.settings.name_checks import unknown_ids
from fugas_app.settings.people_list import NamedPerson
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.ledger import check_request, rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.site_sums import SiteSums
from fugas_app.store.training_history import training_behind
from strategies import CERTAIN_METHODS, DEFAULT_METHOD, EXACT, RETRAININGS
from strategies.core.plan import Plan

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
    if removal.is_partial or not known or len(known) < len(found):
        return None
    return sum(known) / math.sqrt(len(known)) if min(known) > CLEAR else min(known)


def _cost(run: Run, method: Method) -> dict[str, Any]:
    out, manifest, settings = run.out, run.manifest, run.job.settings
    training = training_behind(out, manifest, settings, method, run.removal)
    phases = method_phases(method, out, settings, training, "", PhaseFolder(out), run.removal)
    rounds = {phase.title.rpartition(": ")[2]: phase.rounds for phase in phases}
    if method.name == DEFAULT_METHOD:  # It goes on past its first stage only if it must.
        outline: Any = method.strategy(plan=Plan(training=training), **method.options)
        left_out = run.removal | Removal(clients=run.job.without)
        stages = outline.stages(retained_counts(manifest, left_out).values())
        first = sum((rounds | {"unlearn": stages[0].rounds}).values())
        rounds["unlearn"] = sum(stage.rounds for stage in stages)
    else:
        first = sum(rounds.values())
    rows = [row for t in manifest.trainings for row in PhaseFolder(out / t.folder).rows()]
    each = fmean(row["seconds"] + row["audit_seconds"] for row in rows) if rows else None
    return {
        "planned-rounds": first,
        "most-rounds": rounds,
        "rounds-trained": rounds_trained(out, manifest),
        "seconds": each and round(each * first, 1),
    }


def _expected_evidence(run: Run, method: Method, covered: Counter[str]) -> dict[str, Any]:
    settings, removal = run.job.settings, run.removal
    is_whole = not removal.is_partial
    is_counted = removal.samples.keys() <= covered.keys()
    return {
        "tracer": bool(settings.tracer.strength),
        "expected-tracer-z": _expected_z(run.manifest, covered) if is_counted else None,
        "needed-tracer-z": CLEAR,
        "canaries": bool(settings.canaries.count),
        "expected-canary-z": _expected_canary_z(run.manifest, removal),
        "canaries-apply": is_whole and trusts_canaries([method.name]) and settings.starts_clean,
    }


def _certainty(run: Run, method: Method) -> dict[str, Any]:
    """What the folder already shows to stand between a certain method and its verdict."""
    manifest, removal, doubts = run.manifest, run.removal, []
    if method.name in CERTAIN_METHODS:
        doubts = list(doubts_about(manifest, removal, removal if run.asked else Removal()))
    start = origin_of(manifest) if method.name in RETRAININGS else None
    stops = start if start and start["code"] == "starting-point" else None
    return {
        "is-certain": method.name in CERTAIN_METHODS and not (doubts or stops),
        "doubts": doubts,
        "stops": stops,
        "without": run.job.without if method.name in CERTAIN_METHODS else (),
        "may-purge": not run.job.keep_old,
    }


def preview(job: Job, people: Sequence[NamedPerson] = ()) -> dict[str, Any]:
    """Work out what the job's request would cover and cost, and what its audit could show."""
    out = Path(str(job.settings.out))
    manifest, made = load_manifest(out, "federation"), []
    if people:
        batch = Batch(job, people)
        batch.manifest.keep_id_settings(job.settings.data)
        job, manifest, made = batch.job, batch.manifest, batch.requests()
        raise_all(batch.refusals)
        manifest.inbox += [request for _, request in made]
    rows = preflight.count_rows(job, manifest) if made and job.superlink is None else None
    named, lists = check_request(out, manifest, job), job.target.sample_lists
    # A request that is made again means the samples that its lists named the first time.
    if again := [r.removal for r in manifest.still_seen() if job.target and r.target == job.target]:
        named, lists = again[-1], {}
    named |= Removal(samples=dict.fromkeys(lists, ("unread",)))
    asked = InboxRequest(target=job.target, removal=named) if job.target else None
    if job.settings.public_weights:
        manifest.vouch_for_first_weights()
    run = Run(out, manifest, job, Reporter(), asked)
    new = run.removal - manifest.forgotten()
    if job.superlink is None:
        preflight.check_ids(job, manifest)
    listed = preflight.preview_lists(job, manifest) if lists and job.superlink is None else {}
    covered = _covered(manifest, new)
    covered += Counter({client: found["training-samples"] for client, found in listed.items()})
    method, reason = choose_method(run)
    is_due = not run.removal or is_needed(run, method)  # Only unread lists may name the data.
    facts = {
        "clients": new.clients,
        "classes": new.classes,
        "people": sum(map(len, new.people.values())),
        "rows-by-person": {} if rows is None else {p.title(): rows[r.name] for p, r in made},
        "training-samples": dict(covered),
        "listed": listed,
        "unread-lists": {client: lists[client] for client in sorted(lists.keys() - listed.keys())},
        "unknown-ids": unknown_ids(job, manifest.clients) if job.superlink else [],
        "already-forgotten": not is_due,
        "repeats-a-request": is_repeat(run) and is_due,
        "method": method.label,
        "method-reason": reason,
        **_certainty(run, method),
    }
    if method.name == EXACT:
        holders = SiteSums.of(out, manifest).holders(run.removal)
        return facts | {"asks": sorted(holders - set(manifest.requested().clients))}
    return facts | {
        "may-go-on-to-retrain": job.until_forgotten and method.name not in CERTAIN_METHODS,
        "needs-the-holders": method.strategy.needs_forgetting_clients,
        **_cost(run, method),
        **_expected_evidence(run, method, covered),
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
        yield "That has been unlearned, and would be tried again."
    for word, key in (("client", "clients"), ("class", "classes")):
        if facts[key]:
            yield f"It would remove {word} {quoted_list(facts[key])}."
    if facts["people"]:
        yield f"It would honour the requests of {facts['people']:,} people."
    for person, rows in facts["rows-by-person"].items():
        yield f"  {person}: " + (
            f"{rows:,} rows" if rows else "unknown, so it needs --confirm-absent"
        )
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
    if not facts["already-forgotten"]:
        yield from _method_sentences(facts)
    if facts["stops"]:
        yield f"The request would be recorded, and stop. {for_operator(facts['stops'])}"
    for doubt in facts["doubts"]:
        yield f"The verdict would be inconclusive. {for_operator(doubt)}"
    if facts["may-purge"] and not (facts["stops"] or facts["doubts"]):
        yield "Once the data is shown to be gone, the old models are deleted. See --keep-old."
    yield "Nothing was recorded or changed."


def _method_sentences(facts: dict[str, Any]) -> Iterator[str]:
    if facts["method"] == EXACT:
        yield f"Method: {EXACT}. The head would be solved anew from the retained sums."
        if facts["asks"]:
            yield f"Client {quoted_list(facts['asks'])} must be connected, to send sums afresh."
        else:
            yield "No site would be asked for its sums."
        return
    needs = "must stay connected" if facts["needs-the-holders"] else "are needed only for the audit"
    retrains = facts["method"].partition("@")[0] in RETRAININGS
    but = f" but {quoted_list(facts['without'])}" if facts["without"] else ""
    who = f"Every retained client{but} must be connected." if retrains else ""
    yield f"Method: {facts['method']}. " + (who or f"The clients that hold the data {needs}.")
    if facts["method-reason"]:
        yield facts["method-reason"]
    time = f": about {timedelta(seconds=math.ceil(facts['seconds']))}" if facts["seconds"] else ""
    rounds = ", ".join(f"{count} to {name}" for name, count in facts["most-rounds"].items())
    yield f"It plans {facts['planned-rounds']} rounds{time}."
    yield f"Rounds, at most: {rounds}. Training took {facts['rounds-trained']}."
    if facts["may-go-on-to-retrain"]:
        yield f"That is the first attempt. {DEFAULT_METHOD} may follow."
    if not retrains:
        yield from _on_evidence(facts)


def show_dry_run(job: Job, as_json: bool, people: Sequence[NamedPerson] = ()) -> None:
    """Print the preview of the job's request, in sentences or as JSON."""
    facts = preview(job, people)
    if as_json:
        terminal.emit(facts)
    else:
        terminal.say("\n".join(_sentences(facts)))
        for client, found in facts["listed"].items():
            for warning in found["warnings"]:
                terminal.warn(f"client {quoted(client)}: {warning}")
