"""U-LiRA, and attacks on people, on margins whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from clients.protocol.instructions import Tally, Trace
from fugas_app.audit.attacks import judge_scores
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes import caveats
from fugas_app.audit.ulira import ulira
from fugas_app.audit.verdict import judge
from fugas_app.shadows.sites import draw_halves
from fugas_app.store.phase import Scores
from fugas_app.store.shadows import FORGOTTEN, RETAINED, Margins, ShadowScores


def margins(shift, seed=0, shadows=16, count=200, rows=1, shared=0.0):
    """Holding a person moves their margins by `shift` deviations. Samples differ in difficulty.

    A share of the noise is `shared` by a person's rows, and each shadow has a level of its own.
    """
    rng, people = np.random.default_rng(seed), np.arange(count).repeat(rows)
    usual, scale = rng.normal(0, 5, len(people)), rng.uniform(0.2, 3, len(people))
    found = []
    for shadow in range(shadows):
        held = ~np.isin(people, draw_halves(np.arange(count), np.arange(0), seed, shadow)[1])
        noise = np.sqrt([shared, 1 - shared]) @ [
            rng.normal(size=count)[people],
            rng.normal(size=len(people)),
        ]
        found.append(
            Margins(usual + scale * (noise + shift * held + rng.normal(0, 0.2)), held, people)
        )
    return found


@pytest.mark.parametrize(
    "how", [{}, {"shadows": 8}, {"count": 12, "rows": 20, "shared": 0.9}], ids=str
)
def test_an_innocent_model_scores_a_half_and_the_intervals_hold(how):
    attacks = [ulira(margins(0, seed, **{"count": 60} | how)) for seed in range(40)]
    assert np.mean([attack.auc for attack in attacks]) == pytest.approx(0.5, abs=0.02)
    assert sum(attack.low <= 0.5 <= attack.high for attack in attacks) >= 36
    assert sum(a.more["tpr_low"] <= 0.01 <= a.more["tpr_high"] for a in attacks) >= 36


@pytest.mark.parametrize("shift", [0.5, 2, -2])
def test_it_comes_near_the_best_possible_attack(shift):
    attack = ulira(margins(shift, shadows=32))
    assert attack.auc == pytest.approx(norm.cdf(abs(shift) / np.sqrt(2)), abs=0.025)
    assert attack.tpr == pytest.approx(norm.cdf(abs(shift) - norm.ppf(0.99)), abs=0.08)


def test_a_shadow_that_has_diverged_hides_no_leak():
    found = margins(3)
    found[5] = found[5]._replace(values=1e9 * found[5].values)
    assert ulira(found).auc > 0.85


def evidence(shift, error=0.2):
    both = zip(margins(shift), margins(2, seed=1), strict=True)
    return Evidence(
        Scores({}), shadows=[ShadowScores({FORGOTTEN: f, RETAINED: r}, error) for f, r in both]
    )


@pytest.mark.parametrize(
    ("shift", "word"),
    [(0, "forgotten"), (1, "not-forgotten"), (np.resize([1.5, -1.5], 200), "not-forgotten")],
    ids=["gone", "left", "half overdone, so that the mean is 0"],
)
def test_the_verdict_sees_each_sample(shift, word):
    assert judge(evidence(shift), Baselines(evidence(3)), 0.05).word == word


@pytest.mark.parametrize("error", [0.6, None])
def test_ruined_shadows_prove_nothing(error):
    assert judge(evidence(0, error), Baselines(evidence(3)), 0.05).word == "inconclusive"


def test_it_can_vouch_where_the_tracer_is_too_weak():
    weak = Scores({"0": Tally(trace=Trace(score=1, variance=1, samples=50))})
    model, original = (replace(evidence(shift), scores=weak) for shift in (0, 3))
    assert judge(model, Baselines(original), 0.05).rests_on == "ulira"


def test_a_model_without_its_shadows_cannot_be_forgotten_beside_models_that_have_them():
    clear, gone = (
        Scores({"0": Tally(trace=Trace(score=z, variance=1, samples=50))}) for z in (9, 0)
    )
    assert judge(Evidence(gone), Baselines(Evidence(clear)), 0.05).word == "forgotten"
    baselines = Baselines(replace(evidence(3), scores=clear))
    assert judge(Evidence(gone), baselines, 0.05).word == "inconclusive"


def test_nothing_is_proved_if_the_original_showed_nothing():
    assert [len([*caveats(Baselines(evidence(shift)))]) for shift in (0, 3)] == [1, 0]
    assert judge(evidence(0), Baselines(evidence(0)), 0.05).word == "inconclusive"


def test_a_model_whose_outputs_have_overflowed_gets_finite_figures():
    found = [m._replace(values=np.resize([np.nan, np.inf, 1], 200)) for m in margins(0)]
    assert ulira(found).auc == pytest.approx(0.5)
    assert ulira(found[:6]) is ulira(margins(3, count=2)) is None


def test_two_shadows_of_a_pair_hold_opposite_halves_and_most_who_stay_are_in_both():
    leaving, staying = np.arange(30), np.arange(20, 130)
    (watched, first), (_, second), (_, third) = (
        draw_halves(leaving, staying, 0, n) for n in range(3)
    )
    assert sorted([*first, *second]) == sorted([*leaving, *watched[RETAINED]])
    assert (len(first), len(watched[RETAINED]), watched[RETAINED].min() >= 30) == (25, 20, True)
    assert set(third) not in (set(first), set(second))


def test_many_rows_of_few_people_raise_no_false_alarms():
    """Nothing was learnt, but each of 25 people on a side has 30 rows that are much alike."""
    owners = (np.arange(25).repeat(30),) * 2
    groups, alarms = (np.zeros(750, int),) * 2, np.zeros(2)
    for rng in map(np.random.default_rng, range(30)):
        sides = [rng.normal(size=25)[own] + rng.normal(0, 0.1, 750) for own in owners]
        attacks = judge_scores(*sides, groups, None, owners), judge_scores(*sides, groups)
        alarms += [not attack.low <= 0.5 <= attack.high for attack in attacks]
    assert alarms[0] <= 4 < 15 <= alarms[1]
    assert judge_scores(*sides, groups, None, (owners[0] // 2, owners[1])) is None
