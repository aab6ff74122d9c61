"""`fugas report`: write the page of a stored run, or a joint page of several comparisons."""

from collections.abc import Sequence
from pathlib import Path

from fugas_app import terminal
from fugas_app.operations.publishing import publish, show_results
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.name_checks import with_names
from fugas_app.store.files import exclusive
from fugas_app.store.manifest_file import load_manifest


def report(out: Path, names: Sequence[str] = ()) -> None:
    """Write one run's report again, after storing any new display `names` for its methods."""
    manifest = load_manifest(out)
    if names:
        with exclusive(out):
            manifest = load_manifest(out, "comparison")
            manifest.settings = with_names(manifest.settings, names)
            manifest.save(out)
    publish(out, WandbSettings())
    if manifest.kind == "comparison":
        show_results(out)
    terminal.say(f"Report: {out / 'report.html'}")


def report_several(folders: Sequence[Path], out: Path | None, names: Sequence[str]) -> None:
    """Write one report that sets several comparisons side by side."""
    from fugas_app.report.joint_report import report_across

    out = out or folders[0].resolve().with_name("+".join(f.resolve().name for f in folders)[:200])
    terminal.show_table(report_across(folders, out, names))
    terminal.say(f"Report: {out / 'report.html'}")
