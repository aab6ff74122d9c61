"""Delete what a federation's folder still holds of forgotten data."""

from collections.abc import Callable
from pathlib import Path

from fugas_app import terminal
from fugas_app.audit.receipt_text import describe_purge, still_open
from fugas_app.certificate.issuing import issue_due
from fugas_app.events import append_to_log
from fugas_app.store.files import LOG, exclusive
from fugas_app.store.integrity import current_phase, require_up_to_date
from fugas_app.store.manifest import MANIFEST, Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.purge import KEPT, OUT_OF_REACH, Purgeable, erase, foreign_files, purgeable_in
from fugas_app.store.recovery import finish_interrupted
from fugas_app.store.sum_files import SUMS

_LIMITS = "Purging cannot reach:\n" + ";\n".join(f"  - {s}" for s in OUT_OF_REACH) + f".\n{KEPT}"


def _show(out: Path, manifest: Manifest, found: Purgeable) -> None:
    terminal.say("These still carry forgotten data:")
    for file in found.files:
        terminal.say(f"  {file}")
    for file in found.histories:
        terminal.say(f"  {file} (only the forgotten clients' update norms)")
    for phase in found.recorded:
        is_current = phase == out / str(manifest.current)
        loss = " (later requests will have no record)" if is_current else ""
        terminal.say(f"  {phase / SUMS}{loss}")
    if found.counted:
        terminal.say(f"  {out / MANIFEST} (only the forgotten clients' class counts)")


def _renew_report(out: Path, manifest: Manifest) -> None:
    from fugas_app.report.page import REPORT
    from fugas_app.report.publishing import publish_federation
    from fugas_app.report.wandb_logging import Tracker
    from fugas_app.settings.keys import WandbSettings

    if manifest.purges and (out / REPORT).exists():
        publish_federation(out, manifest, Tracker(WandbSettings(), out), terminal.warn)


def purge_folder(out: Path, confirmed: Callable[[], bool]) -> None:
    """List what still carries forgotten data, and delete it if `confirmed()` is true."""
    load_manifest(out, "federation")
    with exclusive(out):
        manifest = load_manifest(out, "federation")
        require_up_to_date(out, manifest)
        if manifest.current:
            current_phase(out, manifest).weights()  # It is the one model that will be left.
        found = purgeable_in(out, manifest)
        for sentence in still_open(manifest):
            terminal.warn(sentence)
        for file in foreign_files(out, manifest):
            terminal.warn(f"{file} is not one of the run's own files, and stays. Is it a copy?")
        if any(found):
            _show(out, manifest, found)
        else:
            terminal.say(f"Nothing in {out} is left to purge.")
        terminal.say(_LIMITS)
        if any(found) and not confirmed():
            terminal.say("Nothing was deleted. To delete, add --yes.")
            return
        if any(found) or manifest.purges:  # The last one may have been stopped at any point.
            finish_interrupted(out, manifest, terminal.warn)
        if any(found) or manifest.unfinished_purge():
            append_to_log(out / LOG, "start", "fugas purge")
            purge = erase(out, manifest, found)
            closing = f"{describe_purge(purge)} Receipt: {out / purge.receipt_file}"
            append_to_log(out / LOG, "done", closing)
            terminal.say(f"Purged. {closing}")
        for sentence in issue_due(out, manifest, terminal.warn) if manifest.purges else ():
            terminal.say(sentence)
        _renew_report(out, manifest)
