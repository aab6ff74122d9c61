"""A site leaves a language model, and a patient a regression.

Usage: python -m results.tasks WORK BANKING77 PARKINSONS.csv [--runs NAME ...] [--seeds N ...]
It writes WORK/tasks.csv. A run that was stopped goes on.
"""

import argparse
import tomllib
from pathlib import Path

import pandas as pd

import fugas_app
from fugas_app.audit.comparison_audit import SeedAudit
from fugas_app.audit.probes.tracer import z_of
from fugas_app.report.results import Row, read_results, write_csv
from fugas_app.store.manifest_file import load_manifest

RUNS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
SITES, MESSAGES, PATIENTS = 3, 24, 8
COLUMNS = (
    *("run", "seed", "method", "stage", "samples_processed", "loss", "rmse", "forget_loss"),
    *("extraction_strength", "exact_memorisation", "min_k_auc", "tracer_z", "relapse_tracer_z"),
    *("canary_z", "relapse_canary_z", "quantised_canary_z", "retained_canary_z"),
    *("verdict", "reason"),
)


def messages(banking77: Path, folder: Path, seed: int) -> Row:
    """Draw each site's messages to train on, and as many that nobody trains on."""
    for part in ("train", "test"):
        drawn = pd.read_csv(banking77 / f"{part}.csv").sample(SITES * MESSAGES, random_state=seed)
        for site in range(SITES):
            (folder / f"site-{site}").mkdir(parents=True, exist_ok=True)
            drawn[["text"]][site::SITES].to_csv(folder / f"site-{site}/{part}.csv", index=False)
    return {"data.path": folder}


def patients(parkinsons: Path, folder: Path, seed: int) -> Row:
    """Seeds from 100 get the first eight patients. Each lower seed gets eight others."""
    first = 1 if seed >= 100 else 1 + PATIENTS * (1 + seed)
    rows = pd.read_csv(parkinsons)
    folder.mkdir(parents=True, exist_ok=True)
    rows[rows["subject#"].between(first, first + PATIENTS - 1)].to_csv(
        file := folder / "patients.csv", index=False
    )
    return {"data.path": file, "forget": str(first)}


def with_retained_z(out: Path) -> list[Row]:
    """Add to each row the lowest z of a retained site's canaries."""
    manifest, rows = load_manifest(out), read_results(out)
    audit = SeedAudit(out, manifest, manifest.seeds[0])
    for row in rows:
        tallies = audit.phases(row["method"])[row["stage"]].scores().tallies.values()
        found = [z for tally in tallies if (z := z_of([tally.kept_canaries])) is not None]
        row["retained_canary_z"] = min(found, default=None)
    return rows


def main() -> None:
    """Make the runs, and write their rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work", "banking77", "parkinsons"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--runs", nargs="+", default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given, rows = parser.parse_args(), list[Row]()
    for name in given.runs:
        for seed in given.seeds:
            folder, values = given.work.absolute() / f"{name}-{seed}", dict(RUNS[name])
            if name == "messages":
                values |= messages(given.banking77, folder / "data", seed)
            else:
                values |= patients(given.parkinsons, folder / "data", seed)
            fugas_app.compare(values.pop("preset"), (), values | {"seeds": seed}, folder / "run")
            rows += [row | {"run": name} for row in with_retained_z(folder / "run")]
    write_csv(given.work / "tasks.csv", COLUMNS, rows)


if __name__ == "__main__":
    main()
