"""Exact heads beside pooled models, and what a client's request takes.

Usage: exact.py heart|banking77|cifar10 DATA WORK. WORK is a folder for the sites' files.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fugas_app
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from clients.data.samples import Array
from clients.exact.cache import cache_file
from clients.exact.features import SiteFeatures
from clients.protocol.exact import ExactOrder
from clients.protocol.random_features import INPUTS_PER_COLUMN, probabilities
from fugas_app.report.results import read_csv, write_csv
from fugas_app.settings.loading import build_settings
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_facts

SEEDS, SITES = (0, 1, 2), 10
CIFAR_TRAIN, CIFAR_TEST = 5000, 2000
TASKS: dict[str, tuple[str, dict[str, Any], str]] = {
    "heart": ("heart-exact", {}, "processed.va"),
    "banking77": ("text-exact", {"data.label-column": "category"}, "0"),
    "cifar10": ("images-exact", {}, "0"),
}
Part = tuple[Array, Array]


def dealt(task: str, data: Path, work: Path) -> Path:
    """Deal a public set's samples to ten sites, like cards."""
    if task == "heart":
        return data
    sites = work / task
    sites.mkdir(parents=True, exist_ok=True)
    if task == "banking77":
        for part in ("train", "test"):
            rows = pd.read_csv(data / f"{part}.csv")
            for site in range(SITES):
                (sites / str(site)).mkdir(exist_ok=True)
                rows[site::SITES].to_csv(sites / str(site) / f"{part}.csv", index=False)
        return sites
    arrays, sizes = dict(np.load(data)), {"train": CIFAR_TRAIN, "test": CIFAR_TEST}
    for site in range(SITES):
        own = {f"{a}_{p}": arrays[f"{a}_{p}"][site:n:SITES] for a in "xy" for p, n in sizes.items()}
        np.savez(sites / f"{site}.npz", **own, classes=arrays["classes"])
    return sites


def pooled_features(out: Path, file: Path) -> tuple[Part, Part]:
    """Gather all sites' features and labels in one place, for training and held-out samples."""
    settings, head, classes = (
        load_manifest(out).settings,
        load_file(file),
        read_facts(file)["classes"],
    )
    setup, parts = settings.setup(settings.seeds[0], None), list[list[Part]]([[], []])
    for client, path in site_entries(settings.data).items():
        site = open_site(str(path), client, settings.data).with_classes(classes)
        cache = cache_file(settings.model, client)
        features = SiteFeatures(site, setup, ExactOrder(model=settings.model), cache)
        kinds, inputs = [column.kind for column in site.kinds], head.get("inputs", np.zeros(0))
        for found, samples in zip(parts, (site.train, site.test), strict=True):
            found.append((features.of(samples, kinds, inputs, head), samples.labels))
        features.close()
    train, test = (tuple(map(np.concatenate, zip(*found, strict=True))) for found in parts)
    return (train[0], train[1]), (test[0], test[1])


def gap_to_scikit_learn(file: Path, train: Part, test: Part) -> float:
    """Return the largest difference between the head's scores and those of scikit-learn's ridge."""
    head, (x, y), held = load_file(file), (train[0].copy(), train[1]), test[0].copy()
    for place in np.flatnonzero(head.get("inputs", np.zeros(0)) % INPUTS_PER_COLUMN == 0):
        mean = x[x[:, place + 1] == 1, place].mean()
        for rows in (x, held):
            rows[rows[:, place + 1] == 0, place] = mean
    ridge = Ridge(read_facts(file)["ridge"]).fit(x * head["scale"], np.eye(len(head["bias"]))[y])
    ours = test[0] @ head["weight"].T + head["bias"]
    return float(np.abs(ridge.predict(held * head["scale"]) - ours).max())


