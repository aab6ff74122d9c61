"""Tests what a simulation's processes are told, and how the command notices their death."""

import io
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from flwr.cli.build import build_fab_from_disk

from clients.node_config import WORKING_FOLDER, NodeConfig
from clients.protocol.data_settings import DataSettings
from fugas_app.errors import RunError
from fugas_app.launch import submit
from fugas_app.store.files import JOB, WRITER_LOCK, locked


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=100)
    monkeypatch.setattr(submit, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_job_that_drops_its_lock_without_ending_has_died(tmp_path, clock):
    (job_file := tmp_path / JOB).touch()
    server = submit.ServerWatch(None, job_file)
    clock.seconds += 1000
    server.check()  # It has yet to start.
    with locked(tmp_path, WRITER_LOCK):
        server.check()
        clock.seconds += 1000
        server.check()
    clock.seconds += 5
    with pytest.raises(RunError, match="ServerApp's process died"):
        server.check()
    job_file.unlink()
    server.check()  # It has ended by itself, and its last words are on their way.


def test_a_worker_finds_a_pooled_clients_list_in_the_commands_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(submit, "Supervised", lambda *_, **__: None)
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path)
    _, env, _ = submit.start_private_superlink(work)
    monkeypatch.chdir(work)
    monkeypatch.setenv(WORKING_FOLDER, env[WORKING_FOLDER])
    assert NodeConfig("0").locate("list.txt", DataSettings()) == tmp_path / "list.txt"


def test_the_server_finds_the_papers_figures_in_a_bundle_made_from_a_checkout(tmp_path):
    submit.write_bundle(tmp_path / "app", tmp_path / JOB)
    zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path / "app"))).extractall(tmp_path / "fab")
    code = (
        "from fugas_app.audit.paper_figures import printed_figures\n"
        "from fugas_app.settings.loading import PRESETS, build_settings\n"
        "figures = printed_figures(build_settings('paper-small', {}), 'retrain', 'unlearned')\n"
        "print(PRESETS, figures['paper_accuracy'])"
    )
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "fab", text=True)
    assert found == f"{tmp_path / 'fab/fugas_app/conf'} 0.7\n"
