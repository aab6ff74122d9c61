"""The page's tables of the language models and the regression, from tasks.csv and tofu.csv."""

from collections.abc import Mapping
from pathlib import Path

from fugas_app.report.results import Line, Row, read_csv
from fugas_app.report.tables import markdown

FOLDER = Path(__file__).parent
FIRST_TUNING_SEED = 100


def _lines(rows: list[Row]) -> dict[str, Line]:
    """Each method's last stage, over the reported seeds."""
    last = {(row["method"], row["seed"]): row for row in rows if row["seed"] < FIRST_TUNING_SEED}
    return {
        method: Line(method, "", [row for row in last.values() if row["method"] == method])
        for method, _ in last
    }


def _by_seed(line: Line, column: str, form: str) -> str:
    return ", ".join(f"{value:{form}}" for value in line.values(column))


def _table(rows: list[Row], columns: Mapping[str, tuple[str, str]]) -> str:
    """Work is a share of that of Retrain's training, without any recovery after it."""
    retrained = [r for r in rows if r["method"] == "retrain" and r.get("stage") != "recovered"]
    whole = sum(_lines(retrained)["retrain"].values("samples_processed"))
    body = [
        [
            name,
            "" if name == "original" else f"{sum(line.values('samples_processed')) / whole:.0%}",
            *(_by_seed(line, column, form) for column, form in columns.values()),
            *([line.verdict()] if line.verdicts() else []),
        ]
        for name, line in _lines(rows).items()
    ]
    return markdown([["Method", "Work", *columns, "Verdict"][: len(body[0])], *body])


def _run(name: str) -> list[Row]:
    return [row for row in read_csv(FOLDER / "tasks.csv") if row["run"] == name]


def language_table() -> str:
    """Build the table of distilgpt2 on three sites' messages."""
    columns = {
        "The leaver's secrets: z": ("canary_z", ".1f"),
        "After relearning": ("relapse_canary_z", ".1f"),
        "At 4 bits": ("quantised_canary_z", ".1f"),
        "Lowest z of a retained site": ("retained_canary_z", ".1f"),
        "The leaver's loss": ("forget_loss", ".2f"),
        "Its extraction strength": ("extraction_strength", ".2f"),
        "Loss on unseen text": ("loss", ".2f"),
    }
    return _table(_run("messages"), columns)


def regression_table() -> str:
    """Build the table of eight patients."""
    columns = {"Tracer z": ("tracer_z", ".1f"), "The others' RMSE": ("rmse", ".2f")}
    return _table(_run("patients"), columns)


def tofu_table() -> str:
    """Build the table of the federated TOFU."""
    columns = {
        "Forget quality": ("forget_quality", ".1g"),
        "Utility": ("utility", ".3f"),
        "On the retained authors alone": ("retained_utility", ".2f"),
        "Median truth ratio": ("truth_ratio", ".2f"),
        "ROUGE-L on the forgotten answers": ("forget_rouge", ".2f"),
    }
    return _table(read_csv(FOLDER / "tofu.csv"), columns)
