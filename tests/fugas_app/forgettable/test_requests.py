"""Tests `Forgettable.forget`: the model, the receipt, and the commands on its folder."""

import importlib
import re
import sys
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from safetensors.numpy import load_file

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.errors import RunError
from fugas_app.forgettable.arrays import SummedArrays
from fugas_app.operations.status import status_of
from fugas_app.store.phase import PhaseFolder
from results.local_grid import LocalGrid
from results.plain_app import PlainApp
from tests.own_apps import (
    WatchedGrid,
    bits,
    client_app,
    initial,
    killed_in_round,
    last_receipt,
    record,
    values,
)
from tests.support import ROOT, command

ALL_FOUR = {"min_available_nodes": 4, "min_train_nodes": 4, "min_evaluate_nodes": 4}
MOMENTUM = partial(flower.FedAvgM, server_momentum=0.5, **ALL_FOUR)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    def fail(_):
        raise AssertionError("the strategy waits for a node that will not come")

    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", fail)


def train(make, out, rounds=20, app=None):
    config = ConfigRecord({"lr": 0.2})
    return Forgettable(make(), out).start(WatchedGrid(app), initial(), rounds, train_config=config)


def bare(make, sites, rounds=20):
    config = ConfigRecord({"lr": 0.2})
    return make().start(WatchedGrid(sites=sites), initial(), rounds, train_config=config).arrays


@pytest.mark.parametrize("make", [partial(flower.FedAvg, **ALL_FOUR), MOMENTUM])
def test_sites_leave_one_by_one_and_never_train_again(make, tmp_path):
    before, first = values(train(make, tmp_path).arrays), values(initial())["hidden"]
    assert np.abs(before["hidden"] - first)[:, 1].max() > 0.05
    left = []
    for site in (1, 0):
        left.append(site)
        grid = WatchedGrid()
        arrays = Forgettable(make(), tmp_path).forget(grid, site, reference=f"case {site}")
        receipt = last_receipt(tmp_path)
        assert (receipt["method"]["name"], receipt["reference"]) == ("fugas-undo", f"case {site}")
        assert receipt["forgotten"]["training-samples"] == 30 + 10 * site
        assert receipt["audit"][-1]["verdict"] == "inconclusive"
        assert "forgetting itself was not measured" in receipt["audit"][-1]["reason"]
        assert len(grid.trained) == receipt["audit"][-1]["rounds"] * (4 - len(left))
        arrays = Forgettable(make(), tmp_path).start(grid, arrays, 3).arrays
        assert not set(left) & set(grid.trained)
        assert np.allclose(values(arrays)["hidden"][:, left], first[:, left], rtol=0, atol=1e-6)
        assert values(arrays).keys() == before.keys()
    status = status_of(tmp_path)
    assert (status["problems"], status["app"]["must-retrain"]) == ([], False)
    grid = WatchedGrid()
    assert bits(Forgettable(make(), tmp_path).forget(grid, [1, "0"])) == bits(arrays)
    assert not grid.trained


@pytest.mark.parametrize(
    ("make", "method"),
    [(flower.FedMedian, None), (partial(flower.FedAdam, eta=0.02), "retrain")],
)
def test_retraining_gives_the_bits_of_a_federation_without_the_site(make, method, tmp_path):
    strategy = make()  # The object that has trained still holds every site's updates.
    for rounds in (5, 8):
        config = ConfigRecord({"lr": 0.2})
        Forgettable(strategy, tmp_path).start(WatchedGrid(), initial(), rounds, train_config=config)
    with pytest.raises(KeyboardInterrupt):
        Forgettable(strategy, tmp_path).forget(
            WatchedGrid(meddle=killed_in_round(4)), 0, method=method
        )
    assert "Call in your app" in status_of(tmp_path)["next"][0]
    grid = WatchedGrid()
    arrays = Forgettable(strategy, tmp_path).forget(grid, 0)
    assert bits(arrays) == bits(bare(make, [1, 2, 3], 8))
    assert len(grid.trained) == 5 * 3
    receipt = last_receipt(tmp_path)
    assert (receipt["request"], receipt["method"]["name"]) == (1, "retrain")
    assert ("did not add up" in receipt["account"][0]) == (method is None)


