"""The same settings give a release's weights. Bits vary by processor, so the release is run."""

import json
import os
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from fugas_app.settings.keys import flatten
from tests.release.scenario import SCENARIOS
from tests.support import ROOT

RELEASES = {"format_1": "87347cb", "format_2": "67a6bb3"}
CORRECTED = {
    "format_1": {
        "federation/request-3/*": "Retrain now takes the columns' scale from the retained data",
    },
    "format_2": {
        "*/fugas-undo/*": "weights that only the leaving client moved now go back exactly, and the "
        "sums follow decay, shrinking and earlier requests",
    },
}
"""Patterns for the models that differ on purpose, such as "*/fugas-undo/*", each with why."""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Where Python keeps no bytecode, each process would compile torch anew."""
    cache = {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(tmp_path_factory.mktemp("pyc")),
    }
    return os.environ | (cache if sys.dont_write_bytecode else {})


def models_from(checkout, release, folder, env):
    command = [sys.executable, "-P", Path(__file__).with_name("scenario.py"), release, folder]
    env = env | {"PYTHONPATH": str(checkout)}
    used = subprocess.check_output(command, cwd=checkout, env=env, text=True)
    assert used.strip() == str(checkout)
    return contents_of(folder)


def contents_of(folder):
    """For each model file, its arrays' bits and each entry of its metadata."""
    contents = {}
    for file in folder.rglob("model.safetensors"):
        with safe_open(file, "numpy") as opened:
            facts = dict(flatten(json.loads(opened.metadata()["fugas"])))
        arrays = {name: (a.dtype, a.shape, a.tobytes()) for name, a in load_file(file).items()}
        contents[str(file.relative_to(folder))] = facts | {"arrays": arrays}
    return contents


def assert_the_same(release, then, now):
    """A later release may add to a file's metadata, but change nothing in it."""
    assert len(then) > 80
    assert then.keys() <= now.keys()
    changed = [name for name in then if not then[name].items() <= now[name].items()]
    patterns = CORRECTED[release]
    assert [name for name in changed if not any(fnmatch(name, p) for p in patterns)] == []
    assert [p for p in patterns if not any(fnmatch(name, p) for name in changed)] == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_method_and_job_ends_with_the_bits_of_the_release(release, tmp_path, env):
    archive = subprocess.run(["git", "archive", RELEASES[release]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    (checkout := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=checkout, check=True)
    then = models_from(checkout, release, tmp_path / "then", env)
    SCENARIOS[release](tmp_path / "now")
    assert_the_same(release, then, contents_of(tmp_path / "now"))
