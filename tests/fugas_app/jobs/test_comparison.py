"""Tests the comparison job: every method and stage, resuming, and methods that diverge."""

import errno
import itertools
import os

import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data.readers.public import read_public
from fugas_app.audit.comparison_audit import rounds_to_regain
from fugas_app.report.results import COLUMNS
from fugas_app.store.phase import PhaseFolder, SeedFolder
from strategies import DivergedError
from tests.grids import SimulatedGrid
from tests.support import (
    CLASSIFIER_METHODS,
    NARROW,
    NO_CURVES,
    ROOT,
    TINY,
    Recorder,
    compare,
    models_in,
    run,
)

QUICK = TINY | NARROW | NO_CURVES
EVERYTHING = TINY | NARROW | {"methods": "all", "forget": "0,2", "clients": 4, "return.rounds": 2}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    out = tmp_path_factory.mktemp("everything")
    return out, compare(out, EVERYTHING)


@pytest.mark.slow
def test_every_method_forgets_two_clients_through_all_stages(everything):
    out, rows = everything
    stages = ("unlearned", "recovered", "returned")
    assert set(rows) == {("original", "original"), *itertools.product(CLASSIFIER_METHODS, stages)}
    assert (out / "results.csv").read_text().splitlines()[0].split(",") == list(COLUMNS)
    unlearned = [model for name, model in models_in(out).items() if "unlearned" in name]
    # After so short a training, fast-retrain has no stage but the replay.
    models = (SeedFolder(out, 0).method(m) / "unlearned" for m in ("retrain", "fast-retrain"))
    assert len({PhaseFolder(folder).model.read_bytes() for folder in models}) == 1
    assert len(set(unlearned)) == len(CLASSIFIER_METHODS)
    assert rows["retrain", "unlearned"]["js_to_retrain"] == pytest.approx(0, abs=1e-12)
    assert rows["fugas", "recovered"]["rounds"] == 4
    assert rows["continue", "unlearned"]["samples_processed"] == 2 * 120
    assert rows["continue", "returned"]["samples_processed"] == 4 * 120 + 2 * 240
    assert (
        0
        == rows["fugas", "unlearned"]["bytes_stored"]
        < rows["federaser", "unlearned"]["bytes_stored"]
    )
    assert "verdict" not in rows["fugas", "returned"]


@pytest.mark.slow
def test_rounds_record_the_geometry_and_the_model_after_them(everything):
    out, rows = everything
    first, last = PhaseFolder(SeedFolder(out, 0).method("fugas") / "unlearned").rows()
    assert {
        "forget_loss",
        "retain_loss",
        "forget_norm",
        "binding",
        "distance",
        "asr",
    } <= first.keys()
    assert first["angles_before"].keys() == first["angles_after"].keys() == {"1", "3"}
    assert max(last["angles_after"].values()) <= 90.001
    assert last["accuracy"] == pytest.approx(rows["fugas", "unlearned"]["accuracy"], abs=1e-5)


class KilledError(BaseException):
    pass


@pytest.mark.slow
def test_a_run_stopped_after_every_single_round_ends_with_the_same_weights(everything, tmp_path):
    def kill(text):
        if "/" in text and text.startswith("seed"):
            raise KilledError

    values = EVERYTHING | {"methods": "fugas,federaser,pgd,gdfa"}
    for stops in itertools.count():
        try:
            compare(tmp_path, values, reporter=Recorder(kill), grid=SimulatedGrid(1 + stops % 3))
            break
        except KilledError:
            continue
    assert stops == 3 + (2 + 3 + 2 + 2) + 4 * 5  # Train, unlearn, and the later phases.
    assert len(models_in(tmp_path)) == 1 + 4 * 4
    assert models_in(tmp_path).items() <= models_in(everything[0]).items()


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    values = QUICK | {
        "methods": "fugas",
        "data.train-size": 60,
        "data.test-size": 30,
        "train.rounds": 1,
        "recover.rounds": 0,
        "audit.relapse-rounds": 0,
    }
    compare(tmp_path / "calm", values)
    replace, writes = os.replace, []

    def filling(source, target):
        writes.append(target)
        if len(writes) == allowed + 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", filling)
    for allowed in range(22):
        writes.clear()
        out = tmp_path / str(allowed)
        with pytest.raises(OSError, match="No space left"):
            compare(out, values)
        assert not list(out.rglob("*.draft"))
        compare(out, values)
        assert models_in(out) == models_in(tmp_path / "calm")
    assert writes[allowed].name == "results.csv"


@pytest.mark.slow
def test_adding_a_method_or_a_seed_computes_only_what_is_new(tmp_path):
    values = QUICK | {"methods": "fugas"}
    compare(tmp_path, values)
    for change, expected in (({}, 0), ({"methods": "fugas@rate=0.1"}, 5), ({"seeds": "0,1"}, 8)):
        reporter = Recorder()
        run("compare", tmp_path, values | change, reporter=reporter)
        assert len(reporter.progress) == expected
    rows = compare(tmp_path, values)
    assert {(row["seed"], row["method"]) for row in rows if row["stage"] == "recovered"} == {
        (0, "fugas"),
        (0, "fugas@rate=0.1"),
        (1, "fugas"),
    }


