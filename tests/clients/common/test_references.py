"""Tests loading a user's own code by name or path, also if its name clashes with one of ours."""

import subprocess
import sys

import pytest

from clients.common.errors import InputError
from clients.common.references import IMPORT_PATH, load_reference
from tests.flower.commands import user_environment
from tests.support import ROOT, TINY, compare


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(IMPORT_PATH, str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def write(file, text="value = 7\n"):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)


def python(folder, *arguments, **env):
    command, env = [sys.executable, *arguments], user_environment(**env)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("file", ["clients.py", "strategies/mine.py", "json.py"])
def test_a_name_that_is_taken_gets_the_reference_that_works(folder, file):
    write(folder / file)
    with pytest.raises(InputError, match=f'is taken by .* "{file}:value"'):
        load_reference(file.removesuffix(".py").replace("/", ".") + ":value")
    assert load_reference(f"{file}:value") == load_reference(f"{folder / file}:value") == 7


def test_a_method_named_by_its_path_finds_its_own_objective(folder):
    write(folder / "my strategies/mine.py", (ROOT / "examples/confusion.py").read_text())
    labels = ["my strategies/mine.py:Confusion", "examples.confusion:Confusion"]
    rows = compare(folder / "run", TINY | {"methods": labels, "recover.rounds": 0})
    assert len({rows[label, "unlearned"]["mia_auc"] for label in labels}) == 1


def test_a_missing_or_broken_file_is_named_every_time(folder):
    write(folder / "broken.py", "value = 1 / 0")
    for reference, message in 2 * [
        ("broken.py:value", "ZeroDivisionError"),
        ("a/b.py:value", f"No such file.*starts at {folder}"),
    ]:
        with pytest.raises(InputError, match=message):
            load_reference(reference)


@pytest.mark.parametrize("file", ["clients.py", "strategies/__init__.py"])
@pytest.mark.slow
def test_the_command_works_beside_a_file_of_our_name_or_says_what_hides_it(tmp_path, file):
    write(tmp_path / file)
    arguments = ("-m", "fugas_app", "compare", "--set", "train.rate=-1")
    assert "train.rate cannot be" in python(tmp_path, *arguments).stderr
    hidden = python(tmp_path, *arguments, PYTHONPATH=str(tmp_path))
    assert hidden.returncode == 2
    assert hidden.stderr.startswith(f"error: {tmp_path / file} hides the package")


@pytest.mark.slow
def test_a_script_beside_its_own_clients_file_is_told_why_strategies_cannot_load(tmp_path):
    write(tmp_path / "clients.py")
    assert "clients.py hides" in python(tmp_path, "-c", "from strategies import Fugas").stderr


@pytest.mark.parametrize("file", ["results.py", "benchmarks/mine.py", "tests/mine.py"])
@pytest.mark.slow
def test_the_checkout_hides_none_of_a_users_modules(tmp_path, file):
    write(tmp_path / file)
    name = file.removesuffix(".py").replace("/", ".")
    code = f"from clients.common.references import *; print(load_reference('{name}:value'))"
    assert python(tmp_path, "-P", "-c", code, PYTHONPATH=str(ROOT)).stdout == "7\n"
