"""Audit a request's stages, and gather what its receipt is to say."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from clients.common.errors import quoted_list
from clients.protocol.instructions import Profile
from fugas_app.audit.caveats import limits, on_earlier_requests, unscored
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.measures import class_groups
from fugas_app.audit.probes import caveats, figures
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.receipt_file import Outcome, write_receipt
from fugas_app.audit.receipt_text import Receipt
from fugas_app.audit.verdict import Verdict, judge
from fugas_app.settings.keys import Settings
from fugas_app.store.attempts import methods_behind
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, Row
from strategies import RETRAININGS

BEFORE = "before"


def _audit(
    folder: Path,
    stages: dict[str, PhaseFolder],
    profiles: Sequence[Profile],
    settings: Settings,
    holders: set[str],
    looks: int,
    trusted: bool,
) -> list[Row]:
    scores = {ORIGINAL: PhaseFolder(folder / BEFORE).scores()}
    scores |= {stage: phase.scores() for stage, phase in stages.items()}
    # Accuracies compare only over the clients that answered every time.
    common = set.intersection(*(set(s.tallies) for s in scores.values()))
    scoring = {profile.client for profile in profiles if profile.forget}
    groups = class_groups(profiles)
    evidence = {
        stage: Evidence(replace(s, tallies={c: s.tallies[c] for c in sorted(common)}), groups)
        for stage, s in scores.items()
    }
    relapse = PhaseFolder(folder / RELAPSE)
    rows, summaries = [], []
    for stage, model in evidence.items():
        probed = relapse.done and stage == list(evidence)[-1]
        relapsed = Evidence(relapse.scores(), groups) if probed else None
        baselines = Baselines(
            evidence[ORIGINAL],
            looks=looks,
            trusts_canaries=trusted or stage == ORIGINAL,
            starts_clean=settings.starts_clean,
        )
        verdict = judge(
            model,
            baselines,
            settings.audit.max_accuracy_drop,
            relapsed,
            settings.audit.max_loss_rise,
        )
        if verdict.word == "forgotten" and (unmeasured := holders - (common & scoring)):
            verdict = Verdict(
                "inconclusive",
                f"Client {quoted_list(unmeasured)} held some of the data, and could not score it.",
            )
        row = {"stage": stage} | figures(model, evidence[ORIGINAL], relapsed)
        if stage in stages:
            summaries.append(stages[stage].summary())
            row |= cost(summaries)
            if summaries[-1].diverged:
                verdict = Verdict("damaged", f"It diverged after round {summaries[-1].rounds}.")
        rows.append(row | {"verdict": verdict.word, "reason": verdict.reason})
    return rows


def _adopted_stages(
    out: Path,
    manifest: Manifest,
    request: LedgerRequest,
    profiles: Sequence[Profile],
    settings: Settings,
) -> tuple[dict[str, PhaseFolder], list[Row], list[str]]:
    """Return the stages that count, their audit, and the method's own account of its work."""
    folder = out / request.folder
    holders = {*manifest.holders(request.removal), *request.holders}
    stages = {stage: phase for stage in STAGES if (phase := PhaseFolder(folder / stage)).done}
    trusted = trusts_canaries(methods_behind(manifest, request))
    rows = _audit(folder, stages, profiles, settings, holders, request.looks, trusted)
    account = list(stages[STAGES[0]].summary().account)
    if request.method_reason:
        account.insert(0, request.method_reason)
    # A retrained model is complete before its recovery, which can end on a low swing.
    if (
        request.method.name in RETRAININGS
        and rows[-1]["verdict"] == "damaged" != rows[1]["verdict"]
    ):
        account.append(f"Its recovery was set aside. {rows[-1]['reason']}")
        stages = {STAGES[0]: stages[STAGES[0]]}
        rows = _audit(folder, stages, profiles, settings, holders, request.looks, trusted)
    if rows[-1]["verdict"] == "forgotten" and any(unscored(manifest, request)):
        rows[-1]["reason"] += " That speaks only for the data that the sites still have."
    return stages, rows, account


def close_request(
    out: Path,
    manifest: Manifest,
    request: LedgerRequest,
    profiles: Sequence[Profile],
    settings: Settings,
    earlier_traces: Callable[[PhaseFolder], list[Row]],
) -> Receipt:
    """Adopt or reject a request's model, and write its draft receipt.

    Neither counts until the caller has saved the manifest. `earlier_traces` reads the earlier
    requests' data in a model.
    """
    stages, rows, account = _adopted_stages(out, manifest, request, profiles, settings)
    last = f"{request.folder}/{rows[-1]['stage']}"
    before = Evidence(PhaseFolder(out / request.folder / BEFORE).scores())
    earlier = [] if rows[-1]["verdict"] == "damaged" else earlier_traces(PhaseFolder(out / last))
    trusted = trusts_canaries(methods_behind(manifest, request))
    said = [
        *limits(manifest, request, profiles, settings, stages, rows),
        *caveats(Baselines(before, trusts_canaries=trusted, starts_clean=settings.starts_clean)),
        *on_earlier_requests(earlier),
    ]
    samples = sum(profile.count("forget") for profile in profiles)
    outcome = Outcome(stages, rows, account, said, samples, earlier)
    return write_receipt(out, manifest, request, outcome)
