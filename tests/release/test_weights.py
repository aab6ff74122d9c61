"""The same settings give a release's weights. Bits vary by processor, so the release is run."""

import os
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.support import ROOT, models_in

RELEASES = {"format_1": "87347cb", "format_2": "67a6bb3"}
CORRECTED = {
    "format_1": {},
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
    return models_in(folder)


@pytest.mark.parametrize("release", RELEASES)
def test_every_method_and_job_ends_with_the_bits_of_the_release(release, tmp_path, env):
    archive = subprocess.run(["git", "archive", RELEASES[release]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    (checkout := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=checkout, check=True)
    then = models_from(checkout, release, tmp_path / "then", env)
    now = models_from(ROOT, release, tmp_path / "now", env)
    assert len(then) > 80
    assert then.keys() <= now.keys()
    changed, patterns = [name for name in then if now[name] != then[name]], CORRECTED[release]
    assert [name for name in changed if not any(fnmatch(name, p) for p in patterns)] == []
    assert [p for p in patterns if not any(fnmatch(name, p) for name in changed)] == []
