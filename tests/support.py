"""Run the app's jobs in this process, on small data."""

import json
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model, node
from fugas_app import cli
from fugas_app.events import Reporter
from fugas_app.federation.transport import Transport
from fugas_app.jobs.run_job import run_job
from fugas_app.report.results import read_results
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.loading import build_settings
from fugas_app.settings.method_registry import methods_for
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from strategies import UNDO
from tests.grids import SimulatedGrid

ROOT = Path(__file__).parents[1]
CLASSIFIER_METHODS = methods_for("classification")
TINY = {
    "model": "mlp",
    "clients": 3,
    "data.train-size": 240,
    "data.test-size": 240,
    "train.rounds": 3,
    "unlearn.rounds": 2,
    "recover.rounds": 2,
    "audit.relapse-rounds": 1,
    "federation.wait": 0.2,
    "record.sums": True,
}
NARROW = {"model": "tests.own_code:small_mlp"}
"""A sixth of the built-in MLP's weights, for tests that take many steps or write many models."""
NO_CURVES = {f"{phase}.measure-every": 0 for phase in ("train", "unlearn", "recover", "return")}
"""Each phase is then measured only at its end."""


class Recorder(Reporter):
    def __init__(self, on_event=None):
        super().__init__()
        self.warnings, self.progress, self.on_event = [], [], on_event

    def _emit(self, kind, text, **details):
        {"warning": self.warnings, "progress": self.progress}.get(kind, []).append(text)
        if self.on_event:
            self.on_event(text)


forget_cached_data = node.close_data


def run(command, out, values, grid=None, reporter=None, report=False, **job):
    forget_cached_data()
    settings = build_settings(None, {**values, "out": str(out)})
    transport = Transport(grid or SimulatedGrid(3))
    transport.pause = 0
    job = Job(command=command, settings=settings, report=report, **job)
    return run_job(job, transport, reporter or Recorder())


def compare(out, values, **how):
    """The rows of results.csv, by (method, stage) if there is one seed."""
    run("compare", out, values, **how)
    rows = read_results(out)
    one_seed = len({row["seed"] for row in rows}) == 1
    return {(row["method"], row["stage"]): row for row in rows} if one_seed else rows


def forget(out, changes=None, clients=(), classes=(), lists=None, **how):
    """Unless `how` says otherwise: by `fugas-undo`, and with the old models kept to look at."""
    target = RequestSpec(clients=clients, classes=classes, sample_lists=lists or {})
    values = load_manifest(out).settings.flat() | (changes or {})
    return run("forget", out, values, target=target, **{"method": UNDO, "keep_old": True} | how)


def copy_of(trained, out, sites):
    """Copy a shared federation for one test, and point it at that test's own copy of the sites."""
    manifest = load_manifest(shutil.copytree(trained, out))
    moved = {"data.path": str(sites), "out": str(out)}
    manifest.settings = build_settings(None, manifest.settings.flat() | moved)
    manifest.save(out)
    return out


def current_model(out):
    return PhaseFolder(out / load_manifest(out).current).model


def models_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("model.safetensors")}


def snapshot(folder):
    return {
        f: f.read_bytes()
        for f in folder.rglob("*")
        if f.is_file() and f.suffix not in (".lock", ".log")
    }


def blobs(labels, seed, count=150, width=6):
    """Well-separated classes, on a scale that needs standardising."""
    rng = np.random.default_rng(seed)
    chosen = rng.choice(labels, count)
    centres = np.array([np.eye(width)["abcdef".index(label)] for label in chosen])
    return 100 + 50 * (5 * centres + rng.normal(size=centres.shape)), chosen


def write_table(file, values, labels):
    header = ",".join(["id", *(f"x{i}" for i in range(values.shape[1])), "label"])
    rows = [
        ",".join([f"r{n}", *(f"{v:.2f}" for v in row), label])
        for n, (row, label) in enumerate(zip(values, labels, strict=True))
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([header, *rows]) + "\n")


def write_sites(folder, **labels):
    """One CSV per site. By default only "north" has the class "d", and only "east" has "e"."""
    labels = labels or {"north": "ad", "east": "be", "south": "abc", "west": "abc"}
    for seed, (site, names) in enumerate(labels.items()):
        write_table(folder / f"{site}.csv", *blobs(list(names), seed))
    return {site: folder / f"{site}.csv" for site in labels}


def receipt(out, number):
    return json.loads((out / f"receipts/request-{number}.json").read_text())


def findings(out, number):
    """A receipt's findings, by their codes."""
    return {found["code"]: found for found in receipt(out, number)["findings"]}


def predict(out, values):
    """With the plain torch module, on raw values."""
    model = build_model("mlp", values.shape[1:], len(load_manifest(out).form.classes))
    model.load_state_dict(load_file(current_model(out)))
    predicted = model(torch.tensor(values, dtype=torch.float32)).argmax(dim=1)
    return np.array(load_manifest(out).form.classes)[predicted]


def known_classes(out):
    accuracy = {name: np.mean(predict(out, blobs([name], seed=99)[0]) == name) for name in "abcde"}
    assert all(value > 0.9 or value < 0.05 for value in accuracy.values()), accuracy
    return "".join(name for name, value in accuracy.items() if value > 0.9)


def stopping_at(moment):
    """A reporter that interrupts the job when it says this."""

    def stop(text):
        if moment in text:
            raise KeyboardInterrupt

    return Recorder(stop)


def command(capsys, *words):
    """The `fugas` command, in this process. Returns its status, its output and its errors."""
    capsys.readouterr()
    with (
        mock.patch.object(sys, "argv", ["fugas", *map(str, words)]),
        mock.patch.object(signal, "signal"),
        pytest.raises(SystemExit) as end,
    ):
        cli.main()
    return end.value.code or 0, *capsys.readouterr()
