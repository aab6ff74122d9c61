"""Tests each method against values worked out from its equations."""

import json

import numpy as np
import pytest
from flwr.common import parameters_to_ndarrays
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import strategies
from clients.protocol.instructions import FIT, FitOrder
from fugas_app.settings.method_registry import built_in
from strategies import Plan, Recipe, Training
from strategies.gdfa import merge_aligned
from tests.strategies.scripted_clients import Bench
from tests.support import CLASSIFIER_METHODS, TINY, compare

COUNTS = {"f": 50, "g": 10, "r": 30, "s": 10}
UPDATES = {"f": [-4, 2, 1], "g": [-2, 0, 1], "r": [2, 0, 0], "s": [0, 4, 0]}
# So g_F = (−3, 1, 1), p = (¾, ¼), and Σ pₖuₖ = (1.5, 1, 0).


def bench(name, size=3, plan=None, **options):
    strategy = getattr(strategies, name)(["f", "g"], plan=plan, **options)
    return Bench(strategy, [np.ones(size)], COUNTS)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Fugas", {}, [0, 2, 1]),
        ("Fugas", {"floor": 4}, [3, 5, 1]),
        ("Fugas", {"projection": "none"}, [-1.5, 2, 1]),
        ("Fugas", {"projection": "orthogonal"}, [1.5, 1, 11**0.5]),
        ("FugasPaper", {}, [0, 1.75, 1]),
        ("FugasPaper", {"floor": 0}, [0, 1, 1]),
        ("FedOsd", {}, [0, 0, 11**0.5]),
        ("Continue", {}, [1.5, 1, 0]),
        # F's mean by samples is (−11/3, 5/3, 1).
        *((name, {}, [-13 / 6, 8 / 3, 1]) for name in ("GradDiff", "Npo")),
        ("SimNpo", {}, [1.5 - 11 / 24, 1 + 5 / 24, 1 / 8]),  # Its γ is 1/8.
        *((name, {}, [-1.6, 1.4, 0.6]) for name in ("Train", "Ascent", "Flip", "FedBu")),
    ],
)
def test_step(name, options, expected):
    assert_allclose(bench(name, **options).step(**UPDATES), expected, atol=1e-7)


def test_fugas_reports_angles_norms_and_binding_constraints():
    fugas = bench("Fugas")
    fugas.step(**UPDATES)
    assert fugas.metrics["binding"] == 1
    assert fugas.metrics["forget_norm"] == pytest.approx(11**0.5)
    assert fugas.metrics["distance"] == pytest.approx(5**0.5)
    before = np.degrees(np.arccos(-3 / 11**0.5))
    assert json.loads(fugas.metrics["angles_before"])["r"] == pytest.approx(before, abs=1e-3)
    assert json.loads(fugas.metrics["angles_after"])["r"] == pytest.approx(90, abs=1e-3)


def test_the_floor_is_a_lower_bound_on_the_dual_of_the_weighted_updates():
    rng = np.random.default_rng(0)
    updates = {client: rng.normal(size=20) for client in COUNTS}
    updates["f"] = updates["f"] - 6 * updates["r"]
    forget = (updates["f"] + updates["g"]) / 2
    rows = np.array([0.75 * updates["r"], 0.25 * updates["s"]])
    dual = lsq_linear(rows.T, -forget, bounds=(0.75, np.inf), method="bvls").x
    assert dual.max() > dual.min() == 0.75
    assert_allclose(bench("FugasPaper", 20).step(**updates), forget + dual @ rows, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "objective", "clip"),
    [({}, "negative-preference", 10), ({"loss": "ascent", "clip": 0}, "ascent", None)],
)
def test_the_papers_forgetting_task(options, objective, clip):
    paper = bench("FugasPaper", **options)
    paper.step(**UPDATES)
    task = paper.asked[-1].task
    assert (task.objective, task.rate, task.clip) == (objective, 1e-4, clip)
    loss = {"tau": 3, "output": "probabilities", "positive": "none", "negative": "model"}
    assert task.options == ({} if options else loss)


def test_fugas_keeps_its_reference_frozen_unless_it_is_the_rounds_own_model():
    frozen, moving = bench("FugasPaper"), bench("FugasPaper", reference="round")
    for _ in range(2):
        frozen.step(**UPDATES)
        moving.step(**UPDATES)
    assert [len(asked.arrays) for asked in frozen.asked] == [1, 1, 2, 2]
    assert_allclose(frozen.asked[-1].arrays[1], np.ones(3))
    assert [len(asked.arrays) for asked in moving.asked] == [1, 1, 1, 1]


