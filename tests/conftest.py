"""Settings and fixtures that all tests share."""

import gc
import os
from collections import Counter
from functools import cache
from importlib import metadata

import pytest
import sklearn.linear_model  # noqa: F401
import torch
from hypothesis import settings
from PIL import Image
from threadpoolctl import threadpool_limits

from clients.data.site_key import user_key_file
from fugas_app.offline import QUIET
from tests.support import forget_cached_data

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
threadpool_limits(1)  # It reaches only loaded libraries, so scikit-learn is imported above.
os.environ.update(QUIET)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The same for child processes. Idle BLAS threads spin.
os.fsync = lambda _: None  # No test cuts the power, and waiting for the disk is slow.
metadata.version = cache(metadata.version)  # Every job and receipt asks for the same versions.


LONGEST_FIRST = (
    "flower/test_simulation.py",
    "flower/test_deployment.py",
    "flower/test_flwr_run.py",
    "audit/test_verdict.py",
    "pipeline/test_histories.py",
)
SLOW_FILES = ("jobs/test_fugas_undo.py",)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. With the short ones last, they end together."""
    for item in items:
        if item.path.as_posix().endswith(SLOW_FILES):
            item.add_marker("slow")
    slow_tests = Counter(
        item.path for item in items if any(map(item.get_closest_marker, ("slow", "flower")))
    )

    def place(item):
        name = f"{item.path.parent.name}/{item.path.name}"
        if name in LONGEST_FIRST:
            return 0, LONGEST_FIRST.index(name)
        return (1 if item.path.parent.name == "flower" else 2), -slow_tests[item.path]

    items.sort(key=place)


def pytest_collection_finish():
    """Keep the garbage collector from walking through the libraries' objects again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def blank_figures(monkeypatch):
    """A report's figures are built but not rendered, which saves most of the report's time."""
    dot = Image.new("1", (1, 1))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: dot.save(to, "png"))


@pytest.fixture(autouse=True, scope="session")
def _user_key(tmp_path_factory):
    """A random key would raise a false alarm now and then. A module's fixtures need it too."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.getbasetemp() / "state")
    user_key_file().parent.mkdir(parents=True)
    user_key_file().write_text("0" * 64)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, tmp_path_factory):
    """Each command is a new process in real use, so no test may see another's data."""
    monkeypatch.setenv("FUGAS_SCRATCH", "")
    monkeypatch.setenv("FUGAS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    forget_cached_data()
