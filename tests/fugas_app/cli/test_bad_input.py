"""Tests that bad input is refused before Flower starts, with status 2 and nothing changed."""

import shutil

import pytest

from fugas_app.launch import submit
from fugas_app.store.files import COMMAND_LOCK, locked
from tests.support import TINY, command, compare, run, snapshot, write_sites


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    compare(folder / "compared", TINY | {"methods": "fugas"})
    write_sites(folder / "sites")
    run(
        "train",
        folder / "trained",
        {"data.path": str(folder / "sites"), "clients": 4, "train.rounds": 2},
    )
    (folder / "cut.npz").write_bytes(b"PK\x03\x04 cut")
    (folder / "bad.toml").write_text("[train]\nrounds = \n")
    (folder / "list.txt").write_text("r1\nr9999\n")
    (folder / "taken.safetensors").write_text("precious")
    shutil.copytree(folder / "trained", folder / "future")
    manifest = folder / "future/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format-version": 4', '"format-version": 5'))
    return folder


def fugas(line, monkeypatch, capsys):
    monkeypatch.setattr(submit, "submit", lambda *_: pytest.fail("Flower was started"))
    status, _, errors = command(capsys, *line.split())
    return status, errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare --set modle=mlp", 'Did you mean "model"'),
        ("compare --methods fugas,pdg", 'Did you mean "pgd"'),
        ("compare bad.toml", "line 2"),
        ("compare missing.toml", "No such file"),
        ("compare --set forget=10", 'client "10" does not take part'),
        ("compare --set clients=2 --set forget=0,1", "forget every client"),
        ("compare --set clients=5000", "cannot serve 5,000 clients"),
        ("compare --set data.path=nowhere", "does not exist"),
        ("compare --set data.path=cut.npz", "damaged or cut short"),
        ("compare --set data.name=cifar", 'Did you mean "cifar10"'),
        ("compare --set model=resnet81", "there is no model"),
        ("compare --set backdoor.size=99", "does not fit"),
        ("compare --set backdoor.target=cat", 'no class "cat"'),
        ("compare --set weights=cut.npz", "Pickled checkpoints are never opened"),
        ("compare --set data.mean=0,0", "data.mean needs one value"),
        ("compare --superlink nowhere", "config.toml"),
        ("compare quickstart --out compared", "holds a different run"),
        ("compare --out compared --set fugas.rate=0.3", "fugas@rate=0.3"),
        ("compare --out trained", "holds a run of fugas train"),
        ("compare --out sites", "holds other files"),
        ("compare --out cut.npz", "is a file"),
        ("compare --class cat", 'no class "cat"'),
        ("compare --samples 0=0.1%", "0.1% of its 120 samples is none"),
        ("compare --samples 0=101%", "more than all"),
        ("compare --samples 0", "ID=FILE or ID=30%"),
        ("compare --client 1 --then client:1", "named again"),
        ("compare --client each --then class:1", "cannot begin a sequence"),
        ("compare --then 1", "Write client:ID"),
        ("compare --class 1 --set backdoor.plant=true", "a backdoor needs one request"),
        ("compare --set data.split=shards --set clients=3", "Set it from 4 to 10"),
        ("compare --methods fugas-undo@rounds=3", "decides its own rounds"),
        ("compare --methods fugas@batch-size=0", "batch-size of fugas cannot be"),
        ("compare --out compared --redo fugs", 'Did you mean "fugas"'),
        ("compare --from compared --set train.rate=0.3", "Leave out --from"),
        ("compare --from trained", "holds a run of fugas train"),
        ("compare --name Ours", "fugas as Ours"),
        ("tune --methods fugas --grid rat=1,2", 'no setting "rat" of fugas'),
        ("tune --methods examples.confusion:Confusion", "declares no search"),
        ("tune --set audit.samples=0", "audit.samples cannot be 0"),
        ("export compared model.safetensors", "say which model"),
        ("export compared model.safetensors --method fugas --seed 7", "--seed 0"),
        ("report compared trained", "holds a run of fugas train"),
        ("report compared compared --out sites", "Choose a new folder"),
        ("tune --seeds 0", "seeds from 100"),
        ("train --set data.path=sites --set model=cnn4", "needs images"),
        ("train --out trained --set train.rounds=1", "trained for 2 rounds"),
        ("train --out trained --set model=resnet18", "holds a different run"),
        ("compare --set train.optimizer=adamw --set train.momentum=0.9", "train.momentum is for"),
        ("train --set train.server-rate=0.1", "train.server-rate is for"),
        ("compare --set train.optimizer=adam", "train.optimizer cannot be"),
        ("compare --set train.rate-decay=1.5", "train.rate-decay cannot be"),
        ("compare --set data.augment=crop,rotate", "data.augment cannot be"),
        ("compare --set fugas.rate=-1", "fugas.rate cannot be"),
        ("compare --set fugs.rate=1", 'Did you mean "fugas.rate"'),
        ("compare --set retrain.rounds=1", 'no setting "retrain.rounds"'),
        ("train --set data.path=sites --set data.augment=flip", "data.augment is for images"),
        ("train --set data.path=sites --set model=resnet18-cifar", "needs images"),
        ("train --out trained --set data.augment=crop", "data.augment is for images"),
        ("forget trained --client west --set data.augment=crop", "data.augment is for images"),
        ("compare --set audit.metrics=f1", "Write module:function"),
        ("compare --set audit.metrics=json:loads", "parameters are among"),
        ("compare --set tracer.strength=16", "tracer.strength cannot be"),
        ("check nothing.safetensors", "does not exist"),
        ("forget trained", "say what to forget"),
        ("forget trained --client nort", 'Its clients are "east", "north", "south", "west"'),
        ("forget trained --class z", 'no class "z"'),
        ("forget trained --samples north=../list.txt", 'line 2: this client has no sample "r9999"'),
        (
            "forget trained --client north --client east --client south --client west",
            "every client",
        ),
        ("forget compared --client 0", "holds a run of fugas compare"),
        ("report sites", "holds no run"),
        ("report future", "format version 5"),
        ("export trained model.pt", ".safetensors"),
        ("export trained taken.safetensors", "holds something else"),
    ],
)
def test_bad_input(line, message, stored, monkeypatch, capsys):
    monkeypatch.chdir(stored)
    monkeypatch.setenv("FLWR_HOME", str(stored / "flower"))
    before = snapshot(stored)
    status, errors = fugas(line, monkeypatch, capsys)
    assert status == 2
    assert message in errors
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert snapshot(stored) == before
    assert not (stored / "runs").exists()


@pytest.mark.parametrize("line", ["train --out trained", "purge trained --yes", "report trained"])
def test_a_second_command_on_one_folder_is_refused(line, stored, monkeypatch, capsys):
    monkeypatch.chdir(stored)
    with locked(stored / "trained", COMMAND_LOCK):
        status, errors = fugas(line, monkeypatch, capsys)
    assert status == 2
    assert "another command is working" in errors
