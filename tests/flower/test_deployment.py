"""Tests a whole request on a real SuperLink and three SuperNodes, with TLS and node keys."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model
from clients.data.readers.public import read_public
from clients.data.site_key import SiteKey
from fugas_app.launch.processes import free_port
from fugas_app.launch.sandbox import NAME, Sandbox, sites_in, write_digit_sites
from fugas_app.store.export import split_statement
from fugas_app.store.manifest_file import load_manifest
from tests.flower.commands import Command, fugas
from tests.support import command

pytestmark = pytest.mark.flower

SHORT = {"model": "mlp", "train.rounds": 3, "train.epochs": 10, "train.rate": 0.1}
SHORT |= {"recover.rounds": 0, "audit.relapse-rounds": 0, "unlearn.measure-every": 0}
SHORT |= {"tracer.strength": 1, "tracer.block": 1, "train.measure-every": 0, "record.sums": True}


def write_site_folders(folder):
    write_digit_sites(folder)
    return sites_in(folder)


def test_train_restart_forget_export_check(tmp_path, capsys):
    sites, out = write_site_folders(tmp_path / "sites"), tmp_path / "run"
    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        for site in sites:  # A random key would raise an alarm now and then.
            Path(f"{sandbox.key(site)}.tracer").write_text(SiteKey.simulated(0, site).secret.hex())
        stranger = sandbox.start_node(
            "stranger", sites["site-3"], sandbox.key("stranger", register=False), stock=True
        )
        sandbox.start_node("site-3", sites["site-3"], stock=True)
        sandbox.start_nodes({site: sites[site] for site in ("site-1", "site-2")})
        fugas(
            "train",
            "--set=clients=3",
            "--superlink",
            NAME,
            "--out",
            out,
            sets=SHORT,
            FLWR_HOME=str(sandbox.home),
        )
        deadline = time.monotonic() + 60
        while stranger.running and time.monotonic() < deadline:
            time.sleep(0.5)
        assert not stranger.running
        assert "Failed to activate SuperNode" in stranger.log.read_text()
    clients = load_manifest(out).clients
    assert list(clients) == ["site-1", "site-2", "site-3"]
    assert len({record.node_key for record in clients.values()} - {None}) == 3

    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        key = sandbox.key("site-3")
        node = Command(
            *("node", "--superlink", f"127.0.0.1:{sandbox.port}", "--port", free_port()),
            *("--root-certificates", key.with_name("ca.crt"), "--node-config", f"{key}.toml"),
            *("--auth-supernode-private-key", key),
            FLWR_HOME=str(tmp_path / "site-3"),
        )
        sandbox.start_nodes({site: sites[site] for site in ("site-1", "site-2")})
        asked = ("--client", "site-1", "--reference", "case-4711", "--method", "fugas-undo")
        output = fugas("forget", out, *asked, FLWR_HOME=str(sandbox.home))
        node.seen.update(node.process.children(recursive=True))
        node.process.terminate()
        assert "samples to train on" in node.finish()
    kept = [file for file in tmp_path.glob("federation/node-site-2*/**/*") if file.is_file()]
    assert any(file.name == "pyproject.toml" for file in kept)
    for file in [*kept, *tmp_path.glob("federation/node-site-2*.log")]:
        assert not re.search(rb"site-1\b|case-4711", file.read_bytes()), file
    assert 'Unlearned client "site-1"' in output

    assert command(capsys, "export", out, tmp_path / "model.safetensors")[0] == 0
    receipt = json.loads((out / "receipts/request-1.json").read_text())
    assert receipt["model-after"]["sha256"] == split_statement(tmp_path / "model.safetensors")[0]
    assert not receipt["unshielded"]
    assert [row["verdict"] for row in receipt["audit"]] == ["not-forgotten", "forgotten"]
    own = ("--data", sites["site-1"], "--key", f"{sandbox.key('site-1')}.tracer", "--json")
    found = json.loads(command(capsys, "check", tmp_path / "model.safetensors", *own)[1])
    assert found["tracer_z"] == pytest.approx(receipt["audit"][-1]["tracer_z"], abs=1e-4)

    model, digits = build_model("mlp", (1, 28, 28), 10), read_public("digits")
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    predicted = model((torch.tensor(digits["x_test"]) / 255 - 0.5) / 0.25).argmax(dim=1)
    assert np.mean(predicted.numpy() == digits["y_test"]) > 0.9
