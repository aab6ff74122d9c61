"""Tests `fugas node` against the Flower that is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fugas_app.launch.processes import Supervised, environment, free_port
from tests.flower.commands import Command

pytestmark = pytest.mark.flower


def test_a_warm_node_runs_each_bundles_code_on_the_data_as_it_is_and_leaves_no_process(tmp_path):
    app = shutil.copytree(Path(__file__).with_name("echo_app"), tmp_path / "app")
    (data := tmp_path / "site.csv").write_text(
        "x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40))
    )
    port, env = free_port(), environment(FLWR_HOME=str(tmp_path))
    (tmp_path / "config.toml").write_text(
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )

    def told():
        run = ["flwr", "run", app, "own", "--stream"]
        log = subprocess.check_output(run, env=env, text=True, timeout=300)
        return log.partition("told: ")[2].partition("\n")[0] or log

    def rewrite(file, old, new):
        """With the size and the time that it had."""
        before = file.stat()
        file.write_text(file.read_text().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    command = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port)]
    with Supervised(command, env, tmp_path / "link.log", tmp_path, signs_off=False) as link:
        link.await_port(port)
        node = Command(
            *("node", "--insecure", "--superlink", f"127.0.0.1:{port}", "--port", free_port()),
            *("--node-config", f"client-id='site' data='{data}'"),
            FLWR_HOME=str(tmp_path / "node"),
        )
        try:
            assert told() == "first warm=True top=39 kept=1"
            rewrite(app / "strategies.py", '"first"', '"later"')
            rewrite(data, "39,", "93,")
            assert told() == "later warm=True top=93 kept=1"
        finally:
            node.seen.update(node.process.children(recursive=True))
            node.process.kill()
        node.finish(status=-9)
