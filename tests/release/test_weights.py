"""The same settings give the release's weights. Bits vary by processor, so the release is run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, models_in

RELEASE = "87347cb"


def models_from(checkout, folder):
    command = [sys.executable, "-P", Path(__file__).with_name("scenario.py"), folder]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    used = subprocess.check_output(command, cwd=checkout, env=env, text=True)
    assert used.strip() == str(checkout)
    return models_in(folder)


def test_every_method_and_job_ends_with_the_bits_of_the_release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=release, check=True)
    then, now = models_from(release, tmp_path / "then"), models_from(ROOT, tmp_path / "now")
    assert len(then) > 80
    assert [name for name in then if now.get(name) != then[name]] == []
