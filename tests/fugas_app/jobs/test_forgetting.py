"""Tests training, forgetting, training on, exporting and purging, on sites with their own CSVs."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from clients import build_model
from fugas_app.cli import export
from fugas_app.cli.purge import purge_folder
from fugas_app.errors import RunError
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays
from tests import own_code
from tests.support import (
    NO_CURVES,
    Recorder,
    blobs,
    copy_of,
    current_model,
    findings,
    forget,
    known_classes,
    predict,
    receipt,
    run,
    snapshot,
    stopping_at,
    write_sites,
    write_table,
)


@pytest.fixture
def sites(tmp_path):
    write_sites(tmp_path / "sites")
    return tmp_path / "sites"


def train(out, sites, changes=None, **how):
    values = {
        "data.path": str(sites),
        "clients": 4,
        "train.rounds": 10,
        "train.rate": 0.2,
        "fugas.rate": 0.2,
    }
    values |= {"data.holdout": 0.35, "recover.rounds": 3, "record.sums": True} | NO_CURVES
    return run("train", out, values | (changes or {}), **how)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    write_sites(sites := tmp_path_factory.mktemp("sites"))
    train(out := tmp_path_factory.mktemp("trained"), sites)
    return out


@pytest.fixture
def out(trained, tmp_path, sites):
    return copy_of(trained, tmp_path / "run", sites)


def test_two_requests_in_a_row_and_then_more_training(out, sites):
    assert known_classes(out) == "abcde"
    hashes = [sha256_of(current_model(out))]
    for number, (client, left) in enumerate((("north", "abce"), ("east", "abc")), start=1):
        forget(out, clients=[client])
        hashes.append(sha256_of(current_model(out)))
        assert known_classes(out) == left
        written = receipt(out, number)
        assert [written[key]["sha256"] for key in ("model-before", "model-after")] == hashes[-2:]
        assert [written["audit"][i]["verdict"] for i in (0, -1)] == [
            "not-forgotten",
            "class-removed",
        ]
        assert written["audit"][-1]["accuracy"] > 0.95
    forget(out, clients=["east"])
    assert len(load_manifest(out).ledger) == 2
    (sites / "north.csv").write_text("a forgotten client's data is not even opened")
    train(out, sites, {"train.rounds": 20})
    assert known_classes(out) == "abc"
    assert [row["round"] for row in PhaseFolder(out / "training-2").rows()] == list(range(11, 21))


@pytest.mark.parametrize("method", ["retrain", "federaser"])
@pytest.mark.slow
def test_the_ledger_keeps_earlier_requests_out_of_a_later_rebuild(out, method):
    forget(out, classes=["d"])
    forget(out, clients=["east"], method=method)
    assert known_classes(out) == "abc"


def test_a_class_request_reaches_every_client_that_has_the_class(out):
    forget(out, classes=["a"], method="fugas")
    assert known_classes(out) == "bcde"
    assert (
        receipt(out, 1)["audit"][-1]["f_acc"]
        < 0.05
        < 0.95
        < receipt(out, 1)["audit"][-1]["accuracy"]
    )


def train_with_odd_rows(out, sites, changes=None):
    """Sixty of a site's rows teach something that no other data does: this region is "e"."""
    odd, usual = blobs(["f"], seed=5, count=60)[0], blobs(list("abc"), seed=6)
    write_table(sites / "west.csv", np.vstack([odd, usual[0]]), [*"e" * 60, *usual[1]])
    train(out, sites, changes)
    assert np.mean(predict(out, odd) == "e") > 0.9
    (sites / "gone.txt").write_text("\n".join(f"r{index}" for index in range(60)))
    return odd


@pytest.mark.slow
def test_an_undone_sample_request_ends_near_retrain(tmp_path, sites):
    shares = []
    for seed in range(3):
        default, rebuilt = tmp_path / f"default-{seed}", tmp_path / f"rebuilt-{seed}"
        odd = train_with_odd_rows(default, sites, {"seeds": seed})
        shutil.copytree(default, rebuilt)
        forget(default, lists={"west": "gone.txt"})
        forget(rebuilt, lists={"west": "gone.txt"}, method="retrain")
        assert known_classes(default) == "abcde"
        shares.append([np.mean(predict(out, odd) == "e") for out in (default, rebuilt)])
    left, target = np.mean(shares, axis=0)
    assert abs(left - target) < (1 - target) / 3


def test_a_sample_request_holds_after_the_list_is_gone(tmp_path, sites):
    out = tmp_path / "run"
    odd = train_with_odd_rows(out, sites)
    forget(out, lists={"west": "gone.txt"}, method="fugas")
    (sites / "gone.txt").unlink()
    assert np.mean(predict(out, odd) == "e") < 0.2
    assert known_classes(out) == "abcde"
    assert receipt(out, 1)["forgotten"]["samples"] == {"west": 60}
    train(out, sites, {"train.rounds": 12})
    assert "e" not in load_manifest(out).clients["west"].classes


