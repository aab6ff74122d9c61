"""Tests that a request is never lost, and that a damaged or outdated file is never built on."""

import os
import shutil

import numpy as np
import pytest
from flwr.app import Error, Message

from clients.common.errors import InputError
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
from fugas_app.cli import export, report
from fugas_app.cli.purge import purge_folder
from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from strategies import Continue
from tests.grids import DeployedGrid
from tests.sites import Sites
from tests.support import (
    TINY,
    Recorder,
    compare,
    current_model,
    findings,
    receipt,
    run,
    snapshot,
    stopping_at,
)

NORTH, WEST = set(range(100)), set(range(200, 300))


@pytest.fixture
def sites(tmp_path):
    sites = Sites.of_tables(tmp_path)
    sites.train(2)
    return sites


def zero_some(file):
    content = bytearray(file.read_bytes())
    content[-3000:-1000] = bytes(2000)
    file.write_bytes(content)


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_restored_manifest_loses_no_request_and_reuses_no_phase(sites, tmp_path, whole_folder):
    shutil.copytree(sites.out, tmp_path / "backup")
    sites.forget(clients=["north"])
    shutil.copy(tmp_path / "backup/manifest.json", sites.out)
    if whole_folder:
        shutil.copytree(tmp_path / "backup", sites.out, dirs_exist_ok=True)
    sites.forget(clients=["west"])
    assert sites.trained
    assert not sites.trained & (NORTH | WEST)
    assert load_manifest(sites.out).forgotten().clients == ("north", "west")


def test_without_its_spare_an_old_manifest_is_refused_and_the_data_stays_out(sites):
    old = (sites.out / "manifest.json").read_bytes()
    sites.forget(clients=["north"])
    for spare in sites.out.glob("*.spare"):
        spare.unlink()
    (sites.out / "manifest.json").write_bytes(old)
    with pytest.raises(InputError, match=r"older than its folder.*request-1"):
        sites.forget(clients=["west"])
    for stray in ("request-1", "receipts"):
        shutil.rmtree(sites.out / stray)
    sites.train()
    assert not sites.trained & (NORTH | WEST)


def test_a_finished_phase_from_other_inputs_is_run_again(sites, tmp_path):
    other = Sites.of_tables(tmp_path / "other")
    other.train(2)
    other.forget(clients=["west"])
    with pytest.raises(KeyboardInterrupt):
        sites.forget(clients=["north"], reporter=stopping_at("unlearn 1/"))
    shutil.copytree(other.out / "request-1", sites.out / "request-1", dirs_exist_ok=True)
    sites.forget(clients=["north"])
    assert sites.trained & WEST
    assert current_model(sites.out).read_bytes() != current_model(other.out).read_bytes()


def test_a_damaged_model_is_not_exported_trained_on_or_unlearned_from(sites, tmp_path):
    zero_some(current_model(sites.out))
    for job in (
        lambda: export.export(sites.out, tmp_path / "model.safetensors"),
        sites.train,
        lambda: sites.forget("continue", clients=["north"]),
    ):
        with pytest.raises(InputError, match=r"model\.safetensors is damaged \(its SHA-256"):
            job()
    assert not (tmp_path / "model.safetensors").exists()


def test_damaged_starting_weights_are_not_rebuilt_from(sites):
    zero_some(sites.out / "initial.safetensors")
    with pytest.raises(InputError, match=r"initial\.safetensors is damaged"):
        sites.forget(clients=["north"])


def test_a_damaged_checkpoint_is_not_resumed_from(sites):
    with pytest.raises(KeyboardInterrupt):
        sites.train(3, reporter=stopping_at("train 2/"))
    zero_some(sites.out / "training-2/checkpoint.safetensors")
    with pytest.raises(InputError, match=r"checkpoint.safetensors is damaged.*Delete it"):
        sites.train(0)
    (sites.out / "training-2/checkpoint.safetensors").unlink()
    assert "5 rounds" in sites.train(0)


@pytest.mark.parametrize("harm", [zero_some, os.remove])
def test_a_purge_deletes_nothing_unless_the_current_model_is_sound(sites, harm):
    sites.forget(clients=["north"])
    harm(current_model(sites.out))
    before = snapshot(sites.out)
    with pytest.raises(InputError, match=r"damaged|missing"):
        purge_folder(sites.out, lambda: True)
    assert snapshot(sites.out) == before


def test_an_empty_receipt_is_named_and_does_not_hold_up_the_next_request(sites):
    sites.forget(clients=["north"])
    (sites.out / "receipts/request-1.json").write_text("{}")
    with pytest.raises(InputError, match=r"request-1\.json is damaged"):
        report.report(sites.out)
    assert "Unlearned" in sites.forget(clients=["west"], reporter=(reporter := Recorder()))
    assert "request-1.json is damaged" in reporter.warnings[-1]


