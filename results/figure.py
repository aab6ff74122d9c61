"""The page's figure: what each method leaves of the data, beside the accuracy that it keeps."""

from pathlib import Path

from matplotlib.figure import Figure

from fugas_app.audit.probes.tracer import ALARM
from fugas_app.report.figure_style import BLUE, GREY, RED
from results.experiment import Experiment

PANELS = (
    ("traced", "tracer_z", "Ordinary data: tracer z"),
    ("backdoor", "asr", "A backdoor: ASR"),
)


def draw(file: Path) -> None:
    """Draw the figure from the stored result files, and save it to `file`."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True, width_ratios=[3, 2, 3, 2])
    for place, (name, probe, title) in enumerate(PANELS):
        lines = Experiment(name).lines
        colours = [BLUE if "forgotten" in line.verdicts() else RED for line in lines.values()]
        for axes, column, heading in zip(
            panels[2 * place :], (probe, "accuracy"), (title, "Accuracy"), strict=False
        ):
            axes.scatter(
                [line.mean(column) for line in lines.values()],
                range(len(lines)),
                c=colours,
                zorder=2,
            )
            axes.axvline(lines["retrain"].mean(column), color=GREY, linestyle=":")
            axes.set_title(heading, fontsize=11)
            axes.grid(axis="y", alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    panels[0].axvspan(-ALARM, ALARM, color=GREY, alpha=0.15, linewidth=0)
    methods = list(Experiment(PANELS[0][0]).lines)
    panels[0].set_yticks(range(len(methods)), methods)
    panels[0].invert_yaxis()
    figure.savefig(file, dpi=110)
