"""The stages of `fast-retrain`, and when it stops."""

from types import SimpleNamespace

import numpy as np
import pytest

from strategies import FastRetrain, Goal, Plan, Recipe, Retrain, Task, Training
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 128, "r": 256, "s": 128}
FIRST = [np.ones(2)]


def strategy_of(kind=FastRetrain, goal=None, rounds=50, options=None, **recipe):
    plan = Plan(recipe=Recipe(**recipe), training=Training(FIRST, rounds, goal=goal))
    return kind(["f"], plan=plan, **(options or {}))


def descend(client, task, arrays):
    return [arrays[0] * (1 - task.rate * task.epochs)]


def played(strategy, errors=(), train=descend):
    """Run it to its end, and return the bench with the weights at the end of each stage."""
    bench, errors, ends = Bench(strategy, FIRST, COUNTS), iter(errors), []
    while not strategy.is_finished():
        bench.play(train)
        if strategy.wants_score():
            strategy.take_score(next(errors, None))
            ends.append(bench.weights[0])
    assert bench.number == strategy.rounds(0) <= strategy_of().rounds(0)
    return bench, ends


@pytest.mark.parametrize("rounds", [1, 5, 13, 19, 100, 301])
@pytest.mark.parametrize("kept", [[1], [20, 33], [500, 40, 7000]])
@pytest.mark.parametrize(
    "recipe", [{}, {"epochs": 3}, {"epochs": 0.3, "momentum": 0.9}, {"optimizer": "adamw"}]
)
def test_the_stages_keep_to_their_work_and_to_fewer_rounds(rounds, kept, recipe):
    def work(recipe):
        return sum(map(Task(epochs=recipe.epochs).samples_on, kept))

    *fast, replay = strategy_of(rounds=rounds, **recipe).stages(kept)
    shares = [s.rounds * work(s.recipe) / (rounds * work(Recipe(**recipe))) for s in fast]
    assert replay == (rounds, None)
    assert sum(shares[:1]) <= 0.2 or rounds < 19  # Or else a stage has too few rounds.
    assert sum(shares) <= 0.5 + 1e-9
    assert sum(stage.rounds for stage in fast) < rounds
    assert len(fast) == 3 or rounds < 100


@pytest.mark.parametrize(("trained", "planned"), [(5, []), (8, [4]), (12, [3]), (20, [3, 6])])
def test_a_stage_of_too_few_rounds_gives_its_work_to_the_next(trained, planned):
    *fast, _ = strategy_of(rounds=trained, optimizer="adamw").stages([100])
    assert [stage.rounds for stage in fast] == planned


@pytest.mark.parametrize(
    ("errors", "stages"),
    [
        ([0.204], 1),
        ([0.21, 0.2], 2),
        ([0.22, 0.218], 2),  # Flat, and the lost data can explain the gap.
        ([0.3, 0.22, 0.21], 3),
        ([0.3, 0.3, 0.3, 0.9], 4),
        ([], 2),
    ],
)
def test_it_goes_on_until_the_error_is_back(errors, stages):
    strategy = strategy_of(goal=Goal(0.2, 0.005, 0.03))
    assert len(played(strategy, errors)[1]) == stages
    assert strategy.replayed_training() == (stages == 4)


def test_the_goal_decides_the_last_stage_and_no_weight():
    soon, late = (played(strategy_of(goal=Goal(e)), [0.5, 0.3, 0.1])[1] for e in (0.3, 0.1))
    assert (len(soon), len(late)) == (2, 3)
    assert np.array_equal(soon, late[:2])


def test_the_last_stage_is_the_trainings_own_rule_from_the_first_weights():
    recipe = {"server": "fedavgm", "rate_decay": 0.9}
    replayed = played(strategy_of(goal=Goal(0), **recipe), [1] * 4)[0]
    retrained = Bench(strategy_of(Retrain, **recipe), FIRST, COUNTS)
    for _ in range(50):
        retrained.play(descend)
    assert np.array_equal(replayed.weights, retrained.weights)


@pytest.mark.parametrize(("server_only", "expected"), [(False, (0.25, 0)), (True, (1, 0.9))])
def test_only_its_own_loop_changes_the_clients_recipe(server_only, expected):
    strategy = strategy_of(options={"server_only": server_only}, momentum=0.9)
    (bench := Bench(strategy, FIRST, COUNTS)).play(descend)
    assert [asked.client for asked in bench.asked] == ["r", "s"]
    assert (bench.asked[0].task.epochs, bench.asked[0].task.momentum) == expected


def test_under_flowers_own_server_it_is_scored_by_evaluating():
    strategy = strategy_of(goal=Goal(0.2))
    bench, asked = Bench(strategy, FIRST, COUNTS), []
    while not strategy.is_finished():
        bench.play(descend)
        asked.append(len(strategy.configure_evaluate(bench.number, None, bench.manager)))
        result = SimpleNamespace(loss=0.1, num_examples=10)
        strategy.aggregate_evaluate(bench.number, [(None, result)] * asked[-1], [])
    assert asked == [0] * 31 + [2]


def test_after_a_round_that_diverges_it_begins_again_with_more_care():
    bench = Bench(strategy_of(), FIRST, COUNTS)
    bench.play(descend)
    assert np.array_equal(bench.play(lambda *_: [np.full(2, np.nan)]), FIRST)
    bench.play(descend)
    assert bench.metrics["server_trust"] == 0.5


def test_a_later_stage_moves_a_layer_less_than_the_first():
    first = [np.ones((4, 4))]
    plan = Plan(training=Training(first, 50, goal=Goal(0)))
    bench, shares = Bench(strategy := FastRetrain(["f"], plan=plan), first, COUNTS), [[]]
    while len(shares) < 3:
        before = bench.weights[0]
        after = bench.play(lambda client, task, arrays: [0.99 * arrays[0]])[0]
        shares[-1].append(np.linalg.norm(after - before) / np.linalg.norm(before))
        if strategy.wants_score():
            strategy.take_score(1)
            shares.append([])
    assert max(shares[0]) > 0.1
    assert max(shares[1]) == pytest.approx(0.05, rel=1e-3)
