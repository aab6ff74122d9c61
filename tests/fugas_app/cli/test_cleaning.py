"""Tests what a node and the SuperLink keep outside a run's folder, and `fugas clean`."""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flwr.supercore.state.alembic.utils import run_migrations
from sqlalchemy import create_engine

from clients.data.readers.sources import open_site
from clients.exact.cache import VectorCache, cache_file
from clients.protocol.data_settings import DataSettings
from fugas_app.launch import node, processes
from fugas_app.launch.processes import Supervised
from tests.sites import rows_from, write_rows
from tests.support import command


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(processes, "_parent", lambda: folder)
    monkeypatch.setenv("FUGAS_CACHE", str(tmp_path / "cache"))
    return folder


def abandon_a_folder(temp):
    """Leave it as `kill -9` of a node and all its processes does: whole, with its lock free."""
    with processes.private_folder() as folder:
        (folder / "values.npy").write_text("rows")
        return Path(shutil.copytree(folder, temp / "fugas-killed"))


def test_the_next_command_deletes_a_killed_ones_folder_and_no_other(temp, tmp_path):
    other = Path(tempfile.mkdtemp(prefix="fugas-", dir=temp))  # An earlier release takes no lock.
    elsewhere = abandon_a_folder(temp).rename(tmp_path / "elsewhere")
    (link := temp / "fugas-link").symlink_to(elsewhere)
    with processes.private_folder() as running:
        killed = abandon_a_folder(temp)
        with processes.private_folder() as new:
            assert set(temp.iterdir()) == {other, link, running, new}
            assert new.stat().st_mode & 0o077 == 0
    assert not killed.exists()
    assert (elsewhere / "values.npy").exists()


def test_clean_deletes_abandoned_folders_and_cached_features(temp, capsys):
    killed, file = abandon_a_folder(temp), cache_file("model", "north")
    with closing(VectorCache(file, "digest")) as cache:
        cache.vectors([b"sample"], lambda new: [np.ones(3)])
    assert file.stat().st_mode & 0o077 == 0
    assert command(capsys, "clean")[:2] == (0, f"Deleted {killed}.\nDeleted {file}.\n")
    assert (killed.exists(), file.exists()) == (False, False)
    assert "There is no cache" in command(capsys, "clean")[1]


def test_an_idle_node_drops_its_copy_of_a_table_that_has_changed(tmp_path, temp, monkeypatch):
    monkeypatch.setenv("FUGAS_SCRATCH", str(temp))
    monkeypatch.setattr(node, "LEAST_PAUSE", 0.01)
    for first, name in enumerate(("same", "edited", "deleted")):
        write_rows(tmp_path / f"{name}.csv", rows_from(100 * first, 20))
        open_site(str(tmp_path / f"{name}.csv"), name, DataSettings())
    assert len(list(temp.glob("*/"))) == 3
    write_rows(tmp_path / "edited.csv", rows_from(100, 19))
    (tmp_path / "deleted.csv").unlink()
    with node.following_the_files(temp):
        deadline = time.monotonic() + 30
        while len(list(temp.glob("*/"))) > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
    (kept,) = temp.glob("*/names.npy")
    assert b"00007" in kept.read_bytes()


def test_a_node_prints_no_id_and_no_cell_and_makes_private_files(tmp_path, capsys, monkeypatch):
    rows = [row | {"id": f"pat{n // 2}"} for n, row in enumerate(rows_from(7000, 40))]
    write_rows(data := tmp_path / "site.csv", rows)
    (key := tmp_path / "key").write_text("a" * 64)
    key.chmod(0o644)
    shown = "".join(command(capsys, "inspect", data)[1:])
    assert "pat0" in shown
    assert rows[0]["b"] in shown

    def writing_a_file(_, *arguments, **keywords):
        program = [sys.executable, "-c", f"open({str(tmp_path / 'made')!r}, 'w')"]
        return Supervised(program, *arguments, **keywords)

    monkeypatch.setattr(node, "Supervised", writing_a_file)
    config = f"client-id='north' data='{data}' tracer-key='{key}'"
    status, output, warnings = command(capsys, "node", "--node-config", config)
    assert (status, "samples to train on" in output) == (0, True)
    assert "ids each have several samples" in warnings
    assert f"may read the site's secret key {key}" in warnings
    for cell in (row[column] for row in rows for column in ("id", "b")):
        assert cell not in output + warnings
    assert (tmp_path / "made").stat().st_mode & 0o077 == 0


def bytes_beside(file):
    return b"".join(part.read_bytes() for part in file.parent.glob(f"{file.name}*"))


FILL = """
import os, sqlite3, sys
base = sqlite3.connect(sys.argv[1], isolation_level=None)
base.executescript('''
    PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;
    INSERT INTO node (node_id, public_key) VALUES (7, 'the key of a node');
    INSERT INTO objects (object_id, content) VALUES ('a', 'a delivered update');
    INSERT INTO objects (object_id, content) VALUES ('b', 'an update of a killed run');
    INSERT INTO task_logs VALUES (0, 1, 'a line of a log');
    DELETE FROM objects WHERE object_id = 'a';
''')
print(flush=True)
sys.stdin.read()
os._exit(0)
"""


def test_cleaning_the_database_leaves_its_nodes_in_one_file_and_no_message(tmp_path, capsys):
    file = tmp_path / "state.db"
    run_migrations(engine := create_engine(f"sqlite:///{file}"))
    engine.dispose()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FILL, file], **pipes) as link:
        assert link.stdout.readline()
        status, _, errors = command(capsys, "clean", "--database", file)
        assert (status, "Stop the SuperLink first" in errors) == (2, True)
    secrets = (b"a delivered update", b"an update of a killed run", b"a line of a log")
    assert all(secret in bytes_beside(file) for secret in secrets)
    assert b"the key of a node" not in file.read_bytes()

    assert command(capsys, "clean", "--database", file)[0] == 0
    assert not any(secret in bytes_beside(file) for secret in secrets)
    assert file.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(shutil.copy(file, tmp_path / "backup.db"))) as backup:
        assert backup.execute("SELECT node_id FROM node").fetchall() == [(7,)]


def test_clean_refuses_what_is_no_superlinks_database(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("no database at all, but long enough for a header" * 9)
    with closing(sqlite3.connect(tmp_path / "own.db")) as own:
        own.executescript("CREATE TABLE message (text); INSERT INTO message VALUES ('hello');")
    before = {file: file.read_bytes() for file in tmp_path.glob("*.*")}
    causes = {"no.db": "does not exist", "notes.txt": "not a database", "own.db": "not a SuperLink"}
    for name, cause in causes.items():
        status, _, errors = command(capsys, "clean", "--database", tmp_path / name)
        assert (status, cause in errors) == (2, True)
    assert {file: file.read_bytes() for file in tmp_path.glob("*.*")} == before
