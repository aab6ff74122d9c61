"""Tests how the verdict joins the canaries to the tracer, on made-up readings."""

import numpy as np
import pytest

from clients.protocol.instructions import NOT_WHOLE, Tally, Trace
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes import figures
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.verdict import judge
from fugas_app.store.phase import Scores


def trace(z):
    return Trace(score=z, variance=1, samples=32) if isinstance(z, int | float) else z


def model(*clients):
    """Each client is its (canary z, tracer z)."""
    tallies = (Tally(canaries=trace(canary), trace=trace(tracer)) for canary, tracer in clients)
    return Evidence(Scores({str(number): tally for number, tally in enumerate(tallies)}))


@pytest.mark.parametrize(
    ("before", "after", "word", "reason"),
    [
        ((8, None), (0.5, None), "forgotten", "canaries' z is 0.50"),
        ((8, None), (6, None), "not-forgotten", "canaries' z is 6.00"),
        ((8, None), (-3, None), "masked", "canaries' z is -3.00"),
        ((6, None), (2, None), "inconclusive", "leaves room for 6"),
        ((4, None), (0, None), "inconclusive", "too little power"),
        ((8, 0.7), (0.5, 0.3), "forgotten", "canaries' z is 0.50"),
        ((8, 3), (7, 2), "not-forgotten", "canaries' z is 7.00"),
        ((1, 10), (0, 0.5), "forgotten", "tracer's z is 0.50"),
        ((8, 10), (0, 9), "masked", "tracer's z is 9.00"),
        ((8, 10), (7, 0), "not-forgotten", "canaries' z is 7.00"),
        ((4, 4), (0, 0), "inconclusive", "too little power"),
    ],
)
def test_one_clear_trace_must_be_gone_and_neither_may_show(before, after, word, reason):
    verdict = judge(model(after), Baselines(model(before)), 0.05)
    assert (verdict.word, reason in verdict.reason) == (word, True), verdict


def test_two_traces_raise_no_more_false_alarms_than_one():
    baselines = Baselines(model((9, 9)))
    draws = np.random.default_rng(0).normal(size=(4000, 2)).tolist()
    words = [judge(model(pair), baselines, 0.05).word for pair in draws]
    failed = words.count("masked") + words.count("not-forgotten")
    assert failed == pytest.approx(4000 / 80, abs=20)


def test_two_traces_are_not_two_chances_to_pass_by_luck():
    draws = np.random.default_rng(0).normal([6, 6, 3, 3], size=(2000, 4)).tolist()
    verdicts = [judge(model(d[2:]), Baselines(model(d[:2])), 0.05) for d in draws]
    assert np.mean([verdict.word == "forgotten" for verdict in verdicts]) < 0.05


@pytest.mark.parametrize(
    ("before", "after", "word", "reason"),
    [
        ((8, None), (0, None), "inconclusive", "cannot stand for ordinary data"),
        ((8, 1), (0, 0), "inconclusive", "too little power"),
        ((8, 10), (8, 0), "inconclusive", "canaries' z is still 8.0"),
        ((8, 10), (0, 8), "not-forgotten", "tracer's z is 8.00"),
        ((8, 10), (0, 0), "forgotten", "tracer's z is 0.00"),
    ],
)
def test_canaries_never_vouch_for_a_method_under_which_they_part(before, after, word, reason):
    verdict = judge(model(after), Baselines(model(before), trusts_canaries=False), 0.05)
    assert (verdict.word, reason in verdict.reason) == (word, True), verdict


def test_trust_needs_every_attempt_since_the_last_retrain():
    assert trusts_canaries(["fugas-undo", "fugas-undo"])
    assert trusts_canaries(["ascent", "retrain"])
    assert not trusts_canaries(["ascent", "fugas-undo"])
    assert not trusts_canaries(["own_code:Mine"])


def test_canaries_that_return_with_training_were_masked():
    baselines = Baselines(model((9, None)))
    verdict = judge(model((0, None)), baselines, 0.05, relapsed=model((4, None)))
    assert (verdict.word, "ordinary training" in verdict.reason) == ("masked", True)
    assert figures(model((0, None)), baselines.original, model((4, None)))["relapse_canary_z"] == 4


def test_each_leaving_client_must_show_and_lose_its_own_canaries():
    def word(before, after):
        models = [model(*((z, None) for z in zs)) for zs in (before, after)]
        return judge(models[1], Baselines(models[0]), 0.05).word

    assert word((9, 9), (1, -1)) == "forgotten"
    assert word((9, 9), (4, -4)) == "masked"
    assert word((12, 1), (0, 0)) == "inconclusive"
    assert word((12, 3), (0, 2.4)) == "inconclusive"


def test_canaries_that_came_after_the_starting_weights_can_only_fail_a_model():
    baselines = Baselines(model((9, None)), starts_clean=False)
    assert judge(model((0, None)), baselines, 0.05).word == "inconclusive"
    assert judge(model((8, None)), baselines, 0.05).word == "not-forgotten"


def test_one_clients_canaries_do_not_vouch_for_samples_at_another():
    partly = (Trace(problem=NOT_WHOLE), None)
    baselines = Baselines(model((9, None), partly))
    verdict = judge(model((0, None), partly), baselines, 0.05)
    assert (verdict.word, "only for a whole client" in verdict.reason) == ("inconclusive", True)
    assert judge(model((8, None), partly), baselines, 0.05).word == "not-forgotten"


def test_other_canaries_than_the_originals_are_no_reading():
    other = model((Trace(variance=1, basis="another key"), None))
    assert judge(other, Baselines(model((9, None))), 0.05).word == "inconclusive"
    assert "canary_z" not in figures(other, model((9, None)), None)
