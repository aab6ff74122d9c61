"""A program written against a release keeps working."""

import inspect
import json
import pkgutil
import re
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import typer

from clients import Objective
from strategies import UnlearningStrategy
from tests.support import ROOT, TINY, build_settings, command, run, stopping_at

REMOVED = {
    *("strategies.FugasAuto", "fugas-auto", "strategies.Task(survey)"),
    "strategies.RoundUpdates(answers)",
    *("strategies.MessageStrategy", "strategies.MessageStrategy.start", "clients.serve_unlearning"),
    *(f"strategies.Plan({key})" for key in ("rate", "batch_size", "epochs", "clients_per_round")),
    *("strategies.UnlearningStrategy.reference", "ablation-projection", "cifar10-full"),
    *("ablation-loss", "cifar10-noniid-calm", "cifar10-traced-noniid", "cifar10-memorised"),
}
"""What has gone on purpose. CHANGELOG.md has the upgrade step for each."""
RELEASED = {
    release: json.loads((ROOT / f"tests/{release}/surface.json").read_text())
    for release in ("format_1", "format_2")
}


def entries(part):
    return [
        pytest.param(name, value, id=f"{release}-{name}")
        for release, surface in RELEASED.items()
        for name, value in surface[part].items()
        if name not in REMOVED
    ]


@pytest.mark.parametrize(("name", "parameters"), entries("names"))
def test_a_name_takes_every_call_that_it_took(name, parameters):
    package, exported, *_ = name.split(".")
    assert exported in import_module(package).__all__
    found = pkgutil.resolve_name(name)
    if parameters is None:
        return
    signature = inspect.signature(found)
    parameters = [entry for entry in parameters if f"{name}({entry[0]})" not in REMOVED]
    placed = [key for key, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]
    named = [key for key, kind, _ in parameters if not kind.startswith("VAR")]
    assert list(signature.parameters)[: len(placed)] == placed
    signature.bind(**dict.fromkeys(named))
    signature.bind(**{key: 0 for key, _, optional in parameters if key in named and not optional})


def test_each_name_that_has_gone_is_in_the_changelog():
    code = " ".join(re.findall("`(.+?)`", (ROOT / "CHANGELOG.md").read_text()))
    last_words = {re.findall(r"[\w-]+", name.removesuffix(".start"))[-1] for name in REMOVED}
    assert last_words <= set(re.findall(r"[\w-]+", code))


class Peeking(Objective):
    def loss(self, model, batch):
        assert list(self.work.references) == ["original"]
        return model(batch.inputs)[0, batch.labels[0]]


class Curious(UnlearningStrategy):
    """Reads the documented members that a class does not show, but only its instances."""

    def forget_task(self):
        return self.task("forget", Peeking)

    def named_references(self):
        return {"original": self.original}

    def step(self, updates):
        self.memory["seen"] = np.array([self.plan.seed, self.plan.recipe.rate])
        assert isinstance(self.options, self.options_type)
        updates.notes["heard"] = len(updates.forgetting.clients)
        return next(iter(updates.retained))


def test_a_method_of_ones_own_finds_the_members_that_the_manual_names(tmp_path):
    run("compare", tmp_path, TINY | {"methods": [f"{__name__}:Curious"]})
    (rounds,) = tmp_path.glob("seed-0/methods/*curious*/unlearned/rounds.jsonl")
    assert [json.loads(line)["heard"] for line in rounds.read_text().splitlines()] == [1, 1]


@pytest.mark.parametrize(("name", "flags"), entries("commands"))
def test_a_command_has_its_flags_and_its_arguments_in_order(name, flags, capsys):
    with mock.patch.object(typer.Typer, "__call__", autospec=True, side_effect=SystemExit) as call:
        command(capsys)
    found = [p.opts[0] for p in typer.main.get_command(call.call_args[0][0]).commands[name].params]
    assert set(flags) <= set(found)
    arguments = [[flag for flag in side if flag[0] != "-"] for side in (flags, found)]
    assert arguments[1][: len(arguments[0])] == arguments[0]


@pytest.mark.parametrize("release", RELEASED)
def test_every_key_is_accepted(release):
    keys = RELEASED[release]["keys"]
    found = build_settings(None, keys).flat()
    assert {key: found[key] for key in keys} == keys


@pytest.mark.parametrize(("preset", "changes"), entries("presets"))
def test_a_preset_has_its_data_and_its_model(preset, changes):
    found, then = build_settings(preset, {}).flat(), build_settings(None, changes).flat()
    keys = ("data.name", "data.split", "model", "task")
    assert [found[key] for key in keys] == [then[key] for key in keys]


@pytest.mark.parametrize("release", RELEASED)
def test_every_method_has_its_options(release, tmp_path):
    methods = {
        m: options for m, options in RELEASED[release]["methods"].items() if m not in REMOVED
    }
    with pytest.raises(KeyboardInterrupt):
        run("compare", tmp_path, TINY | {"methods": [*methods]}, reporter=stopping_at("train 1/"))
    recorded = json.loads((tmp_path / "manifest.json").read_text())["methods"]
    found = {method["label"]: method["options"] for method in recorded}
    for method, options in methods.items():
        assert options.keys() <= found[method].keys(), method


def test_the_results_have_every_column(tmp_path):
    run("compare", tmp_path, TINY | {"methods": "retrain", "audit.second-retrain": False})
    found = (tmp_path / "results.csv").read_text().splitlines()[0].split(",")
    assert {column for surface in RELEASED.values() for column in surface["columns"]} <= {*found}
