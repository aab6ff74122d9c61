"""Tests a request for a model that was trained without FUGAS, and state outside its arrays."""

import time
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from clients import site_mod
from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.errors import RunError
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from results.local_grid import LocalGrid
from tests.certificates import issued
from tests.own_apps import (
    ALL_FOUR,
    FlowersGrid,
    WatchedGrid,
    bits,
    client_app,
    error_at,
    initial,
    last_findings,
    last_receipt,
    predict,
    record,
    samples,
    scoring,
    trained,
    values,
)
from tests.support import command, models_in

ROUNDS = 20
LEVEL = scoring("accuracy", lambda _: 0.9)
"""With one score for all models, every request stops at the same stage."""


def config(rate=0.02):
    return ConfigRecord({"lr": rate})


@pytest.fixture(scope="module")
def old():
    return flower.FedAvg().start(WatchedGrid(), initial(), ROUNDS, 9, config()).arrays


def forget(out, grid, model, sites=1, strategy=None, **how):
    how = {"clean_arrays": initial(9), "num_rounds": ROUNDS, "wait": 0} | how
    how.setdefault("train_config", config())
    return Forgettable(strategy or flower.FedAvg(), out).forget(grid, sites, model=model, **how)


@pytest.mark.usefixtures("blank_figures")
def test_it_gets_a_receipt_and_a_certificate_and_goes_on_as_any_run(old, tmp_path, capsys):
    out, grid = tmp_path / "run", FlowersGrid(client_app())
    new = forget(out, grid, old, strategy=flower.FedAvg(**ALL_FOUR))
    receipt = last_receipt(out)
    assert (receipt["verdict"], receipt["history"]["clients"]) == ("retrained", ["0", "2", "3"])
    assert set(grid.nodes.trained) == {0, 2, 3}
    assert receipt["history"]["rounds"] <= ROUNDS / 2
    assert error_at(new, [0, 2, 3]) < 1.1 * error_at(old, [0, 2, 3])
    assert np.allclose(values(new)["hidden"][:, 1], values(initial(9))["hidden"][:, 1], atol=1e-5)
    assert list(models_in(out)) == ["request-1/unlearned/model.safetensors"]
    assert "trained-unseen" in issued(out, 1).codes
    for words in (("verify", out), ("report", out), ("export", out, tmp_path / "m.safetensors")):
        assert command(capsys, *words)[0] == 0
    grid = WatchedGrid()
    assert bits(forget(out, grid, old, clean_arrays=initial(8))) == bits(new)
    assert not grid.trained
    Forgettable(flower.FedAvg(), out).start(grid, new, 2)
    Forgettable(flower.FedAvg(), out).forget(grid, 2, method="retrain")
    assert grid.trained == [0, 2, 3] * 2 + [0, 3] * (ROUNDS + 2)
    assert status_of(out)["problems"] == []


