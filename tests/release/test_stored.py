"""What users stored with the release opens, whole, and goes on."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from clients.common.errors import InputError
from fugas_app.cli import exporting, upkeep
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import load_manifest
from tests.support import (
    ROOT,
    Recorder,
    current_model,
    forget,
    known_classes,
    models_in,
    receipt,
    run,
)


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(ROOT / "tests/format_1", tmp_path, dirs_exist_ok=True)
    for manifest in tmp_path.glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace("/srv/fugas", str(tmp_path)))
    return tmp_path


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


@pytest.mark.parametrize("name", ["comparison", "audited"])
def test_a_comparison_gives_every_column_and_verdict(stored, name):
    before = rows_of(stored / name)
    (stored / name / "results.csv").unlink()
    upkeep.report(stored / name)
    assert_same_rows(rows_of(stored / name), before)


def test_a_comparison_is_the_same_run_and_takes_a_further_method(stored):
    out, reporter = stored / "audited", Recorder()
    rows, models = rows_of(out), models_in(out)
    assert all(any(row[column] for row in rows) for column in rows[0])
    values = load_manifest(out).settings.flat()
    run("compare", out, values, reporter=reporter)
    assert not reporter.progress
    run("compare", out, values | {"methods": "federaser"})
    assert models.items() < models_in(out).items()
    assert_same_rows(rows_of(out)[: len(rows)], rows)
    assert float(rows_of(out)[-2]["asr"]) < 0.3


def test_a_federation_exports_its_model_and_honours_a_further_request(stored):
    out = stored / "federation"
    receipts = {file: file.read_bytes() for file in (out / "receipts").iterdir()}
    exporting.export(out, stored / "model.safetensors")
    assert sha256_of(stored / "model.safetensors") == receipt(out, 2)["model-after"]["sha256"]
    forget(out, clients=["east"], method="federaser", report=True)
    assert known_classes(out) == "abc"
    assert receipt(out, 1)["model-before"]["sha256"] in (out / "report.html").read_text()
    assert {file: file.read_bytes() for file in receipts} == receipts


def test_a_pending_request_resumes_where_it_stood(stored):
    out, reporter = stored / "pending", Recorder()
    forget(out, clients=["north"], reporter=reporter)
    assert reporter.progress[0].endswith("unlearn 3/4")
    assert [request.status for request in load_manifest(out).ledger] == ["done"]
    assert_ends_as_the_release_does(out)
    forget(out, clients=["east"], method="retrain")
    assert known_classes(out) == "abc"


def test_an_unfinished_training_resumes_where_it_stood(stored):
    out, reporter = stored / "unfinished", Recorder()
    run("train", out, load_manifest(out).settings.flat(), reporter=reporter)
    assert reporter.progress[0] == "train 4/6"
    assert_ends_as_the_release_does(out)
    forget(out, clients=["north"])
    assert known_classes(out) == "abce"


def test_a_ledger_of_fingerprints_keeps_its_rows_out_or_stops_the_run(stored):
    out = stored / "federation"
    ((client, prints),) = load_manifest(out).forgotten().samples.items()
    values = load_manifest(out).settings.flat()
    file = Path(values["data.path"]) / f"{client}.csv"
    whole = file.read_text()
    file.write_text(whole.replace("\nr", "\nR"))
    with pytest.raises(InputError, match=f"no longer finds {len(prints)} "):
        run("train", out, values | {"train.rounds": 99})
    file.write_text(whole + "," + whole.splitlines()[-1].partition(",")[2] + "\n")
    run("train", out, values | {"train.rounds": values["train.rounds"] + 1})
    assert not load_manifest(out).clients[client].absent
