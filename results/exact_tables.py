"""The tables on exact heads, from the files that exact.py and exact_scale.py write."""

from pathlib import Path

from fugas_app.report.results import Line, Row, read_csv
from fugas_app.report.tables import markdown

FOLDER = Path(__file__).parent
TITLES = {"heart": "Four hospitals", "banking77": "Banking77", "cifar10": "CIFAR-10"}


def _slowest(line: Line, column: str) -> str:
    return f"{max(line.values(column)):.1f} s"


def tasks() -> str:
    """Build the table of accuracies and of requests."""
    rows = read_csv(FOLDER / "exact.csv")
    lines = {task: Line("", "", [row for row in rows if row["run"] == task]) for task in TITLES}
    heading = [
        "Task",
        "Accuracy",
        "Pooled logistic regression",
        "Calibration error",
        "Request",
        "Its CPU",
        "Command",
    ]
    body = [
        [
            *(
                TITLES[task],
                line.cell("accuracy"),
                f"{pooled:.3f}" if (pooled := line.mean("probe_accuracy")) else "",
            ),
            f"{line.mean('calibration_error'):.3f}",
            *(_slowest(line, f"{kind}_seconds") for kind in ("request", "request_cpu", "command")),
        ]
        for task, line in lines.items()
    ]
    return markdown([heading, *body])


def _size(row: Row) -> str:
    if row["run"] == "summing":
        return f"A site sums {row['samples']:,.0f} samples"
    return (
        f"One of {row['sites']:,.0f} sites leaves, with {row['stored_megabytes']:,.0f} MB of sums"
    )


def scale() -> str:
    """Build the table of time and memory."""
    body = [
        [_size(row), f"{row['cpu_seconds']:.1f} s", f"{row['megabytes']:,.0f} MB"]
        for row in read_csv(FOLDER / "exact-scale.csv")
    ]
    return markdown([["With 2,432 features", "CPU", "Peak memory"], *body])
