"""An exact head apart from requests: who may join, its export, and a comparison."""

import numpy as np
import pytest

import fugas_app
from clients import predict_exact, prepare_rows
from clients.common.errors import InputError
from fugas_app.settings.loading import build_settings
from fugas_app.store.export import split_statement
from fugas_app.store.manifest_file import load_manifest
from tests.exact_sites import (
    EXACT,
    ExactSites,
    fresh_export,
    manual_code,
    messy_rows,
)
from tests.fugas_app.exact.three_sites import ROWS, stored, without
from tests.sites import LEAN, write_rows
from tests.support import Recorder, command, compare, forget, run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": "1"}, 'differ in the columns "extra"'),
        ({"age": "old"}, '"age" is a category in client "east"'),
        ({"label": "A"}, "spellings of one class"),
    ],
)
def test_a_site_that_does_not_fit_cannot_join(sites, change, message):
    before = stored(sites.out)
    sites.write("east", [row | change for row in messy_rows(4)])
    with pytest.raises(InputError, match=message):
        sites.train()
    assert stored(sites.out) == before
    assert "east" not in load_manifest(sites.out).clients


def test_what_an_exact_head_cannot_do_is_refused(sites):
    for key, value in [("model", "mlp"), ("weights", "w"), ("tracer.strength", 0.2)]:
        with pytest.raises(InputError, match=key):
            build_settings(None, EXACT | {key: value})
    for key, value in [("train.mode", "rounds"), ("exact.features", 8), ("data.missing", "-9")]:
        with pytest.raises(InputError, match=f"a different run: {key}"):
            fugas_app.forget(sites.out, "west", settings={key: value})
    with pytest.raises(InputError, match="takes no --method"):
        forget(sites.out, clients=["west"], method="retrain")
    with pytest.raises(InputError, match="add exact to --methods"):
        run("compare", sites.folder / "compared", EXACT)
    with pytest.raises(InputError, match="limit is 8,192"):
        fresh_export(sites.folder / "wide", ROWS, {"exact.features": 8190})
    assert not load_manifest(sites.out).inbox


def test_a_small_site_draws_a_warning(tmp_path):
    sites, reporter = ExactSites(tmp_path, ROWS | {"tiny": messy_rows(7, 12)}), Recorder()
    sites.train(reporter=reporter)
    (warning,) = (text for text in reporter.warnings if "can recover much" in text)
    assert warning.startswith('client "tiny" has no more training samples than features')


def test_an_export_predicts_with_the_package_and_without(sites, monkeypatch):
    file = sites.export()
    monkeypatch.chdir(sites.folder)
    exec(manual_code("exact.md", "def from_features"), names := {})
    exec(manual_code("exact.md", "def from_row"), names)
    for ward in ("east", "never seen", None):
        row = {"age": 63.5, "dose": None, "ward": ward, "smokes": 1, "note": "urgent"}
        (ours,) = predict_exact(file, [row | {"smokes": "Yes"}])
        assert list(ours.values()) == pytest.approx(names["from_row"](row))
    known = [row for own in ROWS.values() for row in own]
    guesses = [max(chances, key=chances.get) for chances in predict_exact(file, known)]
    assert np.mean([g == row["label"] for g, row in zip(guesses, known, strict=True)]) > 0.7
    with pytest.raises(InputError, match='"age" is a number'):
        predict_exact(file, [known[0] | {"age": "old", "dose": 1}])
    with pytest.raises(InputError, match="predict_exact"):
        prepare_rows(file, known)


@pytest.mark.slow
def test_compare_puts_an_exact_head_beside_a_trained_model(tmp_path, blank_figures, capsys):
    for client, rows in ROWS.items():
        write_rows(tmp_path / "sites" / f"{client}.csv", rows)
    values = LEAN | {"data.path": str(tmp_path / "sites"), "exact.features": 16, "forget": "north"}
    values |= {"methods": "exact,continue", "then": "class:c"}
    out = tmp_path / "out"
    assert compare(out, values, report=True)["exact", "unlearned"]["verdict"] == "exact"
    assert ">exact</span>" in (out / "report.html").read_text()
    assert not (out / "site-sums").exists()
    file = tmp_path / "head.safetensors"
    assert command(capsys, "export", out, file, "--method", "exact", "--request", 2)[0] == 0
    left = {c: [row for row in rows if row["label"] != "c"] for c, rows in without("north").items()}
    assert split_statement(file)[0] == fresh_export(tmp_path / "fresh", left)
    rows = compare(out, values | {"methods": "continue"})
    assert rows["exact", "unlearned"]["accuracy"] > 0.6
    assert rows["exact", "original"]["samples_processed"] > 100
