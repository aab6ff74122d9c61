"""The page's tables of the FUGAS paper's protocol, from the comparisons in `paper/`."""

from collections.abc import Mapping, Sequence
from statistics import stdev

from fugas_app.report.results import Line
from fugas_app.report.tables import markdown
from results.experiment import Experiment

_NO_FLOOR = "fugas-paper@floor=0@projection="
NAMES = {
    "original": "Original",
    "retrain": "Retrain",
    "fugas-paper": "FUGAS (fugas-paper)",
    "fedosd": "FedOSD",
    "federaser": "FedEraser",
    "fedbu": "FedBU",
    "pgd": "PGD",
    "ascent": "Ascent",
    "continue": "continue",
    "federaser@interval=1@calibration=0.5": "FedEraser, our default",
    "pgd@procedure=validation": "PGD, our default",
    "fugas-paper@rate=0": "No forgetting loss",
    "fugas-paper@loss=ascent": "Ascent as the loss",
    "fugas-paper@projection=none": "No projection",
    "fugas-paper@projection=orthogonal": "An orthogonal step",
    "fugas-paper@floor=0": "No floor",
    f"{_NO_FLOOR}none": "No floor, no projection",
    f"{_NO_FLOOR}orthogonal": "No floor, an orthogonal step",
    f"{_NO_FLOOR}none@loss=ascent": "No floor, no projection, ascent",
}


def _means(line: Line | None, columns: Sequence[str]) -> str:
    means = [line.mean(column) if line else None for column in columns]
    if all(mean is None for mean in means):
        return ""
    return " / ".join("–" if mean is None else f"{mean:.3f}".removeprefix("0") for mean in means)


def table(
    runs: Mapping[str, str], columns: Sequence[str] = ("accuracy", "asr"), stage: str = "unlearned"
) -> str:
    """Set the means of each run, given by its heading, beside the paper's figures for it."""
    found = [Experiment(f"paper/{name}", stage).lines for name in runs.values()]
    sides = (columns, [f"paper_{column}" for column in columns])
    body = [
        [name, *(_means(lines.get(method), side) for lines in found for side in sides)]
        for method, name in NAMES.items()
        if method in found[0]
    ]
    return markdown([["Method", *(text for own in runs for text in (own, "The paper"))], *body])


def largest_deviation(*names: str) -> float:
    """The largest standard deviation over the seeds of Retrain's or FUGAS's accuracy."""
    lines = [Experiment(f"paper/{n}").lines[m] for n in names for m in ("retrain", "fugas-paper")]
    return max(stdev(line.values("accuracy")) for line in lines)