def test_fedosd_is_orthogonal_to_each_retained_update_and_keeps_its_norm():
    updates = dict(zip(COUNTS, 1e-6 * np.random.default_rng(0).normal(size=(4, 20)), strict=True))
    step = bench("FedOsd", size=20).step(**updates)
    for client in "rs":
        assert abs(step @ updates[client]) < 1e-7 * np.linalg.norm(step) * np.linalg.norm(
            updates[client]
        )
    assert np.linalg.norm(step) == pytest.approx(np.linalg.norm(updates["f"] + updates["g"]) / 2)


def test_fedosd_takes_no_step_if_nothing_remains():
    assert_allclose(bench("FedOsd").step(**UPDATES | {"f": [1, 1, 0], "g": [3, 1, 0]}), 0)


def test_guarded_recovery_does_not_return_toward_the_original():
    step = bench("GuardedRecovery", original=[np.array([0.0, 1, 1])]).step(
        r=[3, 4, 0], s=[-1, 0, 0]
    )
    assert_allclose(step, [-0.25, 3.75, 0], atol=1e-12)


def test_federaser_from_norms_equals_federaser_from_whole_updates():
    rng = np.random.default_rng(0)
    initial = [rng.normal(size=(2, 3)), rng.normal(size=4)]
    aims = {client: [rng.normal(size=a.shape) for a in initial] for client in COUNTS}

    def local(client, epochs, arrays):
        return [
            a - 0.3 * epochs * np.tanh(a - aim) for a, aim in zip(arrays, aims[client], strict=True)
        ]

    def train(client, task, arrays):
        return local(client, task.epochs, arrays)

    training, whole = Bench(strategies.Train(), initial, COUNTS), []
    for _ in range(5):
        start = training.weights
        whole.append(
            {c: [a - b for a, b in zip(start, local(c, 1, start), strict=True)] for c in "rs"}
        )
        training.play(train)

    expected = initial
    for number, record in enumerate(whole[::2]):
        fresh = {c: local(c, 0.5 if number else 1, expected) for c in "rs"}
        expected = [
            layer
            - sum(
                share
                * np.linalg.norm(record[c][i])
                * (layer - fresh[c][i])
                / np.linalg.norm(layer - fresh[c][i])
                for c, share in (("r", 0.75), ("s", 0.25))
            )
            for i, layer in enumerate(expected)
        ]

    plan = Plan(training=Training(initial, 5, training.strategy.memory))
    eraser = strategies.FedEraser(["f", "g"], plan=plan, interval=2)
    rebuilt = Bench(eraser, parameters_to_ndarrays(eraser.initialize_parameters(None)), COUNTS)
    assert eraser.rounds(10) == 3
    for _ in range(3):
        rebuilt.play(train)
    assert {asked.client for asked in rebuilt.asked} == {"r", "s"}
    for ours, theirs in zip(rebuilt.weights, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-6)


def test_pgd_starts_from_local_models_around_the_retained_mean_and_adopts_the_result():
    pgd = bench("Pgd")
    assert_allclose(pgd.step(**UPDATES), 0)
    ends = {"f": np.array([1.0, 2, 3]), "g": np.array([3.0, 4, 5])}
    assert_allclose(pgd.play(lambda client, *_: [ends[client]])[0], [2, 3, 4])
    for asked in pgd.asked:
        assert_allclose(asked.arrays[0], 1 - np.array(UPDATES[asked.client]))
        assert_allclose(asked.arrays[1], [-0.5, 0, 1])


def test_gdfa_merges_a_small_table():
    table = np.array(
        [[1, -2, 1, 0, 0], [3, -4, -1, 0, 2], [-9, -6, 2, 0, 0], [2, 5, -7, 0, 0]], "f4"
    )
    assert_allclose(merge_aligned(table), [2, -4, 0, 0, 2])


def test_gdfa_perturbs_in_balance_and_subtracts_the_task_vector():
    gdfa = bench("Gdfa", scale=2)
    assert_allclose(gdfa.step(**UPDATES), 0)
    assert_allclose(gdfa.step(f=[1, -1, 1], g=[3, -1, -1]), [-4, 2, 0], atol=1e-6)
    offsets = np.array([asked.arrays[0] - 1 for asked in gdfa.asked if asked.client == "f"])
    assert_allclose(offsets.sum(axis=0), 0, atol=1e-12)
    assert_allclose(np.abs(offsets), np.tile([0.8, 0.7, 0.3], (4, 1)))


