"""Tests short histories in which a request could seem better honoured than it is."""

import pytest

from fugas_app.store.phase import PhaseFolder
from tests.fugas_app.pipeline.drivers import App, Trained
from tests.fugas_app.pipeline.history import begun


@pytest.fixture
def history(trained):
    with begun(Trained, "plain", trained) as history:
        yield history


def verdicts(history):
    return [receipt["verdict"] for receipt in history.witness.receipts.values()]


def codes(history, number):
    return {found["code"] for found in history.witness.receipts[number]["findings"]}


@pytest.mark.parametrize("kind", [Trained, App])
def test_the_long_world_is_retrained_by_the_fast_stages(trained, kind):
    with begun(kind, "long", trained) as history:
        history.forget_sites(["north"])
        assert verdicts(history) == ["retrained"]
        assert not PhaseFolder(history.out / "request-1/unlearned").summary().replayed


def test_a_bare_retraining_does_not_pass_over_a_trace_that_outlived_the_last(history):
    history.forget_sites(["north"], mood="leaks")
    history.retrain_without_all()
    history.ask_again(0)
    assert verdicts(history) == ["not-forgotten", "inconclusive", "retrained"]
    assert "outlived" in codes(history, 2)


def test_a_needless_word_for_deleted_rows_with_ids_casts_no_doubt(history):
    history.forget_samples("north", 0, 4, method="continue", mood="faint")
    history.delete("north", forgotten=True, confirm=True)
    history.retrain_without_all()
    assert (verdicts(history)[1], "vouched" in codes(history, 2)) == ("retrained", False)


def test_a_site_is_read_with_its_samples_that_are_still_seen(history):
    history.forget_samples("north", 0, 4, method="continue", mood="stays")
    history.forget_sites(["north"], method="continue")
    assert verdicts(history) == ["not-forgotten", "forgotten"]
    assert not history.witness.seen


def test_until_forgotten_retrains_what_is_unlearned_but_not_proven(history):
    history.forget_samples("north", 0, 4, method="continue", mood="faint")
    history.forget_sites(["north"], method="continue", until_forgotten=True)
    history.forget_sites(["west"], method="continue", mood="faint")
    history.ask_again(0, method="fugas", until_forgotten=True)
    expected = ["inconclusive", "forgotten", "retrained", "inconclusive", "retrained"]
    assert verdicts(history) == expected
