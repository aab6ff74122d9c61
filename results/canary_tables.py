"""The page's tables and figure of the canaries, from the rows that canaries.py wrote."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from fugas_app.audit.probes.tracer import ALARM
from fugas_app.report.figure_style import BLUE, GREY, RED
from fugas_app.report.results import Line, lines_of, read_csv
from fugas_app.report.tables import markdown
from strategies import TRUSTED_METHODS

FILE = Path(__file__).with_name("canaries.csv")
TASKS = {
    "cifar10-augmented": "cifar10-augmented",
    "text": "Text with LoRA",
    "resnet": "A fine-tuned ResNet-18",
    "heart": "Four hospitals' table",
}


def lines_in(run: str) -> dict[str, Line]:
    """Return one run's lines, by method."""
    return {line.method: line for line in lines_of(r for r in read_csv(FILE) if r["run"] == run)}


def _by_seed(line: Line) -> str:
    return ", ".join(f"{z:.1f}" for z in line.values("canary_z"))


def task_table() -> str:
    """Build the table of each task's z and verdicts by seed, and the canaries' cost in accuracy."""
    body = []
    for run, name in TASKS.items():
        lines = lines_in(run)
        plain, planted = (lines[m].values("accuracy") for m in ("no canaries", "original"))
        costs = [without - with_ for without, with_ in zip(plain, planted, strict=True)]
        judged = [f"{_by_seed(lines[m])}: {lines[m].verdict()}" for m in ("fugas-undo", "continue")]
        cost = f"{fmean(costs):.3f} ({', '.join(f'{cost:.3f}' for cost in costs)})"
        body.append([name, _by_seed(lines["original"]), *judged, f"{fmean(plain):.3f}", cost])
    heading = ["Task", "The original's z", "fugas-undo", "continue"]
    return markdown([[*heading, "Accuracy without canaries", "Cost in accuracy"], *body])


def method_table() -> str:
    """Build the table of every method on the preset cifar10-augmented."""
    lines = lines_in("cifar10-methods")
    whole = sum(lines["retrain"].values("samples_processed"))
    body = [
        [
            name,
            "" if name == "original" else f"{sum(line.values('samples_processed')) / whole:.0%}",
            *map(line.cell, ("accuracy", "canary_z", "relapse_canary_z")),
            line.verdict(),
        ]
        for name, line in lines.items()
    ]
    return markdown([["Method", "Work", "Accuracy", "Canary z", "After relapse", "Verdict"], *body])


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
