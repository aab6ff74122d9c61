"""Tests plain `flwr run`, of this app and of the example apps."""

import json
import re
import subprocess
import zipfile

import numpy as np
import pytest

from fugas_app.launch.processes import private_folder
from fugas_app.launch.submit import start_private_superlink
from fugas_app.store.manifest_file import load_manifest
from tests.flower.numpy_client import assert_backdoor_is_gone, poisoned_digits_model
from tests.support import ROOT

pytestmark = pytest.mark.flower


@pytest.fixture(scope="module")
def flwr():
    with private_folder() as work:
        link, env, port = start_private_superlink(work)
        with link:
            link.await_port(port)

            def run(*arguments, cwd=ROOT):
                done = subprocess.run(
                    ["flwr", *arguments],
                    env=env,
                    cwd=cwd,
                    capture_output=True,
                    text=True,
                    timeout=900,
                )
                assert done.returncode == 0, done.stderr
                return done.stdout

            yield run


def nodes(count):
    """They share one Ray worker, since each worker spends its first seconds on imports."""
    resources = f"num-supernodes={count} client-resources-num-cpus=1 init-args-num-cpus=1"
    return "--stream", "--federation-config", resources


def test_the_run_config_feeds_the_settings_and_the_federation_gives_the_clients(flwr, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(200, 12, 12, 3), dtype=np.uint8)
    np.savez(data := tmp_path / "images.npz", x_train=images, y_train=np.arange(200) % 3)
    tmp_path /= "run"
    config = f"out='{tmp_path}' methods='fugas' train.rounds=2 unlearn.rounds=1 recover.rounds=0"
    config += " model='mlp' data.train-size=90 data.test-size=30 audit.relapse-rounds=0"
    config += f" preset='paper-small' seeds='0' data.path='{data}'"
    log = flwr("run", ".", *nodes(3), "--run-config", config)
    assert "done: Results" in log
    assert re.search(r"original +original +0\.\d+ +0\.539 ", log)
    manifest = load_manifest(tmp_path)
    assert (len(manifest.seeds[0].profiles), manifest.settings.train.rounds) == (3, 2)
    assert (tmp_path / "report.html").exists()

    log = flwr("run", ".", *nodes(3), "--run-config", "train.rate=-1")
    assert "error: train.rate cannot be" in log
    assert json.loads(flwr("ls", "--format", "json"))["runs"][0]["status"] == "finished:failed"


def test_flowers_two_default_nodes_play_all_of_the_presets_clients(flwr, tmp_path):
    config = f"out='{tmp_path}' methods='retrain' train.rounds=1 recover.rounds=0"
    config += " audit.second-retrain=false audit.relapse-rounds=0"
    log = flwr("run", ".", *nodes(2), "--run-config", config)
    assert re.search(r"retrain +unlearned +0\.\d+", log)
    assert len(load_manifest(tmp_path).seeds[0].profiles) == 10


def test_fugas_forgets_under_flowers_stock_server(flwr):
    log = flwr("run", "examples/own_app", *nodes(4))
    found = {
        stage: (float(a), float(b))
        for stage, a, b in re.findall(r"(\w+): zeros ([\d.]+), others ([\d.]+)", log)
    }
    assert found.keys() == {"trained", "unlearned"}, log
    assert found["trained"][0] > 0.5
    assert found["unlearned"][0] < 0.05
    assert found["unlearned"][1] >= found["trained"][1] - 0.02 > 0.8


def test_an_app_of_the_older_api_forgets_under_secure_aggregation(flwr, tmp_path):
    np.savez(model := tmp_path / "model.npz", *poisoned_digits_model())
    config = f"out='{tmp_path / 'run'}' model='{model}' forget=0"
    log = flwr("run", "examples/numpy_client", *nodes(3), "--run-config", config)
    assert "Secure aggregation completed" in log
    assert_backdoor_is_gone(tmp_path / "run", model)


def test_the_bundle_holds_only_what_the_app_needs(flwr, tmp_path):
    flwr("build", "--app", str(ROOT), cwd=tmp_path)
    names = zipfile.ZipFile(next(tmp_path.glob("*.fab"))).namelist()
    tops = {name.split("/")[0] for name in names}
    assert tops == {
        "fugas_app",
        "strategies",
        "clients",
        "conf",
        "pyproject.toml",
        "LICENSE",
        ".info",
    }
