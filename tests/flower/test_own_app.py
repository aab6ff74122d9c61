"""Tests a request for a model that was trained without FUGAS, on real processes of Flower's."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
import tomli_w

from fugas_app.launch.node import warm_node
from fugas_app.launch.processes import Supervised, environment, free_port
from fugas_app.launch.sandbox import NAME, Sandbox
from tests.flower.numpy_client import EXAMPLE, assert_backdoor_is_gone, poisoned_digits_model

pytestmark = pytest.mark.flower


def test_on_a_superlink_and_supernodes(tmp_path):
    np.savez(model := tmp_path / "model.npz", *poisoned_digits_model())
    with Sandbox(tmp_path / "federation") as sandbox:
        sandbox.start_superlink()
        for site in range(3):
            key = sandbox.key(str(site))
            (own := tmp_path / f"{site}.toml").write_text(tomli_w.dumps({"partition-id": site}))
            command = [
                *("--superlink", f"127.0.0.1:{sandbox.port}"),
                *("--root-certificates", key.with_name("ca.crt"), "--port", free_port()),
                *("--auth-supernode-private-key", key, "--node-config", own),
            ]
            env = environment(FLWR_HOME=str(tmp_path / f"home-{site}"), OMP_NUM_THREADS="1")
            log = tmp_path / f"{site}.log"
            sandbox.enter_context(warm_node(list(map(str, command)), env, log, tmp_path))
        config = f"out='{tmp_path / 'run'}' model='{model}' forget=0 secure-aggregation=false"
        command = ["flwr", "run", str(EXAMPLE), NAME, "--stream", "--run-config", config]
        env = environment(FLWR_HOME=str(sandbox.home))
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert "Verdict: retrained" in done.stdout, done.stdout + done.stderr
    assert_backdoor_is_gone(tmp_path / "run", model)


SERVER = """
strategy = FedAvg(initial_parameters=ndarrays_to_parameters(drawn(1)), min_available_clients=3)
old = list(np.load("model.npz").values())
from fugas_app import Forgettable
strategy = Forgettable(strategy, "run", forget="0", model=old, clean=True)
server.start_server(server_address=address, strategy=strategy, config=ServerConfig(20))
np.savez("model.npz", *strategy.current_arrays().to_numpy_ndarrays())
"""
CLIENT = """
from clients import start_site
start_site(sys.argv[1], lambda _: Site(int(sys.argv[1])), server_address=address)
"""


def test_under_start_server(tmp_path):
    def start(code, *arguments):
        lead = "from numpy_client import *; from flwr import server; import sys"
        script = f"{lead}; address = '127.0.0.1:{port}'{code}"
        env = environment(PYTHONPATH=os.pathsep.join(map(str, (EXAMPLE, EXAMPLE.parents[1]))))
        log = tmp_path / f"log{''.join(arguments)}"
        return stack.enter_context(
            Supervised([sys.executable, "-c", script, *arguments], env, log, tmp_path)
        )

    np.savez(model := tmp_path / "model.npz", *poisoned_digits_model())
    with ExitStack() as stack:
        port = free_port()
        (server := start(SERVER)).await_port(port)
        for site in "012":
            start(CLIENT, site)
        deadline = time.monotonic() + 300
        while server.running and time.monotonic() < deadline:
            time.sleep(0.2)
    assert "Verdict: retrained" in server.log.read_text(), server.log.read_text()
    assert_backdoor_is_gone(tmp_path / "run", model)
