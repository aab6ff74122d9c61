"""The page's table of the federated TOFU, from tofu.csv."""

from pathlib import Path

from fugas_app.operations.tuning import FIRST_SEED
from fugas_app.report.results import Line, lines_of, read_csv
from fugas_app.report.tables import markdown
from results.experiment import work

FILE = Path(__file__).with_name("tofu.csv")
_COLUMNS = {
    "Forget quality": ("forget_quality", ".2g"),
    "Utility": ("retained_utility", ".2f"),
    "Median truth ratio": ("truth_ratio", ".2f"),
}


def _by_seed(line: Line, column: str, form: str) -> str:
    return ", ".join(f"{value:{form}}" for value in line.values(column))


def tofu_table() -> str:
    """Build the table of the reported seeds."""
    rows = (row | {"stage": ""} for row in read_csv(FILE) if row["seed"] < FIRST_SEED)
    lines = {line.method: line for line in lines_of(rows)}
    body = [
        [name, work(line, lines["retrain"]), *(_by_seed(line, *how) for how in _COLUMNS.values())]
        for name, line in lines.items()
    ]
    return markdown([["Method", "Work", *_COLUMNS], *body])
