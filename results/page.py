"""Fill page.md.jinja with the figures of the result files beside it."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template

from fugas_app.report.results import HEADINGS, Line, lines_of, read_csv
from fugas_app.report.tables import markdown
from fugas_app.settings.methods import resolve_all
from fugas_app.settings.sources import build_settings

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "results.md"
PROBES = ("accuracy", "asr", "trigger_accuracy", "js_to_retrain")
_HEADINGS = HEADINGS | {
    "relapse_asr": "ASR after relapse",
    "relapse_tracer_z": "z after relapse",
    "original_z": "z before",
    "forget_accuracy": "Forget acc.",
}


def _judged(lines: Sequence[Line], columns: Sequence[str], retrain: Line) -> str:
    def work(line: Line) -> str:
        spent, whole = (sum(side.values("samples_processed")) for side in (line, retrain))
        return "" if line.method == "original" else f"{spent / whole:.0%}"

    body = [[line.method, *map(line.cell, columns), work(line), line.verdict()] for line in lines]
    return markdown([["Method", *(_HEADINGS[c] for c in columns), "Work", "Verdict"], *body])


def request_kinds() -> dict[str, str]:
    """A table for each kind of request."""
    lines = lines_of(read_csv(FOLDER / "requests.csv"))
    columns = ("accuracy", "original_z", "tracer_z", "relapse_tracer_z", "js_to_retrain")
    kinds = {line.stage: [other for other in lines if other.stage == line.stage] for line in lines}
    return {kind: _judged(pair, columns, pair[0]) for kind, pair in kinds.items()}


class Experiment:
    """The rows that NAME.toml asks for. A missing one is an error, so none can be left out."""

    def __init__(self, name: str, folder: str | None = None) -> None:
        folder = folder or name
        self.command = f"fugas compare results/{name}.toml --out runs/{folder}"
        settings = build_settings(str(FOLDER / f"{name}.toml"), {})
        self.methods = [method.label for method in resolve_all(settings.methods, settings)]
        self.seeds = settings.seeds
        rows = [row for row in read_csv(FOLDER / f"{folder}.csv") if row["seed"] in settings.seeds]
        self.lines = {(line.method, line.stage): line for line in lines_of(rows)}
        for method in self.methods:
            if len(self.line(method).rows) != len(settings.seeds):
                raise ValueError(f"{folder}.csv lacks a seed of {method}")

    def line(self, method: str, stage: str = "unlearned") -> Line:
        return self.lines[method, "original" if method == "original" else stage]

    def mean(self, method: str, column: str, stage: str = "unlearned") -> float:
        value = self.line(method, stage).mean(column)
        if value is None:
            raise ValueError(f"{method} has no {column} at the stage {stage}")
        return value

    def gap(self, method: str, column: str, stage: str = "unlearned") -> float:
        return self.mean(method, column, stage) - self.mean("retrain", column, stage)

    def table(self, columns: Sequence[str] = PROBES, stage: str = "unlearned") -> str:
        lines = [self.line("original")] if stage == "unlearned" else []
        # A method that diverged has no later stage.
        lines += [self.line(m, stage) for m in self.methods if (m, stage) in self.lines]
        body = [[line.method, *map(line.cell, columns), line.verdict()] for line in lines]
        cells = [["Method", *(_HEADINGS[c] for c in columns), "Note"], *body]
        return markdown(cells if any(row[-1] for row in body) else [row[:-1] for row in cells])

    def judged(self, columns: Sequence[str]) -> str:
        """With each method's client work, as a share of Retrain's, and its verdicts."""
        lines = [self.line(method) for method in ("original", *self.methods)]
        return _judged(lines, columns, self.line("retrain"))

    def costs(self) -> str:
        def row(method: str) -> list[str]:
            shares = (
                f"{self.mean(method, column) / self.mean('retrain', column):.0%}"
                for column in ("samples_processed", "bytes_sent")
            )
            line = self.line(method)
            return [method, line.cell("rounds"), *shares, line.cell("bytes_stored")]

        heading = ["Method", "Rounds", "Samples processed", "Bytes sent", "Bytes stored"]
        return markdown([heading, *map(row, self.methods)])


def render() -> str:
    source = (FOLDER / "page.md.jinja").read_text(encoding="utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    files = {"noise": "tracer-noise", "heart": "heart", "lora": "lora"}
    scripts = {name: read_csv(FOLDER / f"{file}.csv") for name, file in files.items()}
    return template.render(
        Experiment=Experiment, PROBES=list(PROBES), request_kinds=request_kinds(), **scripts
    )
