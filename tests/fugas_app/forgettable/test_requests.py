"""Tests `Forgettable.forget` with `fugas-undo`, its refusals, and the commands on its folder."""

import importlib
import re
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from safetensors.numpy import load_file

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.audit.findings import for_operator
from fugas_app.errors import RejectedError, RunError
from fugas_app.forgettable.arrays import SummedArrays
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from results.local_grid import LocalGrid
from results.plain_app import PlainApp
from strategies.fugas_undo import FugasUndo
from tests.own_apps import (
    ALL_FOUR,
    WatchedGrid,
    bits,
    client_app,
    initial,
    killed_in_round,
    last_findings,
    last_receipt,
    record,
    values,
)
from tests.support import ROOT, command, models_in

MOMENTUM = partial(flower.FedAvgM, server_momentum=0.5, **ALL_FOUR)


def train(make, out, rounds=20, app=None, sums=True, clean=True):
    config, strategy = ConfigRecord({"lr": 0.2}), Forgettable(make(), out, sums)
    return strategy.start(WatchedGrid(app), initial(), rounds, train_config=config, clean=clean)


def undo(strategy, out, grid, sites, **how):
    return Forgettable(strategy, out).forget(grid, sites, method="fugas-undo", **how)


def ledger_of(out):
    return [(request.method.name, request.verdict) for request in load_manifest(out).ledger]


@pytest.mark.parametrize("make", [partial(flower.FedAvg, **ALL_FOUR), MOMENTUM])
def test_sites_leave_one_by_one_and_never_train_again(make, tmp_path):
    before, first = values(train(make, tmp_path).arrays), values(initial())["hidden"]
    assert np.abs(before["hidden"] - first)[:, 1].max() > 0.05
    left = []
    for site in (1, 0):
        left.append(site)
        grid = WatchedGrid()
        arrays = undo(make(), tmp_path, grid, site, reference=f"case {site}")
        receipt = last_receipt(tmp_path)
        assert (receipt["method"]["name"], receipt["reference"]) == ("fugas-undo", f"case {site}")
        assert receipt["forgotten"]["training-samples"] == 30 + 10 * site
        assert receipt["audit"][-1]["verdict"] == "inconclusive"
        assert {"not-measured", "running-statistics"} <= last_findings(tmp_path).keys()
        # Its first round takes the sums back, and asks no site.
        assert len(grid.trained) == (receipt["audit"][-1]["rounds"] - 1) * (4 - len(left))
        arrays = Forgettable(make(), tmp_path, sums=True).start(grid, arrays, 3).arrays
        assert not set(left) & set(grid.trained)
        assert np.allclose(values(arrays)["hidden"][:, left], first[:, left], rtol=0, atol=1e-6)
        assert values(arrays).keys() == before.keys()
    status = status_of(tmp_path)
    assert (status["problems"], status["app"]["must-retrain"]) == ([], False)
    grid = WatchedGrid()
    assert bits(undo(make(), tmp_path, grid, [1, "0"])) == bits(arrays)
    assert not grid.trained
    Forgettable(make(), tmp_path).forget(grid, 0)
    assert ledger_of(tmp_path)[-1] == ("fast-retrain", "retrained")
    assert load_manifest(tmp_path).proven(certainly=True).clients == ("0", "1")


def test_the_undoing_is_the_strategys(tmp_path):
    train(flower.FedAvg, tmp_path, 5)
    with mock.patch.object(FugasUndo, "step", autospec=True, side_effect=FugasUndo.step) as step:
        undo(flower.FedAvg(), tmp_path, WatchedGrid(), 0)
    assert [call.args[1].retained.clients for call in step.call_args_list] == [("1", "2", "3")] * 4


