"""Comparisons with shadow trainings."""

import shutil

import numpy as np
import pytest
from flwr.common import GetPropertiesIns

from clients.common.errors import InputError
from clients.protocol.run_setup import FAULT, SHADOW
from fugas_app.client_app import Unpacking
from fugas_app.launch.in_process import LocalSimulation
from fugas_app.report import attack_figures
from fugas_app.report.results import lines_of, summary_table
from fugas_app.shadows.worker import Shadow
from fugas_app.store.phase import SeedFolder
from fugas_app.store.shadows import FORGOTTEN, read_scores
from tests.grids import DeployedGrid
from tests.support import NARROW, NO_CURVES, TINY, compare, run, stopping_at, write_sites

PLAIN = NARROW | NO_CURVES | {"backdoor.plant": False, "recover.rounds": 0, "audit.shadows": 8}
PLAIN |= {"audit.second-retrain": False, "audit.relapse-rounds": 0}
BRIEF = TINY | PLAIN | {"train.rounds": 2, "methods": "retrain,fugas-undo"}


@pytest.fixture(autouse=True)
def _local_workers(monkeypatch):
    monkeypatch.setattr("tests.support.SimulatedGrid", lambda _: LocalSimulation())


def shadows_in(out):
    return {str(f.relative_to(out)): f.read_bytes() for f in out.rglob("shadows/*")}


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_it_catches_what_was_learnt_by_heart_and_clears_retrain_and_fugas_undo(
    tmp_path, monkeypatch
):
    rng = np.random.default_rng(100)
    np.savez(
        tmp_path / "noise.npz",
        x=rng.normal(size=(500, 64)).astype("f4"),
        y=rng.integers(4, size=500),
    )
    values = PLAIN | {"data.path": str(tmp_path / "noise.npz"), "clients": 4, "train.rounds": 30}
    values |= {"train.rate": 0.3, "train.batch-size": 100, "train.epochs": 2, "unlearn.rounds": 2}
    values |= {"methods": "retrain,continue,fugas-undo", "audit.max-accuracy-drop": 1}
    drawn, draw = [], attack_figures.ulira_figure
    monkeypatch.setattr(
        attack_figures, "ulira_figure", lambda *a: drawn.append(draw(*a)) or drawn[0]
    )
    rows = compare(out := tmp_path / "run", values | {"seeds": 100}, report=True)
    original, retrain, trained_on, undo = rows.values()
    assert min(original["ulira_auc_low"], trained_on["ulira_auc_low"]) > 0.8
    assert retrain["ulira_auc_low"] < 0.5 < retrain["ulira_auc_high"]
    assert undo["ulira_auc"] < 0.58
    assert min(row["retained_ulira_auc"] for row in rows.values()) > 0.8
    assert [row["verdict"] for row in rows.values()] == ["not-forgotten", "forgotten"] * 2
    heading, first, *_ = summary_table(lines_of(rows.values()))
    cell = "{ulira_auc:.3f} ({ulira_auc_low:.2f}–{ulira_auc_high:.2f})".format(**original)
    assert first[heading.index("U-LiRA AUC")] == cell
    assert cell in (out / "report.html").read_text()
    assert {"work.png", "ulira.png"} <= {file.name for file in (out / "figures").iterdir()}
    assert "0.01" in drawn[0].axes[0].xaxis.get_major_formatter().format_ticks([0.01])
    assert [(axes.get_xscale(), axes.get_yscale()) for axes in drawn[0].axes] == [("log",) * 2] * 2


def test_stopped_raised_and_given_a_further_method_it_ends_as_if_run_at_once(tmp_path, monkeypatch):
    final = BRIEF | {"audit.shadows": 10, "recover.rounds": 1}
    whole = compare(tmp_path / "whole", final)
    pretrained, pretrain = [], Shadow._pretrain
    monkeypatch.setattr(Shadow, "_pretrain", lambda *a: pretrained.append(1) or pretrain(*a))
    first = final | {"audit.shadows": 8, "methods": "retrain"}
    with pytest.raises(KeyboardInterrupt):
        compare(out := tmp_path / "parts", first, reporter=stopping_at("shadow 3/"))
    compare(out, first)
    parts = compare(out, final)
    assert len(pretrained) == 10
    assert shadows_in(out) == shadows_in(tmp_path / "whole")
    assert [row["ulira_auc"] for row in parts.values()] == [r["ulira_auc"] for r in whole.values()]


