"""Tests the verdict rule on made-up readings, and measures its error rates on real runs."""

from collections import Counter

import numpy as np
import pytest

from clients.protocol.instructions import Tally, Trace
from fugas_app.audit.comparison_audit import SeedAudit
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes import caveats, figures
from fugas_app.audit.verdict import judge
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import Scores
from tests.support import compare

FAILING = ("not-forgotten", "masked", "damaged")


def traced(*zs, **trace):
    traces = (Trace(score=z, variance=1, samples=50, **trace) for z in zs)
    return Evidence(Scores({str(n): Tally(trace=t) for n, t in enumerate(traces)}))


@pytest.mark.parametrize(
    ("before", "after", "word", "reason"),
    [
        (10, 0.5, "forgotten", "z is 0.50"),
        (10, 3, "not-forgotten", "z is 3.00"),
        (10, -3, "masked", "z is -3.00"),
        (6, 2, "inconclusive", "leaves room for 6"),
        (6, -2, "inconclusive", "leaves room for 6"),
        (4, 0, "inconclusive", "too little power: on these 50 samples"),
        (4, 4, "not-forgotten", "z is 4.00"),
        (0, 0, "inconclusive", "too little power"),
    ],
)
def test_forgotten_needs_a_clear_original_and_a_bound(before, after, word, reason):
    verdict = judge(traced(after), Baselines(traced(before)), 0.05)
    assert (verdict.word, reason in verdict.reason) == (word, True)


@pytest.mark.parametrize("z", [4, -4])
def test_a_trace_that_returns_with_training_was_masked(z):
    verdict = judge(traced(0), Baselines(traced(10)), 0.05, relapsed=traced(z))
    assert (verdict.word, "ordinary training" in verdict.reason) == ("masked", True)


def test_two_clients_traces_cannot_cancel():
    assert judge(traced(4, -4), Baselines(traced(9, 9)), 0.05).word == "masked"
    assert judge(traced(1, -1), Baselines(traced(9, 9)), 0.05).word == "forgotten"


@pytest.mark.parametrize("later", [{"basis": "other"}, {"problem": "no key"}])
def test_a_reading_with_another_key_or_other_data_is_no_reading(later):
    model, original = traced(0, **later), traced(10)
    verdict = judge(model, Baselines(original), 0.05)
    assert (verdict.word, "cannot be read" in verdict.reason) == ("inconclusive", True)
    assert "tracer_z" not in figures(model, original, None)


@pytest.mark.parametrize("share", [0, 0.2, 0.6, -0.3])
def test_the_bound_holds_95_times_in_100(share):
    draws = np.random.default_rng(0).normal([8, 8 * share], size=(2000, 2))
    bounds = [figures(traced(z), traced(z0), None)["tracer_share_bound"] for z0, z in draws]
    assert np.mean(np.array(bounds) >= abs(share)) > 0.94
    assert np.median(bounds) < abs(share) + 0.35


def fitted(members, unseen, seed=0):
    """A model that is right on these shares of 1,500 and 500 samples, and always as sure."""
    rng, arrays = np.random.default_rng(seed), {}
    for side, count, share in (("member", 1500, members), ("unseen", 500, unseen)):
        right = rng.permutation(count) < share * count
        arrays[f"{side}_outputs"] = np.log(np.where(right[:, None], [0.7, 0.3], [0.3, 0.7]))
        arrays[f"{side}_labels"] = arrays[f"{side}_groups"] = np.zeros(count, int)
    return Evidence(Scores({}, arrays))


def test_without_a_tracer_a_gap_of_a_tenth_in_accuracy_is_called_out():
    baselines = Baselines(fitted(0.73, 0.58))
    assert judge(fitted(0.68, 0.58), baselines, 0.05).word == "not-forgotten"
    assert judge(fitted(0.59, 0.58), baselines, 0.05).word == "forgotten"


@pytest.mark.slow
def test_over_40_runs_an_independent_retrain_passes_and_the_original_never_does(tmp_path):
    """Half have the tracer, and a quarter each a backdoor or neither. Each is judged twice:
    beside Retrain as in a comparison, and alone as in a receipt."""
    further = "tests.own_code:FurtherRetrain"
    values = {"model": "mlp", "clients": 4, "methods": ["retrain", further], "recover.rounds": 0}
    values |= {"train.rounds": 5, "train.epochs": 5, "train.rate": 0.1, "train.batch-size": 64}
    values |= {"train.measure-every": 0, "audit.relapse-rounds": 1, "record.gigabytes": 0}
    values |= {"audit.second-retrain": False}
    tracer = {"tracer.strength": 1, "tracer.block": 1}
    kinds = [tracer, {"backdoor.size": 8}, tracer, {"backdoor.plant": False}]
    verdicts = {name: Counter() for name in ("beside", "alone", "original")}
    for seed in range(40):
        out = tmp_path / str(seed)
        rows = compare(out, values | kinds[seed % 4] | {"seeds": seed})
        manifest = load_manifest(out)
        audit = SeedAudit(out, manifest, manifest.seeds[0])
        (finding,), alone = (
            audit.findings(further),
            Baselines(audit.baselines("unlearned").original),
        )
        verdicts["beside"][finding.row["verdict"]] += 1
        verdicts["alone"][judge(finding.evidence, alone, 0.05).word] += 1
        verdicts["original"][rows["original", "original"]["verdict"]] += 1
        verdicts["original"][judge(alone.original, alone, 0.05).word] += 1
    print(verdicts)
    for rule in ("beside", "alone"):
        assert sum(verdicts[rule][word] for word in FAILING) <= 2
        assert verdicts[rule]["forgotten"] + verdicts[rule]["backdoor-removed"] >= 20
    assert not {"forgotten", "backdoor-removed"} & {*verdicts["original"]}


def test_a_client_that_the_tracer_cannot_see_by_itself_is_named():
    assert 'client "1" leaves too little trace' in next(caveats(Baselines(traced(14, 1))))
    assert not list(caveats(Baselines(traced(9, 9))))