def test_a_model_that_changes_its_shape_is_retrained(tmp_path, caplog):
    class Growing(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            trees = [reply.content["arrays"]["trees"].numpy() for reply in replies]
            return record({"trees": np.unique(np.concatenate(trees))}), None

    def grow(site, message):
        if message.metadata.message_type == "train" and "arrays" in message.content:
            trees = np.append(message.content["arrays"]["trees"].numpy(), site).astype("u1")
            return Message(RecordDict({"arrays": record({"trees": trees})}), reply_to=message)

    strategy, grid = Forgettable(Growing(fraction_evaluate=0), tmp_path), WatchedGrid(meddle=grow)
    strategy.start(grid, record({"trees": np.zeros(0, "u1")}), 9)
    assert "will retrain" in caplog.text
    assert values(strategy.forget(grid, 2))["trees"].tolist() == [0, 1, 3]
    assert "harm to the remaining sites was not checked" in " ".join(
        last_receipt(tmp_path)["limits"]
    )


def test_a_repair_that_does_harm_gives_way_to_retraining(tmp_path):
    train(flower.FedAvg, tmp_path)

    def spoil(site, message):
        """Only in the rounds of repair, which come before any round 1."""
        config = message.content.config_records.get("config", {})
        spoil.done |= config.get("server-round") == 1
        if "lr" in config and not spoil.done:
            config["lr"] = 3.0

    spoil.done = False
    with pytest.raises(RunError, match=r"not adopted.* rose from"):
        Forgettable(flower.FedAvg(), tmp_path).forget(
            WatchedGrid(meddle=spoil), 0, method="fugas-undo"
        )
    assert status_of(tmp_path)["current"] == "training-1"
    arrays = Forgettable(flower.FedAvg(), tmp_path).forget(WatchedGrid(meddle=spoil), 0)
    assert bits(arrays) == bits(bare(flower.FedAvg, [1, 2, 3]))
    assert (
        "was tried first, for 8 rounds, and ended damaged" in last_receipt(tmp_path)["account"][0]
    )
    assert status_of(tmp_path)["problems"] == []


def test_a_collapse_to_under_one_percent_is_not_read_as_a_fraction(tmp_path):
    def in_percent(site, message):
        if message.metadata.message_type == "evaluate" and "arrays" in message.content:
            metrics = MetricRecord({"accuracy": 0.9 if grid.trained else 80.0})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

    train(flower.FedAvg, tmp_path, 5)
    grid = WatchedGrid(meddle=in_percent)
    with pytest.raises(RunError, match=r"Accuracy is 0\.01 where 0\.80"):
        Forgettable(flower.FedAvg(), tmp_path).forget(grid, 0, method="fugas-undo")
    assert [row["accuracy"] for row in last_receipt(tmp_path)["audit"]] == pytest.approx(
        [0.8, 0.009]
    )


@pytest.mark.parametrize("held", [torch.zeros(3), torch.nn.Linear(1, 1)])
def test_a_strategy_object_that_may_still_hold_the_leavers_updates_is_refused(held, tmp_path):
    def make():
        strategy = flower.FedAvg()
        strategy.momentum = held
        return strategy

    used, cause = make(), r'trained with site "0", and its "momentum" cannot be cleared'
    train(lambda: used, tmp_path, 2)
    with pytest.raises(InputError, match=f"{cause}.*on record"):
        Forgettable(used, tmp_path).forget(WatchedGrid(), 0)
    arrays = Forgettable(new := make(), tmp_path).forget(WatchedGrid(), 0)
    with pytest.raises(InputError, match=cause):
        Forgettable(used, tmp_path).start(WatchedGrid(), arrays, 1)
    Forgettable(new, tmp_path).start(WatchedGrid(), arrays, 1)
    assert status_of(tmp_path)["current"] == "training-2"


@pytest.mark.parametrize("later", [3, 4])
def test_a_receipt_says_if_the_data_may_have_been_dealt_anew(later, tmp_path, caplog):
    app = client_app()
    Forgettable(flower.FedAvg(), tmp_path).start(LocalGrid.of(app, 4), initial(), 1)
    Forgettable(flower.FedAvg(), tmp_path).forget(LocalGrid.of(app, later), 3)
    warnings = [entry.getMessage() for entry in caplog.records if entry.levelname == "WARNING"]
    for sentences in (last_receipt(tmp_path)["limits"], warnings):
        assert ("num-partitions=4, and then with" in " ".join(sentences)) == (later == 3)


def test_a_request_that_fails_stays_on_record_and_keeps_its_site_out(tmp_path):
    def fail(site, message):
        if "lr" in message.content.config_records.get("config", {}):
            return Message(Error(0, "the disk is full"), reply_to=message)

    with pytest.raises(KeyboardInterrupt):
        Forgettable(MOMENTUM(), tmp_path).start(
            WatchedGrid(meddle=killed_in_round(4)), initial(), 9
        )
    with pytest.raises(RunError, match=r"unfinished.*num_rounds=3.*on record"):
        Forgettable(MOMENTUM(), tmp_path).forget(WatchedGrid(), 1)
    grid, config = WatchedGrid(), ConfigRecord({"lr": 0.1})
    Forgettable(MOMENTUM(), tmp_path).start(grid, initial(), 9, train_config=config)
    assert set(grid.trained) == {0, 2, 3}
    with pytest.raises(RunError, match=r'site "0": the disk is full.*on record'):
        Forgettable(MOMENTUM(), tmp_path).forget(WatchedGrid(meddle=fail), 1)
    Forgettable(
        MOMENTUM(min_train_nodes=2, min_available_nodes=2, min_evaluate_nodes=2), tmp_path
    ).forget(WatchedGrid(sites=[0, 2]), 1, wait=0)
    limits = " ".join(last_receipt(tmp_path)["limits"])
    assert 'Site "1" is not connected' in limits
    assert 'Site "3" missed rounds' in limits


@pytest.mark.parametrize(
    ("sites", "how", "cause"),
    [
        ("9", {}, 'client "9" does not take part'),
        (range(4), {}, "forget every client"),
        ([], {}, "name the site"),
        (0, {"method": "fugas"}, 'not "fugas"'),
        (0, {"max_accuracy_drop": 5}, "a share from 0 to 1"),
    ],
)
def test_a_mistaken_request_is_refused_and_not_recorded(sites, how, cause, tmp_path):
    train(flower.FedAvg, tmp_path, 1)
    with pytest.raises(InputError, match=cause):
        Forgettable(flower.FedAvg(), tmp_path).forget(WatchedGrid(), sites, **how)
    assert status_of(tmp_path)["requests"] == []


@pytest.mark.usefixtures("blank_figures")
def test_the_commands_work_on_its_folder(tmp_path, capsys):
    out = tmp_path / "run"
    train(MOMENTUM, out, app=(app := client_app(decay=0.05)))
    arrays = Forgettable(MOMENTUM(), out).forget(WatchedGrid(app), 2)
    assert "by your own app, with FedAvgM" in command(capsys, "status", out)[1]
    for words in (("report", out), ("purge", out, "--yes"), ("verify", out)):
        assert command(capsys, *words)[0] == 0
    assert "Request 1: client &#34;2&#34;" in (out / "report.html").read_text()
    assert not PhaseFolder(out / "training-1").model.exists()
    assert [f.parent.parent.name for f in out.rglob("sums/*.safetensors")] == ["unlearned"] * 4
    assert command(capsys, "export", out, tmp_path / "model.safetensors")[0] == 0
    exported = load_file(tmp_path / "model.safetensors")
    assert bits(record({name: exported[name] for name in arrays})) == bits(arrays)
    for words in (("forget", out, "--client", "1"), ("train", "--out", out)):
        status, _, error = command(capsys, *words)
        assert (status, "belongs to your own Flower app" in error) == (2, True)
    assert "audit hook" in command(capsys, "check", tmp_path / "model.safetensors")[2]
    Forgettable(MOMENTUM(), out).forget(WatchedGrid(app), 1)
    assert last_receipt(out)["method"]["name"] == "fugas-undo"


def test_a_variance_with_no_telling_name_stays_positive():
    summed = SummedArrays.of({"0": np.ones(2), "1": np.zeros(2), "bn.running_var": np.ones(2)})
    now = {"0": np.array([0.5, 0.5]), "1": np.ones(2), "bn.running_var": np.ones(2)}
    new = summed.with_vector(now, np.array([-1, 2, -1, 2]))
    assert {name: list(array) for name, array in new.items()} == {
        "0": [0.5, 2],
        "1": [-1, 2],
        "bn.running_var": [1, 1],
    }


@pytest.mark.slow
def test_a_trace_that_the_apps_own_loop_planted_goes_under_momentum_and_decay(tmp_path):
    app = PlainApp(100, partial(torch.optim.SGD, lr=0.2, weight_decay=0.04))
    make = partial(flower.FedAvgM, server_momentum=0.7, fraction_evaluate=0)
    original = Forgettable(make(), tmp_path).start(LocalGrid.of(app.client(), 4), app.initial(), 25)
    unlearned = Forgettable(make(), tmp_path).forget(LocalGrid.of(app.client(), 4), 0)
    assert last_receipt(tmp_path)["audit"][-1]["rounds"] == 5
    assert app.z(original.arrays, 0) > 6
    assert abs(app.z(unlearned, 0)) < 3 < app.z(unlearned, 1)
    assert app.accuracy(unlearned) > app.accuracy(original.arrays) - 0.03


def run_example(name, module, apps, sites, out, monkeypatch, **config):
    monkeypatch.syspath_prepend(ROOT / "examples" / name)
    monkeypatch.delitem(sys.modules, "flwr.simulation.app", raising=False)
    server, client = (
        getattr(importlib.import_module(m), a) for m, a in zip(module, apps, strict=True)
    )
    for site in ("", 0):
        run_config = {"out": str(out), "forget": site, **config}
        server(LocalGrid.of(client, sites), Context(1, 0, {}, RecordDict(), run_config))


@pytest.mark.slow
def test_the_pytorch_example_gets_a_verdict(tmp_path, monkeypatch):
    torch.manual_seed(0)
    modules, config = ("pytorch_app.server_app", "pytorch_app.client_app"), {"learning-rate": 0.1}
    config["num-server-rounds"] = 20
    run_example("pytorch_app", modules, ("app", "app"), 4, tmp_path, monkeypatch, **config)
    receipt = last_receipt(tmp_path)
    assert receipt["method"]["name"] == "fugas-undo"
    assert [row["verdict"] for row in receipt["audit"]] == ["not-forgotten", "forgotten"]
    assert abs(receipt["audit"][-1]["relapse_tracer_z"]) < 2.5
    assert receipt["audit"][-1]["accuracy"] > 0.85


def test_the_regression_example_loses_what_only_its_leaver_taught(tmp_path, monkeypatch, capsys):
    modules, config = ["numpy_regression"] * 2, {"num-server-rounds": 30}
    run_example(modules[0], modules, ("server", "client"), 3, tmp_path, monkeypatch, **config)
    before, after = map(float, re.findall(r"effect is (-?\d\.\d+)", capsys.readouterr().out))
    assert before > 0.8
    assert abs(after) < 0.25
    assert last_receipt(tmp_path)["method"]["name"] == "fugas-undo"
