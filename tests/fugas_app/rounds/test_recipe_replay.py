"""Tests that each phase trains with the right settings, and that a rebuild replays them."""

import itertools
import shutil

import pytest

from clients.local import learner
from tests.grids import DeployedGrid
from tests.support import (
    CLASSIFIER_METHODS,
    NARROW,
    NO_CURVES,
    ROOT,
    TINY,
    compare,
    current_model,
    findings,
    forget,
    known_classes,
    models_in,
    run,
    stopping_at,
    write_sites,
)

QUICK = TINY | NARROW | NO_CURVES
USUAL = {"train.momentum": 0.9, "train.rate": 0.02, "train.weight-decay": 1e-3, "train.clip": 5}
USUAL |= {"data.augment": "crop,flip"}


@pytest.fixture
def tasks(monkeypatch):
    """Every task that a client trains on."""
    seen, train = [], learner.train
    monkeypatch.setattr(learner, "train", lambda *args: seen.append(args[2]) or train(*args))
    return seen


def rates(tasks):
    return [rate for rate, _ in itertools.groupby(t.rate for t in tasks if t.part != "forget")]


@pytest.fixture
def train(tmp_path):
    write_sites(tmp_path / "sites")
    values = {"data.path": str(tmp_path / "sites"), "clients": 4, "recover.rounds": 0}
    values |= {"audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1} | NO_CURVES

    def train(rounds, rate, changes=None, **how):
        given = values | {"train.rounds": rounds, "train.rate": rate} | (changes or {})
        run("train", tmp_path / "run", given, **how)
        return tmp_path / "run"

    return train


@pytest.mark.parametrize(
    ("pacing", "training", "later"),
    [
        ({"train.rate-decay": 0.5}, [1, 1 / 2, 1 / 4], [1 / 8, 1 / 16]),
        ({"train.schedule": "cosine"}, [1, 3 / 4, 1 / 4], [1, 1 / 2]),
    ],
)
@pytest.mark.slow
def test_the_rate_of_each_phase(tmp_path, tasks, pacing, training, later):
    values = QUICK | USUAL | pacing | {"methods": "retrain,fugas", "audit.relapse-rounds": 0}
    compare(tmp_path, values | {"audit.second-retrain": False})
    phases = [training, training, later, later, later]  # Train; Retrain and fugas with recovery.
    assert rates(tasks) == pytest.approx([0.02 * share for phase in phases for share in phase])
    assert {(t.part == "forget", t.momentum, t.weight_decay, t.clip, t.augment) for t in tasks} == {
        (False, 0.9, 1e-3, 5, ("crop", "flip")),
        (True, 0, 0, None, ()),
    }


@pytest.mark.parametrize("optimizer", [{}, {"train.optimizer": "adamw", "train.momentum": 0}])
@pytest.mark.slow
def test_a_run_resumed_under_a_schedule_has_the_weights_of_an_undisturbed_one(tmp_path, optimizer):
    values = QUICK | USUAL | optimizer | {"train.schedule": "cosine", "train.rate-decay": 0.9}
    values |= {"methods": "retrain,federaser,fugas", "audit.second-retrain": False}
    compare(tmp_path / "calm", values)
    for moment in ("train 2/", "retrain: unlearn 1/", "federaser: unlearn 2/", "fugas: recover 1/"):
        with pytest.raises(KeyboardInterrupt):
            compare(tmp_path / "stopped", values, reporter=stopping_at(moment))
    compare(tmp_path / "stopped", values)
    assert models_in(tmp_path / "stopped") == models_in(tmp_path / "calm")


@pytest.mark.slow
def test_every_method_runs_in_bfloat16_and_its_own_rates_stay_in_float32(tmp_path, tasks):
    values = QUICK | {"methods": "all", "train.precision": "bfloat16", "recover.rounds": 0}
    values |= {"audit.second-retrain": False, "audit.relapse-rounds": 0, "unlearn.rounds": 1}
    rows = compare(tmp_path, values)
    assert all(rows[method, "unlearned"]["accuracy"] is not None for method in CLASSIFIER_METHODS)
    assert {t.precision for t in tasks if t.part == "keep"} == {"bfloat16"}
    assert {t.precision for t in tasks if t.objective == "negative-preference"} == {"float32"}


@pytest.mark.slow
def test_with_momentum_and_augmentation_retrains_attacks_are_at_chance(tmp_path):
    values = TINY | USUAL | {"methods": "retrain", "clients": 2, "backdoor.plant": False}
    values |= {"data.train-size": None, "data.test-size": None, "train.rounds": 8}
    row = compare(tmp_path / "usual", values | {"recover.rounds": 0})["retrain", "unlearned"]
    assert row["accuracy"] > 0.3
    for attack in ("mia", "rmia", "classifier"):
        assert row[f"{attack}_auc_low"] < 0.5 < row[f"{attack}_auc_high"]


@pytest.mark.slow
def test_augmentation_changes_training_but_not_measuring(tmp_path):
    values = QUICK | {"methods": "tests.own_code:Untouched", "recover.rounds": 0}
    accuracy = {}
    for name, changes in itertools.product((0, 2), ({}, {"data.augment": "crop"})):
        out = tmp_path / f"{name}-{len(changes)}"
        row = compare(out, values | changes | {"train.rounds": name})["original", "original"]
        accuracy[name, bool(changes)] = row["accuracy"], row["mia_auc"]
    assert accuracy[0, False] == accuracy[0, True]
    assert accuracy[2, False] != accuracy[2, True]


def test_deployment_trains_by_the_same_recipe(tmp_path):
    values = TINY | USUAL | {"train.schedule": "cosine"}
    nodes = [{"partition-id": index, "num-partitions": 3} for index in range(3)]
    run("train", tmp_path / "deployed", values, DeployedGrid(nodes))
    run("train", tmp_path / "simulated", values)
    assert models_in(tmp_path / "deployed") == models_in(tmp_path / "simulated")


@pytest.mark.parametrize("method", ["retrain", "federaser"])
@pytest.mark.slow
def test_a_rebuild_replays_each_training_at_its_own_rate(train, tasks, method):
    train(10, 0.2)
    out = train(11, 0.001, {"train.optimizer": "adamw"})
    tasks.clear()
    forget(out, clients=["north"], method=method)
    assert [(t.rate, t.optimizer) for t in tasks[::3]] == [(0.2, "sgd")] * 10 + [(0.001, "adamw")]
    assert known_classes(out) == "abce"


def test_a_recipe_that_changed_within_a_training_is_replayed_too(train, tasks):
    with pytest.raises(KeyboardInterrupt):
        train(4, 0.2, {"train.schedule": "cosine"}, reporter=stopping_at("train 2/"))
    train(3, 0.1)
    out = train(5, 0.3, {"train.schedule": "cosine"})
    trained = rates(tasks)
    tasks.clear()
    forget(out, clients=["north"], method="retrain")
    assert rates(tasks) == trained
    assert len(trained) == 5


def test_a_setting_given_with_the_request_applies_to_every_replayed_round(train, tasks):
    train(1, 0.2, {"train.batch-size": 8})
    out = train(2, 0.1)
    tasks.clear()
    forget(out, {"train.rate": 0.05}, clients=["north"], method="retrain")
    assert [(task.rate, task.batch_size) for task in tasks[::3]] == [(0.05, 8), (0.05, 32)]


def test_a_retrain_cut_to_a_budget_runs_the_whole_schedule_faster(train, tasks):
    out = train(6, 0.2, {"train.rate-decay": 0.5})
    tasks.clear()
    forget(out, clients=["north"], method="retrain@rounds=3")
    assert rates(tasks) == [0.2, 0.05, 0.0125]


def test_a_format_1_training_keeps_its_rate_when_another_follows(train, tasks, tmp_path):
    out = shutil.copytree(ROOT / "tests/format_1/federation", tmp_path / "run")
    train(11, 0.001, {"data.holdout": 0.35})
    tasks.clear()
    forget(out, method="retrain")
    assert rates(tasks) == [0.2, 0.001]
    assert "assumed-recipe" not in findings(out, 3)
    assert current_model(out).parent.parent.name == "request-3"
