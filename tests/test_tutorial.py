"""Runs the tutorial's script, settings and commands as they stand on the page."""

import json
import re
import shlex
from pathlib import Path

import pytest

from fugas_app.store.files import sha256_of
from tests.support import ROOT, command, receipt

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("blank_figures")
def test_the_tutorial_leads_from_three_csv_files_to_a_certificate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (script,), (settings,) = blocks("python"), blocks("toml")
    exec(script, {})
    Path("settings.toml").write_text(settings)
    for line in "".join(blocks("bash")).splitlines():
        program, *words = shlex.split(line)
        status, output, errors = command(capsys, *words)
        assert (program, status) == ("fugas", 0), (line, output, errors)

    out = tmp_path / "runs/model"
    found = receipt(out, 1)
    after = found["audit"][-1]
    assert (found["status"], found["reference"]) == ("done", "ticket-17")
    assert (found["forgotten"]["clients"], found["method"]["name"]) == (["west"], "fast-retrain")
    assert (found["verdict"], found["history"]["clients"]) == ("retrained", ["north", "south"])
    assert after["accuracy"] > 0.9
    assert found["export-sha256"] == sha256_of(tmp_path / "model.safetensors")
    assert not (out / found["model-before"]["folder"] / "model.safetensors").exists()
    assert "ticket-17" in (out / "report.html").read_text()
    assert json.loads((tmp_path / "ticket-17.json").read_text())["outcome"] == "retrained"

    explained = PAGE[PAGE.index("| In the receipt") : PAGE.index("## 6.")]
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", explained, re.MULTILINE))
    assert {"verdict", "history"} < set(re.findall("`(.*?)`", first_cells)) <= found.keys()
