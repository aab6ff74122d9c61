"""The page's tables and figure of the canaries, from the rows that canaries.py wrote."""

from pathlib import Path

from matplotlib.figure import Figure

from fugas_app.audit.probes.tracer import ALARM
from fugas_app.report.figure_style import BLUE, GREY, RED
from fugas_app.report.results import Line, lines_of, read_csv
from strategies import TRUSTED_METHODS

FILE = Path(__file__).with_name("canaries.csv")


def lines_in(run: str) -> dict[str, Line]:
    """Return one run's lines, by method."""
    return {line.method: line for line in lines_of(r for r in read_csv(FILE) if r["run"] == run)}


def draw_together(file: Path) -> None:
    """Plot the canaries' z against the tracer's, with a panel per method and a dot per seed."""
    lines = lines_in("together")
    original = lines.pop("original")
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(3, 6, sharex=True, sharey=True).ravel()
    for spare in panels[1 + len(lines) :]:
        spare.set_visible(False)
    for axes, (name, line) in zip(panels, [("original", original), *lines.items()], strict=False):
        trusted = name.partition("@")[0] in (*TRUSTED_METHODS, "original")
        axes.axvspan(-ALARM, ALARM, color=GREY, alpha=0.15, linewidth=0)
        axes.axhspan(-ALARM, ALARM, color=GREY, alpha=0.15, linewidth=0)
        ends = [[0, original.mean(column)] for column in ("tracer_z", "canary_z")]
        axes.plot(*ends, color=GREY, linestyle=":")
        for row in line.rows:
            axes.scatter(
                row["tracer_z"],
                row["canary_z"],
                c=BLUE if trusted else RED,
                marker="x" if row["verdict"] == "damaged" else "o",
                zorder=2,
            )
        axes.set_title(name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Ordinary data: tracer z")
    figure.supylabel("Canary z")
    figure.savefig(file, dpi=100)