@pytest.mark.slow
def test_retrain_does_not_depend_on_the_forgotten_clients_data(tmp_path):
    digits = read_public("digits")
    (tmp_path / "sites").mkdir()
    values = QUICK | {"data.path": str(tmp_path / "sites"), "methods": "retrain,fugas"}
    for out, first in (("one", slice(0, 60)), ("two", slice(300, 390))):
        for client, share in enumerate((first, slice(100, 160), slice(200, 260))):
            np.savez(tmp_path / f"sites/{client}.npz", **{k: v[share] for k, v in digits.items()})
        compare(tmp_path / out, values)
    one, two = models_in(tmp_path / "one"), models_in(tmp_path / "two")
    assert {name for name in one if one[name] == two[name]} == {
        name for name in one if "retrain" in name
    }
    with pytest.raises(InputError, match="data has changed"):
        compare(tmp_path / "one", values | {"methods": "continue"})


@pytest.mark.slow
def test_divergence_is_a_result_and_the_comparison_goes_on(tmp_path):
    values = TINY | {"methods": "ascent@rate=0.5,continue", "unlearn.rounds": 20}
    rows = compare(tmp_path, values)
    row = rows["ascent@rate=0.5", "unlearned"]
    assert (row["status"], row["verdict"]) == ("diverged", "damaged")
    assert 0 < row["last_finite_round"] == row["rounds"] < 20
    assert rows["continue", "recovered"]["status"] == "finished"
    reporter = Recorder()
    compare(tmp_path, values, reporter=reporter)
    assert not reporter.progress


def test_training_that_diverges_is_an_error(tmp_path):
    with pytest.raises(DivergedError, match=r"Lower train\.rate"):
        compare(tmp_path, TINY | {"train.rate": 1e9})


def test_metrics_that_do_not_apply_are_empty(tmp_path):
    row = compare(tmp_path, TINY | {"methods": "fugas", "backdoor.plant": False})[
        "fugas", "recovered"
    ]
    assert not {"asr", "trigger_accuracy", "js_to_retrain", "rmia_auc", "f_acc"} & row.keys()
    assert {"mia_auc", "forget_accuracy", "verdict"} <= row.keys()


@pytest.mark.slow
def test_overlap_splits_accuracy_by_class(tmp_path):
    values = TINY | NO_CURVES | {"data.split": "overlap", "backdoor.plant": False}
    values |= {"methods": "retrain", "audit.second-retrain": False, "recover.rounds": 0}
    rows = compare(tmp_path, values | {"train.rounds": 40, "clients": 2})
    assert rows["original", "original"]["f_acc"] > 0.5
    assert rows["retrain", "unlearned"]["f_acc"] == 0
    assert rows["retrain", "unlearned"]["r_acc"] > 0.8
    assert rows["original", "original"]["verdict"] == "not-forgotten"


@pytest.mark.slow
def test_the_manuals_outside_method_joins_a_comparison(tmp_path):
    assert (ROOT / "examples/confusion.py").read_text() in (ROOT / "docs/extending.md").read_text()
    label = "examples.confusion:Confusion@rate=0.05"
    values = TINY | {"methods": f"continue,{label}", "train.rounds": 15, "backdoor.size": 8}
    rows = compare(tmp_path, values | {"unlearn.rounds": 5})
    assert rows[label, "unlearned"]["asr"] < rows["continue", "unlearned"]["asr"] - 0.3


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [([0.6, 0.3, None, 0.495, 0.7], 4), ([0.6, 0.6], 1), ([0.6, 0.48], None)],
)
def test_accuracy_is_regained_when_it_stays_near_retrains(accuracies, expected):
    rows = [{} if value is None else {"accuracy": value} for value in accuracies]
    assert rounds_to_regain(rows, 0.5).get("rounds_to_regain") == expected


@pytest.mark.slow
def test_a_stride_spares_the_model_that_a_rate_wrecks_at_eight_times_the_steps(tmp_path):
    values = TINY | {"methods": "fugas@rate=0.08,fugas@stride=0.24", "backdoor.size": 8}
    values |= {"train.rounds": 8, "train.batch-size": 4, "unlearn.rounds": 5, "recover.rounds": 0}
    rows = compare(tmp_path, values | {"train.rate": 0.02})
    original = rows["original", "original"]
    by_rate, by_stride = (rows[label, "unlearned"] for label in values["methods"].split(","))
    assert by_rate["accuracy"] < original["accuracy"] - 0.05 < by_stride["accuracy"]
    assert by_stride["asr"] < 0.1 < 0.7 < original["asr"]


@pytest.mark.slow
def test_sums_are_recorded_only_once_a_compared_method_needs_them(tmp_path):
    values = QUICK | {"record.sums": False, "recover.rounds": 0, "audit.relapse-rounds": 0}
    later, at_once = tmp_path / "later", tmp_path / "at-once"
    compare(later, values | {"methods": "continue"})
    assert not list(later.rglob("sums"))
    for out in (later, at_once):
        rows = compare(out, values | {"methods": "continue,fugas-undo"})
        assert rows["fugas-undo", "unlearned"]["status"] == "finished"
    assert models_in(later) == models_in(at_once)
    compare(later, values | {"methods": "fugas-undo"}, reporter=(reporter := Recorder()))
    assert not reporter.progress


def test_fugas_undo_gets_no_row_where_it_would_give_way(tmp_path):
    values = QUICK | {"methods": "continue,fugas-undo", "record.gigabytes": 0, "recover.rounds": 0}
    rows = compare(tmp_path, values, reporter=(reporter := Recorder()))
    assert {method for method, _ in rows} == {"original", "continue"}
    assert sum("fugas-undo" in warning for warning in reporter.warnings) == 1
