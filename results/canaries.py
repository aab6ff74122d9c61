"""The canaries' runs. Usage: canaries.py WORK CIFAR10.npz BANKING77 HEART [RUN ...]

It writes WORK/canaries.csv and WORK/canaries-null.csv. A run that was stopped goes on.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

from clients.data.planted.canaries import canary_samples
from clients.data.site_key import SiteKey
from clients.local.model_setup import site_model
from clients.local.probes.canaries import read_canaries
from clients.node import loader_maker
from fugas_app.audit.comparison_audit import SeedAudit
from fugas_app.audit.evidence import Baselines
from fugas_app.audit.probes.tracer import ALARM, z_of
from fugas_app.audit.verdict import judge
from fugas_app.cli.check import load_weights
from fugas_app.operations import commands
from fugas_app.report.results import Row, read_results, write_csv
from fugas_app.settings.keys import flatten
from fugas_app.settings.loading import Flat
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import SeedFolder
from results.canary_inputs import first_intents, resnet_weights
from strategies import RETRAIN

RUNS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
TASKS = ("cifar10-augmented", "text", "resnet", "heart")
"""The runs that are repeated without canaries, to measure their cost in accuracy."""
SEEDS = [0, 1, 2]
KEYS = 500
COLUMNS = (
    *("run", "seed", "request", "method", "stage", "accuracy", "canary_z", "canary_p"),
    *("relapse_canary_z", "tracer_z", "samples_processed", "last_finite_round"),
    *("verdict", "reason"),
)
_PLAIN = {"canaries.count": 0, "backdoor.plant": False, "methods": ["continue"]}
_PLAIN |= {"unlearn.rounds": 1, "audit.relapse-rounds": 0, "audit.samples": 0}


def _compare(out: Path, values: Flat, reuse: Path | None = None) -> list[Row]:
    values = {"seeds": SEEDS, "out": str(out)} | values
    settings, _ = commands.comparison_settings(values.pop("preset", None), values, reuse)
    commands.run_comparison(settings, out, reuse, in_process=True, report=False)
    return read_results(out)


def _inputs(name: str, work: Path, cifar10: str, banking77: str, heart: str) -> Flat:
    if name == "text":
        return {"data.path": str(first_intents(Path(banking77), work / "intents"))}
    if name == "resnet":
        return {"data.path": cifar10, "weights": str(resnet_weights(work / "r18.safetensors"))}
    if name == "heart":
        return {"data.path": heart}
    return {"data.path": cifar10} if name.startswith("cifar10") else {}


def _judged_alone(out: Path) -> Iterator[Row]:
    """Each Retrain, judged as a receipt would judge it: with no other Retrain to compare with."""
    manifest = load_manifest(out)
    for record in manifest.seeds:
        audit = SeedAudit(out, manifest, record)
        (finding,) = audit.findings(RETRAIN)
        alone = Baselines(audit.baselines("unlearned").original)
        verdict = judge(finding.evidence, alone, manifest.settings.audit.max_accuracy_drop)
        yield finding.row | {"verdict": verdict.word, "reason": verdict.reason}


def _rows(name: str, work: Path, inputs: Flat) -> list[Row]:
    values = dict(flatten(RUNS[name])) | inputs
    reuse = work / TASKS[0] if name == "cifar10-methods" else None
    rows = _compare(work / name, values, reuse)
    if name == "retrains":
        rows = list(_judged_alone(work / name))
    if name in TASKS:
        plain = _compare(work / f"{name}-plain", values | _PLAIN)
        rows += [row | {"method": "no canaries"} for row in plain if row["method"] == "original"]
    return [row | {"run": name} for row in rows]


def _over_other_keys(out: Path) -> Row:
    """Read the first seed's trained model with keys that no client had."""
    manifest = load_manifest(out)
    setup = manifest.setup(manifest.settings, None)
    make_loader, found = loader_maker(setup), []
    keys = [SiteKey.simulated(number, "a stranger") for number in range(KEYS)]
    loaders = [
        make_loader(canary_samples(key, setup.canaries.count, manifest.form)) for key in keys
    ]
    model = site_model(setup, loaders[0].device)
    load_weights(model, SeedFolder(out, setup.seed).pretraining.model, setup)
    for key, loader in zip(keys, loaders, strict=True):
        found.append(z_of([read_canaries(model, loader, key)]) or 0)
    alarms = sum(abs(z) > ALARM for z in found)
    return {"run": out.name, "mean": fmean(found), "deviation": stdev(found), "alarms": alarms}


def main(folder: str, cifar10: str, banking77: str, heart: str, *names: str) -> None:
    """Make the named runs of canaries.toml, or all of them, and write their rows."""
    work, rows = Path(folder).absolute(), list[Row]()
    for name in names or RUNS:
        rows += _rows(name, work, _inputs(name, work, cifar10, banking77, heart))
        write_csv(work / "canaries.csv", COLUMNS, rows)
    null = [_over_other_keys(work / n) for n in (TASKS[0], "heart") if n in (names or RUNS)]
    write_csv(work / "canaries-null.csv", ("run", "mean", "deviation", "alarms"), null)


if __name__ == "__main__":
    main(*sys.argv[1:])