def test_a_sample_request_for_a_site_that_is_offline_binds_it_when_it_returns(sites):
    gone = set(range(10, 30))
    (folder := sites.folder / "north/lists").mkdir()
    lists, sites.away = (
        sites.write_list("north", [f"{n:05}" for n in gone], "lists/a.txt"),
        {"north"},
    )
    with pytest.raises(RunError, match="not connected"):
        sites.forget(lists=lists)
    assert "still open" not in sites.forget(clients=["west"], without=["north"])
    sites.away = set()
    folder.rename(sites.folder / "moved")
    sites.train(reporter=(reporter := Recorder()))
    assert not sites.trained & NORTH
    assert "cannot read" in reporter.warnings[0]
    (sites.folder / "moved").rename(folder)
    sites.train()
    assert sites.trained & NORTH
    assert not sites.trained & gone
    (folder / "a.txt").unlink()
    assert "still open" not in sites.forget(lists=lists)


def test_a_request_during_an_unfinished_training_binds_the_rest_of_it(sites):
    with pytest.raises(KeyboardInterrupt):
        sites.train(3, reporter=stopping_at("train 1/"))
    with pytest.raises((RunError, InputError), match="unfinished"):
        sites.forget(clients=["north"])
    sites.train(0, reporter=(reporter := Recorder()))
    assert sites.trained
    assert not sites.trained & NORTH
    assert 'client "north" is still open' in reporter.warnings[-1]


def test_a_retraining_that_swings_low_is_adopted_and_deletes_nothing(tmp_path, monkeypatch):
    sites = Sites.of_tables(tmp_path, settings={"train.rate": 0.3, "train.epochs": 5})
    sites.train(3)

    def swing(self, updates):
        recovering = self.plan.phase.endswith("recover")
        return self.layout.vector(self.current) if recovering else updates.retained.weighted_mean()

    monkeypatch.setattr(Continue, "step", swing)
    changes = {"recover.rounds": 1, "audit.max-accuracy-drop": 0.3}
    sites.forget(clients=["north"], changes=changes, keep_old=False)
    manifest = load_manifest(sites.out)
    assert (manifest.current, manifest.ledger[0].verdict) == ("request-1/recovered", "retrained")
    assert "utility-fell" in findings(sites.out, 1)
    assert (sites.out / "training-1/model.safetensors").exists()


def test_a_retraining_without_an_absent_site_can_be_redone_and_then_no_more(sites):
    sites.away = {"west"}
    with pytest.raises(RunError, match="west"):
        sites.forget(clients=["north"])
    sites.forget(clients=["north"], without=["west"])
    sites.away = set()
    sites.forget(clients=["north"])
    assert sites.trained & WEST
    sites.forget(clients=["north"])
    assert [request.without for request in load_manifest(sites.out).ledger] == [("west",), ()]


def test_a_retraining_that_is_resumed_without_a_site_begins_again(sites):
    with pytest.raises(KeyboardInterrupt):
        sites.forget(clients=["north"], reporter=stopping_at("unlearn 1/"))
    sites.forget(clients=["north"], without=["west"])
    assert receipt(sites.out, 2)["history"]["clients"] == ["south"]


def test_a_message_that_expires_is_a_timeout_and_is_not_sent_again(sites):
    def expire(config, message, reply):
        if (config["client-id"], message.metadata.message_type) != ("north", "train"):
            return reply
        return Message(Error(4, "Error: Message Unavailable - not found"), reply_to=message)

    grid = DeployedGrid(list(sites.grid().configs.values()), meddle=expire)
    values = sites.settings | {"train.rounds": 3, "federation.timeout": 30}
    run("train", sites.out, values, grid, reporter := Recorder())
    assert [kind for config, kind in grid.sent if config["client-id"] == "north"].count(
        "train"
    ) == 1
    assert "did not answer within 30 s" in reporter.warnings[0]


def test_the_scratch_folder_never_serves_a_file_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("FUGAS_SCRATCH", str(tmp_path))
    file = tmp_path / "data.npz"
    for value in (1, 2):
        np.savez(file, x=np.full((20, 3), value) + np.arange(20)[:, None] / 99, y=np.arange(20) % 2)
        os.utime(file, (0, 0))
        assert open_site(str(file), "c", DataSettings()).train.inputs().min() // 1 == value


def test_a_method_that_is_told_the_poison_is_marked_in_the_results(tmp_path):
    rows = compare(tmp_path, TINY | {"methods": "continue,tests.own_code:Redirect"})
    told = {method for (method, _), row in rows.items() if row.get("told_poison")}
    assert told == {"tests.own_code:Redirect"}


def test_a_list_that_is_written_anew_is_never_taken_for_an_open_requests(sites):
    sites.away = {"north"}
    with pytest.raises(RunError):
        sites.forget(lists=sites.write_list("north", ["00001"]), reference="A")
    with pytest.raises(InputError, match="has yet to read"):
        sites.forget(lists={"north": "list.txt"}, reference="B")
    sites.away = set()
    with pytest.raises(KeyboardInterrupt):
        sites.forget(lists={"north": "list.txt"}, reporter=stopping_at("unlearn 1/"))
    with pytest.raises(InputError, match="give the list another name"):
        sites.forget(lists=sites.write_list("north", ["00002", "00003"]))
    sites.forget(lists=sites.write_list("north", ["00001"]))
    assert (receipt(sites.out, 1)["reference"], receipt(sites.out, 1)["forgotten"]["samples"]) == (
        "A",
        {"north": 1},
    )
