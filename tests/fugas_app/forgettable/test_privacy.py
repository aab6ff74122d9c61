"""Tests that `Forgettable` does not weaken the privacy that an app had."""

import numpy as np
import pytest
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp import strategy as flower

from clients import site_mod
from clients.common.errors import InputError
from fugas_app import Forgettable
from tests.own_apps import WatchedGrid, client_app, initial, last_receipt, record, values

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
def test_central_dp_is_refused_inside_and_outside(wrap, tmp_path):
    grid = WatchedGrid()
    with pytest.raises(InputError, match="central differential privacy"):
        Forgettable(wrap(flower.FedAvg()), tmp_path)
    with pytest.raises(InputError, match="central differential privacy"):
        wrap(Forgettable(flower.FedAvg(), tmp_path)).start(grid, initial())
    assert not grid.trained


@pytest.mark.parametrize("place", ["handler", "before", "after"])
def test_local_dp_adds_its_noise_in_training_and_in_every_request(place, tmp_path):
    mods = {"before": [local_dp(), site_mod], "after": [site_mod, local_dp()]}.get(
        place, [site_mod]
    )
    app = client_app(mods=mods, train_mods=[local_dp()] * (place == "handler"), evaluates=False)
    arrays = record(
        values(initial()) | {"norm.num_batches_tracked": np.zeros(1), "idle": np.zeros(99)}
    )
    grid, strategy = WatchedGrid(app), flower.FedAvg(fraction_evaluate=0)
    Forgettable(strategy, tmp_path, sums=True).start(grid, arrays, 20, clean=True)
    for site, method in enumerate(("fugas-undo", "fast-retrain")):
        Forgettable(strategy, tmp_path).forget(grid, site, method=method)
        assert last_receipt(tmp_path)["method"]["name"] == method
    idle = [values(r.content["arrays"])["idle"] for r in grid.replies if "arrays" in r.content]
    assert len({noise.tobytes() for noise in idle}) == len(idle) == 20 * 4 + 5 * 3 + (3 + 6) * 2
