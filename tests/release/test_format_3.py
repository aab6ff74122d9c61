"""Runs of format 3 open whole, keep their certificates true, and take another request."""

import json
import runpy
import shutil

import pytest

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.store.export import split_statement
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.migration import upgraded_receipt
from results.local_grid import LocalGrid
from tests.certificates import issued
from tests.grids import DeployedGrid
from tests.release.test_stored import (
    FROM_A_FOLDER,
    as_today,
    assert_holds,
    assert_same_rows,
    limits_in,
    output_of,
    rows_of,
)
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


def forget_another_site(out, clean=False, method=None):
    """Returns the id of the site. `clean` is the word that the first weights never saw its data."""
    if out.name != "app":
        changes = FROM_A_FOLDER if clean else {}
        forget(out, changes, ["east"], method=method, keep_old=False, grid=nodes_of(out))
        return "east"
    app = runpy.run_path(str(out.parent / "linear_app.py"))
    grid = LocalGrid.of(app["client"], 4)
    Forgettable(app["strategy"](), out).forget(grid, 1, clean=clean, method=method)
    return "1"


@pytest.mark.parametrize("name", FEDERATIONS)
def test_a_federation_says_what_the_release_said_of_it(stored, capsys, name):
    out, file = stored / name, stored / "export.safetensors"
    output_of(capsys, "export", out, file)
    signed = (stored / f"sent/{name}.json", "--key", out / "signing.pub", "--model", file)
    found = {
        "status": json.loads(output_of(capsys, "status", out, "--json")),
        "verify": json.loads(output_of(capsys, "verify", out, "--json")),
        "export-sha256": split_statement(file)[0],
        "certificate": json.loads(output_of(capsys, "verify", *signed, "--json")),
    }
    expected = json.loads((stored / f"expected/{name}.json").read_text())
    del expected["status"]["advice"], expected["certificate"]["notes"]  # Their words may change.
    if name == "exact":  # Another solver, so the head verifies up to rounding and not bit for bit.
        del expected["verify"]["notes"]
    as_today(expected["status"])
    assert_holds(found, expected)
    sent = json.loads(signed[0].read_text())
    again = issued(out, len(found["status"]["requests"]))
    assert (again.outcome, again.document["reference"]) == (sent["outcome"], sent["reference"])
    assert again.certifies(file)
    assert limits_in(again.document) == limits_in(sent) | (
        {"app-state"} if name == "app" else set()
    )
    output_of(capsys, "report", out)


@pytest.mark.parametrize("name", FEDERATIONS)
def test_a_federation_takes_another_request(stored, capsys, name):
    out = stored / name
    expected = json.loads((stored / f"expected/{name}.json").read_text())
    receipts = {file: file.read_bytes() for file in out.glob("receipts/*")}
    earlier = load_manifest(out).forgotten()
    if needs_word := name in ("language", "app"):
        with pytest.raises(InputError, match=r"public-weights=true|clean=True"):
            forget_another_site(out)
    leaver = forget_another_site(out, clean=needs_word)
    new = receipt(out, expected["verify"]["receipts"] + 1)
    assert new["verdict"] == ("exact" if name == "exact" else "retrained")
    assert new["previous-receipt-sha256"] == expected["verify"]["head"]
    assert new["model-before"]["sha256"] == expected["status"]["sha256"]
    forgotten = load_manifest(out).forgotten()
    assert (forgotten - earlier).clients == (leaver,)
    assert not earlier - forgotten
    output_of(capsys, "purge", out, "--yes")
    assert json.loads(output_of(capsys, "verify", out, "--json"))["purges"] == 1 + (name != "exact")
    output_of(capsys, "export", out, file := stored / "next.safetensors")
    assert issued(out, len(load_manifest(out).ledger)).certifies(file)
    assert {file: file.read_bytes() for file in receipts} == receipts


@pytest.mark.parametrize("name", ["canaries", "app"])
def test_its_sums_can_still_be_taken_back(stored, name):
    forget_another_site(out := stored / name, method="fugas-undo")
    request = load_manifest(out).ledger[-1]
    assert (request.method.name, request.status) == ("fugas-undo", "done")


AUDITED = {"evidence-only", "subtraction", "copies"}


@pytest.mark.parametrize(
    ("name", "number", "codes"),
    [
        ("canaries", 1, {*AUDITED, "no-planted-test", "column-scales", "weak-test"}),
        ("canaries", 2, {*AUDITED, "canaries", "column-scales", "weak-test", "earlier-unread"}),
        ("exact", 1, {"trusts-sites", "copies", "earlier-totals"}),
        ("app", 1, {*AUDITED, "canaries", "utility-unknown", "starting-point", "app-state"}),
    ],
)
def test_a_receipts_sentences_get_their_codes(stored, name, number, codes):
    upgraded = read_receipt(stored / name, load_manifest(stored / name).ledger[number - 1])
    assert {found["code"] for found in upgraded["findings"]} == codes


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ('Client "trusts the sites" holds some of the same samples as client "a".', "copies-found"),
        ("The sites have trained with num-partitions=4, and then with 3.", "repartitioned"),
        ("The data of request 1 shows in this model, with z = 6.", "earlier-seen"),
        ("No release said this.", "further-limits"),
    ],
)
def test_a_sentence_that_the_stored_runs_lack_gets_its_code(sentence, code):
    old = receipt(ROOT / "tests/format_3/exact", 1) | {"limits": [sentence]}
    assert [found["code"] for found in upgraded_receipt(old)["findings"]] == [code]


def test_a_comparison_keeps_its_rows_and_the_fugas_paper_that_made_them(stored, capsys):
    out, reporter = stored / "comparison", Recorder()
    before = rows_of(out)
    (out / "results.csv").unlink()
    run("compare", out, load_manifest(out).settings.flat(), reporter=reporter)
    assert not reporter.progress
    assert_same_rows(rows_of(out), before)
    options = load_manifest(out).methods[-1].all_options()
    assert [options[key] for key in ("output", "tau", "floor", "clip")] == ["logits", 1, 0, 0]
