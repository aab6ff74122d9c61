"""Run `fugas-undo` and Retrain in each regime of regimes.toml, and write regimes.csv.

Usage: python -m results.regimes FOLDER. A run that is stopped goes on from where it was.
"""

import argparse
import json
import shutil
import tomllib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from fugas_app.operations import commands
from fugas_app.report.results import Row, write_csv
from fugas_app.settings.keys import flatten
from fugas_app.settings.requests import parse_request
from fugas_app.store.files import file_name, write_whole
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from strategies import RETRAIN, UNDO

METHODS = (RETRAIN, UNDO)
COLUMNS = (
    *("run", "rounds", "seed", "method", "request", "original_z", "tracer_z", "relapse_tracer_z"),
    *("final_z", "accuracy", "samples_processed", "verdict"),
)
_COMMON = {"preset": "digits-traced", "train.measure-every": 0, "unlearn.measure-every": 0}
_HOW: dict[str, Any] = {"in_process": True, "report": False}


@dataclass(frozen=True)
class Regime:
    """A way of training, with the requests that follow it."""

    name: str
    settings: dict[str, Any]
    requests: list[str]
    judged: int


def regimes() -> Iterator[Regime]:
    """Read regimes.toml."""
    content = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    for name, entry in content.items():
        requests = entry.pop("requests", ["client:0"])
        judged = entry.pop("judged", len(requests))
        yield Regime(name, _COMMON | dict(flatten(entry)), requests, judged)


def _honour(out: Path, request: str, method: str) -> dict[str, Any]:
    # A damaged model is adopted too, so that its row says how damaged it is.
    lenient = {"audit.max-accuracy-drop": 1}
    target = parse_request(request)
    commands.forget(commands.request_job(out, lenient, None, target=target, method=method, **_HOW))
    return read_receipt(out, load_manifest(out).ledger[-1])


def _rows(regime: Regime, seed: int, trained: Path, method: str) -> Iterator[Row]:
    out = shutil.copytree(trained, trained.with_name(file_name(method)))
    receipts = [_honour(out, request, method) for request in regime.requests]
    final = {entry["request"]: entry["tracer_z"] for entry in receipts[-1]["earlier-requests"]}
    for request, receipt in list(zip(regime.requests, receipts, strict=True))[-regime.judged :]:
        before, after = receipt["audit"][0], receipt["audit"][-1]
        yield {column: after.get(column) for column in COLUMNS} | {
            "run": regime.name,
            "rounds": receipt["schedule"]["train.rounds"],
            "seed": seed,
            "method": receipt["method"]["label"],  # Where fugas-undo gives way, the row says so.
            "request": request,
            "original_z": before["tracer_z"],
            "final_z": final.get(receipt["request"]),
        }


def run_regime(folder: Path, device: str, regime: Regime, seed: int) -> list[Row]:
    """Train once, and honour the regime's requests with each method."""
    work = folder / f"{file_name(regime.name)}-{seed}"
    if not (done := work.with_name(f"{work.name}.json")).exists():
        torch.set_num_threads(1)
        shutil.rmtree(work, ignore_errors=True)
        settings = regime.settings | {"seeds": seed, "device": device}
        commands.train(None, settings | {"out": str(work / "trained")}, None, **_HOW)
        rows = [row for method in METHODS for row in _rows(regime, seed, work / "trained", method)]
        write_whole(done, json.dumps(rows))
        shutil.rmtree(work)
    return list(json.loads(done.read_bytes()))


def main() -> None:
    """Run the regimes that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--processes", type=int, default=1)
    given = parser.parse_args()
    (folder := given.folder.absolute()).mkdir(parents=True, exist_ok=True)
    chosen = [r for r in regimes() if any(part in r.name for part in given.only)]
    jobs = [(regime, seed) for regime in chosen for seed in given.seeds]
    with ProcessPoolExecutor(given.processes, get_context("spawn")) as pool:
        done = pool.map(partial(run_regime, folder, given.device), *zip(*jobs, strict=True))
        write_csv(folder / "regimes.csv", COLUMNS, [row for rows in done for row in rows])


if __name__ == "__main__":
    main()
