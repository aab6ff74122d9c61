"""Regression, trained in rounds and as an exact head; and a task of the user's own."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from clients import predict_exact
from clients.common.errors import InputError
from clients.data.readers.sources import open_site
from fugas_app.cli.export import export
from fugas_app.errors import RunError
from fugas_app.settings.loading import build_settings
from fugas_app.settings.method_registry import methods_for
from fugas_app.store.tensors import read_facts
from tests.certificates import issued
from tests.exact_sites import ExactSites, fresh_export, verdict
from tests.support import (
    NO_CURVES,
    ROOT,
    compare,
    current_model,
    forget,
    load_manifest,
    receipt,
    run,
)

LEAN = NO_CURVES | {"recover.rounds": 0, "audit.second-retrain": False, "audit.relapse-rounds": 0}
REGRESSION = {"task": "regression", "data.label-column": "y"}


def table(seed, count=120, width=40, unit=1):
    x = np.random.default_rng(seed).normal(size=(count, width + 1))
    y = 30 + 4 * x[:, 0] - 3 * x[:, 1] + 3 * x[:, -1]
    return pd.DataFrame(x[:, :-1].round(3)).add_prefix("x").assign(y=unit * y.round(3))


def traced(folder, unit=1, **changes):
    (folder / "sites").mkdir(parents=True)
    for site in range(3):
        table(site, unit=unit).to_csv(folder / "sites" / f"{site}.csv", index=False)
    values = REGRESSION | LEAN | {"data.path": str(folder / "sites"), "train.rounds": 20}
    values |= {
        "train.epochs": 3,
        "tracer.strength": 1,
        "methods": "retrain,continue,fugas-undo",
        "unlearn.rounds": 2,
    }
    return compare(folder / "run", values | changes)


@pytest.mark.slow
def test_the_tracer_sees_a_regression_forget_in_any_units(tmp_path):
    rows, larger = traced(tmp_path / "one"), traced(tmp_path / "other", unit=1024)
    z = {method: row["tracer_z"] for (method, _), row in rows.items()}
    assert min(z["original"], z["continue"]) > 3 > max(abs(z["retrain"]), abs(z["fugas-undo"]))
    for key, row in rows.items():
        assert larger[key]["verdict"] == row["verdict"]
        assert larger[key]["tracer_z"] == pytest.approx(row["tracer_z"], abs=0.2)
        assert larger[key]["rmse"] == pytest.approx(1024 * row["rmse"], 0.02)


@pytest.mark.slow
def test_every_method_for_a_regression_runs(tmp_path):
    rows = traced(tmp_path, methods="all", **{"train.rounds": 1, "unlearn.rounds": 1})
    assert {method for method, _ in rows} == {"original", *methods_for("regression")}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"methods": "flip"}, "flip needs classes"),
        ({"methods": "npo"}, "npo needs a language model"),
        ({"backdoor.plant": True}, "backdoor.plant is for the task classification"),
        ({"data.split": "shards"}, "needs classes"),
    ],
)
def test_what_needs_classes_says_so_before_training(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        compare(tmp_path / "run", REGRESSION | values)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("cell", ["", "high", "inf"])
def test_a_target_that_is_no_number_is_refused_by_its_line(tmp_path, cell):
    (file := tmp_path / "site.csv").write_text(f"x,y\n1,2.5\n2,{cell}\n3,4.5\n4,1\n")
    with pytest.raises(InputError, match="line 3"):
        open_site(str(file), "a", build_settings(None, REGRESSION).data)


@pytest.mark.slow
def test_retrain_keeps_nothing_of_a_leavers_targets_and_is_not_called_damaged(tmp_path):
    found = []
    for unit in (1, 1000):
        (sites := tmp_path / f"sites-{unit}").mkdir()
        for site, own in enumerate((unit, 1, 1)):
            table(site, 40, 3, own).to_csv(sites / f"{site}.csv", index=False)
        out = tmp_path / f"run-{unit}"
        run("train", out, REGRESSION | LEAN | {"data.path": str(sites), "train.rounds": 3})
        forget(out, clients=["0"], method="retrain")
        found.append(current_model(out).read_bytes())
        assert {"left-out", "column-scales"} & issued(out, 1).codes.keys() == {"left-out"}
    assert found[0] == found[1]


def trained_on(folder, *tables):
    (folder / "sites").mkdir(parents=True)
    for site, rows in enumerate(tables):
        rows.to_csv(folder / "sites" / f"{site}.csv", index=False)
    values = REGRESSION | LEAN | {"data.path": str(folder / "sites"), "train.rounds": 1}
    return folder / "run", run("train", folder / "run", values | {"clients": len(tables)})


@pytest.mark.parametrize("unit", [2.0**-70, 2.0**70])
def test_the_error_is_true_and_damage_is_seen_in_extreme_units(tmp_path, unit):
    errors = []
    for own in (1, unit):
        out, said = trained_on(tmp_path / str(own), *(table(n, 40, 3, own) for n in range(2)))
        errors.append(float(said.partition("rmse: ")[2].rstrip(".")) / own)
    assert errors[1] == pytest.approx(errors[0], 0.01)
    with pytest.raises(RunError, match="The loss on held-out data"):
        forget(out, {"unlearn.rounds": 1}, clients=["0"], method="ascent@rate=3")


@pytest.mark.parametrize("constant", [0, 5])
def test_retrain_honours_a_request_that_leaves_one_target(tmp_path, constant):
    out, _ = trained_on(tmp_path, table(0, 40, 3), table(1, 40, 3).assign(y=constant))
    forget(out, clients=["0"], method="retrain")
    before, after = (row["rmse"] for row in receipt(out, 1)["audit"])
    assert after < before / 5


@pytest.mark.slow
def test_the_manuals_lines_predict_a_new_row_in_the_targets_units(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame({"area": np.arange(40, 160), "kind": ["flat", "house"] * 60})
    rows["y"] = 2000 * rows["area"]
    out, _ = trained_on(tmp_path, rows[:60], rows[60:])
    values = load_manifest(out).settings.flat() | {"train.rounds": 8, "train.epochs": 5}
    run("train", out, values)
    export(out, tmp_path / "prices.safetensors")
    lines = (ROOT / "docs/tasks.md").read_text().split("```python")[1].partition("```")[0]
    exec(lines, found := {})
    assert found["price"] == pytest.approx(200_000, 0.1)


def rows_of(seed):
    return table(seed, 60, 3, 10**seed).rename_axis("id").reset_index().to_dict("records")


def test_an_exact_head_for_a_regression_keeps_nothing_of_what_was_forgotten(tmp_path):
    sites = {name: rows_of(seed) for seed, name in enumerate("abc")}
    federation = ExactSites(tmp_path / "run", sites, REGRESSION)
    federation.train()
    assert verdict(federation.forget(clients=["c"]))[0] == "exact"
    assert verdict(federation.forget(samples={"b": [1, 2, 3]}))[0] == "exact"
    assert issued(federation.out, 2).certifies(federation.export())
    left = {"a": sites["a"], "b": [sites["b"][0], *sites["b"][4:]]}
    assert federation.digest() == fresh_export(tmp_path / "fresh", left, REGRESSION)


def test_an_exact_head_for_a_regression_is_scikit_learns_ridge(tmp_path):
    parts = [table(seed, 50, 3) for seed in range(2)]
    for site, part in enumerate(parts):
        (tmp_path / f"sites/{site}").mkdir(parents=True)
        for name in ("train", "test"):
            part.to_csv(tmp_path / f"sites/{site}/{name}.csv", index=False)
    federation = ExactSites(tmp_path, settings=REGRESSION | {"exact.features": 0})
    federation.sources = {str(site): tmp_path / f"sites/{site}" for site in range(2)}
    federation.train()
    file, pooled = federation.export(), pd.concat(parts)
    x = StandardScaler().fit_transform(pooled.drop(columns="y"))
    expected = Ridge(read_facts(file)["ridge"]).fit(x, pooled["y"]).predict(x)
    found = predict_exact(file, pooled.drop(columns="y").to_dict("records"))
    assert [one["prediction"] for one in found] == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_the_example_of_a_task_of_your_own_is_forgotten(tmp_path):
    values = {"task": "examples.multilabel:MultiLabel", "data.name": "examples.multilabel:digits"}
    values |= {"model": "mlp", "clients": 3, "tracer.strength": 1, "train.rounds": 20}
    values |= {"data.train-size": 600, "train.rate": 0.3, "methods": "fugas-undo"}
    rows = compare(tmp_path, LEAN | values)
    original, undone = rows["original", "original"], rows["fugas-undo", "unlearned"]
    assert original["tracer_z"] > 3 > abs(undone["tracer_z"])
    assert undone["metric_hamming"] < 1 - undone["accuracy"] < 0.5
