"""Tests that no statement is false in random histories of requests, failures, restores and purges.

The seed decides the backend too. FUGAS_HISTORIES=0:1000 plays that range of seeds in place of the
usual few, and prints how many histories had each outcome.
"""

import os
from collections import Counter
from functools import cache

import pytest

from tests.fugas_app.pipeline.drivers import App, Exact, Trained
from tests.fugas_app.pipeline.history import play

KINDS = (Trained, App, Exact, Trained, App)
OF_ALL = {"inconclusive", "unfinished", "covered", "shared"}
OF_ROUNDS = {"retrained", "forgotten", "masked", "not-forgotten", "failed", "seen-again", *OF_ALL}
OUTCOMES = {Trained: OF_ROUNDS, App: OF_ROUNDS, Exact: {"exact", *OF_ALL}}
"""A certificate is "shared" if it describes another request's attempt, which covered its data."""
SEEDS = (24, 28, 37, 49, 85, 103, 109, 111, 124, 147, 163, 232, 235, 264, 287, 293, 315, 355)
"""These reach even the rare outcomes. If the drawing changes, pick others from a long run."""
if span := os.environ.get("FUGAS_HISTORIES"):
    SEEDS = range(*map(int, span.split(":")))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes_of(trained):
    return cache(lambda seed: play(KINDS[seed % len(KINDS)], seed, trained))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_statement_of_a_history_is_false(outcomes_of, seed):
    outcomes_of(seed)


@pytest.mark.parametrize("kind", OUTCOMES)
def test_the_histories_reach_every_outcome(outcomes_of, kind, capsys):
    own = [seed for seed in SEEDS if KINDS[seed % len(KINDS)] is kind]
    reached = Counter(outcome for seed in own for outcome in outcomes_of(seed))
    if span:
        with capsys.disabled():
            print(f"\n{len(own)} histories of the backend {kind.name}: {dict(reached)}")
    assert reached.keys() >= OUTCOMES[kind]
