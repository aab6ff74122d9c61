"""`fast-retrain`, and its server step in training, through whole jobs."""

import json

import numpy as np
import pytest
import torch

from clients.protocol.instructions import Tally
from fugas_app.rounds.utility import goal_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.tensors import read_arrays
from tests import tiny_transformers as tiny
from tests.certificates import issued
from tests.sites import write_rows
from tests.support import (
    NARROW,
    NO_CURVES,
    command,
    compare,
    current_model,
    forget,
    receipt,
    run,
    stopping_at,
    write_sites,
)

DIGITS = NARROW | NO_CURVES | {"clients": 3, "data.train-size": 600, "backdoor.plant": False}
DIGITS |= {"train.rounds": 30, "train.rate": 0.005, "recover.rounds": 0, "audit.samples": 0}
DIGITS |= {"audit.second-retrain": False, "audit.relapse-rounds": 0}


@pytest.mark.slow
def test_it_reaches_retrains_accuracy_where_a_short_retrain_does_not(tmp_path):
    rows = compare(tmp_path, DIGITS | {"methods": "retrain,retrain@rounds=6,fast-retrain"})
    _, whole, short, fast = rows.values()
    assert fast["accuracy"] >= whole["accuracy"] - 0.01 > short["accuracy"] + 0.1
    # A third of the data has left, so the old model's accuracy takes a second stage.
    assert fast["samples_processed"] <= 0.3 * whole["samples_processed"]
    assert fast["rounds"] < whole["rounds"]


def sites(folder, **changes):
    write_sites(folder / "sites")
    values = NO_CURVES | {"data.path": str(folder / "sites"), "train.rounds": 30, "clients": 4}
    run("train", folder / "run", values | {"recover.rounds": 0, "audit.samples": 0} | changes)
    return folder / "run"


def with_goal(out, error):
    manifest = load_manifest(out)
    manifest.utility.tallies = {"south": Tally(means={"loss": (error, 1)})}
    manifest.save(out)


def test_it_resumes_in_any_stage_and_a_replay_becomes_the_next_goal(tmp_path):
    once, stopped = sites(tmp_path / "once"), sites(tmp_path / "stopped")
    for out in (once, stopped):
        with_goal(out, -1)  # No model can reach it.
    forget(once, clients=["north"], method="fast-retrain")
    rounds = receipt(once, 1)["audit"][-1]["rounds"]
    for number in (3, rounds - 38, rounds - 33, rounds - 30, rounds - 29, rounds):
        stop = stopping_at(f"unlearn {number}/")
        with pytest.raises(KeyboardInterrupt):
            forget(stopped, clients=["north"], method="fast-retrain", reporter=stop)
    forget(stopped, clients=["north"], method="fast-retrain")
    assert current_model(stopped).read_bytes() == current_model(once).read_bytes()
    assert {"retrained", "left-out"} <= issued(once, 1).codes.keys()
    assert load_manifest(once).utility.tallies.keys() == {"east", "south", "west"}
    forget(once, clients=["east"], method="fast-retrain")
    assert receipt(once, 2)["audit"][-1]["rounds"] < 30


def test_the_goal_stays_the_last_trainings_and_no_sums_are_claimed(tmp_path):
    out = sites(tmp_path, **{"record.sums": True})
    trained = load_manifest(out).utility
    forget(out, clients=["north"], method="fast-retrain")
    del trained.tallies["north"]
    assert load_manifest(out).utility == trained
    assert not list(out.rglob("sums"))
    forget(out, clients=["east"], method="fugas-undo")
    assert receipt(out, 2)["method"]["name"] == "fast-retrain"


@pytest.mark.slow
def test_training_with_the_spectral_step_is_faster_and_can_be_retrained(tmp_path):
    short, accuracy = (
        DIGITS | {"train.rounds": 10, "methods": "retrain,fast-retrain", "record.sums": True},
        {},
    )
    for server in ("fedavg", "spectral"):
        rows = compare(tmp_path / server, short | {"train.server": server})
        accuracy[server] = [row["accuracy"] for row in rows.values()]
    assert accuracy["spectral"][0] > accuracy["fedavg"][0] + 0.1
    assert accuracy["spectral"][2] > accuracy["spectral"][1] - 0.03
    assert PhaseFolder(tmp_path / "spectral/seed-0/original").sums() is None


class Mixed(torch.nn.Module):
    """Each kind of layer that has a shape or a state of its own."""

    def __init__(self, num_classes):
        super().__init__()
        self.norms = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.GroupNorm(1, 6))
        self.words, self.gain = torch.nn.Embedding(9, 6), torch.nn.Parameter(torch.tensor(1.0))
        self.frozen = torch.nn.Linear(6, 6).requires_grad_(False)
        self.wide, self.head = torch.nn.Linear(100_000, 2), torch.nn.Linear(8, num_classes)

    def forward(self, rows):
        rows = self.norms(rows) + self.words(torch.zeros(1, dtype=torch.long)) / 10
        wide = self.wide(torch.nn.functional.pad(rows, (0, 99_994)))
        return self.head(torch.cat([self.gain * rows + self.frozen(rows), wide], dim=1))


@pytest.mark.slow
def test_it_retrains_a_model_with_every_kind_of_layer(tmp_path):
    out = sites(tmp_path, model=f"{__name__}:Mixed", **{"train.rounds": 15})
    forget(out, clients=["north"], method="fast-retrain")
    first, last = (read_arrays(f)[0] for f in (out / "request-1" / INITIAL, current_model(out)))
    assert receipt(out, 1)["audit"][-1]["accuracy"] > 0.9
    assert not any(np.array_equal(first[name], last[name]) for name in last)
    assert np.array_equal(first["words.weight"][1:], last["words.weight"][1:])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_a_transformer_loses_the_class_that_only_the_leaver_had(tmp_path, capsys, mode):
    texts, labels = tiny.sentences(120)
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    write_rows(tmp_path / "sites/a.csv", [row for row in rows if row["label"] == "pets"])
    write_rows(tmp_path / "sites/b.csv", [row for row in rows if row["label"] != "pets"])
    values = NO_CURVES | {"model": tiny.save(tmp_path / "bert", "bert"), "finetune.mode": mode}
    values |= {"data.path": str(tmp_path / "sites"), "data.text-column": "text", "clients": 2}
    values |= {"train.optimizer": "adamw", "train.rate": 0.01, "train.rounds": 15}
    run("train", out := tmp_path / "run", values | {"recover.rounds": 0, "train.batch-size": 16})
    forget(out, {"public-weights": True}, clients=["a"], method="fast-retrain")
    assert receipt(out, 1)["audit"][-1]["accuracy"] > 0.9
    for words in (["purge", out, "--yes"], ["export", out, tmp_path / "new.safetensors"]):
        assert command(capsys, *words)[0] == 0
    config = json.loads((tmp_path / "new/model/config.json").read_text())
    assert list(config["label2id"]) == ["food", "work"]


def test_the_allowance_grows_with_the_share_of_the_data_that_left():
    tallies = [Tally(keep={"a": (300, 400), "b": (500, 600)})]
    same, half = goal_of(tallies, 100, 100), goal_of(tallies, 100, 50)
    np.testing.assert_allclose(same, (0.2, 0.005, np.sqrt(0.2 * 0.8 / 1000)))
    assert half.error == pytest.approx(0.2 * 2**0.15)
    assert half.error + half.allowance - same.allowance == pytest.approx(0.2 * 2**0.35)
    assert goal_of([Tally()], 100, 50) is None
