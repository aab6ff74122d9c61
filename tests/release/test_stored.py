"""What users stored with a release opens, whole, and goes on."""

import csv
import hashlib
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fugas_app
from clients import build_model, prepare_rows
from clients.common.errors import InputError
from fugas_app.settings.methods import Method
from fugas_app.store.manifest_file import load_manifest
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
DRY_RUN = ("--method", "fugas-undo", "--dry-run", "--json")
CORRECTED = {
    "decayed/next": "the release took back sums that weight decay had not reached",
    "class/next": "the release took back sums that shrinking had not reached",
}
"""Models in format_2/expected, such as "decayed/next", that differ on purpose, each with why."""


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


def assert_weights(file, name):
    """On another processor they differ in their last digits."""
    found, expected = load_file(file), load_file(f"expected/{name}.safetensors")
    distance = max(float((found[key] - array).abs().max()) for key, array in expected.items())
    assert found.keys() == expected.keys()
    assert (distance > 1e-4) == (name in CORRECTED), f"{name} is off by {distance}"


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
    return {"sha256": sha256_of(file), "card": facts, "logits": logits_of(file, facts)}


def facts_of(fugas, out):
    """What the commands say of a federation. format_2/expected has the release's own answers."""
    status = json.loads(fugas("status", out, "--json"))
    status["next"] = [re.search(r"fugas .*", step)[0] for step in status["next"]]
    found = {"status": status, "verify": json.loads(fugas("verify", out, "--json"))}
    found["export"] = exported(fugas, out, file := Path(f"{out}-model.safetensors"))
    if settings_of(out)["tracer.strength"]:
        flags = ["--run", out, "--client", "north", "--model", "small.py:small", "--json"]
        found["check"] = json.loads(fugas("check", file, *flags))
    return found


def figures_in_report(fugas, out):
    """The hashes in the report, and the numbers in its tables, but for the settings."""
    fugas("report", out)
    page = (out / "report.html").read_text().partition("All settings")[0]
    return sorted({*re.findall(r"\b[0-9a-f]{64}\b|(?<=>)-?\d[\d.,]*%?(?=</td>)", page)})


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
    assert sha256_of(stored / "model.safetensors") == receipt(out, 2)["model-after"]["sha256"]
    forget(out, clients=["east"], method="federaser", report=True)
    assert known_classes(out) == "abc"
    assert receipt(out, 1)["model-before"]["sha256"] in (out / "report.html").read_text()
    assert {file: file.read_bytes() for file in receipts} == receipts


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
    assert_holds(facts_of(fugas, stored / name), expected)
    assert set(figures) <= set(figures_in_report(fugas, stored / name))


@format_2
@pytest.mark.parametrize(("name", "client"), FEDERATIONS.items())
def test_a_federation_takes_a_request_by_its_sums_and_trains_on(stored, fugas, name, client):
    out = stored / name
    receipts = {file: file.read_bytes() for file in out.glob("receipts/*")}
    preview = json.loads(fugas("forget", out, "--client", client, *DRY_RUN))
    assert preview["has-record"]
    forget(out, clients=[client])
    issued = receipt(out, len(receipts) + 1)
    assert (issued["status"], issued["method"]["label"]) == ("done", "fugas-undo")
    assert issued["model-before"]["sha256"] == expected_of(name)["status"]["sha256"]
    assert issued["previous-receipt-sha256"] == expected_of(name)["verify"]["head"]
    train_on(out)
    assert_weights(current_model(out), f"{name}/next")
    fugas("verify", out)
    assert {file: file.read_bytes() for file in receipts} == receipts


@format_2
@pytest.mark.parametrize(("name", "keeps_sums"), [("federation", True), ("class", False)])
def test_a_purge_knows_whether_the_sums_carry_forgotten_data(stored, fugas, name, keeps_sums):
    fugas("purge", name, "--yes")
    fugas("verify", name)
    preview = json.loads(fugas("forget", name, "--client", "east", *DRY_RUN))
    assert preview["has-record"] == keeps_sums


@format_2
def test_an_interrupted_undoing_resumes_with_its_memory_and_goes_on(stored):
    out, reporter = stored / "pending", Recorder()
    forget(out, clients=["north"], method=None, reporter=reporter)
    assert reporter.progress[0].endswith("unlearn 3/5")
    assert [request["status"] for request in manifest_of(out)["ledger"]] == ["done"]
    assert_weights(current_model(out), "pending/resumed")
    assert fugas_app.forget(out, ["east"]) == receipt(out, 2)
    status = fugas_app.train(settings={"train.rounds": 7}, out=out)
    assert (status["rounds-trained"], status["problems"]) == (7, [])
    assert_weights(current_model(out), "pending/next")


@format_2
def test_a_comparison_exports_its_models_and_undoes_again_from_its_sums(stored, fugas):
    out, reporter, expected = stored / "comparison", Recorder(), expected_of("comparison")
    for method, facts in expected["export"].items():
        file = stored / f"{method}.safetensors"
        assert_holds(exported(fugas, out, file, "--method", method), facts)
    assert set(expected["report"]) <= set(figures_in_report(fugas, out))
    run("compare", out, settings_of(out), reporter=reporter, redo=["fugas-undo"])
    assert {"fugas-undo" in text for text in reporter.progress} == {True}
    fugas("export", out, file := stored / "again.safetensors", "--method", "fugas-undo")
    assert_weights(file, "comparison/fugas-undo")


def test_an_interrupted_request_of_a_removed_method_takes_the_default(stored):
    manifest = load_manifest(out := stored / "pending")
    manifest.ledger[-1].method = Method(label="fugas-auto", name="fugas-auto", options={})
    manifest.save(out)
    with pytest.raises(InputError, match="fugas-auto"):
        forget(out, clients=["north"], method="fugas-auto")
    forget(out, clients=["north"], method=None)
    assert [request.status for request in load_manifest(out).ledger] == ["abandoned", "done"]
