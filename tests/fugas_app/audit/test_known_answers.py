"""Tests the audit's metrics and verdicts on models for which the right answer is known."""

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax
from sklearn.neural_network import MLPClassifier

from clients.protocol.instructions import Tally
from fugas_app.audit import attacks, measures
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.verdict import judge
from fugas_app.store.phase import Scores
from tests.support import NARROW, Recorder, compare

BACKDOORED = NARROW | {
    "clients": 3,
    "backdoor.size": 8,
    "train.rounds": 12,
    "train.measure-every": 0,
    "unlearn.rounds": 10,
    "unlearn.measure-every": 0,
    "recover.rounds": 0,
    "audit.relapse-rounds": 1,
}
KNOWN = {
    "Untouched": "not-forgotten",
    "FurtherRetrain": "backdoor-removed",
    "RandomWeights": "damaged",
    "Redirect": "masked",
}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.slow
def test_known_answers(seed, tmp_path):
    methods = ["retrain", *(f"tests.own_code:{name}" for name in KNOWN)]
    reporter = Recorder()
    rows = compare(tmp_path, BACKDOORED | {"seeds": seed, "methods": methods}, reporter=reporter)
    assert rows["original", "original"]["verdict"] == "not-forgotten"
    assert {name: rows[f"tests.own_code:{name}", "unlearned"]["verdict"] for name in KNOWN} == KNOWN
    assert rows["tests.own_code:Redirect", "unlearned"]["asr"] < 0.05
    assert not reporter.warnings


@pytest.mark.slow
def test_known_answers_without_retrain(tmp_path):
    rows = compare(tmp_path, BACKDOORED | {"methods": [f"tests.own_code:{name}" for name in KNOWN]})
    assert {name: rows[f"tests.own_code:{name}", "unlearned"]["verdict"] for name in KNOWN} == KNOWN


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.slow
def test_a_backdoor_that_never_took_proves_nothing(seed, tmp_path):
    weak = {
        "seeds": seed,
        "backdoor.size": 1,
        "backdoor.share": 0.01,
        "methods": "retrain,continue",
    }
    reporter = Recorder()
    row = compare(tmp_path, BACKDOORED | weak, reporter=reporter)["continue", "unlearned"]
    assert row["asr"] < 0.1
    assert row["verdict"] == "inconclusive"
    assert "DID NOT TAKE" in reporter.warnings[0]


def with_asr(asr, count=400):
    hits = round(asr * count)
    tally = Tally(
        keep={"a": (90, 100)}, stamped=count, stamped_as_target=hits, stamped_correct=count - hits
    )
    return Evidence(Scores({"c": tally}))


def test_a_relapse_unmasks_and_few_samples_prove_nothing():
    baselines = Baselines(original=with_asr(0.9), retrain=with_asr(0.02))
    best = judge(with_asr(0.03), baselines, 0.05, relapsed=with_asr(0.04))
    assert (best.word, best.rests_on) == ("backdoor-removed", "asr")
    relapsed = judge(with_asr(0.03), baselines, 0.05, relapsed=with_asr(0.4))
    assert (relapsed.word, "ASR is 0.40" in relapsed.reason) == ("masked", True)
    few = Baselines(original=with_asr(0.9, 10), retrain=with_asr(0, 10))
    assert judge(with_asr(0, 10), few, 0.05).word == "inconclusive"


def test_a_class_that_is_no_longer_named_does_not_show_that_its_data_is_gone():
    def naming(hits):
        tally = Tally(keep={"a": (90, 100)}, forget={"b": (hits, 100)})
        return Evidence(Scores({"c": tally}), {"f_acc": {"b"}})

    assert judge(naming(0), Baselines(naming(95), naming(0)), 0.05).word == "class-removed"