def test_no_later_word_makes_the_old_model_the_start(old, tmp_path):
    def fail(site, message):
        if "config" in message.content and message.metadata.message_type == "train":
            return Message(Error(0, "out of memory"), reply_to=message)

    with pytest.raises(RunError, match="is on record"):
        forget(tmp_path / "a", WatchedGrid(meddle=fail), old)
    new = Forgettable(flower.FedAvg(), tmp_path / "a").forget(WatchedGrid(), 1, clean=True)
    assert bits(new) == bits(forget(tmp_path / "b", WatchedGrid(), old))


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"sites": "clinic-1"}, r'"clinic-1" is not connected.*retained='),
        ({"sites": range(4)}, "every site"),
        ({"retained": [0, 1]}, "both"),
        ({"retained": [0, 22]}, '"22" is not connected'),
        ({"clean_arrays": None, "clean": True}, "needs clean_arrays"),
        ({"clean_arrays": initial()}, "are the trained model"),
        ({"clean_arrays": record({"head": np.ones(3)})}, "differ in the array"),
        ({"num_rounds": None}, "num_rounds"),
        ({"num_rounds": "20"}, "num_rounds"),
        ({"samples": [0, 4, 8]}, '"samples"'),
    ],
)
def test_a_mistake_leaves_the_folder_free(how, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        forget(tmp_path, grid := WatchedGrid(), initial(), **how)
    assert not grid.trained
    assert {file.name for file in tmp_path.glob("[!.]*")} <= {"fugas.log"}


def test_a_folder_of_another_model_is_refused(old, tmp_path):
    forget(tmp_path, WatchedGrid(), old)
    with pytest.raises(InputError, match="holds another model"):
        forget(tmp_path, WatchedGrid(), initial(3), 2)
    assert load_manifest(tmp_path).requested().clients == ("1",)


@pytest.mark.parametrize("typed", ["Clinic-1", "clinic_1", "clinic 01"])
def test_a_leaver_that_is_away_is_no_misspelling_of_a_site_that_is_there(typed, old, tmp_path):
    grid = LocalGrid(client_app(), [{"client-id": f"clinic-{n}"} for n in (0, 1, 10)])
    for retained in (["clinic-0"], ["clinic-0", "clinic-1"]):
        with pytest.raises(InputError, match='"clinic-1"'):
            forget(tmp_path, grid, old, typed, retained=retained)
    assert {file.name for file in tmp_path.glob("[!.]*")} <= {"fugas.log"}


def test_a_leaver_that_is_away_needs_the_list_of_those_who_stay(old, tmp_path):
    grid = WatchedGrid(sites=[0, 2, 3, 7])
    forget(tmp_path, grid, old, strategy=flower.FedAvg(min_available_nodes=9), retained=[0, 2, 3])
    assert set(grid.trained) == {0, 2, 3}
    assert last_findings(tmp_path)["trained-unseen"]["clients"] == ["0", "2", "3"]
    assert last_receipt(tmp_path)["verdict"] == "retrained"


def test_the_apps_config_reaches_the_sites(old, tmp_path):
    new = forget(tmp_path, WatchedGrid(), old, method="retrain", train_config=config(0.05))
    bare = flower.FedAvg().start(WatchedGrid(sites=[0, 2, 3]), initial(9), ROUNDS, 9, config(0.05))
    assert bits(new) == bits(bare.arrays)


class KeepsItsOwn(flower.FedAvg):
    """It steps from its own copy of the model, with a momentum that Flower knows nothing of."""

    def __init__(self, first):
        super().__init__()
        self.model = values(first)
        self.velocity = {name: 0.0 * array for name, array in self.model.items()}

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        for name, array in values(mean).items():
            self.velocity[name] = self.velocity[name] / 2 + self.model[name] - array
        self.model = {n: np.asarray(a - self.velocity[n], "f4") for n, a in self.model.items()}
        return record(self.model), metrics


def personal_app(outer=()):
    """Each site keeps the head to itself, in its state."""
    app = ClientApp(mods=[*outer, site_mod])

    def model_of(message, context):
        assert set(context.state) <= {"own", "mod"}
        return values(message.content["arrays"]) | values(context.state.get("own", {}))

    def reply(message, context, w, held_out):
        inputs, targets = samples(context.node_config["partition-id"], held_out)
        mse = float(np.mean((predict(w, inputs)[0] - targets) ** 2))
        content = {"metrics": MetricRecord({"mse": mse, "num-examples": len(targets)})}
        shared = w | {"head": values(message.content["arrays"])["head"]}
        content |= {} if held_out else {"arrays": record(shared)}
        return Message(RecordDict(content), reply_to=message)

    @app.train()
    def train(message, context):
        w = trained(model_of(message, context), *samples(context.node_config["partition-id"]))
        context.state["own"] = record({"head": w["head"]})
        return reply(message, context, w, False)

    app.evaluate()(lambda m, context: reply(m, context, model_of(m, context), True))
    return app


def remembering_mod(message, context, call_next):
    """Stands outside `site_mod`, and mixes a little of its last reply into each new one."""
    reply = call_next(message, context)
    if "arrays" in reply.content:
        now, last = values(reply.content["arrays"]), values(context.state.get("mod", {}))
        context.state["mod"] = record(now)
        reply.content["arrays"] = record(
            now | {"bias": 0.9 * now["bias"] + last.get("bias", 0) / 10}
        )
    return reply


def states(grid):
    return [{n: bits(r) for n, r in c.state.array_records.items()} for c in grid.contexts.values()]


@pytest.mark.parametrize("method", [None, "retrain"])
@pytest.mark.parametrize(
    "make",
    [
        lambda _: flower.FedAvgM(server_momentum=0.5),
        lambda _: flower.FedAdam(eta=0.02),
        KeepsItsOwn,
    ],
)
def test_two_old_models_in_the_strategy_and_the_sites_state_give_the_same_bits(
    make, method, tmp_path
):
    ends = []
    for seed in (0, 1):
        strategy, grid = make(initial(seed)), WatchedGrid(personal_app([remembering_mod]))
        model = strategy.start(grid, initial(seed), 3).arrays
        grid.meddle = LEVEL
        ends.append(
            (
                bits(forget(tmp_path / str(seed), grid, model, 1, strategy, method=method)),
                states(grid),
            )
        )
        assert last_receipt(tmp_path / str(seed))["verdict"] == "retrained"
    assert ends[0] == ends[1]
    assert [set(state) for state in ends[0][1]] == [{"own", "mod"}, set(), *[{"own", "mod"}] * 2]


def test_a_strategy_that_steps_from_its_own_copy_is_retrained_as_fast(old, tmp_path):
    forget(tmp_path, WatchedGrid(), old, strategy=KeepsItsOwn(old))
    assert last_receipt(tmp_path)["history"]["rounds"] <= ROUNDS / 2


def test_state_at_both_ends_as_in_scaffold_is_left_to_the_apps_own_rule(tmp_path):
    model = KeepsItsOwn(initial()).start(WatchedGrid(personal_app()), initial(), 2).arrays
    new = forget(tmp_path, WatchedGrid(personal_app()), model, strategy=KeepsItsOwn(model))
    grid = WatchedGrid(personal_app(), [0, 2, 3])
    assert bits(new) == bits(KeepsItsOwn(initial(9)).start(grid, initial(9), ROUNDS).arrays)
    assert last_receipt(tmp_path)["history"]["rounds"] == 1 + ROUNDS


def test_the_old_state_is_back_after_a_failure_and_the_new_one_when_it_resumes(tmp_path):
    def fail(site, message):
        config = message.content.config_records.get("config", {})
        if (message.metadata.message_type, config.get("server-round"), site) == ("train", 3, 0):
            before.append(states(grid))
            raise RuntimeError("the link is down")

    ends = []
    for name in ("whole", "resumed"):
        grid, before = WatchedGrid(personal_app()), []
        model = flower.FedAvg().start(grid, initial(), 3).arrays
        if name == "resumed":
            kept, grid.meddle = states(grid), fail
            with pytest.raises(RuntimeError, match="link is down"):
                forget(tmp_path / name, grid, model, method="retrain")
            assert [s["own"] for s in states(grid)] == [s["own"] for s in kept]
            grid.meddle = None
        ends.append((bits(forget(tmp_path / name, grid, model, method="retrain")), states(grid)))
    assert ends[0] == ends[1]


def test_a_later_run_knows_the_old_score_though_the_personal_layers_are_gone(tmp_path):
    app, strategy = personal_app(), partial(flower.FedAvg, fraction_evaluate=0)
    model = (
        Forgettable(strategy(), tmp_path / "a")
        .start(first := WatchedGrid(app), initial(), 30)
        .arrays
    )
    heads = [values(context.state["own"]) for context in first.contexts.values()]
    errors = [error_at(record(values(model) | heads[site]), [site]) for site in (0, 2, 3)]
    Forgettable(strategy(), tmp_path / "a").forget(WatchedGrid(app), 1, clean=True)
    before, after = last_receipt(tmp_path / "a")["audit"]
    assert before["metric_mse"] == pytest.approx(np.average(errors, weights=[30, 50, 60]), rel=1e-5)
    assert error_at(model, [0, 2, 3]) > 1.5 * before["metric_mse"]
    Forgettable(strategy(), tmp_path / "a").forget(WatchedGrid(app), 2)
    assert "state-lost" not in last_findings(tmp_path / "a")
    forget(tmp_path / "b", WatchedGrid(app), model, num_rounds=30)
    assert "state-lost" in last_findings(tmp_path / "b")
    assert "metric_mse" in after.keys() - last_receipt(tmp_path / "b")["audit"][0].keys()


@pytest.mark.parametrize("held", ["module", "momentum", "new module"])
def test_what_torch_holds_of_the_old_model_is_refused(held, old, tmp_path):
    strategy, module = flower.FedAvg(), torch.nn.Linear(24, 12)
    if held == "module":
        module.weight.data = torch.tensor(values(old)["hidden"])
    strategy.held = {"hidden": torch.ones(12, 24)} if held == "momentum" else module
    if held == "new module":
        forget(tmp_path, WatchedGrid(), old, strategy=strategy)
    else:
        with pytest.raises(InputError, match='"held" cannot be cleared'):
            forget(tmp_path, WatchedGrid(), old, strategy=strategy)
    assert bool(load_manifest(tmp_path).forgotten()) == (held == "new module")


def test_a_node_that_goes_offline_in_a_round_is_named(old, tmp_path):
    def vanish(site, message):
        if site == 2 and message.metadata.message_type == "train":
            grid.go_offline(2)

    grid = FlowersGrid(client_app(), meddle=vanish)
    with pytest.raises(RunError, match=r'client "2": .*[Uu]navailable'):
        forget(tmp_path, grid, old)


def test_a_node_that_goes_offline_in_the_handshake_is_left_out(tmp_path):
    grid = FlowersGrid(client_app(), meddle=lambda site, _: site == 2 and grid.go_offline(2))
    Forgettable(flower.FedAvg(), tmp_path).start(grid, initial(), 1)
    assert sorted(load_manifest(tmp_path).clients) == ["0", "1", "3"]


def test_a_strategy_that_waits_for_the_leaver_is_stopped(old, tmp_path, monkeypatch):
    class WantsFour(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            sample_nodes(grid, 4, 4)

    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda _: time.sleep(0.1))
    with pytest.raises(RunError, match="WantsFour waits for more sites, and 3 are left"):
        forget(tmp_path, WatchedGrid(), old, strategy=WantsFour())
    assert forget(tmp_path, WatchedGrid(), old, strategy=type("WantsFour", (flower.FedAvg,), {})())
