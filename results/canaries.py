"""The canaries' runs. Usage: canaries.py WORK HEART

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
from strategies import RETRAIN

RUNS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
SEEDS = [0, 1, 2]
KEYS = 500
COLUMNS = (
    *("run", "seed", "request", "method", "stage", "accuracy", "canary_z", "canary_p"),
    *("relapse_canary_z", "tracer_z", "samples_processed", "last_finite_round"),
    *("verdict", "reason"),
)
_PLAIN = {"canaries.count": 0, "backdoor.plant": False, "methods": ["continue"]}
_PLAIN |= {"unlearn.rounds": 1, "audit.relapse-rounds": 0, "audit.samples": 0}


def _compare(out: Path, values: Flat) -> list[Row]:
    values = {"seeds": SEEDS, "out": str(out)} | values
    settings, _ = commands.comparison_settings(values.pop("preset", None), values)
    commands.run_comparison(settings, out, in_process=True, report=False)
    return read_results(out)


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
    rows = _compare(work / name, values)
    if name == "retrains":
        rows = list(_judged_alone(work / name))
    if name == "heart":  # Once more without canaries, for their cost in accuracy.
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


def main(folder: str, heart: str) -> None:
    """Make the runs of canaries.toml, and write their rows."""
    work, inputs = Path(folder).absolute(), {"heart": {"data.path": heart}}
    rows = [row for name in RUNS for row in _rows(name, work, inputs.get(name, {}))]
    write_csv(work / "canaries.csv", COLUMNS, rows)
    null = [_over_other_keys(work / name) for name in ("together", "heart")]
    write_csv(work / "canaries-null.csv", ("run", "mean", "deviation", "alarms"), null)


if __name__ == "__main__":
    main(*sys.argv[1:])
