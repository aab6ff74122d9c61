"""Tests that `Forgettable` does not weaken the privacy that an app had."""

import time

import numpy as np
import pytest
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower

from clients import site_mod
from clients.common.errors import InputError
from fugas_app import Forgettable
from tests.own_apps import (
    ALL_FOUR,
    COUNT,
    FlowersGrid,
    WatchedGrid,
    client_app,
    initial,
    last_findings,
    last_receipt,
    record,
    values,
)

CENTRAL_DP = [
    lambda inner: flower.DifferentialPrivacyServerSideFixedClipping(inner, 1, 1, 4),
    lambda inner: flower.DifferentialPrivacyClientSideFixedClipping(inner, 1, 1, 4),
    lambda inner: flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.1, 4),
]


def local_dp():
    return LocalDpMod(clipping_norm=5, sensitivity=0.001, epsilon=1, delta=0.1)


@pytest.mark.parametrize(
    "mods",
    [
        {"mods": [site_mod, secaggplus_mod]},
        {"mods": [secaggplus_mod, site_mod]},
        {"train_mods": [secaggplus_mod]},
    ],
)
def test_secure_aggregation_is_refused_before_an_update_leaves(mods, tmp_path):
    grid = WatchedGrid(client_app(**mods))
    with pytest.raises(InputError, match="secure aggregation"):
        Forgettable(flower.FedAvg(), tmp_path).start(grid, initial())
    assert all(reply.has_error() for reply in grid.replies)


@pytest.mark.parametrize("wrap", CENTRAL_DP)
def test_central_dp_is_refused_outside_the_wrapper_and_with_sums(wrap, tmp_path):
    grid = WatchedGrid()
    with pytest.raises(InputError, match="central differential privacy"):
        Forgettable(wrap(flower.FedAvg()), tmp_path, sums=True)
    with pytest.raises(InputError, match="differential privacy"):
        wrap(Forgettable(flower.FedAvg(), tmp_path)).start(grid, initial())
    assert not grid.trained


def with_idle(size, seed=0):
    """Flower's clipping takes floats alone. No site trains "idle", so it gathers the noise."""
    return record(values(initial(seed)) | {COUNT: np.zeros(1), "idle": np.zeros(size)})


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("side", ["ServerSide", "ClientSide"])
def test_central_dp_hides_each_site_as_well_with_one_site_fewer(side, recorded, tmp_path):
    kind = getattr(flower, f"DifferentialPrivacy{side}FixedClipping")
    app, rounds = client_app(train_mods=[fixedclipping_mod] * (side == "ClientSide")), 20
    strategy, first = kind(flower.FedAvg(**ALL_FOUR), 0.01, 1, 4), with_idle(20_000)
    if recorded:
        old, how = Forgettable(strategy, tmp_path).start(WatchedGrid(app), first, rounds).arrays, {}
    else:
        old = strategy.start(WatchedGrid(app), first, rounds).arrays
        how = {"model": old, "num_rounds": rounds}
    new = Forgettable(strategy, tmp_path).forget(
        grid := WatchedGrid(app), 3, clean_arrays=with_idle(20_000, 1), **how
    )
    assert (last_receipt(tmp_path)["verdict"], len(grid.trained)) == ("retrained", 3 * rounds)
    assert last_findings(tmp_path)["privacy-budget"]["count"] == rounds
    # The leaver had 60 of 180 samples. Without a record, only the number of sites is known.
    gain = 180 / 120 if recorded else 4 / 3
    assert values(new)["idle"].std() / values(old)["idle"].std() == pytest.approx(gain, rel=0.03)
    assert (strategy.num_sampled_clients, strategy.noise_multiplier) == (4, 0.01)


def test_a_clipping_norm_that_has_adapted_to_the_old_model_begins_anew(tmp_path):
    def note(site, message):
        norms.extend(r["clipping_norm"] for r in message.content.values() if "clipping_norm" in r)

    strategy = flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 0.01, 4)
    app, norms = client_app(train_mods=[adaptiveclipping_mod]), []
    old = strategy.start(WatchedGrid(app), with_idle(1), 3).arrays
    assert strategy.clipping_norm != 0.1
    Forgettable(strategy, tmp_path).forget(
        WatchedGrid(app, meddle=note), 3, model=old, clean_arrays=with_idle(1, 1), num_rounds=3
    )
    assert (norms[0], len(set(norms))) == (0.1, 3)


@pytest.mark.parametrize("mods", [[local_dp(), site_mod], [site_mod, local_dp()]])
def test_no_reading_waits_for_a_reply_that_local_dp_would_lose(mods, tmp_path):
    grid, started = FlowersGrid(client_app(mods=mods)), time.monotonic()
    how = {"model": with_idle(1), "clean_arrays": with_idle(1, 1), "num_rounds": 2}
    Forgettable(flower.FedAvg(fraction_evaluate=0), tmp_path).forget(grid, 0, timeout=20, **how)
    assert time.monotonic() - started < 20
    assert "utility-unknown" in last_findings(tmp_path)


@pytest.mark.parametrize("place", ["handler", "before", "after"])
def test_local_dp_adds_its_noise_in_training_and_in_every_request(place, tmp_path):
    mods = {"before": [local_dp(), site_mod], "after": [site_mod, local_dp()]}.get(
        place, [site_mod]
    )
    app = client_app(mods=mods, train_mods=[local_dp()] * (place == "handler"), evaluates=False)
    arrays = with_idle(99)
    grid, strategy = WatchedGrid(app), flower.FedAvg(fraction_evaluate=0)
    Forgettable(strategy, tmp_path, sums=True).start(grid, arrays, 20, clean=True)
    for site, method in enumerate(("fugas-undo", "fast-retrain")):
        Forgettable(strategy, tmp_path).forget(grid, site, method=method)
        assert last_receipt(tmp_path)["method"]["name"] == method
    idle = [values(r.content["arrays"])["idle"] for r in grid.replies if "arrays" in r.content]
    assert len({noise.tobytes() for noise in idle}) == len(idle) == 20 * 4 + 6 * 3 + 20 * 2
