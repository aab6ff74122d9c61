"""One report over several comparisons."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clients.common.errors import InputError, quoted
from fugas_app.audit.comparison_audit import SeedAudit
from fugas_app.report import outcome_figures, tables
from fugas_app.report.figure_style import Drawing, draw_all, method_styles
from fugas_app.report.page import REPORT, PageSection, verdict_key, write_page
from fugas_app.report.results import (
    COLUMNS,
    RESULTS,
    Line,
    lines_of,
    own_headings,
    summary_table,
    write_csv,
)
from fugas_app.settings.name_checks import display_names, with_names
from fugas_app.store.files import write_whole
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest

_WRITTEN = {RESULTS, REPORT, "results.md", "results.tex", "figures"}


def _differences(manifests: dict[str, Manifest]) -> list[list[str]]:
    flats = [manifest.settings.flat() for manifest in manifests.values()]
    rows = [
        [key, *(json.dumps(flat.get(key), ensure_ascii=False) for flat in flats)]
        for key in flats[0]
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1 and row[0] not in ("out", "names")]
    return [["Setting", *manifests], *differing]


def report_across(folders: Sequence[Path], out: Path, given: Sequence[str]) -> list[list[str]]:
    """Write a joint report of several comparisons to `out`, and return its table of results.

    `given` holds further display names for the methods.
    """
    titles = [folder.resolve().name for folder in folders]
    titles = titles if len(set(titles)) == len(titles) else list(map(str, folders))
    manifests = {t: load_manifest(f, "comparison") for t, f in zip(titles, folders, strict=True)}
    for entry in out.glob("[!.]*"):
        if entry.name not in _WRITTEN:
            raise InputError(f"{out} holds {quoted(entry.name)}. Choose a new folder for --out.")
    stored = [manifest.settings for manifest in manifests.values()]
    joint = {key: tuple(x for s in stored for x in getattr(s, key)) for key in ("methods", "names")}
    names = display_names(with_names(stored[0].model_copy(update=joint), given))
    lines: dict[str, list[Line]] = {}
    for title, folder in dict(zip(titles, folders, strict=True)).items():
        audits = (SeedAudit(folder, manifests[title], record) for record in manifests[title].seeds)
        found = (
            finding.row | {"run": title} for audit in audits for finding in audit.all_findings()
        )
        lines[title] = lines_of(found, names)
    every = [line for own in lines.values() for line in own]
    rows = [row for line in every for row in line.rows]
    summary = summary_table(every)
    write_csv(out / RESULTS, (*COLUMNS, "run", *own_headings(rows)), rows)
    write_whole(out / "results.md", tables.markdown(summary))
    write_whole(out / "results.tex", tables.latex(summary))
    styles = method_styles(list(dict.fromkeys(line.method for line in every)), names)
    drawings: list[Drawing] = [
        (
            f"tradeoff-{number}",
            title,
            "The aim is Retrain, the star.",
            partial(outcome_figures.tradeoff_figure, own, styles),
        )
        for number, (title, own) in enumerate(lines.items(), start=1)
    ]
    sections = [
        PageSection("Results", ["Each method is judged by the Retrain of its own run."], [summary]),
        PageSection("Where the runs differ", (), [_differences(manifests)]),
        verdict_key(),
    ]
    lead = f"{len(manifests)} comparisons. The settings at the end are the first one's."
    write_page(out, manifests[titles[0]], lead, [], sections, draw_all(out / "figures", drawings))
    return summary
