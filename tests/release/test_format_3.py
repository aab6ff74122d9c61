"""Runs of format 3 open whole, keep their certificates true, and take another request."""

import json
import runpy
import shutil

import pytest

from fugas_app import Forgettable
from fugas_app.store.manifest_file import load_manifest
from results.local_grid import LocalGrid
from tests.certificates import issued
from tests.grids import DeployedGrid
from tests.release.test_stored import assert_holds, assert_same_rows, output_of, rows_of, sha256_of
from tests.support import ROOT, Recorder, forget, receipt, run

pytestmark = pytest.mark.usefixtures("blank_figures")
FEDERATIONS = ["canaries", "exact", pytest.param("language", marks=pytest.mark.slow), "app"]
SITES = {"canaries": "sites", "exact": "patients"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_3", tmp_path, dirs_exist_ok=True)
    for file in (*tmp_path.glob("*/manifest.*"), *tmp_path.glob("expected/*.json")):
        file.write_text(file.read_text().replace("/srv/fugas", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def nodes_of(out):
    if out.name not in SITES:
        return None
    clients = ["east", "south", "west"]
    configs = [
        {
            "client-id": client,
            "data": str(out.parent / SITES[out.name] / f"{client}.csv"),
            "tracer-key": str(out.parent / "keys" / f"{client}.key"),
        }
        for client in clients
    ]
    return DeployedGrid(configs, keys=clients)


def forget_another_site(out):
    """Returns the id of the site, which leaves by the default method."""
    if out.name != "app":
        forget(out, clients=["east"], method=None, grid=nodes_of(out))
        return "east"
    app = runpy.run_path(str(out.parent / "linear_app.py"))
    Forgettable(app["strategy"](), out).forget(LocalGrid.of(app["client"], 4), 1)
    return "1"


@pytest.mark.parametrize("name", FEDERATIONS)
def test_a_federation_says_what_the_release_said_of_it(stored, capsys, name):
    out, file = stored / name, stored / "export.safetensors"
    output_of(capsys, "export", out, file)
    signed = (stored / f"sent/{name}.json", "--key", out / "signing.pub", "--model", file)
    found = {
        "status": json.loads(output_of(capsys, "status", out, "--json")),
        "verify": json.loads(output_of(capsys, "verify", out, "--json")),
        "export-sha256": sha256_of(file),
        "certificate": json.loads(output_of(capsys, "verify", *signed, "--json")),
    }
    expected = json.loads((stored / f"expected/{name}.json").read_text())
    del expected["status"]["advice"], expected["certificate"]["notes"]  # Their words may change.
    if name == "exact":  # Another solver, so the head verifies up to rounding and not bit for bit.
        del expected["verify"]["notes"]
    assert_holds(found, expected)
    sent = json.loads(signed[0].read_text())
    again = issued(out, len(found["status"]["requests"]))
    assert (again.outcome, again.document["reference"]) == (sent["outcome"], sent["reference"])
    assert again.certifies(file)


@pytest.mark.parametrize("name", FEDERATIONS)
def test_a_federation_takes_another_request(stored, capsys, name):
    out = stored / name
    expected = json.loads((stored / f"expected/{name}.json").read_text())
    receipts = {file: file.read_bytes() for file in out.glob("receipts/*")}
    earlier = load_manifest(out).forgotten()
    leaver = forget_another_site(out)
    new = receipt(out, expected["verify"]["receipts"] + 1)
    assert new["previous-receipt-sha256"] == expected["verify"]["head"]
    assert new["model-before"]["sha256"] == expected["status"]["sha256"]
    forgotten = load_manifest(out).forgotten()
    assert (forgotten - earlier).clients == (leaver,)
    assert not earlier - forgotten
    output_of(capsys, "purge", out, "--yes")
    assert json.loads(output_of(capsys, "verify", out, "--json"))["purges"] == 2 * (name != "exact")
    output_of(capsys, "export", out, file := stored / "next.safetensors")
    assert issued(out, len(load_manifest(out).ledger)).certifies(file)
    assert {file: file.read_bytes() for file in receipts} == receipts


def test_a_comparison_keeps_its_rows_and_the_fugas_paper_that_made_them(stored, capsys):
    out, reporter = stored / "comparison", Recorder()
    before = rows_of(out)
    (out / "results.csv").unlink()
    run("compare", out, load_manifest(out).settings.flat(), reporter=reporter)
    assert not reporter.progress
    assert_same_rows(rows_of(out), before)
    options = load_manifest(out).methods[-1].all_options()
    assert [options[key] for key in ("output", "tau", "floor", "clip")] == ["logits", 1, 0, 0]
