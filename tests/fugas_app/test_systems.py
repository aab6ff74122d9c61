"""Tests that an unsupported operating system is refused."""

import platform

import pytest

import fugas_app
from clients.common.errors import InputError
from tests.support import TINY, command, run


def test_windows_is_refused_at_every_entry_before_anything_is_written(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    status, _, errors = command(capsys, "train", "--out", tmp_path / "run")
    assert (status, "does not run on Windows" in errors) == (2, True)
    with pytest.raises(InputError, match="does not run on Windows"):
        fugas_app.train(out=tmp_path / "run")
    with pytest.raises(InputError, match="does not run on Windows"):
        run("train", tmp_path / "run", TINY)
    assert not any(tmp_path.iterdir())
