"""The page's tables and figure of U-LiRA, from per-sample.csv."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from fugas_app.audit.comparison_audit import ORIGINAL
from fugas_app.report.attack_figures import plot_work
from fugas_app.report.figure_style import method_styles, shared_legend
from fugas_app.report.results import Line, lines_of, read_csv
from fugas_app.report.tables import markdown
from results.experiment import work
from strategies import DEFAULT_METHOD, RETRAIN, RETRAININGS, UNDO

FILE = Path(__file__).with_name("per-sample.csv")
TASKS = {
    "even": "Even images",
    "skewed": "Skewed images",
    "cnn": "CIFAR-10, a CNN",
    "regression": "A regression",
    "text": "Memorised text",
    "digits": "Digits*",
}


def lines_in(task: str) -> dict[str, Line]:
    """Each method's line: after recovery if it is a rival, since ours end with their own repair."""
    lines = lines_of(row for row in read_csv(FILE) if row["run"] == task)
    ours = (*RETRAININGS, UNDO)
    return {n.method: n for n in lines if n.stage != "recovered" or n.method not in ours}


def _by_seed(line: Line) -> str:
    return ", ".join(f"{auc:.2f}".removeprefix("0") for auc in line.values("ulira_auc"))


def _utility(line: Line, retrain: Line) -> str:
    column = next(column for column in ("rmse", "loss", "accuracy") if line.values(column))
    own, usual = (fmean(side.values(column)) for side in (line, retrain))
    if column == "accuracy":
        return f"accuracy {own - usual:+.3f}"
    return f"{'RMSE' if column == 'rmse' else column} {own / usual - 1:+.1%}"


def task_table() -> str:
    """Build the table of `fugas-undo` on each task, beside the two retrainings."""
    heading = ["Task", "Original", "Retrain", DEFAULT_METHOD, UNDO, "Its mean", "Its utility"]
    body = []
    for task, name in TASKS.items():
        lines = lines_in(task)
        retrain, fast, undo = (lines[method] for method in (RETRAIN, DEFAULT_METHOD, UNDO))
        leaks = map(_by_seed, (lines[ORIGINAL], retrain, fast, undo))
        costs = _utility(undo, retrain), work(undo, retrain), work(fast, retrain)
        body.append([name, *leaks, f"{undo.mean('ulira_auc'):.3f}", *costs])
    return markdown([[*heading, "Its work", f"Work of {DEFAULT_METHOD}"], *body])


def method_table() -> str:
    """Build the table of every method on the task `even`, from the least leak to the most."""
    lines = lines_in("even")
    body = [
        [
            *(line.method, work(line, lines[RETRAIN]), f"{line.mean('accuracy'):.3f}"),
            *map(line.cell, ("ulira_auc", "ulira_tpr_at_1pct")),
            f"{line.mean('retained_ulira_auc'):.2f}",
        ]
        for line in sorted(lines.values(), key=lambda line: fmean(line.values("ulira_auc")))
    ]
    heading = ["Method", "Work", "Accuracy", "AUC", "TPR at 1%", "AUC on data that stays"]
    return markdown([heading, *body])


def draw(file: Path) -> None:
    """Plot every method's work against its leak."""
    lines = lines_in("even")
    figure = Figure(figsize=(9, 5), layout="constrained")
    styles = method_styles([*lines], {method: method.partition("@")[0] for method in lines})
    plot_work(figure.add_subplot(), [*lines.values()], styles)
    shared_legend(figure, "outside right upper", columns=1)
    figure.savefig(file, dpi=110)
