"""Runs the README's `fugas` commands and its Python example."""

import re
import shlex
from pathlib import Path

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fugas_app.report.results import read_results
from tests import own_apps
from tests.support import ROOT, command, receipt

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_figures")]

PAGE = (ROOT / "README.md").read_text(encoding="utf-8")
QUICKER = {
    "compare": ["--in-process", "--set=train.rounds=2", "--set=unlearn.rounds=2"],
    "train": ["--in-process"],
    "forget": ["--in-process"],
}


def test_its_commands_compare_methods_and_end_with_a_checked_certificate(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^fugas (.*)", PAGE, re.MULTILINE)
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        status, output, errors = command(capsys, name, *words, *QUICKER.get(name, ()))
        assert status == 0, (name, output, errors)
    assert (name, receipt(Path("runs/model"), 1)["verdict"]) == ("verify", "retrained")
    assert {row["method"] for row in read_results(Path("runs/wandb"))} > {"fugas", "fedosd"}
    assert len(list(Path("runs/wandb/wandb").glob("offline-run-*"))) == 5


def test_its_example_forgets_in_a_model_that_was_trained_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    old = FedAvg().start(own_apps.WatchedGrid(), own_apps.initial(), 3).arrays
    names = {"ClientApp": ClientApp, "FedAvg": FedAvg, "grid": own_apps.WatchedGrid()}
    exec(code.replace('"clinic-2"', '"2"'), names | {"trained": old, "fresh": own_apps.initial(1)})
    assert receipt(Path("run"), 1)["verdict"] == "retrained"
