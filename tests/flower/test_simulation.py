"""Tests a comparison through real Flower and Ray: its rows, resuming, and staying offline."""

import re
import signal
import socket
from pathlib import Path

import pytest

from fugas_app.report.results import read_results
from fugas_app.store.phase import SeedFolder
from strategies import METHODS
from tests.flower.commands import Command, fugas
from tests.support import models_in

pytestmark = pytest.mark.flower

SMALL = {"clients": 4, "data.train-size": 400, "data.test-size": 200, "train.epochs": 1}
SMALL |= {f"{phase}.rounds": 4 for phase in ("train", "unlearn", "recover", "return")}
SMALL |= {"audit.relapse-rounds": 1, "audit.second-retrain": False}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    watch = {
        "PYTHONPATH": str(Path(__file__).with_name("connection_log")),
        "WATCH_LOG": str(folder / "hosts"),
    }
    sets = SMALL | {"workers": 2}
    output = fugas(
        "compare", "quickstart", "--methods", "all", "--out", folder / "run", sets=sets, **watch
    )
    return folder, output


def test_every_method_gets_its_rows(calm):
    folder, output = calm
    rows = read_results(folder / "run")
    assert [row["method"] for row in rows if row["stage"] == "unlearned"] == list(METHODS)
    assert all(re.search(rf"^ {name} +returned", output, re.MULTILINE) for name in METHODS)
    assert (folder / "run/report.html").exists()


def test_no_process_even_tries_to_reach_another_machine(calm):
    hosts = set((calm[0] / "hosts").read_text().split())
    assert "127.0.0.1" in hosts
    assert hosts <= {"127.0.0.1", "::1", "localhost", "None", socket.gethostname()}


def test_killed_in_each_phase_one_worker_ends_with_the_bits_of_two(calm, tmp_path):
    folder = SeedFolder(tmp_path, 0)
    arguments = ("compare", "quickstart", "--methods", "fugas", "--out", tmp_path)
    sets, method = SMALL | {"workers": 1}, folder.method("fugas")
    for phase, kill, status in (
        (folder.original.path, lambda command: command.process.kill(), -signal.SIGKILL),
        (method / "unlearned", lambda command: command.process.send_signal(signal.SIGINT), 130),
        (method / "recovered", lambda command: command.descendant("ray::ClientAppActor").kill(), 1),
        (method / "returned", lambda command: command.process.kill(), -signal.SIGKILL),
    ):
        here = ["--in-process"] * (phase.name == "returned")
        command = Command(*arguments, *here, sets=sets)
        command.wait_until((phase / "checkpoint.safetensors").exists)
        kill(command)
        assert "Traceback" not in command.finish(status)
        assert not (phase / "phase.json").exists()
    fugas(*arguments, sets=sets)
    assert len(models_in(tmp_path)) == 5
    assert models_in(tmp_path).items() <= models_in(calm[0] / "run").items()


def test_in_process_gives_the_bits_of_ray(calm, tmp_path):
    methods = "--methods=retrain,fugas,fugas-undo,fugas-auto,pgd"
    how = {"sets": SMALL, "OPENBLAS_NUM_THREADS": "2"}  # The number of threads must not matter.
    fugas("compare", "quickstart", methods, "--in-process", "--out", tmp_path, **how)
    assert len(models_in(tmp_path)) == 1 + 3 + 4 * 4
    assert models_in(tmp_path).items() <= models_in(calm[0] / "run").items()