def test_a_model_that_lost_too_much_is_not_adopted(out, sites):
    before = current_model(out)
    with pytest.raises(RunError, match=r"(?s)not adopted.*recover\.rounds"):
        forget(out, {"recover.rounds": 0}, clients=["north"], method="tests.own_code:RandomWeights")
    assert (current_model(out), receipt(out, 1)["status"]) == (before, "rejected")
    reporter = Recorder()
    train(out, sites, {"train.rounds": 11}, reporter=reporter)
    assert "north" not in read_arrays(out / "training-2/history.safetensors")[0]
    assert "still open" in reporter.warnings[0]
    forget(out, clients=["north"])
    assert known_classes(out) == "abce"
    assert not load_manifest(out).outstanding()


@pytest.mark.parametrize("method", ["retrain", "federaser", "continue"])
@pytest.mark.slow
def test_a_client_that_is_gone_for_good(out, sites, method):
    (sites / "north.csv").unlink()
    with pytest.raises(RunError, match='"north" holds data to forget'):
        forget(out, {"clients": 3}, clients=["north"], method="fugas")
    forget(out, {"clients": 3}, clients=["north"], method=method)
    number, is_certain = len(load_manifest(out).ledger), method == "retrain"
    assert receipt(out, number)["verdict"] == ("retrained" if is_certain else "inconclusive")
    assert ("not-measured" in findings(out, number)) != is_certain
    assert method == "continue" or known_classes(out) == "abce"


def test_an_interrupted_request_resumes_to_the_same_weights(out, tmp_path):
    shutil.copytree(out, tmp_path / "calm")
    forget(tmp_path / "calm", clients=["north"])
    for moment in ("unlearn 4/", "recover 1/", "relapse 1/"):
        with pytest.raises(KeyboardInterrupt):
            forget(out, clients=["north"], reporter=stopping_at(moment))
    forget(out, clients=["north"])
    assert len(load_manifest(out).ledger) == 1
    assert current_model(out).read_bytes() == current_model(tmp_path / "calm").read_bytes()


def test_training_in_two_goes_equals_training_in_one(out, sites, tmp_path):
    for rounds in (4, 10):
        train(tmp_path / "twice", sites, {"train.rounds": rounds})
    assert current_model(out).read_bytes() == current_model(tmp_path / "twice").read_bytes()


@pytest.mark.usefixtures("blank_figures")
def test_purge_asks_first_and_leaves_a_working_run(out, sites, capsys):
    forget(out, clients=["north"])
    before = snapshot(out)
    purge_folder(out, confirmed=lambda: False)
    assert snapshot(out) == before
    listed = capsys.readouterr().out
    assert "training-1/model.safetensors" in listed
    assert "--database" in listed
    purge_folder(out, confirmed=lambda: True)
    left = {file.relative_to(out).as_posix() for file in out.rglob("*.safetensors")}
    assert left == {
        "initial.safetensors",
        "training-1/history.safetensors",
        "request-1/recovered/model.safetensors",
        *(f"request-1/recovered/sums/3-{site}.safetensors" for site in ("east", "south", "west")),
    }
    assert "north" not in read_arrays(out / "training-1/history.safetensors")[0]
    forget(out, clients=["east"], method="federaser", report=True)
    assert known_classes(out) == "abc"


@pytest.mark.parametrize(("method", "training_rounds"), [("fugas", 1)])
@pytest.mark.slow
def test_resnet_trained_elsewhere_with_batchnorm_dropout_and_a_frozen_layer(
    tmp_path, method, training_rounds
):
    torch.manual_seed(0)
    start = own_code.partly_frozen_resnet(3).state_dict()
    save_file(start, tmp_path / "start.safetensors")
    values = {
        "data.name": "tests.own_code:pictures",
        "model": "tests.own_code:partly_frozen_resnet",
        "clients": 3,
    }
    values |= {
        "weights": str(tmp_path / "start.safetensors"),
        **NO_CURVES,
        "train.rounds": 0,
        "train.batch-size": 8,
    }
    values |= {
        "unlearn.rounds": 1,
        "recover.rounds": 0,
        "audit.relapse-rounds": 0,
        "audit.max-accuracy-drop": 1,
    }
    for name in ("one", "two"):
        run("train", tmp_path / name, values)
        forget(tmp_path / name, clients=["0"], method=method)
        export.export(tmp_path / name, tmp_path / f"{name}.safetensors")
    end = load_file(tmp_path / "one.safetensors")
    own_code.partly_frozen_resnet(3).load_state_dict(end)
    assert torch.equal(end["conv1.weight"], start["conv1.weight"])
    assert not torch.equal(end["layer1.0.conv1.weight"], start["layer1.0.conv1.weight"])
    assert not torch.equal(end["bn1.running_mean"], start["bn1.running_mean"])
    assert torch.equal(end["bn1.num_batches_tracked"], torch.tensor(2 * training_rounds))
    assert sha256_of(tmp_path / "one.safetensors") == sha256_of(tmp_path / "two.safetensors")


def test_a_torchvision_model_by_name():
    assert build_model("resnet18", (3, 32, 32), 7).fc.out_features == 7