def test_what_the_weights_decay_by_in_the_repair_is_in_no_sites_sum(tmp_path):
    train(flower.FedAvg, tmp_path, 5, app := client_app(decay=0.1))
    undo(flower.FedAvg(), tmp_path, WatchedGrid(app), 0, max_accuracy_drop=1)
    hidden = PhaseFolder(tmp_path / "request-1/unlearned").sums()["1"].vector[:288].reshape(12, 24)
    # No site has the input 7, so the decay alone moves its weights.
    assert np.abs(hidden[:, 7]).max() < 1e-4 < 0.01 < np.abs(hidden[:, 1]).max()


@pytest.mark.parametrize(
    ("make", "sums"), [(flower.FedAvg, False), (flower.FedMedian, True), (flower.Krum, True)]
)
def test_without_usable_sums_it_gives_way(make, sums, tmp_path):
    train(make, tmp_path, 3, sums=sums)
    assert (tmp_path / "training-1/sums").exists() == sums
    undo(make(), tmp_path, WatchedGrid(), 0)
    assert ledger_of(tmp_path) == [("fast-retrain", "retrained")]
    assert load_manifest(tmp_path).ledger[0].method_reason in last_receipt(tmp_path)["account"]


def test_an_undoing_does_not_use_clean_arrays_and_claims_nothing_for_them(tmp_path, caplog):
    train(flower.FedAvg, tmp_path, 5, clean=False)
    undo(flower.FedAvg(), tmp_path, WatchedGrid(), 0, clean_arrays=initial(1))
    assert last_findings(tmp_path).keys() & {"starting-point", "pretrained"} == {"starting-point"}
    assert "clean_arrays" in caplog.records[-1].getMessage()
    assert not load_manifest(tmp_path).settings.public_weights


def test_a_repair_that_does_harm_is_rejected(tmp_path):
    def spoil(site, message):
        if "lr" in (config := message.content.config_records.get("config", {})):
            config["lr"] = 3.0

    train(flower.FedAvg, tmp_path)
    with pytest.raises(RejectedError):
        undo(flower.FedAvg(), tmp_path, WatchedGrid(meddle=spoil), 0)
    assert status_of(tmp_path)["current"] == "training-1"
    assert "utility-fell" in last_findings(tmp_path)
    undo(flower.FedAvg(), tmp_path, WatchedGrid(), 0, until_forgotten=True)
    assert ledger_of(tmp_path) == [("fugas-undo", "damaged"), ("fast-retrain", "retrained")]
    assert status_of(tmp_path)["problems"] == []


def test_until_forgotten_retrains_after_an_undoing_that_shows_nothing(tmp_path):
    train(MOMENTUM, tmp_path, 5)
    undo(MOMENTUM(), tmp_path, WatchedGrid(), 0, max_accuracy_drop=1, until_forgotten=True)
    assert ledger_of(tmp_path) == [("fugas-undo", "inconclusive"), ("fast-retrain", "retrained")]
    assert list(models_in(tmp_path)) == ["request-2/unlearned/model.safetensors"]


def test_a_collapse_to_under_one_percent_is_not_read_as_a_fraction(tmp_path):
    def in_percent(site, message):
        if message.metadata.message_type == "evaluate" and "arrays" in message.content:
            metrics = MetricRecord({"accuracy": 0.9 if grid.trained else 80.0})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

    train(flower.FedAvg, tmp_path, 5)
    grid = WatchedGrid(meddle=in_percent)
    with pytest.raises(RejectedError):
        undo(flower.FedAvg(), tmp_path, grid, 0)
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
def test_data_that_may_have_been_dealt_anew_casts_doubt(later, tmp_path, caplog):
    app = client_app()
    Forgettable(flower.FedAvg(), tmp_path).start(LocalGrid.of(app, 4), initial(), 1, clean=True)
    Forgettable(flower.FedAvg(), tmp_path).forget(LocalGrid.of(app, later), 3)
    found = last_findings(tmp_path).get("repartitioned")
    assert found == ({"code": "repartitioned", "first": 4, "second": 3} if later == 3 else None)
    assert last_receipt(tmp_path)["verdict"] == ("inconclusive" if found else "retrained")
    warnings = [entry.getMessage() for entry in caplog.records if entry.levelname == "WARNING"]
    assert warnings == ([for_operator(found)] if found else [])


