"""A retraining is certain only from first weights that never saw the sites' data."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from clients.common.errors import InputError
from fugas_app.rounds.first_weights import origin_of
from fugas_app.store.manifest_file import load_manifest
from tests.certificates import issued
from tests.hub import own_hub
from tests.sites import LEAN, write_rows
from tests.support import command, findings, forget, receipt, run, write_sites

ORIGINS = {"pretrained", "base-model", "starting-point"}
WORD = {"public-weights": True}


def drawn():
    return nn.Linear(6, 5)


def loaded():
    (model := drawn()).load_state_dict(load_file("start.safetensors"))
    return model


def loaded_under_a_new_head():
    return nn.Sequential(loaded().requires_grad_(False), nn.Linear(5, 5))


def loaded_and_jittered():
    model = loaded()
    for parameter in model.parameters():
        parameter.data += 1e-4 * torch.randn_like(parameter)
    return model


def with_loaded_statistics():
    (norm := nn.BatchNorm1d(5)).running_mean.copy_(loaded().bias.detach())
    return nn.Sequential(drawn(), norm)


def recurrent():
    model = nn.LSTM(6, 5)
    nn.init.zeros_(model.bias_ih_l0)[5:10].data.fill_(1)
    return model


def identity():
    nn.init.eye_((model := drawn()).weight)
    return nn.Sequential(model, nn.LayerNorm(5), nn.BatchNorm1d(5), nn.PReLU())


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())


@pytest.fixture
def values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sites(tmp_path / "sites")
    save_file(drawn().state_dict(), "start.safetensors")
    return LEAN | {"data.path": str(tmp_path / "sites"), "clients": 4}


@pytest.fixture
def texts(tmp_path):
    from tests.tiny_transformers import sentences

    for seed, site in enumerate(("north", "east", "south")):
        rows = [{"text": t, "label": name} for t, name in zip(*sentences(20, seed), strict=True)]
        write_rows(tmp_path / f"sites/{site}.csv", rows)
    return LEAN | {"data.path": str(tmp_path / "sites"), "data.text-column": "text"}


def origins(out, client, changes=None):
    """Honour a default request, and return what its receipt says of the first weights."""
    forget(out, changes, clients=[client], method=None, keep_old=False)
    number = len(load_manifest(out).ledger)
    assert receipt(out, number)["verdict"] == "retrained"
    found = ORIGINS & findings(out, number).keys()
    assert ORIGINS & issued(out, number).codes.keys() == found
    return found


def assert_it_is_recorded_and_stops(out, client):
    before = load_manifest(out)
    with pytest.raises(InputError, match="--set public-weights=true"):
        forget(out, clients=[client], method=None)
    after = load_manifest(out)
    assert (after.current, after.ledger) == (before.current, before.ledger)
    assert after.outstanding().clients == (client,)


def test_a_function_is_taken_to_load_weights_only_if_it_does(tmp_path, values):
    run("train", out := tmp_path / "run", values | {"model": f"{__name__}:drawn"})
    manifest, loading = load_manifest(out), []
    loaders = [loaded, loaded_under_a_new_head, loaded_and_jittered, with_loaded_statistics]
    for function in (drawn, recurrent, identity, lazy, *loaders):
        named = {"model": f"{__name__}:{function.__name__}"}
        manifest.settings = manifest.settings.model_copy(update=named)
        loading += [function] if origin_of(manifest) else []
    assert loading == loaders
    assert origins(out, "north") == set()


@pytest.mark.parametrize(
    "start",
    [
        {"model": f"{__name__}:loaded"},
        {"model": f"{__name__}:drawn", "weights": "start.safetensors"},
    ],
)
def test_loaded_weights_need_the_operators_word_which_then_lasts(tmp_path, values, capsys, start):
    run("train", out := tmp_path / "run", values | start)
    for flags, code in (([], "starting-point"), (["--set=public-weights=true"], None)):
        said = command(capsys, "forget", out, "--client=north", "--dry-run", "--json", *flags)[1]
        facts = json.loads(said)
        assert (facts["stops"] and facts["stops"]["code"], facts["is-certain"]) == (code, not code)
    assert_it_is_recorded_and_stops(out, "north")
    assert origins(out, "north", WORD) == {"pretrained"}
    if "weights" in start:  # The run keeps its own copy of clean first weights.
        (tmp_path / "start.safetensors").unlink()
    run("train", out, values | start | {"train.rounds": 2})
    assert origins(out, "east") == {"pretrained"}


@pytest.mark.slow
def test_a_model_from_a_folder_needs_the_operators_word(tmp_path, texts):
    from tests.tiny_transformers import save

    run("train", out := tmp_path / "run", texts | {"model": save(tmp_path / "bert", "bert")})
    assert_it_is_recorded_and_stops(out, "north")
    assert origins(out, "north", WORD) == {"pretrained"}


@pytest.mark.slow
def test_a_hub_model_is_clean_at_its_recorded_revision_only(tmp_path, texts):
    from tests.tiny_transformers import save

    with own_hub(tmp_path / "hub") as hub:
        first = save(hub("tiny/bert", "1" * 40), "bert")
        run("train", out := tmp_path / "run", texts | {"model": "hf:tiny/bert"})
        assert origins(out, "north") == {"base-model"}
        assert findings(out, 1)["base-model"]["revision"] == "1" * 40
        assert '"tiny/bert"' in issued(out, 1).codes["base-model"]
        shutil.copytree(first, hub("tiny/bert", "2" * 40))
        assert_it_is_recorded_and_stops(out, "east")
