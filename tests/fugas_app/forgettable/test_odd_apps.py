"""Tests apps whose arrays, replies, metrics or modules are out of the ordinary."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.serverapp import strategy as flower

from clients.common.errors import InputError
from fugas_app import Forgettable
from fugas_app.store.manifest_file import load_manifest
from tests.own_apps import (
    WatchedGrid,
    bits,
    client_app,
    error_at,
    initial,
    last_findings,
    last_receipt,
    record,
    scoring,
    values,
)
from tests.support import ROOT

METHODS = pytest.mark.parametrize("method", ["fast-retrain", "fugas-undo"])


def train_and_forget(out, grid, method=None, strategy=flower.FedAvg, **more):
    wrapped = Forgettable(strategy(), out, sums=method == "fugas-undo")
    old = wrapped.start(grid, record(values(initial()) | more), 20, clean=True).arrays
    new = wrapped.forget(grid, 2, method=method, max_accuracy_drop=1)
    assert last_receipt(out)["method"]["name"] == (method or "fast-retrain")
    return values(old), values(new)


@METHODS
def test_an_array_that_no_site_trains_stays_under_weight_decay(method, tmp_path):
    table = np.random.default_rng(1).normal(size=(10, 16)).astype("f4")
    mask = np.triu(np.full((4, 4), -np.inf, "f4"), 1)
    grid = WatchedGrid(client_app(decay=0.05))
    _, new = train_and_forget(tmp_path, grid, method, table=table, mask=mask)
    assert np.abs(new["table"] - table).max() < 2e-6
    assert np.array_equal(new["mask"], mask)


def test_complex_numbers_are_refused_by_the_arrays_name(tmp_path):
    with pytest.raises(InputError, match='"turns"'):
        train_and_forget(tmp_path, WatchedGrid(), turns=np.ones(4, "c8"))


@METHODS
def test_a_reply_may_be_empty_or_have_a_second_record(method, tmp_path):
    class Tidying(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            kept = [reply for reply in replies if reply.content.pop("sketch", None)]
            return super().aggregate_train(server_round, kept)

    def reply_oddly(site, message):
        if message.metadata.message_type == "train" and "config" in message.content:
            content = {
                "sketch": record({"norms": np.ones(3)}),
                **grid.app(message, grid.contexts[message.metadata.dst_node_id]).content,
            }
            is_idle = site == 1 and message.content["config"]["server-round"] % 2
            return Message(RecordDict({} if is_idle else content), reply_to=message)

    train_and_forget(tmp_path, grid := WatchedGrid(meddle=reply_oddly), method, Tidying)
    assert load_manifest(tmp_path).forgotten().clients == ("2",)


@METHODS
def test_a_negated_loss_counts_as_the_loss_and_an_unknown_metric_as_none(method, tmp_path):
    ends = []
    for name, sign in (("squared_error", 1), ("neg_squared_error", -1), ("merit", 1)):
        grid = WatchedGrid(
            meddle=scoring(name, lambda w, s=sign: s * float(error_at(w, [0, 1, 3])))
        )
        ends.append(bits(record(train_and_forget(tmp_path / name, grid, method)[1])))
        assert ("utility-unknown" in last_findings(tmp_path / name)) == (name == "merit")
        tallies = load_manifest(tmp_path / name).utility.tallies.values()
        assert all(tally.means["loss"][0] > 0 for tally in tallies)
    assert ends[0] == ends[1]


def test_harm_is_checked_though_the_training_evaluates_nothing(tmp_path):
    train_and_forget(tmp_path, WatchedGrid(), strategy=lambda: flower.FedAvg(fraction_evaluate=0))
    assert "utility-unknown" not in last_findings(tmp_path)
    assert all(row["metric_mse"] > 0 for row in last_receipt(tmp_path)["audit"])


def test_a_request_is_logged_to_the_run_that_the_app_has_open(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=(run := mock.Mock(summary={}))))
    train_and_forget(tmp_path, WatchedGrid())
    rounds = [call.args[0]["fugas/request-1/round"] for call in run.log.call_args_list]
    assert rounds == list(range(1, last_receipt(tmp_path)["history"]["rounds"] + 1))
    assert run.summary["fugas/request-1/verdict"] == "retrained"


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("strategies.py", "from fugas_app import Forgettable"),
        ("clients.py", "from fugas_app import Forgettable"),
        ("clients/hospital.py", "import clients.hospital"),
        ("strategies/median.py", "import strategies.median"),
    ],
)
def test_a_module_of_our_name_gets_an_error_that_names_its_file(file, statement, tmp_path):
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    path.touch()
    command, env = [sys.executable, "-c", statement], {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError")
    assert str(path) in done.stderr.splitlines()[-1]
