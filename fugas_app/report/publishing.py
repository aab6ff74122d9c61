"""Turn a stored run into results.csv, its report and its W&B runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.audit import paper_figures
from fugas_app.audit.comparison_audit import ORIGINAL, SeedAudit
from fugas_app.report.results import COLUMNS, RESULTS, own_headings, write_csv
from fugas_app.report.wandb_logging import Track, Tracker
from fugas_app.settings.job import Job
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import TrainingRecord
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import STAGES, PhaseFolder, Row


def _staged(rows: Sequence[Row]) -> Row:
    keys = (*COLUMNS[3:], *own_headings(rows))
    return {f"{row['stage']}/{key}": row[key] for row in rows for key in keys if key in row}


def method_track(audit: SeedAudit, label: str) -> Track:
    """Describe the W&B run of one method, for the seed and request of `audit`."""
    seed, manifest = audit.record.seed, audit.manifest
    options = next((method.options for method in manifest.methods if method.label == label), {})
    name = f"{label} seed {seed}"
    if audit.record.request:
        name += f" request {audit.record.request}"
    return Track(
        name=name,
        config={**manifest.settings.flat(), "method": label, "seed": seed, "options": options},
        phases=audit.phases(label),
        summary=lambda: _staged([finding.row for finding in audit.findings(label)]),
    )


def publish_comparison(
    out: Path,
    manifest: Manifest,
    tracker: Tracker,
    warn: Callable[[str], None],
    report: bool = True,
) -> None:
    """Write a comparison's results.csv and, with `report`, its page, and log both to W&B."""
    records = sorted(manifest.seeds, key=lambda record: (record.seed, record.request))
    audits = [SeedAudit(out, manifest, record) for record in records]
    findings = [finding for audit in audits for finding in audit.all_findings()]
    rows = [finding.row for finding in findings]
    columns = (*COLUMNS, *own_headings(rows))
    write_csv(out / RESULTS, columns, rows)
    warnings = [warning for audit in audits for warning in audit.warnings()]
    if any(column in row for row in rows for column in paper_figures.COLUMNS):
        warnings.append(paper_figures.NOTE)
    for warning in warnings:
        warn(warning)
    figures: list[Path] = []
    if report and findings:
        from fugas_app.report.comparison import write_comparison_report

        figures = write_comparison_report(out, manifest, audits, findings, warnings)
    labels = (ORIGINAL, *(method.label for method in manifest.methods))
    tracks = [method_track(a, label) for a in audits for label in labels if a.finished(label)]
    for track in tracks:
        tracker.complete(track)
    tracker.summarise(columns, rows, figures, [t for t in tracks if t.config["method"] != ORIGINAL])


def training_track(out: Path, manifest: Manifest, training: TrainingRecord) -> Track:
    """Describe the W&B run of one of a federation's trainings."""
    phases = {"trained": PhaseFolder(out / training.folder)}
    return Track(training.folder, manifest.settings.flat(), phases, dict)


def publish_federation(
    out: Path,
    manifest: Manifest,
    tracker: Tracker,
    damaged: Callable[[str], None],
    report: bool = True,
) -> None:
    """Write a federation's page, if `report` is set, and log its phases to W&B.

    A receipt that cannot be read is left out, and `damaged` is called with the reason.
    """
    config = manifest.settings.flat()
    receipts = []
    for request in (request for request in manifest.ledger if request.closed):
        try:
            receipts.append(read_receipt(out, request))
        except InputError as error:
            damaged(str(error))
    if report:
        from fugas_app.report.federation import write_federation_report

        write_federation_report(out, manifest, receipts)
    for training in manifest.trainings:
        if training.done:
            tracker.complete(training_track(out, manifest, training))
    for receipt in receipts:
        request = manifest.ledger[receipt["request"] - 1]
        phases = {stage: PhaseFolder(out / request.folder / stage) for stage in STAGES}
        told = config | {"method": request.method.label, "options": request.method.options}
        tracker.complete(Track(request.folder, told, phases, _staged(receipt["audit"]).copy))


def close_tracker(tracker: Tracker, out: Path, warn: Callable[[str], None]) -> None:
    """Wait until everything has been sent to W&B, and warn if that failed."""
    if failure := tracker.close():
        warn(f"W&B failed ({failure}). The run is whole; send it later with `fugas upload {out}`.")


def publish_and_close(out: Path, job: Job, warn: Callable[[str], None]) -> None:
    """At the end of a federation's job: write its page, and send it to W&B."""
    tracker = Tracker(job.settings.wandb, out)
    try:
        publish_federation(out, load_manifest(out), tracker, warn, job.report)
    finally:
        close_tracker(tracker, out, warn)
