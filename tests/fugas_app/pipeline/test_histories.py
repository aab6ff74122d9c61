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
APPROXIMATE = {"forgotten", "inconclusive", "masked", "not-forgotten", "failed", "covered"}
OUTCOMES = {
    Trained: {"retrained", "unfinished", "shared", "seen-again", *APPROXIMATE},
    App: {"retrained", "unfinished", "shared", *APPROXIMATE},
    Exact: {"exact", "unfinished", "shared", "inconclusive"},
}
"""A certificate is "shared" if it describes another request's attempt, which covered its data."""
SEEDS = range(*map(int, os.environ.get("FUGAS_HISTORIES", "0:30").split(":")))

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
    if "FUGAS_HISTORIES" in os.environ:
        with capsys.disabled():
            print(f"\n{len(own)} histories of the backend {kind.name}: {dict(reached)}")
    assert reached.keys() >= OUTCOMES[kind]
