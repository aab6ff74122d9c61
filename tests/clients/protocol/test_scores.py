"""Tests that the audit's per-sample outputs stay small, and that its attacks lose nothing."""

import numpy as np
import pytest
from scipy.special import log_softmax

from clients.protocol.scores import MOST_COLUMNS, packed
from fugas_app.audit.evidence import Evidence
from fugas_app.audit.probes import figures
from fugas_app.store.phase import PhaseFolder, Scores
from tests.sites import LEAN
from tests.support import run


def model_with(classes, memory, seed=0):
    """The same model's evidence with all classes, as earlier releases stored it, and packed."""
    rng, labels = np.random.default_rng(seed), np.arange(100) % 5 * (classes // 5)
    whole, small = {}, {}
    for kind, boost in (("member", memory), ("unseen", 3)):
        logits = rng.normal(size=(len(labels), classes))
        logits[np.arange(len(labels)), labels] += boost
        outputs = log_softmax(logits, axis=1).astype(np.float32)
        groups = {f"{kind}_groups": 2 * labels}
        whole |= {f"{kind}_outputs": outputs, f"{kind}_labels": labels} | groups
        small |= packed(kind, outputs, labels) | groups
    return Evidence(Scores({}, whole)), Evidence(Scores({}, small))


@pytest.mark.parametrize("classes", [10, MOST_COLUMNS, MOST_COLUMNS + 1, 3000])
def test_attacks_and_accuracies_are_those_of_the_whole_outputs(classes):
    whole, small = model_with(classes, memory=4)
    expected = figures(whole, whole, None)
    assert 0.6 < expected["mia_auc"] < 1
    assert "classifier_auc" in expected
    assert figures(small, small, None) == expected
    assert small.outputs.shape[1] == min(classes, MOST_COLUMNS)
    np.testing.assert_allclose(np.exp(small.outputs).sum(axis=1), 1, rtol=1e-5)


def test_a_memorised_label_still_shows_beside_retrain_even_if_that_was_stored_whole():
    (whole, small), (retrain_whole, retrain) = model_with(3000, 12), model_with(3000, 0, seed=1)
    exact = whole.divergence(retrain_whole)
    assert 0.95 * exact < small.divergence(retrain) <= exact
    assert small.divergence(retrain_whole) == small.divergence(retrain)


@pytest.mark.slow
def test_a_run_with_thousands_of_classes_stores_small_scores(tmp_path):
    rng, classes = np.random.default_rng(0), 2000
    inputs = rng.normal(size=(2 * classes, 4)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=inputs, y=np.arange(2 * classes) % classes)
    values = LEAN | {"data.path": str(tmp_path / "data.npz"), "clients": 2, "audit.samples": 500}
    run("compare", tmp_path / "run", values | {"methods": "continue"})
    phase = PhaseFolder(tmp_path / "run/seed-0/original")
    assert phase.scores().arrays["member_outputs"].shape == (500, MOST_COLUMNS)
    assert phase.scores_file.stat().st_size < 1.5e6
