"""A request for samples beside Retrain. Its one argument is a folder to work in."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clients.data.readers.sources import open_partition
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.verdict import judge
from fugas_app.jobs.request_audit import BEFORE
from fugas_app.operations import commands
from fugas_app.report.results import Row, write_csv
from fugas_app.settings.job import RequestSpec
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import RELAPSE, PhaseFolder
from strategies import RETRAIN, UNDO

PRESET = "digits-traced"
SETTINGS = {"clients": 6, "train.measure-every": 0, "unlearn.measure-every": 0, "record.sums": True}
_HOW: dict[str, Any] = {"in_process": True, "report": False}
COLUMNS = (
    "seed",
    "method",
    "stage",
    "accuracy",
    "tracer_z",
    "relapse_tracer_z",
    "original_z",
    "js_to_retrain",
    "samples_processed",
    "verdict",
    "reason",
)


def _request(trained: Path) -> RequestSpec:
    settings = load_manifest(trained).settings
    site = open_partition(settings.data, 0, SETTINGS["clients"], settings.seeds[0])
    names = site.train.sample_names()
    listed = trained.with_name("samples.txt")
    listed.write_text("\n".join(names[: len(names) * 3 // 10]))
    return RequestSpec(sample_lists={"0": str(listed)})


def _honour(trained: Path, target: RequestSpec, method: str) -> Path:
    """Honour the request in a copy of the trained run, and return the request's folder."""
    out = shutil.copytree(trained, trained.with_name(method))
    request = {"target": target, "method": method, "keep_old": True}  # Its scores are read below.
    commands.forget(commands.request_job(out, {}, None, **request, **_HOW))
    return out / "request-1"


def _rows(folder: Path, seed: int) -> Iterator[Row]:
    trained = folder / "trained"
    commands.train(PRESET, {**SETTINGS, "seeds": seed, "out": str(trained)}, None, **_HOW)
    target = _request(trained)
    requests = {method: _honour(trained, target, method) for method in (RETRAIN, UNDO)}
    retrain = Evidence(PhaseFolder(requests[RETRAIN] / "unlearned").scores())
    for method, request in requests.items():
        (entry,) = load_manifest(request.parent).ledger
        audit = read_receipt(request.parent, entry)["audit"]
        before, model = (Evidence(PhaseFolder(request / n).scores()) for n in (BEFORE, "unlearned"))
        relapse = PhaseFolder(request / RELAPSE)
        relapsed = Evidence(relapse.scores()) if relapse.done else None
        verdict = judge(model, Baselines(before, retrain), 0.05, relapsed)
        yield audit[-1] | {
            "seed": seed,
            "method": method,
            "stage": "30% of a client's samples",
            "original_z": audit[0]["tracer_z"],
            "js_to_retrain": model.divergence(retrain),
            "verdict": verdict.word,
            "reason": verdict.reason,
        }


def main(folder: Path, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    """Honour the request with both methods, for each seed, and write requests.csv."""
    rows = [row for seed in seeds for row in _rows(folder.absolute() / f"seed-{seed}", seed)]
    write_csv(folder / "requests.csv", COLUMNS, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