def test_a_request_that_fails_stays_on_record_and_keeps_its_site_out(tmp_path):
    def fail(site, message):
        if "lr" in message.content.config_records.get("config", {}):
            return Message(Error(0, "the disk is full"), reply_to=message)

    with pytest.raises(KeyboardInterrupt):
        Forgettable(MOMENTUM(), tmp_path, sums=True).start(
            WatchedGrid(meddle=killed_in_round(4)), initial(), 9
        )
    with pytest.raises(RunError, match=r"unfinished.*num_rounds=3.*on record"):
        Forgettable(MOMENTUM(), tmp_path).forget(WatchedGrid(), 1)
    grid, config = WatchedGrid(), ConfigRecord({"lr": 0.1})
    Forgettable(MOMENTUM(), tmp_path, sums=True).start(grid, initial(), 9, train_config=config)
    assert set(grid.trained) == {0, 2, 3}
    with pytest.raises(RunError, match=r'client "0": the disk is full.*on record'):
        undo(MOMENTUM(), tmp_path, WatchedGrid(meddle=fail), 1)
    undo(MOMENTUM(), tmp_path, WatchedGrid(sites=[0, 2]), 1, wait=0)
    assert ledger_of(tmp_path) == [("fugas-undo", "inconclusive")]
    assert last_findings(tmp_path)["missed-rounds"]["clients"] == ["3"]


@pytest.mark.parametrize(
    ("sites", "how", "cause"),
    [
        ("9", {}, 'client "9" does not take part'),
        (range(4), {}, "forget every client"),
        ([], {}, "name the site"),
        (0, {"method": "fugas"}, 'not "fugas"'),
        (0, {"max_accuracy_drop": 5}, "a share from 0 to 1"),
        (0, {"clean": "false"}, "True or False"),
        (0, {"clean_arrays": [0.0]}, "must be an ArrayRecord"),
        (0, {"keep_olds": True}, '"keep_olds"'),
        (0, {"without": 9}, 'client "9" does not take part'),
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
    arrays = undo(MOMENTUM(), out, WatchedGrid(app), 2, max_accuracy_drop=0.2)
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
    undo(MOMENTUM(), out, WatchedGrid(app), 1, max_accuracy_drop=0.2)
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
    grid = LocalGrid.of(app.client(), 4)
    original = Forgettable(make(), tmp_path, sums=True).start(grid, app.initial(), 25)
    unlearned = undo(make(), tmp_path, grid, 0)
    assert last_receipt(tmp_path)["audit"][-1]["rounds"] == 1 + 7
    assert app.z(original.arrays, 0) > 6
    retrained = Forgettable(make(), tmp_path).forget(grid, 0, method="retrain", clean=True)
    assert abs(app.z(unlearned, 0) - app.z(retrained, 0)) < 3 < app.z(unlearned, 1)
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
    assert receipt["method"]["name"] == "fast-retrain"
    assert [row["verdict"] for row in receipt["audit"]] == ["not-forgotten", "retrained"]
    assert abs(receipt["audit"][-1]["tracer_z"]) < 3
    assert receipt["audit"][-1]["accuracy"] > 0.85


def test_the_regression_example_loses_what_only_its_leaver_taught(tmp_path, monkeypatch, capsys):
    modules, config = ["numpy_regression"] * 2, {"num-server-rounds": 30}
    run_example(modules[0], modules, ("server", "client"), 3, tmp_path, monkeypatch, **config)
    before, after = map(float, re.findall(r"effect is (-?\d\.\d+)", capsys.readouterr().out))
    assert before > 0.8
    assert abs(after) < 0.25
    assert ledger_of(tmp_path) == [("fast-retrain", "retrained")]
