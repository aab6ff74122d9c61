"""What `status`, and later requests, remember of a request's doubts, harm and flags."""

import shutil

import pytest

from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from tests.support import (
    NO_CURVES,
    copy_of,
    findings,
    forget,
    models_in,
    run,
    stopping_at,
    write_sites,
)

pytestmark = pytest.mark.slow
DEFAULT = {"method": None, "keep_old": False}
TRAINED = "training-1/model.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    write_sites(folder / "sites", **dict.fromkeys(("north", "east", "south", "west"), "abc"))
    values = {"data.path": str(folder / "sites"), "clients": 4, "train.rounds": 8}
    run("train", folder / "run", NO_CURVES | values | {"recover.rounds": 0, "audit.samples": 0})
    return folder


@pytest.fixture
def out(trained, tmp_path):
    sites = shutil.copytree(trained / "sites", tmp_path / "sites")
    return copy_of(trained / "run", tmp_path / "run", sites)


def states(out):
    return {client["id"]: client["state"] for client in status_of(out)["clients"]}


def test_a_proof_lapses_once_the_leavers_rows_are_at_another_site(out, tmp_path):
    forget(out, clients=["west"], **DEFAULT)
    assert states(out)["west"] == "forgotten"
    rows = (tmp_path / "sites/west.csv").read_text().splitlines(keepends=True)[1:]
    with (tmp_path / "sites/east.csv").open("a") as file:
        file.writelines(f"w{row}" for row in rows)
    forget(out, clients=["south"], confirmed=("east",), **DEFAULT)
    assert "vouched" in findings(out, 2)
    assert (states(out)["west"], states(out)["south"]) == ("left, not proven", "forgotten")


def test_keep_old_outlasts_an_interruption(out):
    with pytest.raises(KeyboardInterrupt):
        forget(out, clients=["west"], method=None, reporter=stopping_at("unlearn 2/"))
    forget(out, clients=["west"], **DEFAULT)
    assert TRAINED in models_in(out)


def test_a_poor_model_is_no_yardstick_by_which_to_purge_a_good_one(out):
    for client in ("west", "south"):
        forget(out, {"train.rate": 1e-9}, clients=[client], **DEFAULT)
    assert status_of(out)["requests"][0]["utility-fell"]
    assert [request.purges for request in load_manifest(out).ledger] == [False, False]
    assert TRAINED in models_in(out)


def test_a_site_that_a_retraining_did_without_is_shown_until_it_is_back(out):
    forget(out, clients=["west"], without=("east",), **DEFAULT)
    assert states(out)["east"] == "left out of the current model"
    assert status_of(out)["next"]
    forget(out, method="retrain", keep_old=False)
    assert (states(out)["east"], status_of(out)["next"]) == ("taking part", [])
