"""Sum up trained_model.csv as a table."""

import csv
from pathlib import Path
from statistics import fmean

from fugas_app.report.tables import markdown

_MEANS = {
    "accuracy": "Accuracy",
    "retrain_accuracy": "Retrain's",
    "original_backdoor": "Backdoor before",
    "backdoor": "After",
    "retrain_backdoor": "Retrain's",
}


def trained_model_table(file: Path) -> str:
    """Return one line for each app, with each seed's rounds, and the means over the seeds."""
    cases: dict[str, list[dict[str, str]]] = {}
    for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
        cases.setdefault(row["case"], []).append(row)
    body = [
        [
            name,
            ", ".join(sorted({row["verdict"] for row in rows})),
            ", ".join(row["rounds"] for row in rows),
            *(f"{fmean(float(row[column]) for row in rows):.3f}" for column in _MEANS),
        ]
        for name, rows in cases.items()
    ]
    return markdown([["App", "Verdict", "Rounds", *_MEANS.values()], *body])
