"""Fill page.md.jinja with the figures of the result files beside it."""

from jinja2 import StrictUndefined, Template

from fugas_app.report.results import read_csv
from results import canary_tables, exact_tables, paper_tables
from results.experiment import FOLDER
from results.fast import tables as fast_tables
from results.forgettable_table import forgettable_table
from results.per_sample import tables as per_sample_tables
from results.regime_table import regime_table
from results.tofu.table import tofu_table
from results.trained_model_table import trained_model_table

PAGE = FOLDER.parent / "docs" / "results.md"


def render() -> str:
    """Return the text of docs/results.md."""
    source = (FOLDER / "page.md.jinja").read_text(encoding="utf-8")
    template = Template(
        source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return template.render(
        canaries=canary_tables,
        exact=exact_tables,
        fast=fast_tables,
        paper=paper_tables,
        per_sample=per_sample_tables,
        tofu_table=tofu_table(),
        regime_table=regime_table(FOLDER / "regimes.csv"),
        forgettable_table=forgettable_table(FOLDER / "forgettable.csv"),
        trained_model_table=trained_model_table(FOLDER / "trained_model.csv"),
        rows_of=lambda name: read_csv(FOLDER / f"{name}.csv"),
    )