def quality(chances: Array, labels: Array, prefix: str = "") -> dict[str, float]:
    """Measure accuracy, log loss, and the calibration error over ten bins of equal size."""
    confidence, hits = chances.max(axis=1), chances.argmax(axis=1) == labels
    bins = np.array_split((confidence - hits)[np.argsort(confidence)], 10)
    return {
        f"{prefix}accuracy": float(hits.mean()),
        f"{prefix}log_loss": float(-np.log(chances[np.arange(len(labels)), labels]).mean()),
        f"{prefix}calibration_error": float(sum(abs(own.sum()) for own in bins) / len(labels)),
    }


def linear_probe(file: Path, train: Part, test: Part) -> dict[str, float]:
    """Fit a logistic regression to the pooled vectors, with its penalty cross-validated."""
    width = read_facts(file)["shape"][0]
    search = LogisticRegressionCV(
        Cs=np.logspace(-3, 0, 7),
        cv=3,
        max_iter=300,
        scoring="neg_log_loss",
        l1_ratios=(0,),
        use_legacy_attributes=False,
    )
    probe = make_pipeline(StandardScaler(), search).fit(train[0][:, :width], train[1])
    return quality(probe.predict_proba(test[0][:, :width]), test[1], "probe_")


def pooled_accuracy(folder: str) -> float:
    """Fit a logistic regression to all sites' training rows, and score it on the held-out ones."""
    data = build_settings("heart", {"data.path": folder}).data
    sites = [open_site(str(path), client, data) for client, path in site_entries(data).items()]
    (x, y), (held_x, held_y) = (
        (np.vstack([part.inputs() for part in parts]), np.concatenate([p.labels for p in parts]))
        for parts in ([site.train for site in sites], [site.test for site in sites])
    )
    categories = [place for place, name in enumerate(sites[0].columns) if name in data.categories]
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), categories), remainder=numbers
    )
    return float(
        make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(x, y).score(held_x, held_y)
    )


def timed_request(out: Path, client: str) -> dict[str, Any]:
    """Time a request in this process, which has started, and as a whole command on a copy."""
    subprocess.run(["cp", "-r", out, copy := out.with_name("copy")], check=True)
    started = time.perf_counter()
    command = [sys.executable, "-m", "fugas_app", "forget", str(copy), "--client", client]
    subprocess.run(command, check=True, capture_output=True)
    between, processor = time.perf_counter(), time.process_time()
    receipt = fugas_app.forget(out, clients=client) or {}
    return {
        "request_seconds": time.perf_counter() - between,
        "request_cpu_seconds": time.process_time() - processor,
        "command_seconds": between - started,
        "verdict": receipt["audit"][-1]["verdict"],
    }


def main(task: str, data: str, work: str) -> None:
    """Solve for a head and forget a client, for each seed, and write the rows to exact.csv."""
    preset, settings, leaver = TASKS[task]
    sites, rows, probe = dealt(task, Path(data), Path(work)), [], dict[str, float]()
    kept = cache_file(build_settings(preset, {}).model, leaver)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            out = Path(folder, "run")
            status = fugas_app.train(preset, settings | {"data.path": sites, "seeds": seed}, out)
            file = out / status["current"] / "model.safetensors"
            train, test = pooled_features(out, file)
            row = {
                "run": task,
                "seed": seed,
                "samples": len(train[1]),
                "features": train[0].shape[1],
            }
            row |= quality(probabilities(test[0], load_file(file)), test[1])
            if task == "heart":
                row["probe_accuracy"] = pooled_accuracy(data)
            elif task == "cifar10":
                row |= (probe := probe or linear_probe(file, train, test))
            row["gap_to_scikit_learn"] = gap_to_scikit_learn(file, train, test)
            cached = kept.read_bytes() if kept.exists() else None
            rows.append(row | timed_request(out, leaver))
            if cached:  # The request has deleted it, and the next seed would compute it again.
                kept.write_bytes(cached)
    table = Path(__file__).with_name("exact.csv")
    rows = [*(r for r in (read_csv(table) if table.exists() else ()) if r["run"] != task), *rows]
    write_csv(table, list(dict.fromkeys(key for row in rows for key in row)), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
