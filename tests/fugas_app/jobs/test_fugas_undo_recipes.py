"""fugas-undo under weight decay and server optimizers, on embeddings, and after other requests."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import TensorDataset

from fugas_app.store.manifest_file import load_manifest
from tests.support import (
    NARROW,
    ROOT,
    current_model,
    forget,
    receipt,
    run,
    stopping_at,
    write_sites,
)

pytestmark = pytest.mark.slow

TRACED = {"model": "mlp", "clients": 4, "tracer.strength": 1, "tracer.block": 1, "seeds": 100}
TRACED |= {"train.rounds": 12, "train.epochs": 3, "train.rate": 0.1, "train.measure-every": 0}
TRACED |= {"unlearn.measure-every": 0, "recover.rounds": 0, "audit.relapse-rounds": 0}
TRACED |= {"audit.samples": 0, "audit.max-accuracy-drop": 0.1, "record.sums": True}


def traces(out, number):
    assert receipt(out, number)["method"]["name"] == "fugas-undo"
    return [row["tracer_z"] for row in receipt(out, number)["audit"]]


@pytest.mark.parametrize(
    "recipe",
    [
        {"train.weight-decay": 0.02},
        {"train.optimizer": "adamw", "train.rate": 0.002, "train.weight-decay": 1},
        {"train.server": "fedavgm", "train.rate": 0.03, "train.weight-decay": 0.005},
        {"train.server": "fedadam"},
    ],
)
def test_the_trace_goes_and_is_not_turned_over(tmp_path, recipe):
    run("train", tmp_path, TRACED | NARROW | {"train.batch-size": 64} | recipe)
    forget(tmp_path, clients=["0"])
    before, after = traces(tmp_path, 1)
    assert (before > 6, abs(after) < 2.5) == (True, True), (before, after)


def test_a_client_can_leave_after_another_method_has_removed_a_class(tmp_path):
    run("train", tmp_path, TRACED)
    forget(tmp_path, {"unlearn.rounds": 2}, classes=["3"], method="continue")
    forget(tmp_path, clients=["0"])
    before, after = traces(tmp_path, 2)
    assert (before > 6, abs(after) < 2.5) == (True, True), (before, after)
    (earlier,) = receipt(tmp_path, 2)["earlier-requests"]
    assert (earlier["request"], earlier["read-at"], earlier["seen"]) == (1, list("0123"), True)


def test_the_last_of_many_leavers_is_forgotten_as_the_first_was(tmp_path):
    run("train", tmp_path, TRACED | {"clients": 10, "train.rounds": 20})
    for client in range(8):
        forget(tmp_path, clients=[str(client)])
    found = [traces(tmp_path, number)[1] for number in range(1, 9)]
    again = [entry["tracer_z"] for entry in receipt(tmp_path, 8)["earlier-requests"]]
    assert traces(tmp_path, 8)[0] > 6
    assert len(again) == 7
    assert max(map(abs, found + again)) < 3, (found, again)
    assert abs(np.mean(found[4:])) < 1.5, found


class Bag(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 8), nn.Linear(8, num_classes)

    def forward(self, tokens):
        return self.head(self.words(tokens).sum(1))


def words(client_id):
    """Tokens below 20 are everyone's. Site k has 50 + 10k and the next to itself, one per class."""
    rng = np.random.default_rng(int(client_id))
    labels, tokens = rng.integers(0, 2, 60), rng.integers(0, 20, (60, 3))
    tokens[:, 0] = 50 + 10 * int(client_id) + labels
    return TensorDataset(torch.tensor(tokens), torch.tensor(labels))


