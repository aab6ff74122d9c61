"""Tests requests that overlap, fail or repeat, and data that changes between them."""

import pytest

from clients.common.errors import InputError
from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from strategies import DivergedError
from tests.support import blobs, current_model, forget, receipt, run, write_sites, write_table

WRECK = {"method": "tests.own_code:RandomWeights", "changes": {"audit.max-accuracy-drop": 0.05}}


def train(out, path, clients=4, **changes):
    values = {"data.path": str(path), "clients": clients, "train.rounds": 5, "train.rate": 0.2}
    values |= {"unlearn.rounds": 1, "recover.rounds": 0, "audit.relapse-rounds": 0}
    values |= {"audit.max-accuracy-drop": 1, "record.sums": True}
    run("train", out, values | {key.replace("_", "."): value for key, value in changes.items()})


@pytest.fixture
def out(tmp_path):
    write_sites(tmp_path / "sites")
    (tmp_path / "sites/list.txt").write_text("\n".join(f"r{index}" for index in range(100)))
    train(tmp_path / "run", tmp_path / "sites")
    return tmp_path / "run"


def test_forgetting_a_client_covers_its_samples_from_a_failed_request(out):
    total = sum(load_manifest(out).clients["north"].classes.values())
    with pytest.raises(RunError, match="not adopted"):
        forget(out, lists={"north": "list.txt"}, **WRECK)
    forget(out, clients=["north"])
    assert receipt(out, 2)["forgotten"]["training-samples"] == total
    assert not load_manifest(out).outstanding()


def test_a_rebuild_settles_a_failed_request_for_good(out):
    with pytest.raises(RunError, match="not adopted"):
        forget(out, clients=["north"], **WRECK)
    forget(out, clients=["west"], method="retrain")
    assert receipt(out, 2)["also-settles"] == [1]
    forget(out, clients=["north"])
    assert len(load_manifest(out).ledger) == 2


def test_retrain_can_follow_any_other_method_once(out):
    forget(out, clients=["north"], method="federaser")
    forget(out, clients=["north"])
    for _ in range(2):
        forget(out, method="retrain")
    assert [request.method.name for request in load_manifest(out).ledger] == [
        "federaser",
        "retrain",
    ]


def test_a_request_may_name_a_client_that_is_already_forgotten_and_gone(out, tmp_path):
    forget(out, clients=["north"])
    (tmp_path / "sites/north.csv").unlink()
    forget(out, {"clients": 3}, clients=["north", "west"])
    assert load_manifest(out).forgotten().clients == ("north", "west")


def test_the_last_site_left_is_not_taken_for_a_pool(tmp_path):
    files, out = write_sites(tmp_path / "sites", north="ab", south="ab"), tmp_path / "run"
    (tmp_path / "sites/list.txt").write_text("\n".join(f"r{index}" for index in range(100)))
    train(out, tmp_path / "sites", clients=2)
    total = sum(load_manifest(out).clients["south"].classes.values())
    forget(out, lists={"south": "list.txt"})
    files["north"].unlink()
    forget(out, {"clients": 1}, clients=["north"], method="retrain")
    left = total - receipt(out, 1)["forgotten"]["training-samples"]
    assert PhaseFolder(out / "request-2/unlearned").rows()[0]["samples"] == left


def test_a_changed_pool_is_refused(tmp_path):
    pool, out = tmp_path / "pool.csv", tmp_path / "run"
    write_table(pool, *blobs(list("ab"), seed=0))
    train(out, pool)
    forget(out, clients=["1"])
    with pytest.raises(InputError, match="split anew"):
        train(out, pool, clients=5, train_rounds=6)
    pool.write_text(pool.read_text() + "new,1,2,3,4,5,6,a\n")
    with pytest.raises(InputError, match="split anew"):
        train(out, pool, train_rounds=6)


@pytest.mark.slow
def test_a_lower_rate_mends_a_training_that_diverged(out, tmp_path):
    with pytest.raises(DivergedError):
        train(tmp_path / "wild", tmp_path / "sites", train_rate=50)
    train(tmp_path / "wild", tmp_path / "sites")
    assert current_model(tmp_path / "wild").read_bytes() == current_model(out).read_bytes()
