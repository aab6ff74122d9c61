"""Tests that the built wheel works outside the checkout."""

import subprocess
import sys
import zipfile

import pytest

from tests.flower.commands import user_environment
from tests.support import ROOT

pytestmark = pytest.mark.flower


def test_the_wheel_runs_a_preset_and_writes_a_report_outside_the_checkout(tmp_path):
    def python(*arguments, **env):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=user_environment(**env),
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {
        "fugas_app",
        "strategies",
        "clients",
    }

    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    presets = python(
        "-c", "from fugas_app.settings.loading import PRESETS; print(PRESETS)", PYTHONPATH=str(site)
    )
    assert presets.strip() == str(site / "fugas_app/conf")
    sets = [
        "--set=train.rounds=2",
        "--set=unlearn.rounds=1",
        "--set=recover.rounds=0",
        "--methods=fugas",
    ]
    python(site / "bin/fugas", "compare", "quickstart", *sets, PYTHONPATH=str(site))
    assert "fugas" in (tmp_path / "runs/quickstart/report.html").read_text()
