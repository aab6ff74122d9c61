"""What users stored with a release opens, whole, and goes on."""

import csv
import hashlib
import json
import re
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from clients import build_model, prepare_rows
from clients.common.errors import InputError
from fugas_app.operations.status import status_of
from fugas_app.store.export import split_statement
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from tests.certificates import issued
from tests.support import (
    ROOT,
    Recorder,
    command,
    current_model,
    forget,
    known_classes,
    models_in,
    receipt,
    run,
)

pytestmark = pytest.mark.usefixtures("blank_figures")

FEDERATIONS = {"federation": "east", "decayed": "north", "class": "east", "text": "0"}
"""Those of format 2 that have no open request, each with the client that leaves next."""
FROM_A_FOLDER = {"public-weights": True}
"""The word that a retraining needs if the run's base model is a folder."""


@pytest.fixture
def release():
    """The format whose folder a test gets, unless the test is parametrised with another."""
    return 1


format_2 = pytest.mark.parametrize("release", [2])


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    shutil.copytree(ROOT / f"tests/format_{release}", tmp_path, dirs_exist_ok=True)
    for file in (*tmp_path.glob("*/manifest.*"), *tmp_path.glob("expected/*/*.json")):
        file.write_text(file.read_text().replace("/srv/fugas", str(tmp_path)))
    monkeypatch.chdir(tmp_path)  # Format 2 names its models by relative paths.
    return tmp_path


@pytest.fixture
def fugas(capsys):
    return partial(output_of, capsys)


def output_of(capsys, *words):
    status, output, errors = command(capsys, *words)
    assert status == 0, errors
    return output


def manifest_of(out):
    return json.loads((out / "manifest.json").read_text())


def settings_of(out):
    flat = {}
    for key, value in manifest_of(out)["settings"].items():
        is_section = isinstance(value, dict)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return flat


