"""A request for samples beside Retrain. Its one argument is a folder to work in."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clients.data.readers.sources import open_partition
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.receipts import BEFORE
from fugas_app.audit.verdict import judge
from fugas_app.operations import commands
from fugas_app.report.results import Row, write_csv
from fugas_app.settings.job import RequestSpec
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import RELAPSE, PhaseFolder
from strategies import DEFAULT_METHOD, RETRAIN

PRESET = "digits-traced"
SETTINGS = {"clients": 6, "train.measure-every": 0, "unlearn.measure-every": 0}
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


def _requests(trained: Path) -> dict[str, list[RequestSpec]]:
    settings = load_manifest(trained).settings
    site = open_partition(settings.data, 0, SETTINGS["clients"], settings.seeds[0])
    names = site.train.sample_names()
    (listed := trained.with_name("samples.txt")).write_text(
        "\n".join(names[: len(names) * 3 // 10])
    )
    return {
        "30% of a client's samples": [RequestSpec(sample_lists={"0": str(listed)})],
    }


def _honour(trained: Path, out: Path, targets: list[RequestSpec], method: str) -> Path:
    """Honour the requests in a copy of the trained run, and return the last one's folder."""
    shutil.copytree(trained, out)
    for target in targets:
        commands.forget(commands.request_job(out, {}, None, target=target, method=method, **_HOW))
    return out / f"request-{len(targets)}"


def _rows(folder: Path, seed: int) -> Iterator[Row]:
    trained = folder / "trained"
    commands.train(PRESET, {**SETTINGS, "seeds": seed, "out": str(trained)}, None, **_HOW)
    for number, (stage, targets) in enumerate(_requests(trained).items()):
        last = {
            m: _honour(trained, folder / f"{number}-{m}", targets, m)
            for m in (RETRAIN, DEFAULT_METHOD)
        }
        retrain = Evidence(PhaseFolder(last[RETRAIN] / "unlearned").scores())
        for method, request in last.items():
            ledger = load_manifest(request.parent).ledger
            receipts = [read_receipt(request.parent, entry) for entry in ledger]
            before, model = (
                Evidence(PhaseFolder(request / n).scores()) for n in (BEFORE, "unlearned")
            )
            relapse = PhaseFolder(request / RELAPSE)
            relapsed = Evidence(relapse.scores()) if relapse.done else None
            verdict = judge(model, Baselines(before, retrain), 0.05, relapsed)
            row = receipts[-1]["audit"][-1] | {"seed": seed, "method": method, "stage": stage}
            yield row | {
                "original_z": receipts[-1]["audit"][0]["tracer_z"],
                "js_to_retrain": model.divergence(retrain),
                "samples_processed": sum(r["audit"][-1]["samples_processed"] for r in receipts),
                "verdict": verdict.word,
                "reason": verdict.reason,
            }


def main(folder: Path, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    """Run every kind of request with both methods, for each seed, and write requests.csv."""
    rows = [row for seed in seeds for row in _rows(folder.absolute() / f"seed-{seed}", seed)]
    write_csv(folder / "requests.csv", COLUMNS, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
