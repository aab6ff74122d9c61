"""The report of a federation: its receipts, and how its model developed."""

from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import quoted_list
from fugas_app.audit.receipt_text import Receipt, describe_purge, still_open, subject, summary_of
from fugas_app.report.curves import (
    CANARY_CAPTION,
    LOSS_CAPTION,
    TRACER_CAPTION,
    Curve,
    angles_figure,
    loss_figure,
    progress_figure,
    tracer_figure,
)
from fugas_app.report.figure_style import Drawing, draw_all
from fugas_app.report.outcome_figures import mix_figure
from fugas_app.report.page import PageSection, verdict_key, write_page
from fugas_app.report.results import HEADINGS, Line, own_headings
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import PurgeRecord
from fugas_app.store.phase import STAGES, PhaseFolder, staged_rows
from fugas_app.store.purge import KEPT, KINDS, OUT_OF_REACH

_MOST_DRAWN = 3
"""The figures show only the last requests, or each request would take longer than the last."""
_ENDS_ONLY = (
    " A client that leaves, and takes no part in the rounds, is read only at the end of each phase."
    " The lines in between are not measured."
)


def _purged(manifest: Manifest, number: int) -> str:
    if number not in {request.number for request in manifest.settled()}:
        return "no: this attempt did not honour the request"
    if purge := manifest.purge_of(number):
        return f"at {purge.finished_at}, by purge {purge.number}"
    if manifest.settings.is_exact:
        return "not needed: the request deletes the earlier head and sums itself"
    return "no purge is on record"


def _purge_section(purge: PurgeRecord) -> PageSection:
    if not purge.closed:
        return PageSection(f"Purge {purge.number}", [describe_purge(purge)])
    deleted = [[KINDS[kind], name] for kind in KINDS for name in purge.deleted.get(kind, ())]
    texts = [
        f"{describe_purge(purge)} It ended at {purge.finished_at}, and its signed receipt is "
        f"{purge.receipt_file}.",
        f"It could not reach {'; '.join(OUT_OF_REACH)}.",
        KEPT,
    ]
    return PageSection(f"Purge {purge.number}", texts, [[["Deleted", "Where, or whose"], *deleted]])


def _receipt_section(manifest: Manifest, receipt: Receipt) -> PageSection:
    rows = receipt["audit"]
    headings = {column: HEADINGS[column] for column in ("accuracy", "rmse", "loss", "tracer_z")}
    headings |= {"tracer_p": "p of that z", "tracer_share_bound": "Trace left, at most"}
    headings |= {"canary_z": HEADINGS["canary_z"], "canary_p": "p of the canaries' z"}
    headings |= {"canary_share_bound": "Canaries' trace left, at most"} | HEADINGS
    headings |= {"forget_accuracy": "On forgotten data"} | own_headings(rows)
    used = [column for column in headings if any(column in row for row in rows)]
    audit = [
        [row["stage"], *map(Line("", "", [row]).cell, used), row["verdict"], row["reason"]]
        for row in rows
    ]
    missed = {gap["client"] for gap in receipt["unshielded"]}
    facts = [
        ["Receipt", ""],
        ["Outcome", receipt.get("summary") or summary_of(rows[-1]["verdict"])],
        ["Method", receipt["method"]["label"]],
        ["Reference", receipt.get("reference") or "none"],
        ["Requested", receipt["requested-at"]],
        ["Finished", receipt["finished-at"]],
        ["Purged", _purged(manifest, receipt["request"])],
        ["Training samples covered", str(receipt["forgotten"]["training-samples"])],
        ["SHA-256 before", receipt["model-before"]["sha256"]],
        ["SHA-256 after", receipt["model-after"]["sha256"]],
        [
            "Remaining clients",
            f"Client {quoted_list(missed)} missed a round."
            if missed
            else "None missed a round that it was asked to take part in.",
        ],
    ]
    heading = ["Stage", *map(headings.__getitem__, used), "Verdict", "Reason"]
    title = f"Request {receipt['request']}: {subject(receipt)}"
    return PageSection(title, [*receipt["account"], *receipt["limits"]], [[heading, *audit], facts])


def _count_clients(manifest: Manifest) -> str:
    left = len(manifest.forgotten().clients)
    leaving = len(manifest.outstanding().clients)
    parts = [f"{len(manifest.clients)} client{'' if len(manifest.clients) == 1 else 's'}"]
    if left:
        parts.append(f"of which {left} {'has' if left == 1 else 'have'} left")
    if leaving:
        verb = "is" if leaving == 1 else "are"
        parts.append(f"{'and' if left else 'of which'} {leaving} {verb} leaving")
    return ", ".join(parts)


def write_federation_report(out: Path, manifest: Manifest, receipts: Sequence[Receipt]) -> None:
    """Write a federation's report.html, with a section for each receipt, and its figures."""
    trainings = {
        training.folder: PhaseFolder(out / training.folder) for training in manifest.trainings
    }
    curves = [Curve("training", [staged_rows(trainings)])]
    for receipt in receipts[-_MOST_DRAWN:]:
        request = manifest.ledger[receipt["request"] - 1]
        rows = staged_rows({stage: PhaseFolder(out / request.folder / stage) for stage in STAGES})
        start = {} if request.started_over else receipt["audit"][0]
        curves.append(Curve(f"request {request.number}", [rows], start))
    left = manifest.requested().clients
    counts = {
        client: record.classes for client, record in manifest.clients.items() if client not in left
    }
    drawings: list[Drawing] = [
        (
            "rounds",
            "Accuracy by round",
            "On the retained clients' held-out data.",
            lambda: progress_figure(curves, {}),
        ),
        ("loss", "The loss by round", LOSS_CAPTION, lambda: loss_figure(curves)),
        (
            "tracer",
            "The tracer by round",
            TRACER_CAPTION + (_ENDS_ONLY if manifest.superlink else ""),
            lambda: tracer_figure(curves),
        ),
        (
            "canaries",
            "The canaries by round",
            CANARY_CAPTION + (_ENDS_ONLY if manifest.superlink else ""),
            lambda: tracer_figure(curves, "canary_z"),
        ),
        (
            "angles",
            "Conflict with the retained clients",
            "Above 90°, a step works against that client.",
            lambda: angles_figure(curves),
        ),
        (
            "classes",
            "Each client's classes",
            "Clients that have left are not shown.",
            lambda: mix_figure(counts, manifest.form.classes, ()),
        ),
    ]
    made = f"Trained for {rounds_trained(out, manifest)} rounds."
    if manifest.settings.is_exact:  # It has no rounds to draw.
        made, drawings = "An exact head, solved from the sites' sums.", []
    write_page(
        out,
        manifest,
        f"{_count_clients(manifest)}. {made} "
        f"The current model is in {manifest.current or 'no folder yet'}.",
        still_open(manifest),
        [
            *(_receipt_section(manifest, receipt) for receipt in reversed(receipts)),
            *map(_purge_section, reversed(manifest.purges)),
            *([verdict_key()] if receipts else []),
        ],
        draw_all(out / "figures", drawings),
    )