def sha256_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def rows_of(out):
    with (out / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def assert_same_rows(found, expected):
    assert len(found) == len(expected)
    for now, then in zip(found, expected, strict=True):
        if then["verdict"] == "forgotten" and then["reason"].startswith("ASR"):
            then = then | {"verdict": "backdoor-removed", "reason": now["reason"]}
        for column, cell in then.items():
            if now[column] != cell:  # Another processor may round the last digit differently.
                assert float(now[column]) == pytest.approx(float(cell), rel=1e-4, abs=1e-12), column


def assert_ends_as_the_release_does(out):
    expected = load_file(out.parent / f"expected/{out.name}.safetensors")
    torch.testing.assert_close(load_file(current_model(out)), expected, rtol=0, atol=1e-4)


def assert_holds(found, expected, place="facts"):
    """All that the release said is still said. A later one may say more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, place
            assert_holds(found[key], value, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for number, (now, then) in enumerate(zip(found, expected, strict=True)):
            assert_holds(now, then, f"{place}/{number}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=1e-3), place
    else:
        assert found == expected, place


def as_today(status):
    """Change what a release said to what is no longer claimed of a request that proved nothing."""
    unproven = [r for r in status["requests"] if r.get("verdict") == "inconclusive"]
    for client in status["clients"]:
        if client["state"] == "forgotten" and unproven:
            client["state"] = "left, not proven"
    status["next"] = [ANY] * len(unproven) + status["next"]
    for request in status["requests"]:  # Each of these is an interrupted `fugas-undo`.
        request["state"] = request["state"].replace("pending", "abandoned")


def logits_of(file, facts):
    """As a user gets them from an exported file."""
    if facts["model"].startswith("hf:"):
        inputs = ["my cat is here", "the new boss", "very good soup"]
    else:
        with open("sites/south.csv", newline="") as table:
            inputs = torch.from_numpy(prepare_rows(file, list(csv.DictReader(table))[:3]))
    model = build_model(facts["model"], facts["shape"], len(facts["classes"]))
    model.load_state_dict(load_file(file))
    return model.eval()(inputs).tolist()


def exported(fugas, out, file, *flags):
    fugas("export", out, file, *flags)
    with safe_open(file, "pt") as opened:
        facts = json.loads(opened.metadata()["fugas"])
    return {"sha256": split_statement(file)[0], "card": facts, "logits": logits_of(file, facts)}


def facts_of(fugas, out):
    """What the commands say of a federation. format_2/expected has the release's own answers."""
    status = json.loads(fugas("status", out, "--json"))
    status["next"] = [re.search(r"fugas .*", step)[0] for step in status["next"]]
    found = {"status": status, "verify": json.loads(fugas("verify", out, "--json"))}
    flags = ["--force"] if any(request["open"] for request in status["requests"]) else []
    found["export"] = exported(fugas, out, file := Path(f"{out}-model.safetensors"), *flags)
    if settings_of(out)["tracer.strength"]:
        flags = ["--run", out, "--client", "north", "--model", "small.py:small", "--json"]
        found["check"] = json.loads(fugas("check", file, *flags))
    return found


def figures_in_report(fugas, out):
    """The hashes in the report, and the numbers in its tables, but for the settings."""
    fugas("report", out)
    page = (out / "report.html").read_text().partition("All settings")[0]
    return sorted({*re.findall(r"\b[0-9a-f]{64}\b|(?<=>)-?\d[\d.,]*%?(?=</td>)", page)})


def limits_in(certificate):
    sections = (section for section in certificate["sections"] if section["id"] == "limits")
    return {statement["code"] for section in sections for statement in section["statements"]}


def expected_of(name):
    return json.loads(Path(f"expected/{name}/facts.json").read_text())


def train_on(out):
    values = settings_of(out)
    run("train", out, values | {"train.rounds": values["train.rounds"] + 1})


@pytest.mark.parametrize(
    ("release", "name"), [(1, "comparison"), (1, "audited"), (2, "comparison")]
)
def test_a_comparison_gives_every_column_and_verdict(stored, fugas, name):
    before = rows_of(stored / name)
    (stored / name / "results.csv").unlink()
    fugas("report", stored / name)
    assert_same_rows(rows_of(stored / name), before)


def test_a_comparison_is_the_same_run_and_takes_a_further_method(stored):
    out, reporter = stored / "audited", Recorder()
    rows, models = rows_of(out), models_in(out)
    assert all(any(row[column] for row in rows) for column in rows[0])
    values = settings_of(out)
    run("compare", out, values, reporter=reporter)
    assert not reporter.progress
    run("compare", out, values | {"methods": "federaser"})
    assert models.items() < models_in(out).items()
    assert_same_rows(rows_of(out)[: len(rows)], rows)
    assert float(rows_of(out)[-2]["asr"]) < 0.3


def test_a_federation_exports_its_model_and_honours_a_further_request(stored, fugas):
    out = stored / "federation"
    receipts = {file: file.read_bytes() for file in (out / "receipts").iterdir()}
    fugas("export", out, stored / "model.safetensors")
    assert (
        split_statement(stored / "model.safetensors")[0] == receipt(out, 2)["model-after"]["sha256"]
    )
    forget(out, clients=["east"], method="federaser", report=True)
    assert known_classes(out) == "abc"
    assert receipt(out, 1)["model-before"]["sha256"] in (out / "report.html").read_text()
    assert {file: file.read_bytes() for file in receipts} == receipts


def test_a_federation_of_the_first_format_takes_a_default_request(stored, fugas):
    forget(out := stored / "federation", clients=["east"], method=None, keep_old=False)
    assert (receipt(out, 3)["verdict"], known_classes(out)) == ("retrained", "abc")
    fugas("export", out, file := stored / "model.safetensors")
    assert issued(out, 3).certifies(file)
    assert status_of(out)["problems"] == []


def test_a_pending_request_resumes_where_it_stood(stored):
    out, reporter = stored / "pending", Recorder()
    forget(out, clients=["north"], method=None, reporter=reporter)
    assert reporter.progress[0].endswith("unlearn 3/4")
    assert [request["status"] for request in manifest_of(out)["ledger"]] == ["done"]
    assert_ends_as_the_release_does(out)
    forget(out, clients=["east"], method="retrain")
    assert known_classes(out) == "abc"


def test_an_unfinished_training_resumes_where_it_stood(stored):
    out, reporter = stored / "unfinished", Recorder()
    run("train", out, settings_of(out), reporter=reporter)
    assert reporter.progress[0] == "train 4/6"
    assert_ends_as_the_release_does(out)
    forget(out, clients=["north"])
    assert known_classes(out) == "abce"


def test_a_ledger_of_fingerprints_keeps_its_rows_out_or_stops_the_run(stored):
    out = stored / "federation"
    removals = [request["removal"] for request in manifest_of(out)["ledger"]]
    ((client, prints),) = [pair for removal in removals for pair in removal["samples"].items()]
    values = settings_of(out)
    file = Path(values["data.path"]) / f"{client}.csv"
    whole = file.read_text()
    file.write_text(whole.replace("\nr", "\nR"))
    with pytest.raises(ValueError, match=f"no longer finds {len(prints)} "):
        run("train", out, values | {"train.rounds": 99})
    file.write_text(whole + "," + whole.splitlines()[-1].partition(",")[2] + "\n")
    run("train", out, values | {"train.rounds": values["train.rounds"] + 1})
    assert not manifest_of(out)["clients"][client]["absent"]


@format_2
@pytest.mark.parametrize("name", [*FEDERATIONS, "pending"])
def test_a_federation_says_what_the_release_said_of_it(stored, fugas, name):
    expected = expected_of(name)
    figures = expected.pop("report")
    as_today(expected["status"])
    assert_holds(facts_of(fugas, stored / name), expected)
    assert set(figures) <= set(figures_in_report(fugas, stored / name))


@format_2
@pytest.mark.parametrize(("name", "client"), [*FEDERATIONS.items(), ("pending", "north")])
def test_a_federation_takes_a_default_request_and_trains_on(stored, fugas, name, client):
    out, changes = stored / name, FROM_A_FOLDER if name == "text" else {}
    receipts = {file: file.read_bytes() for file in out.glob("receipts/*")}
    forget(out, changes, clients=[client], method=None, keep_old=False)
    manifest = load_manifest(out)
    new = receipt(out, len(manifest.ledger))
    assert (new["verdict"], new["method"]["label"]) == ("retrained", "fast-retrain")
    assert new["model-before"]["sha256"] == expected_of(name)["status"]["sha256"]
    assert new["previous-receipt-sha256"] == expected_of(name)["verify"]["head"]
    assert manifest.proven(certainly=True) == manifest.requested()
    fugas("export", out, file := stored / "new.safetensors")
    assert issued(out, new["request"]).certifies(file)
    train_on(out)
    fugas("verify", out)
    assert {file: file.read_bytes() for file in receipts} == receipts


@format_2
def test_sums_that_left_out_the_decay_are_not_taken_back(stored):
    forget(out := stored / "decayed", clients=["north"], method="fugas-undo")
    assert receipt(out, 1)["method"]["name"] == "fast-retrain"


@format_2
@pytest.mark.parametrize(("name", "keeps_sums"), [("federation", True), ("class", False)])
def test_a_purge_knows_whether_the_sums_carry_forgotten_data(stored, fugas, name, keeps_sums):
    fugas("purge", name, "--yes")
    fugas("verify", name)
    assert (current_model(stored / name).parent / "sums").exists() == keeps_sums


@format_2
def test_a_comparison_exports_its_models(stored, fugas):
    out, expected = stored / "comparison", expected_of("comparison")
    for method, facts in expected["export"].items():
        file = stored / f"{method}.safetensors"
        assert_holds(exported(fugas, out, file, "--method", method), facts)
    assert set(expected["report"]) <= set(figures_in_report(fugas, out))


EARLY = {"earlier-release", "no-planted-test"}
UNCONFIRMED = {"evidence-only", *EARLY}


@pytest.mark.parametrize(
    ("release", "name", "number", "codes", "admitted"),
    [
        (1, "federation", 1, UNCONFIRMED, {"column-scales", "copies"}),
        (1, "federation", 2, UNCONFIRMED, {"column-scales", "no-proof", "copies"}),
        (
            2,
            "federation",
            1,
            {*UNCONFIRMED, "column-scales", "copies"},
            {"column-scales", "copies"},
        ),
        (2, "federation", 2, {*UNCONFIRMED, "column-scales"}, {"column-scales", "copies"}),
        (2, "class", 1, UNCONFIRMED, set()),
    ],
)
def test_an_old_receipt_gets_its_codes_and_its_certificate_admits_them(
    stored, name, number, codes, admitted
):
    out = stored / name
    upgraded = read_receipt(out, load_manifest(out).ledger[number - 1])
    assert {found["code"] for found in upgraded["findings"]} == codes
    assert limits_in(issued(out, number).document) == EARLY | admitted


def rename_last_method(out, name):
    """Make the run one whose last request had used this method."""
    manifest = manifest_of(out)
    request, method = manifest["ledger"][-1], {"label": name, "name": name, "options": {"rate": 1}}
    request["method"] = method
    manifest["settings"][name] = method["options"]
    if (file := out / f"receipts/{request['folder']}.json").exists():
        file.write_text(json.dumps(json.loads(file.read_text()) | {"method": method}))
        request["receipt-sha256"] = sha256_of(file)
    for file in out.glob("manifest.*"):
        file.write_text(json.dumps(manifest))


@format_2
@pytest.mark.parametrize(("name", "state"), [("class", "done"), ("pending", "abandoned")])
def test_a_run_that_used_a_removed_method_opens_and_takes_a_request(stored, fugas, name, state):
    rename_last_method(out := stored / name, "fugas-auto")
    for words in (("verify", out), ("report", out)):
        fugas(*words)
    assert [(r["method"], r["state"]) for r in status_of(out)["requests"]] == [
        ("fugas-auto", state)
    ]
    assert issued(out, 1).outcome == ("inconclusive" if state == "done" else "unfinished")
    with pytest.raises(InputError, match="fugas-auto"):
        forget(out, clients=["north"], method="fugas-auto")
    forget(out, clients=["north"], method=None)
    assert (receipt(out, 2)["verdict"], status_of(out)["problems"]) == ("retrained", [])
