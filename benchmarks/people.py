"""What people's requests cost: many at once, and many in a row."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pandas as pd

import fugas_app
from fugas_app.launch.processes import environment

SITES, VISITS, TURNS = 4, 10, 3
MODES = {"fast-retrain": "train.rounds=20", "exact": "train.mode=exact"}
LONG = {"fast-retrain after 100 rounds": "train.rounds=100"}


def _fugas(folder: Path, *words: object) -> float:
    """Give a command, and return its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "fugas_app", *map(str, words), "--in-process"]
    env = environment(XDG_STATE_HOME=str(folder / "keys"))
    subprocess.run(command, check=True, capture_output=True, env=env)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _trained(folder: Path, rows: int, setting: str) -> Path:
    """Person n has ten rows, at the site n modulo four."""
    values = np.random.default_rng(0).normal(size=(rows, 11)).round(4)
    table = pd.DataFrame(values[:, 1:]).add_prefix("x")
    table["label"], people = (values[:, :3].sum(axis=1) > 0) * 1, np.arange(rows) // VISITS
    (folder / "sites").mkdir()
    for site, own in table.assign(patient=people).groupby(people % SITES):
        own.to_csv(folder / f"sites/{site}.csv", index=False)
    settings = (f"data.path={folder / 'sites'}", "data.id-column=patient", setting)
    _fugas(folder, "train", "--out", folder / "run", *(f"--set={each}" for each in settings))
    return folder / "run"


def _forget(run: Path, people: range) -> float:
    rows = [f"{person % SITES},{person},R-{person}" for person in people]
    (file := run.with_name("requests.csv")).write_text("\n".join(["site,id,reference", *rows]))
    return _fugas(run.parent, "forget", run, "--people", file)


def _on_a_copy(run: Path, people: range) -> float:
    shutil.rmtree(copy := run.with_name("copy"), ignore_errors=True)
    return _forget(shutil.copytree(run, copy), people)


def many_people(_: Path) -> Iterator[str]:
    """Time one command for 1,000 people among 100,000 rows, beside one for one person."""
    for name, setting in (MODES | LONG).items():
        with tempfile.TemporaryDirectory() as folder:
            run = _trained(Path(folder), 100_000, setting)
            turns = [[_on_a_copy(run, range(n)) for n in (1, 1000)] for _ in range(TURNS)]
        one, many = np.median(turns, axis=0)
        yield f"{name}: one person {one:.1f} CPU s, 1,000 people {many:.1f}: {many / one:.2f}x"


def people_in_a_row(_: Path) -> Iterator[str]:
    """Time the 100th request among 4,000 rows beside the first. Each has its own retraining."""
    for name, setting in MODES.items():
        with tempfile.TemporaryDirectory() as folder:
            run = _trained(Path(folder), 4_000, setting)
            new = shutil.copytree(run, run.with_name("new"))
            unpublished = mock.patch("fugas_app.report.federation.write_federation_report")
            keys = mock.patch.dict(os.environ, XDG_STATE_HOME=str(run.with_name("keys")))
            with keys, unpublished, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                for person in range(99):
                    fugas_app.forget(run, people=f"{person % SITES}={person}")
            turns = [
                [_on_a_copy(each, range(99, 100)) for each in (new, run)] for _ in range(TURNS)
            ]
        first, last = map(median, zip(*turns, strict=True))
        yield f"{name}: first request {first:.1f} CPU s, 100th {last:.1f}: {last / first:.2f}x"
