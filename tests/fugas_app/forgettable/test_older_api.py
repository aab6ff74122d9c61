"""Tests `Forgettable` around `flwr.server.strategy`, on Flower's own loops and grid."""

from functools import partial

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import LocalDpMod, fixedclipping_mod, secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import bytes_to_ndarray, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server import strategy as flower
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

from clients import site_mod
from clients.common.errors import InputError
from clients.own_app.start_site import site_app
from fugas_app import Forgettable
from fugas_app.errors import RunError
from fugas_app.forgettable.arrays import unnamed_statistics
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from tests.own_apps import (
    FlowersGrid,
    error_at,
    initial,
    last_findings,
    last_receipt,
    predict,
    record,
    samples,
    trained,
    values,
)

ROUNDS = 20
NAMES = ("hidden", "bias", "head")
ALL_FOUR = {"min_available_clients": 4, "min_fit_clients": 4, "min_evaluate_clients": 4}


def first(seed=0):
    return [values(initial(seed))[name] for name in NAMES]


def named(arrays):
    return values(initial()) | dict(zip(NAMES, arrays, strict=True))


def error_of(arrays):
    return error_at(record(named(arrays)), [0, 2, 3])


def same(one, other):
    return [array.tobytes() for array in one] == [array.tobytes() for array in other]


class Site(NumPyClient):
    def __init__(self, site, fits, level=False):
        self.site, self.fits, self.level = site, fits, level

    def get_parameters(self, config):
        return first()

    def fit(self, parameters, config):
        w = trained(named(parameters), *samples(self.site), 0.02)
        self.fits.append((self.site, new := [w[name] for name in NAMES]))
        return new, len(samples(self.site)[1]), {"note": "text"}

    def evaluate(self, parameters, config):
        inputs, targets = samples(self.site, held_out=True)
        mse = np.mean((predict(named(parameters), inputs)[0] - targets) ** 2)
        return 1.0 if self.level else float(mse), len(targets), {}


def grid_of(*mods, level=False, **more):
    fits = []

    def client_fn(context):
        return Site(context.node_config["partition-id"], fits, level).to_client()

    grid = FlowersGrid(ClientApp(client_fn, list(mods or [site_mod])), **more)
    grid.fits = fits
    return grid


def sites_of(grid):
    return sorted(site for site, _ in grid.fits)


def context():
    return Context(1, 0, {}, RecordDict(), {})


def by_workflow(strategy, grid, rounds=ROUNDS, fit=None):
    legacy = LegacyContext(context(), ServerConfig(rounds), strategy)
    DefaultWorkflow(fit)(grid, legacy)
    return [bytes_to_ndarray(a.data) for a in legacy.state.array_records["parameters"].values()]


def by_server_fn(strategy, grid, rounds=ROUNDS):
    def evaluate(number, parameters):
        seen.append(parameters_to_ndarrays(parameters))

    seen, inner = [], strategy.strategy if hasattr(strategy, "out") else strategy
    inner.evaluate = evaluate
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda _: parts)(grid, context())
    return seen[-1]


def securely(strategy, grid, rounds=ROUNDS):
    return by_workflow(strategy, grid, rounds, SecAggPlusWorkflow(3, 2, max_weight=100))


class Saving(flower.FedAvgM):
    def aggregate_fit(self, server_round, results, failures):
        self.saved = super().aggregate_fit(server_round, results, failures)
        return self.saved


STRATEGIES = {
    "FedAvg": flower.FedAvg,
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.5),
    "FedAdam": partial(flower.FedAdam, eta=0.02, tau=1e-3),
    "FedMedian": flower.FedMedian,
    "own": partial(Saving, server_momentum=0.5),
}


def make(name="FedAvg", arrays=None, **more):
    start = ndarrays_to_parameters(arrays or first())
    return STRATEGIES[name](initial_parameters=start, **ALL_FOUR | more)


@pytest.mark.parametrize(
    ("name", "run"), [*((name, by_workflow) for name in STRATEGIES), ("FedAvg", by_server_fn)]
)
def test_it_trains_as_the_bare_strategy_then_forgets_and_trains_on(name, run, tmp_path):
    bare = run(make(name), grid_of())
    old = run(wrapped := Forgettable(make(name), tmp_path, clean=True), grid_of())
    assert isinstance(wrapped, flower.Strategy)
    assert all(map(partial(np.allclose, atol=1e-3), old, bare))  # Replies come in any order.
    assert same(wrapped.current_arrays().to_numpy_ndarrays(), old)
    assert status_of(tmp_path)["next"] == []
    new = run(Forgettable(make(name, old), tmp_path, forget=1), grid := grid_of(), 2 * ROUNDS)
    receipt = last_receipt(tmp_path)
    rounds = receipt["history"]["rounds"]
    assert (receipt["verdict"], sites_of(grid)) == ("retrained", sorted([0, 2, 3] * rounds))
    assert rounds <= ROUNDS / 2 or name == "own"
    assert error_of(new) < 1.15 * error_of(old)
    assert same(wrapped.current_arrays().to_numpy_ndarrays(), new)
    later = run(Forgettable(make(name, first(5)), tmp_path), grid := grid_of(), ROUNDS + 2)
    assert sites_of(grid) == [0, 0, 2, 2, 3, 3]
    for arrays in (new, later):  # Only the leaver's input 1 is ever other than zero.
        assert np.allclose(arrays[0][:, 1], first()[0][:, 1], atol=1e-4)
    assert status_of(tmp_path)["problems"] == []


