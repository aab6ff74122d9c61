"""A request's receipt: what was forgotten, when and how, and what the audit found."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clients.common.errors import listing
from clients.protocol.instructions import Profile
from fugas_app.audit.assessment import ORIGINAL, cost
from fugas_app.audit.evidence import Evidence, Yardstick
from fugas_app.audit.measures import class_groups
from fugas_app.audit.probes import caveats, figures
from fugas_app.audit.verdict import Verdict, judge
from fugas_app.settings.keys import Settings
from fugas_app.store.files import read_stored, sha256_of, to_json, write_whole
from fugas_app.store.manifest import FORMAT_VERSION, Manifest, Request, library_versions, now
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, Row
from strategies import RETRAIN

Receipt = dict[str, Any]

BEFORE = "before"
_ADVICE = (
    "Try more recovery (--set recover.rounds=20), a gentler setting of the method, another "
    f"method, or --method {RETRAIN}; or accept the loss with --set "
    "audit.max-accuracy-drop. The data already takes no part in training."
)


def receipt_path(out: Path, request: Request) -> Path:
    return out / "receipts" / f"{request.folder}.json"


def read_receipts(out: Path, manifest: Manifest) -> list[Receipt]:
    closed = [request for request in manifest.ledger if request.status in ("done", "rejected")]
    return [read_stored(receipt_path(out, r), lambda p: json.loads(p.read_bytes())) for r in closed]


def _audit(
    folder: Path,
    stages: dict[str, PhaseFolder],
    profiles: Sequence[Profile],
    settings: Settings,
    holders: set[str],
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
    relapse, rows, summaries = PhaseFolder(folder / RELAPSE), [], []
    for stage, model in evidence.items():
        probed = relapse.done and stage == list(evidence)[-1]
        relapsed = Evidence(relapse.scores(), groups) if probed else None
        verdict = judge(
            model, Yardstick(evidence[ORIGINAL]), settings.audit.max_accuracy_drop, relapsed
        )
        if verdict.word == "forgotten" and (unmeasured := holders - (common & scoring)):
            verdict = Verdict(
                "inconclusive",
                f"Client {listing(unmeasured)} held some of the data, and could not score it.",
            )
        row = {"stage": stage} | figures(model, evidence[ORIGINAL], relapsed)
        if stage in stages:
            summaries.append(stages[stage].summary())
            row |= cost(summaries)
            if summaries[-1].diverged:
                verdict = Verdict("damaged", f"It diverged after round {summaries[-1].rounds}.")
        rows.append(row | {"verdict": verdict.word, "reason": verdict.reason})
    return rows


def _limits(
    manifest: Manifest,
    request: Request,
    profiles: Sequence[Profile],
    settings: Settings,
    rows: list[Row],
) -> Iterator[str]:
    yield (
        "The audit is evidence, not a guarantee. With no retrained model to compare with, it asks "
        "only whether the forgotten data stands out from held-out data of the same clients"
        + (", and whether the model has learnt its tracer." if "tracer_z" in rows[-1] else ".")
    )
    if not settings.tracer.strength:
        yield "There is no tracer, so much of what the model memorised could go unseen."
    if not any(profile.forget for profile in profiles):
        yield "No client could score the forgotten data, so forgetting itself was not measured."
    if "accuracy" not in rows[-1]:
        yield "The retained clients hold no test data, so accuracy was not checked."
    if request.started_over and any(training.assumed for training in manifest.trainings):
        yield "The settings of early trainings were not stored, so a later one's were replayed."
    if request.started_over and settings.weights:
        yield "The model was rebuilt from the starting weights, and keeps whatever they had learnt."
    elif request.method.name == RETRAIN:
        yield "The model was trained anew without this data, so it never saw it."


def write_receipt(
    out: Path, manifest: Manifest, request: Request, profiles: Sequence[Profile], settings: Settings
) -> Receipt:
    folder = out / request.folder
    stages = {stage: phase for stage in STAGES if (phase := PhaseFolder(folder / stage)).done}
    rows = _audit(folder, stages, profiles, settings, manifest.holders(request.removal))
    last = f"{request.folder}/{rows[-1]['stage']}"
    receipt = {
        "format-version": FORMAT_VERSION,
        "request": request.number,
        "status": "rejected" if rows[-1]["verdict"] == "damaged" else "done",
        "requested-at": request.requested_at,
        "finished-at": now(),
        "forgotten": {
            "clients": request.removal.clients,
            "classes": request.removal.classes,
            "samples": {client: len(prints) for client, prints in request.removal.samples.items()},
            "training-samples": sum(profile.count("forget") for profile in profiles),
        },
        "also-settles": [
            earlier.number
            for earlier in manifest.ledger[: request.number - 1]
            if request.started_over and earlier not in manifest.settled()
        ],
        "method": request.method.model_dump(),
        "account": stages[STAGES[0]].summary().account,
        "schedule": request.schedule,
        **{
            key: {"folder": name, "sha256": sha256_of(PhaseFolder(out / name).model)}
            for key, name in (("model-before", request.before), ("model-after", last))
        },
        "unshielded": [
            {"stage": stage, "round": row["round"], "client": client, "reason": reason}
            for stage, phase in stages.items()
            for row in phase.rows()
            for client, reason in row.get("missing", {}).items()
        ],
        "audit": rows,
        "limits": [
            *_limits(manifest, request, profiles, settings, rows),
            *caveats(Yardstick(Evidence(PhaseFolder(folder / BEFORE).scores()))),
        ],
        "versions": library_versions(),
    }
    write_whole(receipt_path(out, request), to_json(receipt, indent=1))
    return receipt


def subject(receipt: Receipt) -> str:
    forgotten = receipt["forgotten"]
    parts = [
        f"{word} {listing(forgotten[key])}"
        for key, word in (("clients", "client"), ("classes", "class"))
        if forgotten[key]
    ]
    parts += [f"{n} samples of client {listing([c])}" for c, n in forgotten["samples"].items()]
    return " and ".join(parts)


def describe(receipt: Receipt, path: Path) -> str:
    before, after = receipt["audit"][0], receipt["audit"][-1]
    if receipt["status"] == "rejected":
        return f"the new model was not adopted. {after['reason']} {_ADVICE}\nReceipt: {path}"
    lines = [f"Unlearned {subject(receipt)} with {receipt['method']['label']}."]
    lines += receipt["account"]
    if covered := receipt["forgotten"]["training-samples"]:
        lines.append(f"That covered {covered:,} training samples.")
    if "accuracy" in after:
        lines.append(f"Retained accuracy: {before['accuracy']:.3f} → {after['accuracy']:.3f}.")
    if "tracer_z" in after:
        bound = after.get("tracer_share_bound")
        lines.append(
            f"Tracer z: {before['tracer_z']:.2f} → {after['tracer_z']:.2f} "
            f"(p = {after['tracer_p']:.2g})."
            + (f" At most {bound:.0%} of the trace remains (95% bound)." if bound else "")
        )
    lines.append(f"Verdict: {after['verdict']}. {after['reason']}")
    if after["verdict"] in ("masked", "not-forgotten"):
        lines.append(
            "After a rebuild, that comes from its starting weights, from held-out data that is "
            "unlike the training data, or from chance."
            if receipt["method"]["name"] == RETRAIN
            else "The audit still sees the data. To be sure, give fugas forget DIR --method "
            f"{RETRAIN}."
        )
    return "\n".join([*lines, *receipt["limits"][1:], f"Receipt: {path}"])
