"""A program written against the release keeps working."""

import inspect
import json
import pkgutil
from importlib import import_module

import pytest
import typer

from fugas_app.cli.app import app
from fugas_app.report.results import COLUMNS
from fugas_app.settings.methods import resolve
from fugas_app.settings.sources import build_settings
from strategies import Plan, Task
from tests.support import ROOT

RELEASED = json.loads((ROOT / "tests/format_1/surface.json").read_text())


@pytest.mark.parametrize(("name", "parameters"), RELEASED["names"].items())
def test_a_name_takes_every_call_that_it_took(name, parameters):
    package, exported, *_ = name.split(".")
    assert exported in import_module(package).__all__
    found = pkgutil.resolve_name(name)
    if parameters is None:
        return
    signature = inspect.signature(found)
    placed = [key for key, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]
    named = [key for key, kind, _ in parameters if not kind.startswith("VAR")]
    assert list(signature.parameters)[: len(placed)] == placed
    signature.bind(**dict.fromkeys(named))
    signature.bind(**{key: 0 for key, _, optional in parameters if key in named and not optional})


def test_the_training_keywords_keep_their_defaults_and_can_be_read_back():
    for kind in (Plan, Task):
        usual, changed = kind(), kind(rate=-0.3, batch_size=7, epochs=0.5)
        assert (usual.rate, usual.batch_size, usual.epochs) == (0.05, 32, 1)
        assert (changed.rate, changed.batch_size, changed.epochs) == (-0.3, 7, 0.5)


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items())
def test_a_command_has_its_flags_and_its_arguments_in_order(command, flags):
    found = [p.opts[0] for p in typer.main.get_command(app).commands[command].params]
    assert set(flags) <= set(found)
    arguments = [[flag for flag in side if flag[0] != "-"] for side in (flags, found)]
    assert arguments[1][: len(arguments[0])] == arguments[0]


def test_every_key_is_accepted_and_has_its_default():
    for given in ({}, RELEASED["keys"]):
        found = build_settings(None, given).flat()
        assert {key: found[key] for key in RELEASED["keys"]} == RELEASED["keys"]


@pytest.mark.parametrize(("preset", "changes"), RELEASED["presets"].items())
def test_a_preset_means_what_it_meant(preset, changes):
    assert build_settings(preset, {}).flat() == build_settings(None, {}).flat() | changes


@pytest.mark.parametrize(("method", "options"), RELEASED["methods"].items())
def test_a_method_has_its_options(method, options):
    assert options.items() <= resolve(method, build_settings(None, {})).options.items()


def test_the_columns_keep_their_places():
    assert list(COLUMNS[: len(RELEASED["columns"])]) == RELEASED["columns"]
