"""Tests a comparison through real Flower and Ray: from the wheel, resumed, and staying offline.

Starting Ray takes most of a run's time, so each run serves several tests.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_limits

import fugas_app
from fugas_app.report.results import read_results
from fugas_app.store.phase import SeedFolder
from tests.flower.commands import Command, fugas, user_environment
from tests.support import CLASSIFIER_METHODS, ROOT, models_in

pytestmark = [pytest.mark.flower, pytest.mark.usefixtures("blank_figures")]

SMALL = {"clients": 3, "data.train-size": 150, "data.test-size": 60, "train.epochs": 1}
SMALL |= {"audit.relapse-rounds": 1, "audit.second-retrain": False}
BRIEF = SMALL | {"train.rounds": 2, "unlearn.rounds": 2, "recover.rounds": 1, "return.rounds": 1}
BRIEF |= {f"{phase}.measure-every": 0 for phase in ("unlearn", "recover", "return")}
# Each phase must last long enough to be interrupted.
LONGER = SMALL | {"clients": 4, "data.train-size": 400, "data.test-size": 200}
LONGER |= {f"{phase}.rounds": 4 for phase in ("train", "unlearn", "recover", "return")}


def python(folder, *arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=user_environment(**env), text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the built wheel, which is installed in its `site`."""
    folder = tmp_path_factory.mktemp("wheel")
    python(folder, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    python(folder, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    return folder


@pytest.fixture(scope="module")
def calm(installed):
    """The wheel's own command compares all methods with two workers, outside the checkout."""
    imports = [installed / "site", Path(__file__).with_name("connection_log")]
    output = fugas(
        *("compare", "quickstart", "--methods", "all"),
        sets=BRIEF | {"workers": 2},
        script=installed / "site/bin/fugas",
        cwd=installed,
        PYTHONPATH=os.pathsep.join(map(str, imports)),
        WATCH_LOG=str(installed / "hosts"),
    )
    return installed / "runs/quickstart", output


def test_the_wheel_holds_the_three_packages_and_finds_its_own_presets(installed):
    (wheel,) = installed.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    packages = {top for top in tops if not top.endswith(".dist-info")}
    assert packages == {"fugas_app", "strategies", "clients"}
    code = "from fugas_app.settings.loading import PRESETS; print(PRESETS)"
    presets = python(installed, "-c", code, PYTHONPATH=str(installed / "site"))
    assert presets.strip() == str(installed / "site/fugas_app/conf")


def test_every_method_gets_its_rows_and_the_report_is_written(calm):
    out, output = calm
    rows = read_results(out)
    assert [row["method"] for row in rows if row["stage"] == "unlearned"] == list(
        CLASSIFIER_METHODS
    )
    assert all(
        re.search(rf"^ {name} +returned", output, re.MULTILINE) for name in CLASSIFIER_METHODS
    )
    assert "fugas" in (out / "report.html").read_text()


@pytest.mark.usefixtures("calm")
def test_no_process_even_tries_to_reach_another_machine(installed):
    hosts = set((installed / "hosts").read_text().split())
    assert "127.0.0.1" in hosts
    assert hosts <= {"127.0.0.1", "::1", "localhost", "None", socket.gethostname()}


def test_in_process_gives_the_bits_of_two_ray_workers(calm, tmp_path):
    torch.set_num_threads(2)  # The number of threads must not matter.
    try:
        with threadpool_limits(2):
            methods = "retrain,fugas,fugas-undo,fedosd,pgd"
            fugas_app.compare("quickstart", methods, BRIEF, tmp_path)
    finally:
        torch.set_num_threads(1)
    assert len(models_in(tmp_path)) == 1 + 3 + 4 * 4
    assert models_in(tmp_path).items() <= models_in(calm[0]).items()


def test_shadows_on_two_ray_workers_have_the_bits_of_those_in_one_process(tmp_path):
    sets = SMALL | {"train.rounds": 2, "recover.rounds": 0, "audit.shadows": 8}
    arguments = ("compare", "quickstart", "--methods", "fugas-undo", "--out", tmp_path / "ray")
    fugas(*arguments, sets=sets | {"workers": 2})
    fugas_app.compare("quickstart", "fugas-undo", sets, tmp_path / "here")
    ray, here = (
        {file.relative_to(out): file.read_bytes() for file in out.rglob("shadows/*")}
        for out in (tmp_path / "ray", tmp_path / "here")
    )
    assert (len(ray), ray) == (3 * 8, here)


def test_killed_in_each_phase_one_ray_worker_ends_with_the_bits_of_a_calm_run(tmp_path):
    folder = SeedFolder(out := tmp_path / "killed", 0)
    arguments = ("compare", "quickstart", "--methods", "fugas", "--out", out)
    sets, method = LONGER | {"workers": 1}, folder.method("fugas")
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
        killed_at, output = time.monotonic(), command.finish(status)
        if phase.name == "recovered":
            print(f"The command ended {(seconds := time.monotonic() - killed_at):.1f} s later.")
            assert ("a Ray worker died" in output, seconds < 10) == (True, True)
        assert "Traceback" not in output
        assert not (phase / "phase.json").exists()
    for run in (out, tmp_path / "calm"):
        fugas_app.compare("quickstart", "fugas", sets, run)
    assert len(models_in(out)) == 5
    assert models_in(out) == models_in(tmp_path / "calm")
