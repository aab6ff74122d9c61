"""Tests presets, TOML files, `--set` and method labels, and the errors for bad ones."""

import re
import subprocess
import sys
import tomllib

import pytest

from clients.common.errors import InputError
from fugas_app.launch.submit import federation_config
from fugas_app.settings.keys import Settings, flatten
from fugas_app.settings.loading import (
    build_settings,
    from_run_config,
    parse_assignments,
    preset_names,
)
from fugas_app.settings.method_registry import built_in
from fugas_app.settings.methods import resolve, resolve_all
from tests.support import ROOT
from tools import run_config

RUN_CONFIG = dict(
    flatten(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"])
)


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_is_valid(name):
    settings = build_settings(name, {})
    assert settings.preset == name
    assert resolve_all(settings.methods, settings)[0].label == "retrain"


def test_the_list_of_keys_for_flower_is_up_to_date():
    written = run_config.PYPROJECT.read_text(encoding="utf-8")
    assert written == run_config.render(), "run python -m tools.run_config"


def test_flower_and_the_manual_list_every_setting():
    keys = set(build_settings(None, {}).flat())
    assert set(RUN_CONFIG) == keys
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("settings.md", "methods.md"))
    assert keys <= set(re.findall(r"`([a-z.-]+)`", manual))


def test_all_sources_feed_the_same_keys(tmp_path):
    text = 'preset = "fashion-noniid"\r\nseeds = [1, 2]\r\n'
    text += '[train]\r\nrate = 0.5\r\n[data]\r\npath = "x.npz"\r\n'
    (tmp_path / "my.toml").write_bytes(text.encode("utf-8-sig"))
    path = str(tmp_path / "x.npz")
    sets = parse_assignments(["seeds=1,2", "train.rate=0.5", f"data.path='{path}'"])
    flower = {
        "preset": "fashion-noniid",
        "out": "",
        "seeds": "1,2",
        "train.rate": 0.5,
        "data.path": path,
    }
    settings = build_settings(str(tmp_path / "my.toml"), {})
    assert (
        settings == build_settings("fashion-noniid", sets) == from_run_config(RUN_CONFIG | flower)
    )
    assert (settings.data.name, settings.data.split, settings.seeds) == (
        "fashion-mnist",
        "dirichlet",
        (1, 2),
    )


def test_ids_stay_text():
    assert build_settings(None, parse_assignments(["forget=007,1e3,true"])).forget == (
        "007",
        "1e3",
        "true",
    )


def test_flwr_run_takes_the_number_of_clients_from_the_federation():
    assert from_run_config(RUN_CONFIG | {"preset": "study-late"}).clients is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train.round": 3}, 'Did you mean "train.rounds"'),
        ({"train.rounds": "many"}, 'train.rounds cannot be "many". It should be a valid integer'),
        ({"train.rounds": True}, "train.rounds cannot be"),
        ({"train.rounds": 2.5}, "train.rounds cannot be"),
        ({"train.rate": -1}, "greater than 0"),
        ({"train.rate": "nan"}, "finite"),
        ({"train": 3}, 'no setting "train"'),
        ({"data.split": "non-iid"}, "'iid', 'dirichlet', 'overlap', 'shards' or 'sites'"),
        ({"seeds": "0,x"}, "seeds cannot be"),
        ({"preset": "cifar-iid"}, 'Did you mean "cifar10-iid"'),
    ],
)
def test_bad_settings(values, message):
    with pytest.raises(InputError, match=message):
        build_settings(None, values)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("fugaz", 'Did you mean "fugas"'),
        ("fugas@rat=1", 'no setting "rat" of fugas. Did you mean "rate"'),
        ("fugas@rate=-1", "rate of fugas cannot be"),
        ("fugas@rate", "has no value"),
        ("gdfa@copies=3", "multiple of 2"),
        ("nowhere:Method", "cannot load"),
        ("json:loads", "is not a method"),
    ],
)
def test_bad_methods(label, message):
    with pytest.raises(InputError, match=message):
        resolve(label, Settings())


def test_a_variant_goes_on_top_of_the_methods_section():
    options = resolve("pgd@radius-scale=2", build_settings(None, {"pgd.clip": 1})).options
    assert (options["radius-scale"], options["clip"]) == (2, 1)


def test_each_method_gets_as_many_tries_and_its_default_is_one_of_them():
    grids = {name: kind.search for name, kind in built_in().items() if kind.search}
    assert len({len(values) for _, values in grids.values()}) == 1
    for name, (key, values) in grids.items():
        task = (*built_in()[name].tasks, "classification")[0]
        assert resolve(name, Settings(task=task)).options[key] in values


@pytest.mark.parametrize(
    ("cpus", "gpus", "share"), [(2, 0, "0.0"), (16, 1, "0.125"), (3, 1, "0.333"), (16, 4, "0.333")]
)
def test_workers_share_the_gpus(cpus, gpus, share):
    assert f"client-resources-num-gpus={share} " in federation_config(Settings(), cpus, gpus)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["compare", "--set", "train.rate=-1"],
        ["compare", "--methods", "x"],
        ["forget", "nowhere", "--client", "0"],
    ],
)
@pytest.mark.slow
def test_help_and_refusals_import_neither_torch_nor_flower(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "fugas_app", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == (0 if arguments == ["--help"] else 2)
    assert "typer" in done.stderr
    assert not re.search(r"\| +(torch|flwr|sklearn)$", done.stderr, re.MULTILINE)
