"""Tests what a simulation's processes are told, and how the command notices their death."""

from types import SimpleNamespace

import pytest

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
