"""Tests logging to W&B, by reading its offline files back."""

import json
import subprocess
import sys

import pytest

from fugas_app.audit.probes.shadows import Shadows
from fugas_app.cli.report import upload
from fugas_app.launch.in_process import LocalSimulation
from fugas_app.store.phase import PhaseFolder, SeedFolder, staged_rows
from tests.support import NARROW, TINY, Recorder, compare

pytestmark = [pytest.mark.flower, pytest.mark.usefixtures("blank_figures")]


def read_runs(out):
    import wandb
    from wandb.util import get_core_path

    wandb.teardown()
    runs = {}
    for file in out.glob("wandb/offline-run-*/*.wandb"):
        # As `wandb leet inspect` does, without importing wandb anew for each file.
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", file, out / "wandb"]
        records = [
            json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()
        ]
        (run,) = (record["run"] for record in records if "run" in record)
        assert run["display_name"] not in runs
        runs[run["display_name"]] = run, records
    return runs


def summary_of(records):
    updates = [record["summary"].get("update", {}) for record in records if "summary" in record]
    return {key: value for update in updates for key, value in update.items()}


def test_a_runs_summary_has_u_lira_with_its_intervals(tmp_path):
    settings = TINY | NARROW | {"methods": "continue", "audit.shadows": 8, "recover.rounds": 0}
    rows = compare(tmp_path, settings | {"wandb.mode": "offline"}, grid=LocalSimulation())
    runs = read_runs(tmp_path)
    for (method, stage), row in rows.items():
        summary = summary_of(runs[f"{method} seed 0"][1])
        for column in Shadows.columns:
            assert summary[f"{stage}/{column}"] == pytest.approx(row[column], rel=1e-4)


def test_runs_have_one_group_and_the_stored_values(tmp_path):
    settings = (
        TINY
        | NARROW
        | {
            "methods": "retrain,fugas",
            "seeds": "0,1",
            "wandb.mode": "offline",
            "wandb.group": "g",
            "audit.metrics": "tests.own_code:counts",
        }
    )
    rows = compare(tmp_path, settings, report=True)
    runs = read_runs(tmp_path)
    names = {
        f"{method} seed {seed}" for method in ("original", "retrain", "fugas") for seed in (0, 1)
    }
    assert runs.keys() == names | {"summary"}
    assert {(run["run_group"], run["project"]) for run, _ in runs.values()} == {("g", "fugas")}

    run, records = runs["fugas seed 1"]
    config = run["config"]["update"]
    assert (config["seed"], config["train.rounds"], config["options"]["tau"]) == (1, 3, 1)
    history = [record["history"]["item"] for record in records if "history" in record]
    folder = SeedFolder(tmp_path, 1).method("fugas")
    stored = staged_rows(
        {stage: PhaseFolder(folder / stage) for stage in ("unlearned", "recovered")}
    )
    assert [step["_step"] for step in history] == [1, 2, 3, 4]
    for key in ("stage", "accuracy", "asr", "forget_norm", "distance"):
        assert [step.get(key) for step in history] == [row.get(key) for row in stored]
    summary = summary_of(records)
    assert summary["recovered/metric_<test>"] == history[-1]["metric_<test>"] == 80
    assert summary["recovered/verdict"] == rows[-1]["verdict"]
    assert summary["recovered/js_to_retrain"] == pytest.approx(rows[-1]["js_to_retrain"], rel=1e-4)

    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/results*.json")
    assert len(json.loads(table.read_text())["data"]) == len(rows)
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/figures/*.png"))) == 8
    for key in ("accuracy", "forget_norm", "angles_before_mean"):
        (file,) = tmp_path.glob(f"wandb/offline-run-*/files/media/table/curves/{key}_table*.json")
        points = json.loads(file.read_text())["data"]
        own = [[step["_step"], step[key], "fugas seed 1"] for step in history if key in step]
        assert own
        assert [point for point in points if point[2] == "fugas seed 1"] == own
        assert len({name for *_, name in points}) == (4 if key == "accuracy" else 2)
        assert f"curves/{key}" in json.dumps(
            [r["config"] for r in runs["summary"][1] if "config" in r]
        )


def test_a_missing_login_costs_nothing_and_the_folder_can_be_sent_later(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    out, reporter = tmp_path / "run", Recorder()
    rows = compare(out, TINY | {"methods": "fugas", "wandb.mode": "online"}, reporter=reporter)
    assert rows["fugas", "recovered"]["status"] == "finished"
    assert "W&B failed" in reporter.warnings[-1]
    for _ in range(2):
        upload(out, {"wandb.mode": "offline"})
    assert read_runs(out).keys() == {"original seed 0", "fugas seed 0", "summary"}


def test_a_broken_installation_costs_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings, reporter = TINY | {"methods": "continue", "wandb.mode": "offline"}, Recorder()
    rows = compare(tmp_path, settings, reporter=reporter)
    assert rows["continue", "recovered"]["status"] == "finished"
    assert "W&B failed" in reporter.warnings[-1]


def test_wandb_is_off_by_default(tmp_path):
    compare(tmp_path, TINY | {"methods": "continue"})
    assert not list(tmp_path.glob("wandb*"))
