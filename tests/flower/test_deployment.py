"""A real SuperLink and three SuperNodes, with TLS and node authentication."""

import json
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model
from fugas_app.launch.sandbox import NAME, Sandbox, sites_in
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import load_manifest
from tests.flower.commands import fugas
from tests.support import blobs, write_table

pytestmark = pytest.mark.flower

# Every message starts a new process on its node, so these are few rounds with much work in each.
SHORT = {"train.rounds": 2, "train.epochs": 20, "train.rate": 0.2, "unlearn.rounds": 1}
SHORT |= {"recover.rounds": 0, "audit.relapse-rounds": 0, "fugas.rate": 0.02}


def write_site_folders(folder):
    for seed, (site, labels) in enumerate({"north": "d", "south": "abc", "west": "abc"}.items()):
        write_table(folder / site / "records.csv", *blobs(list(labels), seed))
    return sites_in(folder)


def test_train_restart_forget_export(tmp_path):
    sites, out = write_site_folders(tmp_path / "sites"), tmp_path / "run"
    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        stranger = sandbox.start_node(
            "stranger", sites["west"], sandbox.key("stranger", register=False)
        )
        sandbox.start_nodes(sites)
        fugas("train", "--superlink", NAME, "--out", out, sets=SHORT, FLWR_HOME=str(sandbox.home))
        deadline = time.monotonic() + 60
        while stranger.running and time.monotonic() < deadline:
            time.sleep(0.5)
        assert not stranger.running
        assert "Failed to activate SuperNode" in stranger.log.read_text()
    clients = load_manifest(out).clients
    assert list(clients) == ["north", "south", "west"]
    assert len({record.node_key for record in clients.values()} - {None}) == 3

    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        sandbox.start_nodes(sites)
        request = ("--client", "north", "--method", "fugas")
        output = fugas("forget", out, *request, FLWR_HOME=str(sandbox.home))
    assert 'Unlearned client "north"' in output

    fugas("export", out, tmp_path / "model.safetensors")
    receipt = json.loads((out / "receipts/request-1.json").read_text())
    assert receipt["model-after"]["sha256"] == sha256_of(tmp_path / "model.safetensors")
    assert receipt["audit"][0]["f_acc"] > 0.5 > 0.05 > receipt["audit"][-1]["f_acc"]
    model = build_model("mlp", (6,), 4)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    values, labels = blobs(list("abc"), seed=9)
    predicted = model(torch.tensor(values, dtype=torch.float32)).argmax(dim=1)
    assert np.mean(np.array(list("abcd"))[predicted] == labels) > 0.9
