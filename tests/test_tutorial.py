"""Runs the tutorial's script, settings and commands as they stand on the page."""

import re
import shlex
from pathlib import Path

import pytest

from tests.certificates import Certificate
from tests.support import ROOT, command, receipt

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("blank_figures")
def test_the_tutorial_leads_from_three_csv_files_to_a_patients_certificate(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (script,), (settings,) = blocks("python"), blocks("toml")
    exec(script, {})
    Path("settings.toml").write_text(settings)
    Path("requests.csv").write_text(*blocks("csv"))
    for line in "".join(blocks("bash")).splitlines():
        program, *words = shlex.split(line)
        status, output, errors = command(capsys, *words)
        assert (program, status) == ("fugas", 0), (line, output, errors)

    out = tmp_path / "runs/model"
    found = receipt(out, 4)
    assert (found["forgotten"]["people"], found["method"]["name"]) == (3, "fast-retrain")
    assert (found["verdict"], found["audit"][-1]["accuracy"] > 0.9) == ("retrained", True)
    assert not (out / found["model-before"]["folder"] / "model.safetensors").exists()
    certificate = Certificate(out / "certificates/request-1.json", out / "signing.pub")
    assert (certificate.outcome, certificate.document["reference"]) == ("retrained", "GDPR-41")
    assert not certificate.certifies(Path("before.safetensors"))
