"""Tests that a purge is on record, that no failure leaves data behind, and who can read a run."""

import json
import os
import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

from fugas_app import Forgettable
from fugas_app.cli.purge import purge_folder
from fugas_app.operations.status import status_of
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.purge import OUT_OF_REACH
from fugas_app.store.signing import opened, read_public_key
from tests.failures import each_failure
from tests.own_apps import WatchedGrid, initial
from tests.sites import SMALL, Sites
from tests.support import ROOT, command, receipt, stopping_at


@pytest.fixture
def sites(tmp_path):
    sites = Sites.of_tables(tmp_path, **SMALL)
    sites.train(1)
    return sites


def files_in(out):
    """Without those whose names change from run to run."""
    found = {file.relative_to(out).as_posix() for file in out.rglob("*") if file.is_file()}
    return {name for name in found if not name.startswith("inbox") and "manifest" not in name}


@pytest.mark.usefixtures("blank_figures")
def test_a_purge_is_signed_and_shown_everywhere(sites, capsys):
    out = sites.out
    sites.forget("fugas-undo", clients=["north"], report=True)
    assert "no purge is on record" in (out / "report.html").read_text()
    before = files_in(out)
    assert command(capsys, "purge", out, "--yes")[0] == 0
    file = out / "receipts/purge-1.json"
    signed = opened(file.read_bytes(), read_public_key(out / "signing.pub"))
    deleted = signed["deleted"]
    assert {*deleted["models"], *deleted["scores"]} == before - files_in(out)
    assert deleted["class-counts"] == ["north"]
    assert signed["out-of-reach"] == list(OUT_OF_REACH)
    assert signed["last-receipt-sha256"] == sha256_of(out / "receipts/request-1.json")
    assert status_of(out)["requests"][0]["purged"] == signed["finished-at"]
    shown = [(out / name).read_text() for name in ("report.html", "fugas.log")]
    for text in (*shown, command(capsys, "status", out)[1]):
        assert "Purge 1, for the requests up to number 1, deleted earlier models" in text
    assert "signed purges (1)" in command(capsys, "verify", out)[1]
    assert "is left to purge" in command(capsys, "purge", out, "--yes")[1]
    sites.forget(clients=["west"])
    assert [p["receipt-sha256"] for p in receipt(out, 2)["earlier-purges"]] == [sha256_of(file)]
    assert [bool(request["purged"]) for request in status_of(out)["requests"]] == [True, False]


@pytest.mark.parametrize("forgery", ["edited", "edited with its hash", "dropped"])
def test_verify_notices_a_forged_purge(sites, capsys, forgery):
    sites.forget(clients=["north"])
    purge_folder(sites.out, lambda: True)
    sites.forget(clients=["west"])
    file, manifest = sites.out / "receipts/purge-1.json", load_manifest(sites.out)
    file.write_text(file.read_text().replace("anything sent to W&B", "nothing"))
    if forgery == "dropped":
        file.unlink()
        manifest.purges.clear()
    elif forgery == "edited with its hash":
        manifest.purges[0].receipt_sha256 = sha256_of(file)
    manifest.save(sites.out)
    status, _, errors = command(capsys, "verify", sites.out)
    causes = {"edited": "not the receipt", "dropped": "no longer on record"}
    assert status == 1
    assert causes.get(forgery, "changed since it was signed") in errors


