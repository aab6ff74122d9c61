"""Tests which edits of a user's own code change its digest."""

import linecache
import sys

import pytest

from clients.common.references import load_reference
from fugas_app.settings.code_digest import differ, source_digest

CODE = """
from clients import Objective
from strategies import UnlearningStrategy
SCALE = 1

class Loss(Objective):
    def loss(self, model, batch):
        return -SCALE * super().loss(model, batch)

class Mine(UnlearningStrategy):
    guarded_recovery = True

    def forget_task(self):
        return self.task("forget", f"{__name__}:Loss", rate=0.001)

seeds = [0]
"""


@pytest.fixture
def in_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(code):
        (file := tmp_path / "mine.py").write_text(code)
        sys.modules.pop(str(file), None)
        return load_reference(f"{file}:Mine")

    return load


@pytest.fixture
def in_cell(monkeypatch):
    """As IPython runs a cell: in `__main__`, with the source in `linecache` alone."""

    def load(code):
        name, names = f"<cell {hash(code)}>", {"__name__": "__main__"}
        monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(True), name))
        exec(compile(code, name, "exec"), names)
        return names["Mine"]

    return load


@pytest.mark.parametrize("place", ["in_file", "in_cell"])
@pytest.mark.parametrize(
    "edit", [("0.001", "0.002"), ("-SCALE", "SCALE"), ("SCALE = 1", "SCALE = 2"), ("True", "False")]
)
def test_an_edit_of_the_method_or_its_objective_shows(request, place, edit):
    load = request.getfixturevalue(place)
    first, again, edited = (source_digest(load(c)) for c in (CODE, CODE, CODE.replace(*edit)))
    assert (differ(first, again), differ(first, edited)) == (False, True)


def test_the_rest_of_a_cell_or_script_does_not_count(in_cell):
    assert source_digest(in_cell(CODE)) == source_digest(in_cell(CODE.replace("[0]", "[0, 1]")))


def test_an_edit_counts_only_once_it_is_loaded(in_file, tmp_path):
    before = source_digest(method := in_file(CODE))
    (tmp_path / "mine.py").write_text(CODE.replace("0.001", "0.002"))
    assert source_digest(method) == before


@pytest.mark.parametrize("stored", [None, "cpython-311 0123456789abcdef"])
def test_an_earlier_releases_digest_shows_no_edit(in_file, stored):
    assert not differ(stored, source_digest(in_file(CODE)))