def test_fedbu_halves_its_rate_every_ten_rounds():
    fedbu, rates = bench("FedBu", rate=0.4), []
    for _ in range(11):
        fedbu.step(**UPDATES)
        rates.append(fedbu.asked[-1].task.rate)
    assert rates == [0.4] * 10 + [0.2]


@pytest.mark.slow
def test_only_fedbu_is_told_which_samples_are_poisoned(tmp_path, monkeypatch):
    told, asked = set(), set()
    configure = strategies.UnlearningStrategy.configure_fit

    def watch(strategy, *arguments):
        instructions = configure(strategy, *arguments)
        asked.add(type(strategy))
        tasks = [FitOrder.model_validate_json(fit.config[FIT]).task for _, fit in instructions]
        told.update(type(strategy) for task in tasks if task.reveal_poison)
        return instructions

    monkeypatch.setattr(strategies.UnlearningStrategy, "configure_fit", watch)
    lean = {"recover.rounds": 0, "audit.relapse-rounds": 0, "audit.samples": 0}
    compare(tmp_path, TINY | lean | {"methods": "all", "data.test-size": 30})
    assert asked >= {built_in()[name] for name in CLASSIFIER_METHODS}
    assert told == {strategies.FedBu}


def test_pgds_authors_start_at_the_centre_with_momentum_and_send_the_clients_own_model():
    pgd = bench("Pgd", procedure="authors")
    for _ in range(2):
        pgd.step(**UPDATES)
    for asked in pgd.asked:
        assert_allclose(
            asked.arrays, [[-0.5, 0, 1], [-0.5, 0, 1], 1 - np.array(UPDATES[asked.client])]
        )
        assert (asked.task.momentum, asked.task.clip) == (0.9, 5)


@pytest.mark.parametrize(
    ("mode", "expected", "asked"),
    [
        ("special", -2 * np.array([-220, 100, 60]) / 60, "fg"),
        ("regular", np.array([0.6, 0.4, 0]) - 20 * np.array([-2.2, 1, 0.6]), "rsfg"),
    ],
)
def test_puf_negates_the_leaving_clients_update_and_then_trains_on(mode, expected, asked):
    puf = bench("Puf", mode=mode, repair=1, scale=2)
    assert_allclose(puf.step(**UPDATES), expected)
    assert "".join(a.client for a in puf.asked) == asked
    assert {a.task.objective for a in puf.asked} == {"cross-entropy"}
    assert_allclose(puf.step(**UPDATES), [1.5, 1, 0])
    assert puf.strategy.rounds(10) == 2


def test_not_negates_the_first_trainable_weight_alone_and_needs_no_leaving_client():
    flags = (None, False, True, True, True, True)
    start = [np.ones(shape) for shape in ((2, 2), (2, 2), 2, (2, 2), 2, (2, 2))]
    strategy = strategies.Not(["f"], plan=Plan(trainable=flags))
    negation = Bench(strategy, start, {"r": 1}, flags)
    assert [array.mean() for array in negation.play(None)] == [1, 1, 1, -1, 1, 1]
    later = negation.play(lambda _, __, arrays: [array + 1 for array in arrays])
    assert [array.mean() for array in later] == [2, 1, 2, 0, 2, 2]


def test_fedquit_adopts_the_model_of_one_epoch_of_adam():
    fedquit = bench("FedQuit", plan=Plan(recipe=Recipe(epochs=3)), rate=1e-4)
    assert_allclose(fedquit.step(**UPDATES), np.array([-220, 100, 60]) / 60)
    tasks = {
        (t.optimizer, t.rate, t.weight_decay, t.epochs) for t in (a.task for a in fedquit.asked)
    }
    assert tasks == {("adamw", 1e-4, 0, 1)}


def test_with_a_stride_each_forgetting_client_goes_as_far_whatever_its_steps():
    fugas = bench("Fugas", plan=Plan(recipe=Recipe(batch_size=5, epochs=2)), stride=0.2)
    assert_allclose(fugas.step(**UPDATES), [0, 2, 1], atol=1e-7)
    assert {a.client: a.task.rate for a in fugas.asked} == {
        "f": 0.01,
        "g": 0.05,
        "r": 0.05,
        "s": 0.05,
    }
