"""Audit the stages of a request on a trained model, and find what the audit could not see."""

from collections.abc import Iterator
from dataclasses import replace

from flwr.common import ndarrays_to_parameters

from clients.common.errors import quoted_list
from clients.protocol.problems import REGRESSION
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.findings import Finding, finding
from fugas_app.audit.measures import class_groups
from fugas_app.audit.probes import caveats, figures
from fugas_app.audit.verdict import Verdict, damage, judge, planted_trace
from fugas_app.federation.members import Federation
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.rounds.measuring import read_earlier_traces
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import FORGOTTEN, INCONCLUSIVE, LedgerRequest
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, Row

BEFORE = "before"
"""In a request's folder: the scores of the model that it began with."""


def _earlier_traces(
    federation: Federation, manifest: Manifest, request: LedgerRequest, model: PhaseFolder
) -> list[Row]:
    """Read in the new model the data of each earlier request that no retraining has followed."""
    done = [e for e in manifest.since_retraining() if e.status == "done" and e.unlearned]
    # Of several attempts at the same data, the last one stands for all.
    latest = [
        earlier
        for place, earlier in enumerate(done)
        if all(earlier.unlearned - later.unlearned for later in [*done[place + 1 :], request])
    ]
    if request.clean or not (latest and manifest.settings.leaves_traces):
        return []
    return read_earlier_traces(federation, ndarrays_to_parameters(model.weights()), latest)


def _blind_spots(
    manifest: Manifest, request: LedgerRequest, scoring: set[str], last: Row, baselines: Baselines
) -> Iterator[Finding]:
    if "canary_z" in last:
        yield finding("canaries")
    elif not manifest.settings.tracer.strength:
        yield finding("no-planted-test")
    if request.looks > 1:
        yield finding("looks", count=request.looks)
    if not scoring:
        yield finding("not-measured")
    removal, holders = request.removal, manifest.holders(request.removal)
    unscored = holders - scoring if removal.classes else set()
    for client in holders:
        record = manifest.clients[client]
        has_lost = record.lost and (client in removal.clients or removal.classes)
        if has_lost or set(removal.samples.get(client, ())) & set(record.absent):
            unscored.add(client)
    if unscored:
        yield finding("partly-measured", clients=unscored)
    yield from (finding("weak-test", reason=reason) for reason in caveats(baselines))


def _on_the_schema(manifest: Manifest, request: LedgerRequest) -> Iterator[Finding]:
    form = manifest.form
    if request.scale:
        yield from () if request.scale.is_whole else [finding("column-kinds")]
    elif (
        manifest.scaling
        or form.canary_levels
        or form.task == REGRESSION
        or any(feature.fill for feature in form.features)
    ):
        yield finding("column-scales")
    if request.started_over and any(training.assumed for training in manifest.trainings):
        yield finding("assumed-recipe")


def audit_request(
    federation: Federation, run: Run, request: LedgerRequest, baselines: Baselines
) -> Outcome:
    """Judge the old model, which `baselines` holds, and the model of each finished stage."""
    manifest, limits, folder = run.manifest, run.job.settings.audit, run.out / request.folder
    profiles = [member.profile for member in federation.members.values()]
    stages = {stage: phase for stage in STAGES if (phase := PhaseFolder(folder / stage)).done}
    scores = {ORIGINAL: baselines.original.scores} | {s: p.scores() for s, p in stages.items()}
    # Accuracies compare only over the clients that answered every time.
    common = sorted(set.intersection(*(set(each.tallies) for each in scores.values())))
    scoring, groups = {p.client for p in profiles if p.forget}, class_groups(profiles)
    evidence = {
        stage: Evidence(replace(each, tallies={c: each.tallies[c] for c in common}), groups)
        for stage, each in scores.items()
    }
    baselines, relapse = (
        replace(baselines, original=evidence[ORIGINAL]),
        PhaseFolder(folder / RELAPSE),
    )
    rows, last = list[Row](), list(evidence)[-1]
    for place, (stage, model) in enumerate(evidence.items()):
        relapsed = Evidence(relapse.scores(), groups) if relapse.done and stage == last else None
        own = replace(baselines, trusts_canaries=True) if stage == ORIGINAL else baselines
        verdict = judge(model, own, limits.max_accuracy_drop, relapsed, limits.max_loss_rise)
        if verdict.word == FORGOTTEN and (
            away := set(request.holders) - scoring.intersection(common)
        ):
            reason = f"Client {quoted_list(away)} held some of the data, and could not score it."
            verdict = Verdict(INCONCLUSIVE, reason)
        spent = cost([phase.summary() for phase in stages.values()][:place]) if place else {}
        rows.append({"stage": stage} | figures(model, baselines.original, relapsed))
        rows[-1] |= spent | verdict.row()
    outcome = Outcome(
        stages,
        rows,
        samples=sum(profile.count("forget") for profile in profiles),
        account=list(stages[STAGES[0]].summary().account),
        findings=list(_on_the_schema(manifest, request)),
        blind_spots=list(_blind_spots(manifest, request, scoring, rows[-1], baselines)),
        harm=damage(evidence[last], baselines, limits.max_accuracy_drop, limits.max_loss_rise),
        is_measured=all({"accuracy", "loss"} & row.keys() for row in (rows[0], rows[-1])),
        trace=planted_trace(evidence[last], baselines),
    )
    for client in request.scale.in_doubt if request.scale else ():
        reason = "its file is read differently without the forgotten rows"
        outcome.doubts.append(finding("shaped-totals", client=client, reason=reason))
    if any(phase.summary().told_poison for phase in stages.values()):
        outcome.findings.append(finding("told-poison"))
    if not (outcome.harm or stages[last].summary().diverged):
        outcome.earlier = _earlier_traces(federation, manifest, request, stages[last])
    return outcome
