"""Fill page.md.jinja with the figures of the result files beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template

from fugas_app.report.results import HEADINGS, Line, lines_of, read_csv
from fugas_app.report.tables import markdown
from fugas_app.settings.loading import build_settings
from fugas_app.settings.methods import resolve_all
from results import canary_tables, task_tables
from results.forgettable_table import forgettable_table
from results.regime_table import regime_table

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "results.md"
_HEADINGS = HEADINGS | {"original_z": "z before", "work": "Work", "verdict": "Verdict"}


def work(line: Line, retrain: Line) -> str:
    """Format the samples that a method processed, as a share of those that Retrain did."""
    spent, whole = (sum(side.values("samples_processed")) for side in (line, retrain))
    return "" if line.method == "original" else f"{spent / whole:.0%}"


def request_kinds() -> str:
    """Build the Markdown table of sample, class and repeated requests from requests.csv."""
    lines = lines_of(read_csv(FOLDER / "requests.csv"))
    retrains = {line.stage: line for line in lines if line.method == "retrain"}
    columns = ("accuracy", "original_z", "tracer_z")
    body = [
        [kind, line.method, *map(line.cell, columns), work(line, retrain), line.verdict()]
        for kind, retrain in retrains.items()
        for line in lines
        if line.stage == kind
    ]
    return markdown(
        [["Request", "Method", *map(_HEADINGS.__getitem__, columns), "Work", "Verdict"], *body]
    )


class Experiment:
    """The rows that NAME.toml asks for. A missing one is an error, so none can be left out."""

    def __init__(self, name: str) -> None:
        settings = build_settings(str(FOLDER / f"{name}.toml"), {})
        methods = [method.label for method in resolve_all(settings.methods, settings)]
        found = {
            (line.method, line.stage): line for line in lines_of(read_csv(FOLDER / f"{name}.csv"))
        }
        for method in methods:
            if [row["seed"] for row in found[method, "unlearned"].rows] != list(settings.seeds):
                raise ValueError(f"{name}.csv lacks a seed of {method}")
        self.lines = {"original": found["original", "original"]}
        self.lines |= {method: found[method, "unlearned"] for method in methods}

    def cell(self, method: str, column: str) -> str:
        """Format one method's value in a column, which may also be "work" or "verdict"."""
        line = self.lines[method]
        if column == "work":
            return work(line, self.lines["retrain"])
        return line.verdict() if column == "verdict" else line.cell(column)

    def cells(self, *columns: str, heading: str = "{}") -> list[list[str]]:
        """Return a row of headings for these columns, and then a row for each method."""
        body = [[self.cell(method, column) for column in columns] for method in self.lines]
        return [[heading.format(_HEADINGS[column]) for column in columns], *body]

    def quoted(self, heading: str, figures: Mapping[str, str]) -> list[list[str]]:
        """Return a column, shaped as `cells` are, of figures that others have published."""
        return [[heading], *([figures.get(method, "")] for method in self.lines)]

    def table(self, *columns: str, beside: Sequence[list[str]] = ()) -> str:
        """Build a Markdown table of these columns, with any further `cells` set `beside` them."""
        own = self.cells(*columns)
        rows = zip(["Method", *self.lines], own, beside or [[]] * len(own), strict=True)
        return markdown([[name, *left, *right] for name, left, right in rows])


def render() -> str:
    """Return the text of docs/results.md."""
    source = (FOLDER / "page.md.jinja").read_text(encoding="utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return template.render(
        Experiment=Experiment,
        canaries=canary_tables,
        tasks=task_tables,
        request_kinds=request_kinds(),
        regime_table=regime_table(FOLDER / "regimes.csv"),
        forgettable_table=forgettable_table(FOLDER / "forgettable.csv"),
        rows_of=lambda name: read_csv(FOLDER / f"{name}.csv"),
    )