def test_a_lost_key_stops_a_purge_before_it_deletes_and_can_be_replaced(sites, capsys):
    out = sites.out
    sites.forget(clients=["north"])
    purge_folder(out, lambda: True)
    sites.forget(clients=["west"])
    (out / "signing.key").unlink()
    before = files_in(out)
    status, _, errors = command(capsys, "purge", out, "--yes")
    assert (status, files_in(out)) == (2, before)
    assert "signing.key is missing" in errors
    (out / "signing.pub").unlink()
    purge_folder(out, lambda: True)
    status, said, _ = command(capsys, "verify", out)
    assert status == 0
    assert "Purge 1 was signed with another key" in said


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "kill"])
def test_a_purge_that_is_cut_short_claims_nothing_and_ends_with_the_whole_list(sites, kind):
    out = sites.out
    sites.forget("continue", lists=sites.write_list("north", ["id", "00003"]))
    sites.forget("continue", clients=["west"])
    ends = []

    def end():
        listed = json.loads((out / "receipts/purge-1.json").read_text())["deleted"]
        return files_in(out), {kind: listed[kind] for kind in listed.keys() - {"drafts"}}

    for _ in each_failure(out, kind, lambda: purge_folder(out, lambda: True)):
        facts = status_of(out)
        assert not facts["problems"]
        if facts["requests"][0]["purged"]:
            assert not [*out.glob("training-1/model*"), *out.glob("**/sums")]
        else:
            assert "fugas purge" in facts["next"][-1]
        purge_folder(out, lambda: True)
        ends.append(end())
        assert ends[-1] == ends[0]
    assert len(ends) > 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "kill"])
@pytest.mark.parametrize("own_app", [False, True])
def test_no_failure_of_a_request_leaves_the_leavers_sum(sites, tmp_path, kind, own_app):
    out, leaver = (tmp_path / "app", "2") if own_app else (sites.out, "north")
    if own_app:
        Forgettable(FedAvg(), out, sums=True).start(WatchedGrid(), initial(), 1)

    def forget():
        if own_app:
            Forgettable(FedAvg(), out).forget(WatchedGrid(), leaver, method="fugas-undo")
        else:
            sites.forget("continue", clients=[leaver])

    def sums():
        return list(out.rglob(f"*-{leaver}.safetensors*"))

    assert sums()
    for _ in each_failure(out, kind, forget, last=2 if kind == "full disk" else 6):
        if kind == "full disk" and load_manifest(out).forgotten():
            assert not sums()
        forget()
        assert not sums()
        assert len(list(out.glob("*.spare"))) == len(list(out.glob("receipts/*"))) == 1


def test_a_purge_reaches_the_scores_of_an_interrupted_request_which_then_goes_on(sites):
    sites.forget("continue", clients=["north"])
    request = {"clients": ["north", "west"], "changes": {"recover.rounds": 1}}
    with pytest.raises(KeyboardInterrupt):
        sites.forget("continue", reporter=stopping_at("recover 1/"), **request)
    assert (sites.out / "request-2/unlearned/scores.safetensors").exists()
    purge_folder(sites.out, lambda: True)
    assert not [*sites.out.rglob("scores.safetensors")]
    sites.forget("continue", **request)
    assert receipt(sites.out, 2)["status"] == "done"


def open_to_others(out):
    paths = (path for path in out.rglob("*") if path.suffix != ".lock")  # Locks are empty.
    return {path.name for path in paths if path.stat().st_mode & 0o077}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("blank_figures", "usual_umask")
def test_only_the_owner_can_read_a_run_but_exports_follow_the_umask(tmp_path, capsys):
    sites = Sites.of_tables(tmp_path, **SMALL)
    sites.train(1)
    assert open_to_others(sites.out) == {"signing.pub"}
    sites.forget("fugas-undo", clients=["north"], report=True)
    assert open_to_others(sites.out) == {"signing.pub"}
    assert sites.out.stat().st_mode & 0o777 == 0o700
    command(capsys, "export", sites.out, tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o644
    old = shutil.copytree(
        ROOT / "tests/format_2/class", tmp_path / "old", copy_function=shutil.copyfile
    )
    assert "model.safetensors" in open_to_others(old)
    purge_folder(old, lambda: True)
    assert open_to_others(old) == {"signing.pub"}


def test_a_receipt_gives_its_verdict_before_it_says_done(sites, capsys):
    sites.forget("continue", clients=["north"])
    issued = receipt(sites.out, 1)
    assert list(issued).index("verdict") < list(issued).index("status")
    assert (issued["verdict"], issued["status"]) == ("inconclusive", "done")
    assert "could not be shown that the data is gone" in issued["summary"]
    assert "done" not in command(capsys, "status", sites.out)[1].split()