@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_leavers_own_words_end_as_in_a_model_that_never_saw_them(tmp_path, decay):
    values = {"data.name": f"{__name__}:words", "model": f"{__name__}:Bag", "clients": 4}
    values |= {"train.rounds": 5, "train.optimizer": "adamw", "train.rate": 0.02}
    values |= {"train.weight-decay": decay, "recover.rounds": 1, "audit.relapse-rounds": 0}
    run("train", tmp_path, values | {"audit.max-accuracy-drop": 1, "record.sums": True})
    first = load_file(tmp_path / "initial.safetensors")["words.weight"]
    for client in (0, 1):
        forget(tmp_path, clients=[str(client)])
        now = load_file(current_model(tmp_path))["words.weight"]
        # Nobody has token 99, so only decay has changed it.
        unseen = first * (now[99] @ first[99] / (first[99] @ first[99])) if decay else first
        alike = np.isclose(now, unseen, rtol=1e-4 if decay else 0, atol=0).all(axis=1)
        assert [alike[50 + 10 * site : 52 + 10 * site].all() for site in range(4)] == [
            site <= client for site in range(4)
        ]


@pytest.mark.parametrize("server", ["fedavgm", "fedadam"])
def test_a_server_optimizer_resumes_to_the_same_bits_and_keeps_nothing_of_a_leaver(
    tmp_path, server
):
    write_sites(tmp_path / "sites")
    values = {"data.path": str(tmp_path / "sites"), "clients": 4, "train.rounds": 5}
    values |= {"train.server": server, "train.weight-decay": 0.01, "train.clients-per-round": 3}
    values |= {"recover.rounds": 1, "audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1}
    values |= {"record.sums": True}
    calm, broken = tmp_path / "calm", tmp_path / "broken"
    run("train", calm, values)
    run("train", broken, values | {"train.rounds": 2})
    with pytest.raises(KeyboardInterrupt):
        run("train", broken, values, reporter=stopping_at("train 2/"))
    run("train", broken, values)
    assert current_model(broken).read_bytes() == current_model(calm).read_bytes()
    assert len(list(broken.rglob("server-optimizer*"))) == 1
    forget(broken, clients=["north"])
    assert receipt(broken, 1)["method"]["name"] == "fugas-undo"
    assert not list(broken.rglob("server-optimizer*"))

    # Retrain replays the optimizer: under another it ends elsewhere.
    plain = shutil.copytree(calm, tmp_path / "plain")
    forget(calm, clients=["north"], method="retrain")
    forget(plain, {"train.server": "fedavg"}, clients=["north"], method="retrain")
    rebuilt = [
        (out / "request-1/unlearned/model.safetensors").read_bytes() for out in (calm, plain)
    ]
    assert rebuilt[0] != rebuilt[1]


@pytest.mark.parametrize(("name", "number"), [("decayed", 1), ("class", 2)])
def test_sums_that_format_2_left_unscaled_are_not_taken_back(tmp_path, monkeypatch, name, number):
    shutil.copytree(ROOT / "tests/format_2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    out, moved = tmp_path / name, {"data.path": str(tmp_path / "sites")}
    moved |= {"audit.max-accuracy-drop": 1, "audit.relapse-rounds": 0, "record.sums": True}
    more = {"train.rounds": load_manifest(out).settings.train.rounds + 1}
    run("train", out, load_manifest(out).settings.flat() | moved | more)
    forget(out, clients=["north"])
    assert receipt(out, number)["method"]["name"] == "fast-retrain"


def test_server_momentum_adds_nothing_of_a_client_whose_request_is_open(tmp_path):
    values = {"data.name": f"{__name__}:words", "model": f"{__name__}:Bag", "clients": 4}
    values |= {"train.rounds": 2, "train.server": "fedavgm", "record.sums": True}
    run("train", tmp_path, values)
    before = load_file(current_model(tmp_path))["words.weight"]
    with pytest.raises(KeyboardInterrupt):
        forget(tmp_path, clients=["0"], reporter=stopping_at("unlearn 1/"))
    run("train", tmp_path, values | {"train.rounds": 3})
    moved = (load_file(current_model(tmp_path))["words.weight"] != before).any(axis=1)
    assert (moved[50], moved[60]) == (False, True)
