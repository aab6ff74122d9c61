"""Read a comparison's result file, and check it against the settings beside it."""

from pathlib import Path

from fugas_app.report.results import Line, lines_of, read_csv
from fugas_app.settings.loading import build_settings
from fugas_app.settings.methods import resolve_all

FOLDER = Path(__file__).parent


def work(line: Line, retrain: Line) -> str:
    """Format the samples that a method processed, as a share of those that Retrain did."""
    spent, whole = (sum(side.values("samples_processed")) for side in (line, retrain))
    return "" if line.method == "original" else f"{spent / whole:.0%}"


class Experiment:
    """The rows that NAME.toml asks for. A missing one is an error, so none can be left out."""

    def __init__(self, name: str, stage: str = "unlearned") -> None:
        settings = build_settings(str(FOLDER / f"{name}.toml"), {})
        methods = [method.label for method in resolve_all(settings.methods, settings)]
        found = {
            (line.method, line.stage): line for line in lines_of(read_csv(FOLDER / f"{name}.csv"))
        }
        for method in methods:
            if [row["seed"] for row in found[method, stage].rows] != list(settings.seeds):
                raise ValueError(f"{name}.csv lacks a seed of {method}")
        self.lines = {"original": found["original", "original"]}
        self.lines |= {method: found[method, stage] for method in methods}
