"""Twenty of thirty clients leave in a row, with default settings. It writes WORK/in-a-row.csv.

Usage: python -m results.fast.in_a_row WORK [SEED ...]
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fugas_app.operations import commands
from fugas_app.report.results import Row, write_csv
from fugas_app.settings.job import RequestSpec
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest

REQUESTS = 20
SETTINGS = {
    **{"model": "mlp", "clients": 30, "train.rounds": 100, "train.measure-every": 0},
    **{"data.name": "fashion-mnist", "data.train-size": 6000, "data.test-size": 9000},
    **{"train.rate": 0.1, "train.schedule": "cosine", "audit.samples": 0},
}


def forget(out: Path, client: int, method: str | None = None) -> Row:
    """Honour one client's request, and return the last row of its audit."""
    target = RequestSpec(clients=(str(client),))
    how = {"target": target, "method": method, "in_process": True, "report": False}
    commands.forget(commands.request_job(out, {}, None, **how))
    receipt = read_receipt(out, load_manifest(out).ledger[-1])
    return {**receipt["audit"][-1], "method": receipt["method"]["name"], "step": client + 1}


def history(out: Path, seed: int) -> Iterator[Row]:
    """Train, make the requests, and then retrain in full without the same clients."""
    shutil.rmtree(out, ignore_errors=True)
    values = SETTINGS | {"seeds": seed, "out": str(out)}
    commands.train(None, values, None, in_process=True, report=False)
    yield from (forget(out, client) | {"seed": seed} for client in range(REQUESTS))
    yield forget(out, REQUESTS - 1, "retrain") | {"seed": seed}


if __name__ == "__main__":
    work, seeds = Path(sys.argv[1]).absolute(), list(map(int, sys.argv[2:])) or [0, 1, 2]
    rows = [row for seed in seeds for row in history(work / f"in-a-row-{seed}", seed)]
    columns = ("seed", "step", "method", "verdict", "accuracy", "rounds", "samples_processed")
    write_csv(work / "in-a-row.csv", columns, rows)
