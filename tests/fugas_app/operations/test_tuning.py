"""Tests the grid search of `fugas tune`."""

import csv

import pytest

from clients.common.errors import InputError
from fugas_app.operations import tuning
from fugas_app.report.results import read_results
from tests.support import TINY, build_settings, command


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_a_search_tries_each_value_and_marks_the_one_nearest_to_retrain(tmp_path):
    values = TINY | {"out": str(tmp_path), "seeds": "100", "train.rounds": 8, "recover.rounds": 0}
    tuning.search(None, values, ["federaser"], in_process=True)
    with (tmp_path / "search.csv").open() as file:
        found = list(csv.DictReader(file))
    assert [row["method"] for row in found] == [f"federaser@interval={n}" for n in (1, 2, 4, 8)]
    ranked = sorted(found, key=lambda row: float(row["gap"]))
    assert [row["best"] for row in ranked] == ["yes", "", "", ""]
    rows = {row["method"]: row for row in read_results(tmp_path)}
    coarse, retrain = rows["federaser@interval=8"], rows["retrain"]
    gap = retrain["accuracy"] - coarse["accuracy"] + coarse["js_to_retrain"]
    assert abs(float(found[-1]["gap"]) - gap - max(coarse["asr"] - retrain["asr"], 0)) < 1e-5


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_an_outside_method_is_tuned_on_a_grid_of_several_keys(tmp_path, capsys):
    sets = [f"--set={key}={value}" for key, value in TINY.items()]
    asked = ("--methods=examples.confusion:Confusion", "--grid=rate=1e-6,1e-5", "--grid=epochs=1,2")
    how = ("--seeds=100", "--class=3", "--in-process", "--out", tmp_path)
    status, _, errors = command(capsys, "tune", "quickstart", *sets, *asked, *how)
    assert status == 0
    assert "on the grid's edge" in errors
    work = {
        row["method"].partition("@")[2]: row["samples_processed"]
        for row in read_results(tmp_path)
        if row["stage"] == "unlearned"
    }
    assert work["rate=1e-6@epochs=2"] == 2 * work["rate=1e-5@epochs=1"] == 2 * 2 * 240


def test_a_method_that_cannot_honour_the_request_is_not_tuned(tmp_path):
    values = TINY | {"out": str(tmp_path), "seeds": "100", "train.rounds": 1, "forget-classes": "3"}
    with pytest.raises(InputError, match="nothing to tune"):
        tuning.search(None, values, ["fugas-undo"], {"ridge": ["1"]}, in_process=True)


def test_a_best_value_inside_the_grid_is_on_no_edge():
    grid = {"rate": ["1", "3", "10"], "mode": ["a", "b"]}
    assert [list(tuning._edges(grid, (rate, "a"))) for rate in ("3", "10")] == [[], ["rate=10"]]


@pytest.mark.parametrize(
    ("method", "key", "gaps", "added"),
    [
        ("fugas", "rate", [0.1, 0.2, 0.3], ["0.333"]),
        ("fugas", "rate", [0.3, 0.2, 0.1], ["12"]),
        ("fugas", "rate", [0.3, 0.2, 0.3], []),
        ("fugas", "rate", [0.401, 0.4, 0.402], ["12"]),
        ("not", "layers", [0.3, 0.1, 0.1], []),
        ("federaser", "interval", [0.1, 0.2, 0.3], []),
    ],
)
def test_a_grid_grows_beyond_a_best_edge_as_far_as_the_option_allows(method, key, gaps, added):
    gaps = dict(zip("124", gaps, strict=True))
    assert tuning._widened(method, key, gaps, build_settings(None, {})) == {key: [*"124", *added]}


def test_a_method_is_scored_by_the_strongest_measure_that_the_run_has():
    retrain = {"accuracy": 0.8, "asr": 0.1, "tracer_z": 1, "shadow_error": 0.25}
    row = {"accuracy": 0.7, "asr": 0.3, "js_to_retrain": 0.05, "tracer_z": -3, "status": "done"}
    assert tuning.gap(row, retrain, {"tracer_z": 2}) == pytest.approx(0.1 + 0.25)
    assert tuning.gap(row, retrain, {"tracer_z": 10}) == pytest.approx(0.1 + 0.2)
    row |= {"ulira_auc": 0.9, "shadow_error": 0.27}
    assert tuning.gap(row, retrain, {"tracer_z": 10}) == pytest.approx(0.02 + 0.4)
