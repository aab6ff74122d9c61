"""Fill page.md.jinja with the figures of the result files beside it."""

from jinja2 import StrictUndefined, Template

from fugas_app.report.results import lines_of, read_csv
from fugas_app.report.tables import markdown
from results import canary_tables, exact_tables, paper_tables, task_tables
from results.experiment import FOLDER, TITLES, Experiment, work
from results.fast import tables as fast_tables
from results.forgettable_table import forgettable_table
from results.regime_table import regime_table
from results.trained_model_table import trained_model_table

PAGE = FOLDER.parent / "docs" / "results.md"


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
        [["Request", "Method", *map(TITLES.__getitem__, columns), "Work", "Verdict"], *body]
    )


def render() -> str:
    """Return the text of docs/results.md."""
    source = (FOLDER / "page.md.jinja").read_text(encoding="utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return template.render(
        Experiment=Experiment,
        canaries=canary_tables,
        exact=exact_tables,
        fast=fast_tables,
        paper=paper_tables,
        tasks=task_tables,
        request_kinds=request_kinds(),
        regime_table=regime_table(FOLDER / "regimes.csv"),
        forgettable_table=forgettable_table(FOLDER / "forgettable.csv"),
        trained_model_table=trained_model_table(FOLDER / "trained_model.csv"),
        rows_of=lambda name: read_csv(FOLDER / f"{name}.csv"),
    )