@pytest.mark.parametrize("method", [None, "retrain"])
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "own"])
def test_two_old_models_inside_the_strategy_give_the_same_bits(name, method, tmp_path):
    ends = []
    for seed in (0, 1):
        old = by_workflow(used := make(name, first(seed)), grid_of(), 2)
        how = {"model": old, "clean_arrays": first(9), "method": method}
        wrapped = Forgettable(used, tmp_path / str(seed), forget=1, **how)
        ends.append(by_server_fn(wrapped, grid_of(level=True), ROUNDS if method is None else 3))
        assert last_receipt(tmp_path / str(seed))["verdict"] == "retrained"
    assert same(*ends)


class Remembering(Site):
    """Mixes in the model that it was sent last, as MOON and FedDyn keep an earlier model."""

    last = None

    def evaluate(self, parameters, config):
        self.last = parameters
        return super().evaluate(parameters, config)

    def fit(self, parameters, config):
        mixed = [(a + b) / 2 for a, b in zip(parameters, self.last or parameters, strict=True)]
        self.last = parameters
        return super().fit(mixed, config)


def started_sites(client_fn):
    """Each site has the app that `start_site` runs, with its clients in memory."""
    apps = {site: site_app(site, partial(client_fn, site)) for site in range(4)}
    return FlowersGrid(lambda message, ctx: apps[ctx.node_config["partition-id"]](message, ctx))


def test_a_client_that_lives_on_in_memory_is_built_anew_for_a_retraining(tmp_path):
    def build(site, context):
        built.append(site)
        return Remembering(site, [], level=True).to_client()

    ends = []
    for seed in (0, 1):
        built, grid = [], started_sites(build)
        old = by_workflow(make(arrays=first(seed)), grid, 2)
        how = {"model": old, "clean_arrays": first(9), "method": "retrain"}
        ends.append(
            by_workflow(Forgettable(make(), tmp_path / str(seed), forget=1, **how), grid, 3)
        )
        assert last_receipt(tmp_path / str(seed))["verdict"] == "retrained"
        assert sorted(built) == [0, 0, 1, 2, 2, 3, 3]
    assert same(*ends)


def test_a_client_that_is_not_built_anew_gets_no_verdict(tmp_path):
    clients = [Remembering(site, []) for site in range(4)]
    with pytest.raises(InputError, match="builds a new client"):
        site_app("0", clients[0].to_client())
    grid = started_sites(lambda site, context: clients[site].to_client())
    with pytest.raises(RunError, match="builds a new client"):
        by_workflow(Forgettable(make(), tmp_path, forget=1, model=first(3), clean=True), grid)
    assert not list(tmp_path.glob("receipts/*"))


def test_flowers_rounds_are_a_ceiling_and_the_next_run_goes_on(tmp_path):
    def run(out, rounds, seed=9):
        how = {"model": first(), "clean": True, "num_rounds": 5, "method": "retrain"}
        strategy = Forgettable(make(arrays=first(seed)), tmp_path / out, forget="1", **how)
        return by_workflow(strategy, grid := grid_of(), rounds), len(grid.fits)

    assert run("cut", 3)[1] == 9
    assert load_manifest(tmp_path / "cut").outstanding().clients == ("1",)
    assert not list(tmp_path.glob("cut/receipts/*"))
    (resumed, fits), (whole, _) = run("cut", 9, seed=8), run("whole", 5)
    assert (same(resumed, whole), fits) == (True, 6)
    assert last_receipt(tmp_path / "whole")["history"]["rounds"] == 5


def test_a_training_that_flowers_loop_broke_off_resumes_and_may_ask_a_client(tmp_path):
    def fail(number, arrays, config):
        if number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        by_workflow(Forgettable(flower.FedAvg(evaluate_fn=fail), tmp_path), grid_of(), 4)
    end = by_workflow(Forgettable(flower.FedAvg(), tmp_path), grid := grid_of(), 4)
    assert len(grid.fits) == 2 * 4
    assert all(map(partial(np.allclose, atol=1e-5), end, by_workflow(make(), grid_of(), 4)))