def test_every_row_is_judged_by_the_same_number_of_shadows(tmp_path):
    def judged(shadows, methods):
        rows = compare(tmp_path, BRIEF | {"audit.shadows": shadows, "methods": methods})
        return {method: row.get("ulira_auc") for (method, _), row in rows.items()}

    eight, ten = judged(8, "continue,fugas-undo"), judged(10, "continue")
    assert (None in eight.values(), ten["fugas-undo"]) == (False, None)
    assert ten["original"] not in (None, eight["original"])
    assert judged(8, "continue") == eight
    assert set(judged(0, "continue").values()) == {None}


def test_a_method_that_is_redone_loses_its_shadows(tmp_path):
    values = BRIEF | {"methods": "continue,fugas", "unlearn.rounds": 1}
    compare(tmp_path, values)
    before = shadows_in(tmp_path)
    compare(tmp_path, values | {"fugas.rate": 0.5}, redo=("fugas",))
    changed = [name for name, content in shadows_in(tmp_path).items() if content != before[name]]
    assert (len(changed), all("/fugas/" in name for name in changed)) == (8, True)


def test_a_persons_rows_are_in_a_shadow_together_or_not_at_all(tmp_path):
    for file in write_sites(tmp_path / "sites", north="ab", south="ab", west="ab").values():
        header, *rows = file.read_text().splitlines()
        rows = [f"{file.stem}{n // 3},{row.partition(',')[2]}" for n, row in enumerate(rows)]
        file.write_text("\n".join([header, *rows]))
    values = PLAIN | {"data.path": str(tmp_path / "sites"), "data.id-column": "id", "clients": 3}
    values |= {"forget": "north", "methods": "continue", "train.rounds": 1, "unlearn.rounds": 1}
    compare(tmp_path / "run", values)
    for shadow in read_scores(SeedFolder(tmp_path / "run", 0).original, 8):
        _, held, people = shadow.margins[FORGOTTEN]
        assert len(set(people)) == len(people) / 3 == 39
        assert len(set(people[held])) in (19, 20)
        assert not set(people[held]) & set(people[~held])


def test_a_damaged_shadow_is_named_and_made_again_once_it_is_deleted(tmp_path):
    compare(tmp_path, values := BRIEF | {"methods": "continue"})
    before, file = (
        shadows_in(tmp_path),
        SeedFolder(tmp_path, 0).original.path / "shadows/3.safetensors",
    )
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=str(file)):
        compare(tmp_path, values)
    shutil.rmtree(file.parent)
    compare(tmp_path, values)
    assert shadows_in(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("compare", {"audit.shadows": 9}),
        ("compare", {"audit.shadows": 4}),
        ("compare", {"then": "client:1"}),
        ("train", {}),
    ],
)
def test_shadows_that_cannot_run_are_refused_before_anything_is_trained(tmp_path, command, changes):
    with pytest.raises(InputError, match=r"audit\.shadows"):
        run(command, tmp_path, BRIEF | changes)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_real_nodes_run_no_shadow(tmp_path):
    sites = write_sites(tmp_path / "sites")
    grid = DeployedGrid([{"client-id": name, "data": str(file)} for name, file in sites.items()])
    with pytest.raises(InputError, match="needs a simulation"):
        compare(tmp_path / "run", PLAIN | {"forget": "north", "clients": 4}, grid=grid)
    answer = Unpacking(None).get_properties(GetPropertiesIns({SHADOW: "{}"}))
    assert answer.properties == {FAULT: "this node is no simulation's worker"}
