"""Tests `fugas node` against the Flower that is installed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fugas_app.launch.processes import Supervised, environment, free_port
from tests.flower.commands import Command

pytestmark = pytest.mark.flower

DEATHS = {
    "clientapp": "the ClientApp was killed (SIGKILL)",
    "replying": "the ClientApp was killed (SIGKILL)",
    "exit": "the ClientApp ended without a reply",
    "executor": "the node's executor was killed (SIGKILL)",
}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("link"), free_port()
    command = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port)]
    env = environment(FLWR_HOME=str(folder))
    with Supervised(command, env, folder / "link.log", folder, signs_off=False) as link:
        link.await_port(port)
        yield port


def start_node(port, folder):
    (data := folder / "site.csv").write_text(
        "x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40))
    )
    return Command(
        *("node", "--insecure", "--superlink", f"127.0.0.1:{port}", "--port", free_port()),
        *("--node-config", f"client-id='site' data='{data}'"),
        FLWR_HOME=str(folder / "node"),
    )


def rewrite(file, old, new):
    """With the size and the time that it had."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_warm_node_runs_each_bundle_on_fresh_data_and_reports_each_death(port, tmp_path):
    app = shutil.copytree(Path(__file__).with_name("echo_app"), tmp_path / "app")
    (tmp_path / "config.toml").write_text(
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )

    def ask(*steps):
        run = ["flwr", "run", app, "own", "--stream", "-c", f"steps='{' '.join(steps)}'"]
        env = environment(FLWR_HOME=str(tmp_path))
        log = subprocess.check_output(run, env=env, text=True, timeout=300)
        answers = re.findall(r"after ([\d.]+) s, told: (.*)", log)
        assert len(answers) == len(steps), log
        print(*zip(steps, answers, strict=True), sep="\n")
        return [(float(seconds), text) for seconds, text in answers]

    node = start_node(port, tmp_path)
    try:
        first, *deaths, recovered = ask("tell", *DEATHS, "tell")
        assert first[1] == recovered[1] == "first warm=True top=39 kept=1"
        for (seconds, text), cause in zip(deaths, DEATHS.values(), strict=True):
            assert cause in text
            assert seconds < 10

        node.descendant("warm_executor.py").kill()  # While it has nothing to do.
        rewrite(app / "strategies.py", '"first"', '"later"')
        rewrite(tmp_path / "site.csv", "39,", "93,")
        node.seen.update(node.process.children(recursive=True))
        later, (seconds, text) = ask("tell", "supernode")
        assert later[1] == "later warm=True top=93 kept=1"
        assert "Node Unavailable" in text
        assert seconds < 10
    except BaseException:
        node.process.kill()
        raise
    log = node.finish(status=1)
    assert all(cause in log for cause in DEATHS.values())
    assert log.count("A new one is starting") == 2
    assert "the SuperNode has died" in log


def test_a_node_whose_command_is_killed_leaves_no_process(port, tmp_path):
    node = start_node(port, tmp_path)
    try:
        assert any("SuperNode ID" in line for line in node.process.stdout)
    finally:
        node.seen.update(node.process.children(recursive=True))
        node.process.kill()
    node.finish(status=-9)
