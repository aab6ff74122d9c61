import csv

from fugas_app.cli import tuning
from fugas_app.report.results import read_results
from tests.support import TINY, run


def test_a_search_tries_each_value_and_marks_the_one_nearest_to_retrain(tmp_path, monkeypatch):
    def in_process(settings, out, **_):
        run("compare", out, settings.flat())

    monkeypatch.setattr(tuning, "run_comparison", in_process)
    values = TINY | {"out": str(tmp_path), "seeds": "100", "train.rounds": 8, "recover.rounds": 0}
    tuning.search(None, values, "federaser")
    with (tmp_path / "search.csv").open() as file:
        found = list(csv.DictReader(file))
    assert [row["method"] for row in found] == [f"federaser@interval={n}" for n in (1, 2, 4, 8)]
    ranked = sorted(found, key=lambda row: float(row["gap"]))
    assert [row["best"] for row in ranked] == ["yes", "", "", ""]
    rows = {row["method"]: row for row in read_results(tmp_path)}
    coarse, retrain = rows["federaser@interval=8"], rows["retrain"]
    gap = retrain["accuracy"] - coarse["accuracy"] + coarse["js_to_retrain"]
    assert abs(float(found[-1]["gap"]) - gap - max(coarse["asr"] - retrain["asr"], 0)) < 1e-5