def test_a_falling_asr_is_masked_only_if_true_labels_do_not_return():
    def stamped(target, correct):
        return Evidence(
            Scores({"c": Tally(stamped=400, stamped_as_target=target, stamped_correct=correct)})
        )

    baselines = Baselines(original=stamped(390, 10), retrain=stamped(4, 380))
    assert judge(stamped(80, 300), baselines, 0.05).word == "not-forgotten"
    assert judge(stamped(80, 40), baselines, 0.05).word == "masked"


def draw(rng, count, mix):
    """Class 0 is easy and the others are hard, so an unmatched class mix would look like a leak."""
    labels = rng.choice(4, count, p=mix)
    inputs = rng.normal(size=(count, 60))
    inputs[np.arange(count), labels] += np.where(labels == 0, 5, 0.5)
    return inputs, labels


def outputs_of(model, members, unseen):
    arrays = {}
    for kind, (inputs, labels) in (("member", members), ("unseen", unseen)):
        outputs = np.log(model.predict_proba(inputs).clip(min=1e-30))
        arrays |= {
            f"{kind}_outputs": outputs,
            f"{kind}_labels": labels,
            f"{kind}_groups": 2 * labels,
        }
    return arrays


def all_attacks(arrays, reference):
    return [
        attacks.loss_attack(arrays),
        attacks.rmia_attack(arrays, reference),
        attacks.classifier_attack(arrays),
    ]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("mix", [[0.25] * 4, [0.02, 0.08, 0.3, 0.6]])
@pytest.mark.slow
def test_attacks_find_members_of_an_overfitted_model_and_only_of_that(mix):
    rng, even = np.random.default_rng(0), [0.25] * 4

    def overfit(inputs, labels):
        return MLPClassifier(
            (200,), alpha=0, tol=0, max_iter=150, learning_rate_init=0.01, random_state=0
        ).fit(inputs, labels)

    members = draw(rng, 400, mix)
    target, other, reference = (
        overfit(*members),
        overfit(*draw(rng, 400, even)),
        overfit(*draw(rng, 400, even)),
    )
    unseen = draw(rng, 400, even)
    for attack in all_attacks(
        outputs_of(target, members, unseen), outputs_of(reference, members, unseen)
    ):
        assert attack.auc > 0.7

    covered = []
    for _ in range(40):
        pair = draw(rng, 400, mix), draw(rng, 400, even)
        covered.append(
            [
                a.low <= 0.5 <= a.high
                for a in all_attacks(outputs_of(other, *pair), outputs_of(reference, *pair))
            ]
        )
    # A 95% interval misses now and then. Over six misses in 40 would happen 3 times in 1,000.
    assert np.sum(covered, axis=0).min() >= 34


def test_data_that_is_predicted_too_badly_is_a_leak():
    rng = np.random.default_rng(0)

    def model(shift):
        arrays = {}
        for kind, lift in (("member", shift), ("unseen", 0)):
            outputs = log_softmax(rng.normal(size=(500, 2)) + np.array([lift, 0]), axis=1)
            arrays |= {
                f"{kind}_outputs": outputs,
                f"{kind}_labels": np.zeros(500, int),
                f"{kind}_groups": np.zeros(500, int),
            }
        return Evidence(Scores({}, arrays))

    verdicts = [judge(model(shift), Baselines(model(2)), 0.05).word for shift in (2, 0, -2)]
    assert verdicts == ["not-forgotten", "forgotten", "masked"]


def test_auc_and_divergence_by_hand():
    groups = np.zeros(100, int), np.zeros(100, int)
    attack = attacks.judge_scores(np.arange(100) + 49.5, np.arange(100.0), groups)
    assert (attack.auc, attack.tpr) == (pytest.approx(0.8725), pytest.approx(0.51))
    assert attack.low < 0.8725 < attack.high < attack.low + 0.12
    p, q = log_softmax(np.random.default_rng(0).normal(size=(2, 5, 4)), axis=2)
    expected = np.mean(jensenshannon(np.exp(p), np.exp(q), axis=1) ** 2)
    assert measures.jensen_shannon(p, q) == pytest.approx(expected)