def test_under_secure_aggregation_no_single_update_is_seen(tmp_path):
    def halt_once(site, message):
        stage = message.content.config_records.get("secaggplus_configs", {}).get("stage")
        if (stage, message.metadata.group_id) == ("unmask", "2"):
            return Message(Error(0, "the link is down"), reply_to=message)

    old = by_workflow(make(), grid_of())
    grid, seen = grid_of(site_mod, secaggplus_mod, meddle=halt_once), []
    strategy = make(fit_metrics_aggregation_fn=lambda _: {})
    wrapped = Forgettable(strategy, tmp_path, forget=1, model=old, clean_arrays=first(9))
    new = securely(wrapped, grid)
    receipt = last_receipt(tmp_path)
    assert (receipt["verdict"], receipt["history"]["clients"]) == ("retrained", ["0", "2", "3"])
    assert len(grid.fits) == 3 * (receipt["history"]["rounds"] + 1) <= 3 * (ROUNDS / 2 + 1)
    assert error_of(new) < 1.15 * error_of(old)
    for reply in (reply for reply in grid.nodes.replies if reply.has_content()):
        assert not any(reply.content.array_records.values())
        seen += reply.content["secaggplus_configs"].get("masked_params", [])[1:2]
    updates = [arrays[0].ravel() for _, arrays in grid.fits]
    masked = [bytes_to_ndarray(vector).ravel() for vector in seen]
    assert len(masked) == len(updates)
    assert np.abs(np.corrcoef(masked, updates)[: len(masked), len(masked) :]).max() < 0.35


def test_the_rounding_of_secure_aggregation_is_not_lengthened_in_an_idle_array(
    tmp_path, monkeypatch
):
    def fit_the_rest(site, parameters, config, fit=Site.fit):
        new, *rest = fit(site, parameters[:-1], config)
        return [*new, parameters[-1]], *rest

    monkeypatch.setattr(Site, "fit", fit_the_rest)
    monkeypatch.delattr(Site, "evaluate")
    table = np.random.default_rng(0).normal(size=(30, 30)).astype("f4")
    old = securely(make(arrays=[*first(), table], fraction_evaluate=0), grid_of(secaggplus_mod))
    wrapped = Forgettable(make(), tmp_path, forget=1, model=old, clean_arrays=[*first(9), table])
    new = securely(wrapped, grid_of(site_mod, secaggplus_mod))
    assert np.abs(new[-1] - table).max() <= np.abs(old[-1] - table).max()
    assert error_of(new[:-1]) < error_of(old[:-1])


@pytest.mark.parametrize("kind", ["central", "local"])
def test_under_dp_it_replays_the_training_and_no_more(kind, tmp_path):
    strategy, mods = make(), [site_mod, LocalDpMod(9, 1e-3, 1, 0.1)]
    if kind == "central":
        strategy = flower.DifferentialPrivacyClientSideFixedClipping(strategy, 1e-3, 9, 4)
        mods = [secaggplus_mod, fixedclipping_mod, site_mod]
    how = {"model": first(3), "clean": True, "num_rounds": 4}
    run = securely if kind == "central" else by_workflow
    new = run(Forgettable(strategy, tmp_path, forget=1, **how), grid := grid_of(*mods), 9)
    assert (len(grid.fits), last_findings(tmp_path)["privacy-budget"]["count"]) == (3 * 4, 4)
    assert 1e-3 < np.std(new[0][:, 1] - first()[0][:, 1]) < 0.02


def test_central_dp_around_the_wrapper_is_refused(tmp_path):
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(
        Forgettable(make(), tmp_path), 1, 1, 4
    )
    with pytest.raises(InputError, match="outermost"):
        by_workflow(strategy, grid_of())


def test_a_site_that_fails_or_has_no_mod_is_named(tmp_path):
    def fail(site, message):
        if (site, message.metadata.message_type) == (2, "train"):
            return Message(Error(0, "out of memory"), reply_to=message)

    request = partial(Forgettable, out=tmp_path, forget=1, model=first(3), clean=True)
    with pytest.raises(InputError, match="site_mod"):
        by_workflow(request(make()), grid_of(secaggplus_mod))
    with pytest.raises(RunError, match=r'client "2": .*out of memory.*on record'):
        by_workflow(request(make()), grid_of(meddle=fail))


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"forget": 1, "samples": [0]}, '"samples"'),
        ({"model": first()}, "forget="),
        ({"forget": 1, "model": {"w": 1}}, "NumPy arrays"),
        ({"sums": True}, "Message API"),
    ],
)
def test_a_mistake_is_refused_by_the_constructor(how, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Forgettable(make(), tmp_path, **how)


def test_batchnorms_statistics_are_found_without_their_names():
    import torch

    layers = (torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    state = torch.nn.Sequential(*layers, torch.nn.LayerNorm(4)).state_dict()
    arrays = {str(place): tensor.numpy() for place, tensor in enumerate(state.values())}
    expected = {str(place) for place, name in enumerate(state) if "running" in name}
    assert unnamed_statistics(arrays) == expected == {"4", "5"}
    del arrays["6"]  # Keras has no count.
    assert unnamed_statistics(arrays) == expected
