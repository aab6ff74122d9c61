import os

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from fugas_app.offline import QUIET
from tests.support import forget_cached_data

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
threadpool_limits(1)
os.environ.update(QUIET)
os.fsync = lambda _: None  # No test cuts the power, and waiting for the disk is slow.


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, tmp_path_factory):
    """Each command is a new process in real use, so no test may see another's data."""
    monkeypatch.setenv("FUGAS_SCRATCH", "")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    forget_cached_data()
